// Paged attention, with an online softmax so that no score matrix is built.
//
// A layer's part of a page holds the keys as [head, token, size], and then the values likewise. A
// quantized head is its codes, then each group's scale and bias. With MLA there are only keys, which
// begin with the values.
#pragma once

#include <cmath>
#include <vector>

#include "panels.h"
#include "sequences.h"
#include "threads.h"

constexpr int KEY_BLOCK = 128;     // the keys between two updates of the softmax
constexpr int QUERY_TILE = 64;     // the queries that go through a head's keys together
constexpr int MAX_HEAD_SIZE = 640;
constexpr int MIN_SPLIT_KEYS = 256;

struct Pages {
  Type type;
  int64_t page_tokens, num_heads, key_size, value_size;
  int64_t bits, group_size;  // 0 unless the cache is quantized
  int64_t keys_hold_values;
  int64_t layer_offset;      // in bytes

  int64_t head_bytes(int64_t size) const {
    return bits ? size * bits / 8 + 2 * size / group_size * size_of(type) : size * size_of(type);
  }

  // Returns the keys or values of one head, from a position to the end of its page.
  char* find(Table table, const Sequence& sequence, bool is_value, int head, int64_t position) const {
    char* keys = table.block(sequence, position / page_tokens) + layer_offset;
    const int64_t row = head * page_tokens + position % page_tokens;
    if (!is_value || keys_hold_values) return keys + row * head_bytes(key_size);
    return keys + num_heads * page_tokens * head_bytes(key_size) + row * head_bytes(value_size);
  }

  void write(char* head, const char* source, int size) const {
    if (!bits) return (void)std::memcpy(head, source, size * size_of(type));
    char* group_terms = head + size * bits / 8;
    float values[MAX_HEAD_SIZE];
    convert(values, FLOAT32, source, type, size);
    std::memset(head, 0, size * bits / 8);
    const int max_code = (1 << bits) - 1;
    for (int start = 0; start < size; start += group_size, group_terms += 2 * size_of(type)) {
      const auto [low, high] = std::minmax_element(values + start, values + start + group_size);
      store(group_terms, type, 0, splat((*high - *low) / max_code), 1);
      store(group_terms, type, 1, splat(*low), 1);
      const float scale = load(group_terms, type, 0, 1)[0];
      for (int i = start; scale > 0 && i < start + group_size; i++)
        head[i * bits / 8] |= std::min<int>(std::rint((values[i] - *low) / scale), max_code)
                              << i * bits % 8;
    }
  }

  // Returns `count` heads as floating-point rows, in `buffer` if they have to be dequantized.
  Rows read_rows(const char* heads, int size, int count, float* buffer) const {
    if (!bits) return {heads, head_bytes(keys_hold_values ? key_size : size), count};
    const auto run = bits == 8   ? &Pages::dequantize<8>
                     : bits == 4 ? &Pages::dequantize<4>
                                 : &Pages::dequantize<2>;
    for (int row = 0; row < count; row++)
      (this->*run)(heads + row * head_bytes(size), size, buffer + row * size);
    return {(const char*)buffer, 4 * size, count};
  }

  Type row_type() const { return bits ? FLOAT32 : type; }

 private:
  template <int BITS>
  void dequantize(const char* head, int size, float* values) const {
    const Ints first_bits = lane_numbers() * BITS;
    const char* group_terms = head + size * BITS / 8;
    for (int start = 0; start < size; start += group_size, group_terms += 2 * size_of(type)) {
      const Floats terms = load(group_terms, type, 0, 2);
      for (int i = start; i < start + group_size; i += LANES) {
        const Words words =
            __builtin_shuffle(read_partial(head + i * BITS / 8, LANES * BITS / 8), first_bits / 32);
        const Ints codes = (Ints)(words >> (Words)(first_bits % 32)) & ((1 << BITS) - 1);
        store(values, FLOAT32, i, to_floats(codes) * terms[0] + terms[1]);
      }
    }
  }
};

