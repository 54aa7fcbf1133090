// Multiplies an input by one or more matrices, or by the experts that each of its rows has chosen.
#pragma once

#include <numeric>
#include <vector>

#include "quantized.h"
#include "threads.h"

constexpr int MAX_MATRICES = 4;
constexpr int BATCH_ROWS = 128;  // rows that share one unpacking; their inputs stay in the L2 cache

// The gated activations, numbered as in matmul.py.
enum Activation : int64_t { NO_ACTIVATION, SWIGLU, GEGLU, CLAMPED_SWIGLU };

INLINE Floats activate(Activation activation, Floats gate, Floats up) {
  if (activation == SWIGLU) return gate * logistic(gate) * up;
  if (activation == GEGLU) return gate * logistic(gate * (1.5957691f + 0.0713548f * gate * gate)) * up;
  gate = smaller(splat(7), gate);
  return gate * logistic(1.702f * gate) * (larger(splat(-7), smaller(splat(7), up)) + 1.0f);
}

struct Matrix {
  const char *weight, *scales, *biases, *bias;
};

struct MatmulArrays {
  char* scratch;  // the input, as floats or as quantized rows
  const char* x;
  const uint32_t* experts;  // the expert of each output row, or null
  Matrix matrices[MAX_MATRICES];
  void* outputs[];  // one for each matrix; with an activation, one for both
};

struct MatmulSizes {
  Format format;
  int64_t width, num_experts;
  Activation activation;
  int64_t heights[MAX_MATRICES];  // the width of each output, or 0
  Type input_type, output_type;
  int64_t num_inputs, num_rows;  // each input row gives `num_rows / num_inputs` output rows
  int64_t input_bytes;           // of one row of the scratch
};

class Matmul : MatmulSizes {
 public:
  Matmul(const MatmulArrays& arrays, const MatmulSizes& sizes)
      : MatmulSizes(sizes), scratch(arrays.scratch), x(arrays.x), experts(arrays.experts),
        matrices(arrays.matrices), outputs(arrays.outputs) {
    row_bytes = format.bits ? width * format.bits / 8 : width * size_of(format.type);
    if (format.bits)
      group_bytes = width / format.group_size * (format.is_mxfp4 ? 1 : size_of(format.type));
    for (const int64_t height : heights) num_panels += ceil_div(height, PANEL);
  }

  void run() {
    for_each_row(num_inputs, width, [this](int64_t row) {
      const char* source = x + row * width * size_of(input_type);
      char* target = scratch + row * input_bytes;
      if (format.bits) quantize_input(target, source, input_type, width, format);
      else convert(target, FLOAT32, source, input_type, width);
    });
    make_batches();
    pool.run(batches.size() * num_panels, [this](int task, int upcoming) {
      run_task(locate(task), upcoming < 0 ? Task{} : locate(upcoming));
    });
  }

 private:
  // Output rows that use the same expert: entries [first, first + count) of `order`.
  struct Batch {
    int expert, first, count;
  };

  // One panel, for one batch.
  struct Task {
    Batch batch;
    int matrix;
    int64_t column;      // the first output
    int64_t matrix_row;  // the same, counted through all experts
    int num_outputs;
  };

  // Sorts the output rows by expert, and cuts each expert's rows into batches of equal size.
  void make_batches() {
    // An index outside the experts must not reach other memory.
    const auto expert_of = [this](int row) {
      return experts ? std::min<int64_t>(experts[row], num_experts - 1) : 0;
    };
    std::vector<int> starts(num_experts + 1);
    for (int row = 0; row < num_rows; row++) starts[expert_of(row) + 1]++;
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (int expert = 0; expert < num_experts; expert++) {
      const int first = starts[expert], count = starts[expert + 1] - first;
      if (!count) continue;
      const int size = ceil_div(ceil_div(count, ceil_div(count, BATCH_ROWS)), TILE_ROWS) * TILE_ROWS;
      for (int done = 0; done < count; done += size)
        batches.push_back({expert, first + done, std::min(size, count - done)});
    }
    order.resize(num_rows);
    inputs.resize(num_rows);
    for (int row = 0; row < num_rows; row++) {
      const int place = starts[expert_of(row)]++;
      order[place] = row;
      inputs[place] = scratch + row / (num_rows / num_inputs) * input_bytes;
    }
  }

