// Samples a token from each row of logits, by the steps in model/sampling.py. Nothing is sorted.
#pragma once

#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "simd.h"
#include "threads.h"

constexpr uint32_t NO_TOKEN = ~0u;

struct RowParams {
  float temperature, top_k, top_p, log_min_p, uniform;
  float repetition_penalty, frequency_penalty, presence_penalty, bias_row, num_pending;
};

struct SampleArrays {
  float* scratch;  // two padded rows for each row of logits
  const void* logits;
  const RowParams* params;
  const float* biases;                             // this and the other inputs may be null
  const uint32_t *count_starts, *counts;           // a token id and its occurrences, for each count
  const uint32_t *input_ids, *masks;
  uint32_t *tokens, *host_tokens;
  float* logprobs;
};

struct SampleSizes {
  Type type;
  int64_t num_rows, logits_width, vocab_size, padded_size, bias_width, mask_words;
  int64_t num_alternatives;  // -1 without log-probabilities
};

class RowSampler : SampleArrays, SampleSizes, RowParams {
 public:
  RowSampler(const SampleArrays& arrays, const SampleSizes& sizes, int row)
      : SampleArrays(arrays), SampleSizes(sizes), RowParams(arrays.params[row]), row(row),
        scores(scratch + 2 * row * padded_size), weights(scores + padded_size) {}

  void run() {
    process_logits();
    Floats largest = splat(-INFINITY);
    Ints is_nan = {};
    for_each_vector([&](Floats score, int) {
      largest = larger(score, largest);
      is_nan |= score != score;
    });
    max_score = reduce(largest, larger)[0];
    const bool has_failed = reduce(is_nan, add)[0] || !std::isfinite(max_score);
    uint32_t token = 0;
    if (!has_failed)
      token = temperature > 0 ? draw() : std::find(scores, scores + vocab_size, max_score) - scores;
    tokens[row] = token;
    host_tokens[row] = has_failed ? NO_TOKEN : token;
    if (num_alternatives < 0) return;
    float* report = logprobs + row * (1 + 2 * num_alternatives);
    if (has_failed) std::fill_n(report, 1 + 2 * num_alternatives, 0);
    else report_logprobs(token, report);
  }

 private:
  template <class Visit>
  INLINE void for_each_vector(Visit visit) const {
    for (int i = 0; i < padded_size; i += LANES) visit(read<Floats>(scores + i), i);
  }

  void process_logits() {
    convert(scores, FLOAT32, (const char*)logits + row * logits_width * size_of(type), type,
            vocab_size);
    std::fill(scores + vocab_size, scores + padded_size, -INFINITY);
    if (biases && bias_row) {
      const float* bias = biases + (int64_t)bias_row * bias_width;
      for_each_vector([&](Floats score, int i) {
        store(scores, FLOAT32, i, score + load(bias, FLOAT32, i, std::max<int64_t>(vocab_size - i, 0)));
      });
    }
    if (counts) penalize();
    if (!masks) return;
    for_each_vector([&](Floats score, int i) {
      const uint32_t bits = i < vocab_size ? masks[row * mask_words + i / 32] >> i % 32 : 0;
      store(scores, FLOAT32, i, ((int)bits + Ints{}) >> lane_numbers() & 1 ? score : splat(-INFINITY));
    });
  }

  // A token may be both counted and pending, so its occurrences are added up before they are used.
  void penalize() {
    uint32_t* occurrences = (uint32_t*)weights;
    const auto for_each_count = [&](auto visit) {
      for (uint32_t i = count_starts[row]; i < count_starts[row + 1]; i++)
        if (counts[2 * i] < vocab_size) visit(counts[2 * i], counts[2 * i + 1]);
      for (int back = 0; input_ids && back < num_pending && back <= row; back++)
        visit(std::min<uint32_t>(input_ids[row - back], vocab_size - 1), 2);
    };
    for_each_count([&](uint32_t token, uint32_t) { occurrences[token] = 0; });
    for_each_count([&](uint32_t token, uint32_t count) { occurrences[token] += count; });
    for_each_count([&](uint32_t token, uint32_t) {
      const uint32_t count = std::exchange(occurrences[token], 0);
      float& score = scores[token];
      if (count) score = score < 0 ? score * repetition_penalty : score / repetition_penalty;
      if (count > 1) score -= frequency_penalty * (count / 2) + presence_penalty;
    });
  }