struct AppendArrays {
  const char* scratch;
  Table table;
  const char *keys, *values;  // [tokens, heads, size]
};

struct AppendSizes {
  Pages pages;
  int64_t num_seqs;
};

extern "C" void append(const AppendArrays& arrays, const AppendSizes& sizes) {
  const Pages& pages = sizes.pages;
  for (int number = 0; number < sizes.num_seqs; number++) {
    const Sequence& sequence = arrays.table.sequences[number];
    for_each_row(sequence.num_tokens, pages.num_heads * pages.key_size, [&](int64_t token) {
      for (int head = 0; head < pages.num_heads; head++) {
        const int64_t row = (sequence.first_token + token) * pages.num_heads + head;
        for (int is_value = 0; is_value < (pages.keys_hold_values ? 1 : 2); is_value++) {
          const int size = is_value ? pages.value_size : pages.key_size;
          const char* source =
              (is_value ? arrays.values : arrays.keys) + row * size * size_of(pages.type);
          pages.write(
              pages.find(arrays.table, sequence, is_value, head, sequence.context_len + token),
              source, size);
        }
      }
    });
  }
}

struct AttendArrays {
  const char* scratch;
  Table table;
  const void *written, *queries;  // `written` only makes the kernel run after `append`
  const float* sinks;             // or null
  void* out;
};

struct AttendSizes {
  Pages pages;
  int64_t num_seqs;
  Type query_type;
  int64_t num_query_heads;
  int64_t window, keep;  // a token sees the `window` latest tokens, and the first `keep`
  int64_t sees_ahead;    // if set, it also sees its sequence's later tokens in the pass
  double scale, soft_cap;
};

class Attention : AttendArrays, AttendSizes {
 public:
  Attention(const AttendArrays& arrays, const AttendSizes& sizes)
      : AttendArrays(arrays), AttendSizes(sizes), gqa_ratio(num_query_heads / pages.num_heads),
        value_vectors(2 * ceil_div(pages.value_size, PANEL)) {}

  void run() {
    std::vector<Tile> tiles;
    int64_t most_keys = 0, most_queries = 0;
    for (const Sequence* sequence = table.sequences; sequence < table.sequences + num_seqs;
         sequence++) {
      const int num_queries = sequence->num_tokens * gqa_ratio;
      most_keys = std::max(most_keys, std::min(sequence->context_len, window));
      most_queries = std::max<int64_t>(most_queries, std::min(num_queries, QUERY_TILE));
      for (int head = 0; head < pages.num_heads; head++)
        for (int first = 0; first < num_queries; first += QUERY_TILE)
          tiles.push_back({sequence, head, first, std::min(num_queries - first, QUERY_TILE)});
    }
    // With too few tiles to occupy the threads evenly, each tile's keys are divided too.
    const int64_t wanted = pool.num_threads() > 1 ? 4 * pool.num_threads() / tiles.size() : 1;
    num_splits = std::max<int64_t>(std::min(wanted, most_keys / MIN_SPLIT_KEYS), 1);
    const int64_t state_vectors = most_queries * (value_vectors + 2);
    std::vector<Floats> states(num_splits > 1 ? tiles.size() * num_splits * state_vectors : 0);
    pool.run(tiles.size() * num_splits, [&](int task, int) {
      Floats own[QUERY_TILE * (MAX_HEAD_SIZE / LANES + 2)];
      const Tile& tile = tiles[task / num_splits];
      attend(tile, task % num_splits, num_splits > 1 ? &states[task * state_vectors] : own);
      if (num_splits == 1) finish(tile, own, 0);
    });
    for (size_t number = 0; num_splits > 1 && number < tiles.size(); number++)
      finish(tiles[number], &states[number * num_splits * state_vectors], state_vectors);
  }

 private:
  // Consecutive queries of one KV head. Query `n` is head `n % gqa_ratio` of token `n / gqa_ratio`.
  struct Tile {
    const Sequence* sequence;
    int head, first, count;
  };

