// The small operations for which MLX on CPU takes a dozen passes, or one element at a time.
#pragma once

#include <cmath>
#include <vector>

#include "simd.h"
#include "threads.h"

struct NormArrays {
  const void *scratch, *x, *weight;  // `weight` may be null
  void* out;
};

struct NormSizes {
  Type input_type, weight_type, output_type;
  int64_t num_rows, width;
  double epsilon;
};

extern "C" void rms_norm(const NormArrays& arrays, const NormSizes& sizes) {
  for_each_row(sizes.num_rows, sizes.width, [&](int64_t row) {
    const auto [input_type, weight_type, output_type, _, width, epsilon] = sizes;
    const int64_t first = row * width;
    Floats squares = {};
    for (int64_t i = 0; i < width; i += LANES) {
      const Floats x = load(arrays.x, input_type, first + i, width - i);
      squares += x * x;
    }
    const float scale = 1 / std::sqrt(reduce(squares, add)[0] / width + (float)epsilon);
    for (int64_t i = 0; i < width; i += LANES) {
      Floats y = load(arrays.x, input_type, first + i, width - i) * scale;
      if (arrays.weight) y *= load(arrays.weight, weight_type, i, width - i);
      store(arrays.out, output_type, first + i, y, width - i);
    }
  });
}

struct LayerNormArrays {
  const void *scratch, *x, *weight, *bias;  // `weight` and `bias` may be null
  void* out;
};

struct LayerNormSizes {
  Type type;
  int64_t num_rows, width;
  double epsilon;
};

extern "C" void layer_norm(const LayerNormArrays& arrays, const LayerNormSizes& sizes) {
  for_each_row(sizes.num_rows, sizes.width, [&](int64_t row) {
    const auto [type, _, width, epsilon] = sizes;
    const int64_t first = row * width;
    Floats sums = {}, squares = {};
    for (int64_t i = 0; i < width; i += LANES) sums += load(arrays.x, type, first + i, width - i);
    const float mean = reduce(sums, add)[0] / width;
    for (int64_t i = 0; i < width; i += LANES) {
      const Floats centred = load(arrays.x, type, first + i, width - i) - mean;
      squares += lane_numbers() < (int)(width - i) ? centred * centred : Floats{};
    }
    const float scale = 1 / std::sqrt(reduce(squares, add)[0] / width + (float)epsilon);
    for (int64_t i = 0; i < width; i += LANES) {
      Floats y = (load(arrays.x, type, first + i, width - i) - mean) * scale;
      if (arrays.weight) y *= load(arrays.weight, type, i, width - i);
      if (arrays.bias) y += load(arrays.bias, type, i, width - i);
      store(arrays.out, type, first + i, y, width - i);
    }
  });
}

struct RopeArrays {
  const char *scratch, *x;  // x is [batch, heads, tokens, width]
  const int32_t* offsets;
  const float* wavelengths;  // MLX's `freqs`, or null to derive them from `base`
  char* out;
};

struct RopeSizes {
  Type type;
  int64_t batch, num_heads, num_tokens, width;
  int64_t num_offsets;  // 1, or one for each entry of the batch
  int64_t dims, traditional;
  double base, scale;
};

extern "C" void rope(const RopeArrays& arrays, const RopeSizes& sizes) {
  const int64_t dims = sizes.dims, half = dims / 2, row_bytes = sizes.width * size_of(sizes.type);
  std::vector<float> frequencies(half);
  const float log_ratio = std::log((float)sizes.base) / half;
  for (int i = 0; i < half; i++)
    frequencies[i] = arrays.wavelengths ? 1 / arrays.wavelengths[i] : std::exp(-i * log_ratio);
  for_each_row(sizes.batch * sizes.num_tokens, sizes.num_heads * sizes.width, [&](int64_t index) {
    const int64_t entry = index / sizes.num_tokens, token = index % sizes.num_tokens;
    const float position = (arrays.offsets[entry % sizes.num_offsets] + token) * (float)sizes.scale;
    // Each element is rotated with its partner: y = x cos + partner sin, where sin has a sign.
    float cosines[dims], sines[dims];
    for (int i = 0; i < half; i++) {
      const int first = sizes.traditional ? 2 * i : i, second = first + (sizes.traditional ? 1 : half);
      sincosf(position * frequencies[i], &sines[second], &cosines[second]);
      sines[first] = -sines[second];
      cosines[first] = cosines[second];
    }
    const Type type = sizes.type;
    const int64_t run = sizes.traditional ? dims : half;
    for (int64_t head = 0; head < sizes.num_heads; head++) {
      const int64_t offset = ((entry * sizes.num_heads + head) * sizes.num_tokens + token) * row_bytes;
      const char* x = arrays.x + offset;
      char* out = arrays.out + offset;
      if (dims < sizes.width) std::memcpy(out, x, row_bytes);
      for (int64_t start = 0; start < dims; start += run) {
        for (int64_t i = start; i < start + run; i += LANES) {
          const int64_t count = start + run - i;
          const Floats own = load(x, type, i, count);
          const Floats partner = sizes.traditional ? __builtin_shuffle(own, lane_numbers() ^ 1)
                                                   : load(x, type, start ? i - half : i + half, count);
          const Floats y =
              own * load(cosines, FLOAT32, i, count) + partner * load(sines, FLOAT32, i, count);
          store(out, type, i, y, count);
        }
      }
    }
  });
}

struct ElementArrays {
  const void *scratch, *x;
  void* out;
};

struct ElementSizes {
  Type type;
  int64_t count;
};

template <class Function>
void map_elements(const ElementArrays& arrays, const ElementSizes& sizes, Function function) {
  constexpr int64_t RUN = 1024;
  for_each_row(ceil_div(sizes.count, RUN), RUN, [&](int64_t run) {
    const auto [type, count] = sizes;
    for (int64_t i = run * RUN; i < std::min(count, (run + 1) * RUN); i += LANES)
      store(arrays.out, type, i, function(load(arrays.x, type, i, count - i)), count - i);
  });
}

extern "C" void map_sigmoid(const ElementArrays& arrays, const ElementSizes& sizes) {
  map_elements(arrays, sizes, [](Floats x) { return logistic(x); });
}

extern "C" void map_tanh(const ElementArrays& arrays, const ElementSizes& sizes) {
  map_elements(arrays, sizes, [](Floats x) { return hyperbolic_tangent(x); });
}

// Formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7. Near 0 it cancels, so a series takes over.
INLINE Floats error_function(Floats x) {
  const Floats square = x * x, t = 1.0f / (1.0f + 0.3275911f * larger(x, -x));
  Floats polynomial = splat(1.061405429f);
  UNROLL for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    polynomial = polynomial * t + term;
  const Floats magnitude = 1.0f - polynomial * t * exponential(-square);
  const Floats series = 1.128379167f * x * (1.0f + square * (-1.0f / 3 + square * 0.1f));
  return square < 0.01f ? series : x < 0.0f ? -magnitude : magnitude;
}

extern "C" void map_gelu(const ElementArrays& arrays, const ElementSizes& sizes) {
  map_elements(arrays, sizes,
               [](Floats x) { return 0.5f * x * (1.0f + error_function(x * 0.70710678f)); });
}

// GELU's tanh approximation, in its logistic form.
extern "C" void map_gelu_approx(const ElementArrays& arrays, const ElementSizes& sizes) {
  map_elements(arrays, sizes,
               [](Floats x) { return x * logistic(x * (1.5957691f + 0.0713548f * x * x)); });
}
