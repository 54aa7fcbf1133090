// Attention over whole texts, for models that keep no cache. It never builds the matrix of scores.
//
// A task takes a run of one head's queries past the keys, one tile at a time, and keeps a running
// softmax for each query.
#pragma once

#include "simd.h"
#include "threads.h"

struct DenseAttentionArrays {
  const void *scratch, *queries, *keys, *values;  // each is [batch, heads, tokens, head size]
  const int8_t* mask;                             // true where a query sees a key; may be null
  void* out;                                      // [batch, queries, heads, head size]
};

struct DenseAttentionSizes {
  Type type;
  int64_t batch, num_heads, num_kv_heads, num_queries, num_keys, head_size;
  int64_t mask_batch_stride, mask_query_stride;  // 0 where the mask is broadcast
  int64_t is_causal;                             // the last query is then at the last key
  double scale;
};

namespace dense {

constexpr int MAX_HEAD_SIZE = 256;  // as in dense_attention.py
constexpr int RUN = 128;            // queries in a task
constexpr int ROWS = 4;             // queries whose sums stay in registers
constexpr int KEY_VECTORS = LANES == 8 ? 2 : 4;
constexpr int TILE = KEY_VECTORS * LANES;  // keys
constexpr int HEAD_VECTORS = MAX_HEAD_SIZE / LANES;
// A query that has seen only hidden keys weighs them equally, until a visible one scales that to 0.
constexpr float HIDDEN = -1e30f;

// One tile's keys, transposed, and its values. Both are 0 past the last key and the head's size.
struct Tile {
  Floats keys[MAX_HEAD_SIZE][KEY_VECTORS];
  Floats values[TILE][HEAD_VECTORS];
};

struct Query {
  Floats scaled[HEAD_VECTORS];
  Floats output[HEAD_VECTORS];  // not yet divided by `total`
  Floats maximum, total;        // `total` is still spread over the lanes
};

// Loads the numbers from `start` on of a row of `size`, and 0 for any past its end.
INLINE Floats load_padded(const void* array, Type type, int64_t row, int64_t size, int64_t start) {
  return start < size ? load(array, type, row * size + start, size - start) : Floats{};
}

inline void load_tile(Tile& tile, const DenseAttentionArrays& arrays,
                      const DenseAttentionSizes& sizes, int64_t first_row, int num_keys,
                      int num_vectors) {
  for (int part = 0; part < KEY_VECTORS; part++) {
    for (int vector = 0; vector < num_vectors; vector++) {
      Words square[LANES];
      for (int lane = 0; lane < LANES; lane++) {
        const int key = part * LANES + lane;
        const int64_t start = key < num_keys ? vector * LANES : sizes.head_size;
        const int64_t row = first_row + key;
        square[lane] = (Words)load_padded(arrays.keys, sizes.type, row, sizes.head_size, start);
        tile.values[key][vector] = load_padded(arrays.values, sizes.type, row, sizes.head_size, start);
      }
      transpose(square);
      for (int lane = 0; lane < LANES; lane++)
        tile.keys[vector * LANES + lane][part] = (Floats)square[lane];
    }
  }
}

// Hides the scores past `num_visible` keys, and those that `mask` leaves out.
INLINE void hide(Floats (&scores)[KEY_VECTORS], const int8_t* mask, int num_keys, int num_visible) {
  int8_t flags[TILE] = {};
  if (mask) std::memcpy(flags, mask, num_keys);
  UNROLL for (int part = 0; part < KEY_VECTORS; part++) {
    Ints is_visible = lane_numbers() + part * LANES < num_visible;
    if (mask) is_visible &= __builtin_convertvector(read<Bytes>(flags + part * LANES), Ints) != 0;
    scores[part] = is_visible ? scores[part] : splat(HIDDEN);
  }
}

// Turns a query's scores into weights, and returns the factor for its earlier output.
INLINE Floats update_softmax(Query& query, Floats (&scores)[KEY_VECTORS]) {
  Floats maximum = query.maximum;
  UNROLL for (const Floats& part : scores) maximum = larger(maximum, part);
  maximum = reduce(maximum, larger);
  const Floats factor = exponential(query.maximum - maximum);
  query.maximum = maximum;
  query.total *= factor;
  UNROLL for (Floats& part : scores) {
    part = exponential(part - maximum);
    query.total += part;
  }
  return factor;
}

inline void attend(const DenseAttentionArrays& arrays, const DenseAttentionSizes& sizes,
                   int64_t entry, int64_t head, int64_t first_query) {
  const int num_queries = std::min<int64_t>(RUN, sizes.num_queries - first_query);
  const int num_vectors = 2 * ceil_div(sizes.head_size, 2 * LANES);
  const int64_t query_row = (entry * sizes.num_heads + head) * sizes.num_queries + first_query;
  const int64_t kv_head = head / (sizes.num_heads / sizes.num_kv_heads);
  const int64_t key_row = (entry * sizes.num_kv_heads + kv_head) * sizes.num_keys;
  const auto clamped = [&](int index) { return std::min(index, num_queries - 1); };
  const auto end_of_keys = [&](int index) {
    return sizes.num_keys - (sizes.is_causal ? sizes.num_queries - 1 - first_query - index : 0);
  };

  Query queries[RUN];
  for (int index = 0; index < ROWS * ceil_div(num_queries, ROWS); index++) {
    Query& query = queries[index];
    query.maximum = splat(HIDDEN);
    query.total = Floats{};
    for (int vector = 0; vector < num_vectors; vector++) {
      const int64_t row = query_row + clamped(index);
      query.scaled[vector] = (float)sizes.scale * load_padded(arrays.queries, sizes.type, row,
                                                              sizes.head_size, vector * LANES);
      query.output[vector] = Floats{};
    }
  }

  Tile tile;
  for (int64_t first_key = 0; first_key < end_of_keys(num_queries - 1); first_key += TILE) {
    const int num_keys = std::min<int64_t>(TILE, sizes.num_keys - first_key);
    load_tile(tile, arrays, sizes, key_row + first_key, num_keys, num_vectors);
    for (int first = 0; first < num_queries; first += ROWS) {
      Query* rows = queries + first;
      Floats scores[ROWS][KEY_VECTORS] = {};
      for (int i = 0; i < sizes.head_size; i++) {
        UNROLL for (int row = 0; row < ROWS; row++) {
          const float element = read<float>((const float*)rows[row].scaled + i);
          UNROLL for (int part = 0; part < KEY_VECTORS; part++)
            scores[row][part] += element * tile.keys[i][part];
        }
      }
      Floats factors[ROWS];
      float weights[ROWS][TILE];
      UNROLL for (int row = 0; row < ROWS; row++) {
        const int index = clamped(first + row);
        const int64_t mask_offset = entry * sizes.mask_batch_stride +
                                    (first_query + index) * sizes.mask_query_stride + first_key;
        const int num_visible = std::min<int64_t>(num_keys, end_of_keys(index) - first_key);
        hide(scores[row], arrays.mask ? arrays.mask + mask_offset : nullptr, num_keys, num_visible);
        factors[row] = update_softmax(rows[row], scores[row]);
        std::memcpy(weights[row], scores[row], sizeof weights[row]);
      }
      for (int vector = 0; vector < num_vectors; vector += 2) {
        Floats sums[ROWS][2] = {};
        for (int key = 0; key < num_keys; key++) {
          UNROLL for (int row = 0; row < ROWS; row++) {
            sums[row][0] += weights[row][key] * tile.values[key][vector];
            sums[row][1] += weights[row][key] * tile.values[key][vector + 1];
          }
        }
        UNROLL for (int row = 0; row < ROWS; row++) {
          Floats* output = rows[row].output + vector;
          output[0] = output[0] * factors[row] + sums[row][0];
          output[1] = output[1] * factors[row] + sums[row][1];
        }
      }
    }
  }

  for (int index = 0; index < num_queries; index++) {
    const int64_t token = entry * sizes.num_queries + first_query + index;
    const int64_t offset = (token * sizes.num_heads + head) * sizes.head_size;
    const Floats total = reduce(queries[index].total, add);
    for (int64_t i = 0; i < sizes.head_size; i += LANES) {
      const Floats output = queries[index].output[i / LANES] / total;
      store(arrays.out, sizes.type, offset + i, output, sizes.head_size - i);
    }
  }
}

}  // namespace dense

extern "C" void dense_attention(const DenseAttentionArrays& arrays, const DenseAttentionSizes& sizes) {
  const int64_t num_runs = ceil_div(sizes.num_queries, dense::RUN);
  pool.run(sizes.batch * sizes.num_heads * num_runs, [&](int task, int) {
    const int64_t head_index = task / num_runs;
    dense::attend(arrays, sizes, head_index / sizes.num_heads, head_index % sizes.num_heads,
                  task % num_runs * dense::RUN);
  });
}