  // A query's state is its weighted sum of values, then its largest score and its sum of weights.
  Floats* state_of(Floats* states, int query) const { return states + query * (value_vectors + 2); }

  int64_t position_of(const Tile& tile, int query) const {
    return tile.sequence->context_len + (tile.first + query) / gqa_ratio;
  }

  int64_t newest_key(const Tile& tile, int query) const {
    return sees_ahead ? tile.sequence->context_len + tile.sequence->num_tokens - 1
                      : position_of(tile, query);
  }

  int64_t head_of(const Tile& tile, int query) const {
    return tile.head * gqa_ratio + (tile.first + query) % gqa_ratio;
  }

  int64_t row_of(const Tile& tile, int query) const {
    const int64_t token = tile.sequence->first_token + (tile.first + query) / gqa_ratio;
    return token * num_query_heads + head_of(tile, query);
  }

  // Takes a tile through every `num_splits`-th block of the keys that it sees.
  void attend(const Tile& tile, int split, Floats* states) const {
    const int key_size = pages.key_size;
    float query_floats[QUERY_TILE * (MAX_HEAD_SIZE + LANES)];
    Floats scores[QUERY_TILE][KEY_BLOCK / LANES];
    const char *query_rows[QUERY_TILE], *score_rows[QUERY_TILE];
    for (int query = 0; query < tile.count; query++) {
      float* row = query_floats + query * (key_size + LANES);
      const int64_t offset = row_of(tile, query) * key_size * size_of(query_type);
      convert(row, FLOAT32, (const char*)queries + offset, query_type, key_size);
      query_rows[query] = (const char*)row;
      score_rows[query] = (const char*)scores[query];
      Floats* state = state_of(states, query);
      std::fill_n(state, value_vectors + 2, Floats{});
      const bool has_sink = sinks && split == 0;  // a sink is a key with a fixed score and no value
      state[value_vectors] = splat(has_sink ? sinks[head_of(tile, query)] : -1e30f);
      state[value_vectors + 1][0] = has_sink;
    }
    const int64_t oldest = position_of(tile, 0) - window + 1,
                  end = newest_key(tile, tile.count - 1) + 1;
    const int64_t step = num_splits * KEY_BLOCK;
    const auto ahead_of = [&](bool is_value, int64_t start) {
      if (start >= end || (is_value && pages.keys_hold_values)) return Prefetcher{};
      const char* first = pages.find(table, *tile.sequence, is_value, tile.head, start);
      const int64_t head_bytes = pages.head_bytes(is_value ? pages.value_size : key_size);
      return Prefetcher(first, std::min<int64_t>(end - start, KEY_BLOCK) * head_bytes);
    };
    for (int64_t start = split * KEY_BLOCK; start < end; start += step) {
      if (start >= keep && start + KEY_BLOCK <= oldest) continue;
      const int num_keys = std::min<int64_t>(end - start, KEY_BLOCK);
      score_keys(tile, start, num_keys, query_rows, scores, ahead_of(true, start));
      for (int query = 0; query < tile.count; query++)
        update_softmax(scores[query], start, num_keys, position_of(tile, query),
                       newest_key(tile, query), state_of(states, query));
      add_values(tile, start, num_keys, score_rows, states, ahead_of(false, start + step));
    }
  }

  void score_keys(const Tile& tile, int64_t start, int num_keys, const char* const* query_rows,
                  Floats (*scores)[KEY_BLOCK / LANES], Prefetcher ahead) const {
    const int size = pages.key_size;
    float buffer[PANEL * MAX_HEAD_SIZE];
    Floats panel[FLOAT_CHUNK][2];
    for (int query = 0; query < tile.count; query++)
      std::fill_n(scores[query], KEY_BLOCK / LANES, Floats{});
    for (int first = 0; first < num_keys; first += PANEL) {
      const char* heads = pages.find(table, *tile.sequence, false, tile.head, start + first);
      const Rows keys = pages.read_rows(heads, size, std::min(num_keys - first, PANEL), buffer);
      for (int column = 0; column < size; column += FLOAT_CHUNK) {
        const int length = std::min(size - column, FLOAT_CHUNK);
        unpack_floats(keys, pages.row_type(), column, length, ahead, panel);
        multiply_floats(panel, query_rows, tile.count, column, length,
                        {scores[0] + first / LANES, KEY_BLOCK / LANES});
      }
    }
  }