  // Returns the total weight of the tokens that score at least `least`, or else their number.
  template <bool WEIGHTED>
  float total_from(float least) const {
    Floats totals[4] = {};  // four sums, so that no addition waits for the last
    for (int start = 0; start < padded_size; start += 4 * LANES) {
      UNROLL for (int part = 0; part < 4; part++) {
        const int i = start + part * LANES;
        const Floats amount = WEIGHTED ? read<Floats>(weights + i) : splat(1);
        totals[part] += read<Floats>(scores + i) >= least ? amount : Floats{};
      }
    }
    return reduce(totals[0] + totals[1] + totals[2] + totals[3], add)[0];
  }

  // Returns the highest score from which the total exceeds `target`, but no less than `least`. It
  // bisects the floats' bits, reordered so that they compare as integers.
  template <bool WEIGHTED>
  float cutoff(float target, float least) const {
    const auto reordered = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    const auto score_at = [&](int64_t key) { return std::bit_cast<float>(reordered(key)); };
    int64_t low = reordered(std::bit_cast<int32_t>(least));
    int64_t high = reordered(std::bit_cast<int32_t>(max_score));
    while (low < high) {
      const int64_t middle = low + (high - low + 1) / 2;
      if (total_from<WEIGHTED>(score_at(middle)) > target) low = middle;
      else high = middle - 1;
    }
    return score_at(low);
  }

  uint32_t draw() {
    for_each_vector([&](Floats score, int i) {
      store(weights, FLOAT32, i, exponential((score - max_score) / temperature));
    });
    const bool has_top_k = top_k > 0 && top_k < vocab_size;
    float least = has_top_k ? cutoff<false>(top_k - 0.5f, -INFINITY) : -INFINITY;
    if (top_p < 1) {
      float total = total_from<true>(least);
      if (has_top_k)  // of the tokens that tie for the last place, only as many count as fit in k
        total -= (total_from<false>(least) - top_k) * std::exp((least - max_score) / temperature);
      least = cutoff<true>(top_p * total, least);
    }
    least = std::max(least, max_score + temperature * log_min_p);

    double total = 0;
    for_each_vector([&](Floats score, int i) {
      const Floats kept = score >= least ? read<Floats>(weights + i) : Floats{};
      store(weights, FLOAT32, i, kept);
      total += reduce(kept, add)[0];
    });
    double left = uniform * total;
    int start = 0;  // of the vector in which the walk ends: at the latest, the last with any weight
    for (int i = 0; i < padded_size; i += LANES) {
      const float sum = reduce(read<Floats>(weights + i), add)[0];
      if (sum > 0) start = i;
      if (sum > left) break;
      left -= sum;
      if (i + LANES == padded_size) left = INFINITY;
    }
    uint32_t token = start;
    for (int i = start; i < start + LANES && left >= 0; left -= weights[i++])
      if (weights[i] > 0) token = i;
    return token;
  }

  void report_logprobs(uint32_t token, float* report) {
    Floats total = {};
    for_each_vector([&](Floats score, int) { total += exponential(score - max_score); });
    const float log_total = max_score + std::log(reduce(total, add)[0]);
    report[0] = scores[token] - log_total;
    if (!num_alternatives) return;
    uint32_t* ids = (uint32_t*)weights;
    std::iota(ids, ids + vocab_size, 0);
    std::partial_sort(ids, ids + num_alternatives, ids + vocab_size, [&](uint32_t a, uint32_t b) {
      return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
    });
    for (int rank = 0; rank < num_alternatives; rank++) {
      report[1 + rank] = ids[rank];
      report[1 + num_alternatives + rank] = scores[ids[rank]] - log_total;
    }
  }

  const int64_t row;
  float *const scores, *const weights;
  float max_score;
};

extern "C" void sample(const SampleArrays& arrays, const SampleSizes& sizes) {
  pool.run(sizes.num_rows, [&](int row, int) { RowSampler(arrays, sizes, row).run(); });
}