  Task locate(int task) const {
    const Batch batch = batches[task / num_panels];
    int panel = task % num_panels, matrix = 0;
    while (panel >= ceil_div(heights[matrix], PANEL)) panel -= ceil_div(heights[matrix++], PANEL);
    const int64_t column = panel * PANEL, height = heights[matrix];
    const int num_outputs = std::min<int64_t>(height - column, PANEL);
    return {batch, matrix, column, batch.expert * height + column, num_outputs};
  }

  void run_task(const Task& task, const Task& upcoming) const {
    Floats products[BATCH_ROWS][2], ups[BATCH_ROWS][2];
    Task up = task;
    up.matrix = 1;
    multiply(task, activation ? up : upcoming, products);
    if (activation) multiply(up, upcoming, ups);
    for (int row = 0; row < task.batch.count; row++) {
      const int64_t first = order[task.batch.first + row] * heights[task.matrix] + task.column;
      for (int half = 0; half * LANES < task.num_outputs; half++) {
        Floats y = products[row][half];
        if (activation) y = activate(activation, y, ups[row][half]);
        const int offset = half * LANES;
        store(outputs[task.matrix], output_type, first + offset, y, task.num_outputs - offset);
      }
    }
  }

  // Computes one panel's products with a batch, and meanwhile prefetches the panel of `upcoming`.
  void multiply(const Task& task, const Task& upcoming, Floats (*products)[2]) const {
    const Matrix &matrix = matrices[task.matrix], &next = matrices[upcoming.matrix];
    const auto rows_of = [&](const char* array, int64_t stride) {
      return Rows{array + task.matrix_row * stride, stride, task.num_outputs};
    };
    const auto ahead_in = [&](const char* array, int64_t stride) {
      return Prefetcher(array + upcoming.matrix_row * stride, upcoming.num_outputs * stride);
    };
    const int count = task.batch.count;
    for (int half = 0; half < 2; half++) {
      const int offset = half * LANES;
      Floats bias = {};
      if (matrix.bias && offset < task.num_outputs)
        bias = load(matrix.bias, format.type, task.matrix_row + offset, task.num_outputs - offset);
      for (int row = 0; row < count; row++) products[row][half] = bias;
    }
    const Sums sums = {products[0], 2};
    const Rows weights = rows_of(matrix.weight, row_bytes);
    Prefetcher ahead = ahead_in(next.weight, row_bytes);
    const char* const* rows = &inputs[task.batch.first];
    if (!format.bits) {
      Floats panel[FLOAT_CHUNK][2];
      for (int start = 0; start < width; start += FLOAT_CHUNK) {
        const int length = std::min<int64_t>(width - start, FLOAT_CHUNK);
        unpack_floats(weights, format.type, start, length, ahead, panel);
        multiply_floats(panel, rows, count, start, length, sums);
      }
      return;
    }
    Words codes[CODE_CHUNK / 4][2];
    Groups groups;
    Prefetcher scales_ahead = ahead_in(next.scales, group_bytes);
    Prefetcher biases_ahead = ahead_in(next.biases, group_bytes);
    const auto multiply_chunk = format.has_signed_codes() ? multiply_codes<!TAKES_UNSIGNED_BYTES>
                                                          : multiply_codes<false>;
    for (int start = 0; start < width; start += CODE_CHUNK) {
      if (start % SPAN == 0)
        groups.unpack(rows_of(matrix.scales, group_bytes), rows_of(matrix.biases, group_bytes),
                      format, start / format.group_size,
                      std::min<int64_t>(width - start, SPAN) / format.group_size, scales_ahead,
                      biases_ahead);
      const int length = std::min<int64_t>(width - start, CODE_CHUNK);
      unpack_codes(weights, format, start, length, ahead, codes);
      multiply_chunk(codes, groups, format, rows, count, width, start, length, sums, ahead);
    }
  }

  char* scratch;
  const char* x;
  const uint32_t* experts;
  const Matrix* matrices;
  void* const* outputs;
  int64_t row_bytes, group_bytes = 0;  // of one matrix row's weights, and of its scales
  int num_panels = 0;
  std::vector<Batch> batches;
  std::vector<int> order;            // the output rows, sorted by expert
  std::vector<const char*> inputs;  // the input row of each entry of `order`
};

extern "C" void matmul(const MatmulArrays& arrays, const MatmulSizes& sizes) {
  Matmul(arrays, sizes).run();
}
