// Recurrent layers, which update their slot in place: short convolutions, gated delta and Mamba-2.
#pragma once

#include "panels.h"
#include "sequences.h"
#include "threads.h"

constexpr int MAX_TAPS = 32;
constexpr int MAX_STATE_SIZE = 256;  // of a head's keys, and of its values
constexpr int SLICE = 16;            // a state matrix is stored as [value / SLICE, key, SLICE]

struct ConvolveArrays {
  const char* scratch;
  Table table;
  const char *x, *weight, *bias;  // [tokens, channels], [channels, taps], and [channels] or null
  char* out;
};

struct ConvolveSizes {
  int64_t num_seqs, offset;  // the history, [taps - 1, channels], is `offset` bytes into the slot
  Type type;
  int64_t channels, taps;
};

extern "C" void convolve(const ConvolveArrays& arrays, const ConvolveSizes& sizes) {
  const int64_t channels = sizes.channels, taps = sizes.taps, num_panels = ceil_div(channels, PANEL);
  const Type type = sizes.type;
  for_each_row(num_panels, 16 * PANEL, [&](int64_t panel) {
    const int64_t first = panel * PANEL, row_bytes = taps * size_of(type);
    const int count = std::min<int64_t>(channels - first, PANEL);
    Floats weights[MAX_TAPS][2];
    Prefetcher nothing;
    unpack_floats({arrays.weight + first * row_bytes, row_bytes, count}, type, 0, taps, nothing,
                  weights);
    for (int number = 0; number < sizes.num_seqs; number++) {
      const Sequence& sequence = arrays.table.sequences[number];
      if (!sequence.num_tokens) continue;
      char* history = arrays.table.block(sequence, 0) + sizes.offset;
      for (int half = 0; half * LANES < count; half++) {
        const int64_t channel = first + half * LANES, left = channels - channel;
        const auto input = [&](int64_t token) {  // a negative token is in the history
          if (token < 0) return load(history, type, (taps - 1 + token) * channels + channel, left);
          return load(arrays.x, type, (sequence.first_token + token) * channels + channel, left);
        };
        for (int64_t token = 0; token < sequence.num_tokens; token++) {
          Floats y = arrays.bias ? load(arrays.bias, type, channel, left) : Floats{};
          for (int tap = 0; tap < taps; tap++)
            y += weights[tap][half] * input(token + tap - (taps - 1));
          store(arrays.out, type, (sequence.first_token + token) * channels + channel, y, left);
        }
        for (int row = 0; !sequence.is_tentative && row < taps - 1; row++)
          store(history, type, row * channels + channel,
                input(sequence.num_tokens + row - (taps - 1)), left);
      }
    }
  });
}

struct ScanArrays {
  const char* scratch;
  Table table;
  const char *q, *k, *v;
  const float *decay, *gain;
  char* out;
};

struct ScanSizes {
  int64_t num_seqs, offset;  // the matrices are `offset` bytes into the slot
  Type type;
  int64_t num_heads, value_size, key_size, num_key_heads;
  int64_t is_delta;
};

// One token of  S = decay S;  S += gain (v - delta S k) k';  y = S q,  for LANES of S's values.
INLINE Floats scan_token(float* state, const float* q, const float* k, Floats v, float decay,
                         float gain, const ScanSizes& sizes) {
  const int key_size = sizes.key_size;
  Floats recalled[4] = {}, y[4] = {};  // four sums, so that no addition waits for the last
  for (int key = 0; sizes.is_delta && key < key_size; key += 4) {
    UNROLL for (int i = 0; i < 4; i++)
      recalled[i] += read<Floats>(state + (key + i) * SLICE) * k[key + i];
  }
  const Floats update = gain * (v - decay * (recalled[0] + recalled[1] + recalled[2] + recalled[3]));
  for (int key = 0; key < key_size; key += 4) {
    UNROLL for (int i = 0; i < 4; i++) {
      const Floats row = read<Floats>(state + (key + i) * SLICE) * decay + update * k[key + i];
      store(state, FLOAT32, (key + i) * SLICE, row);
      y[i] += row * q[key + i];
    }
  }
  return y[0] + y[1] + y[2] + y[3];
}

extern "C" void scan(const ScanArrays& arrays, const ScanSizes& sizes) {
  constexpr int RUN = 16;  // a slice stays in the L1 cache for this many tokens
  const int64_t num_heads = sizes.num_heads, key_size = sizes.key_size, value_size = sizes.value_size;
  const Type type = sizes.type;
  pool.run(sizes.num_seqs * num_heads, [&](int task, int) {
    const Sequence& sequence = arrays.table.sequences[task / num_heads];
    if (!sequence.num_tokens) return;
    const int head = task % num_heads, key_head = head / (num_heads / sizes.num_key_heads);
    float* matrix =
        (float*)(arrays.table.block(sequence, 0) + sizes.offset) + head * value_size * key_size;
    alignas(64) float copy[MAX_STATE_SIZE * MAX_STATE_SIZE], q[RUN][MAX_STATE_SIZE],
        k[RUN][MAX_STATE_SIZE];
    // A long pass also works on the copy, which is aligned where MLX's buffers are not.
    const bool uses_copy = sequence.is_tentative || sequence.num_tokens > RUN;
    float* state = uses_copy ? (float*)std::memcpy(copy, matrix, 4 * value_size * key_size) : matrix;
    for (int64_t done = 0; done < sequence.num_tokens; done += RUN) {
      const int64_t first = sequence.first_token + done,
                    count = std::min<int64_t>(sequence.num_tokens - done, RUN);
      for (int i = 0; i < count; i++) {
        const int64_t offset =
            ((first + i) * sizes.num_key_heads + key_head) * key_size * size_of(type);
        convert(q[i], FLOAT32, arrays.q + offset, type, key_size);
        convert(k[i], FLOAT32, arrays.k + offset, type, key_size);
      }
      for (int value = 0; value < value_size; value += LANES) {
        float* slice = state + value / SLICE * SLICE * key_size + value % SLICE;
        for (int i = 0; i < count; i++) {
          const int64_t row = (first + i) * num_heads + head, index = row * value_size + value;
          const Floats v = load(arrays.v, type, index);
          store(arrays.out, type, index,
                scan_token(slice, q[i], k[i], v, arrays.decay[row], arrays.gain[row], sizes));
        }
      }
    }
    if (uses_copy && !sequence.is_tentative) std::memcpy(matrix, copy, 4 * value_size * key_size);
  });
}