  // Turns one query's scores into weights, and rescales its state to the new largest score.
  void update_softmax(Floats* scores, int64_t start, int num_keys, int64_t position, int newest,
                      Floats* state) const {
    const int num_vectors = ceil_div(num_keys, LANES);
    const int oldest = position - window + 1, kept = keep;
    const float cap = soft_cap, factor = scale;
    const bool sees_all = start + KEY_BLOCK - 1 <= newest && start >= oldest;
    Floats largest = state[value_vectors];
    for (int i = 0; i < num_vectors; i++) {
      Floats score = scores[i] * factor;
      if (cap) score = cap * hyperbolic_tangent(score / cap);
      if (!sees_all) {
        const Ints key = lane_numbers() + (int)(start + i * LANES);
        score = key > newest ? splat(-INFINITY) : score;
        score = (key < kept ? oldest + Ints{} : key) < oldest ? splat(-INFINITY) : score;
      }
      scores[i] = score;
      largest = larger(score, largest);
    }
    largest = reduce(largest, larger);
    const Floats shrink = exponential(state[value_vectors] - largest);
    Floats total = state[value_vectors + 1] * shrink;
    for (int i = 0; i < num_vectors; i++) total += scores[i] = exponential(scores[i] - largest);
    for (int i = 0; i < value_vectors; i++) state[i] *= shrink;
    state[value_vectors] = largest;
    state[value_vectors + 1] = total;
  }

  void add_values(const Tile& tile, int64_t start, int num_keys, const char* const* weight_rows,
                  Floats* states, Prefetcher ahead) const {
    const int size = pages.value_size;
    float buffer[KEY_BLOCK * MAX_HEAD_SIZE];
    Floats panel[KEY_BLOCK][2];
    const char* heads = pages.find(table, *tile.sequence, true, tile.head, start);
    const Rows values = pages.read_rows(heads, size, num_keys, buffer);
    const Type type = pages.row_type();
    for (int column = 0; column < size; column += PANEL) {
      for (int key = 0; key < num_keys; key++) {
        const char* row = values.first + key * values.stride;
        if (key % 4 == 0) ahead.fetch(4 * PANEL * size_of(type));
        panel[key][0] = load(row, type, column, size - column);
        panel[key][1] = load(row, type, column + LANES, std::max(size - column - LANES, 0));
      }
      multiply_floats(panel, weight_rows, tile.count, 0, num_keys,
                      {states + column / LANES, value_vectors + 2});
    }
  }

  // Merges the states of a tile's splits, which lie `stride` apart, and writes its outputs.
  void finish(const Tile& tile, Floats* states, int64_t stride) const {
    for (int query = 0; query < tile.count; query++) {
      Floats* state = state_of(states, query);
      for (int split = 1; split < num_splits; split++) {
        const Floats* other = state + split * stride;
        const Floats largest = larger(state[value_vectors], other[value_vectors]);
        const Floats own_share = exponential(state[value_vectors] - largest);
        const Floats other_share = exponential(other[value_vectors] - largest);
        for (int i = 0; i < value_vectors + 2; i++)
          state[i] = state[i] * own_share + other[i] * other_share;
        state[value_vectors] = largest;
      }
      const Floats inverse = 1.0f / reduce(state[value_vectors + 1], add);
      const int64_t size = pages.value_size, first = row_of(tile, query) * size;
      for (int i = 0; i < size; i += LANES)
        store(out, query_type, first + i, state[i / LANES] * inverse, size - i);
    }
  }

  const int gqa_ratio, value_vectors;
  int num_splits;
};

extern "C" void attend(const AttendArrays& arrays, const AttendSizes& sizes) {
  Attention(arrays, sizes).run();
}
