// Replays a lazy graph on new inputs, as one MLX primitive.
//
// Building a decode step's graph in Python, and MLX's traversal of it, take longer than a small
// model's arithmetic. A tape is the graph's primitives in order. Replaying it asks each of them to
// queue its work, as MLX would, so it needs no rule for any primitive.
#pragma once

#include <unordered_map>
#include <vector>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

class Tape : public mx::Primitive {
 public:
  // Records the operations that lead from `inputs` to `outputs`. Other leaves are kept as constants.
  Tape(const std::vector<mx::array>& inputs, const std::vector<mx::array>& outputs)
      : Primitive(mx::default_stream(mx::Device::cpu)) {
    std::unordered_map<uintptr_t, int> numbers;  // of each array's value, by its id
    const auto number = [&](const mx::array& array) { numbers.emplace(array.id(), numbers.size()); };
    for (const mx::array& input : inputs) number(input);
    std::vector<std::pair<mx::array, size_t>> path;  // each array, and how many of its inputs are done
    for (const mx::array& output : outputs) {
      for (path.emplace_back(output, 0); !path.empty();) {
        const mx::array array = path.back().first;
        const size_t num_done = path.back().second++;
        if (numbers.count(array.id())) {
          path.pop_back();
        } else if (array.status() != mx::array::unscheduled) {
          steps.push_back({.constant = array});
          number(array);
        } else if (num_done < array.inputs().size()) {
          path.emplace_back(array.inputs()[num_done], 0);
        } else {
          if (!array.has_primitive() || array.primitive().stream() != stream())
            throw std::runtime_error("an operation is not on the CPU's default stream");
          Step step = {.primitive = array.primitive_ptr()};
          for (const mx::array& input : array.inputs()) step.inputs.push_back(numbers.at(input.id()));
          for (const mx::array& result : array.outputs()) {
            step.outputs.emplace_back(result.shape(), result.dtype());
            number(result);
          }
          steps.push_back(std::move(step));
        }
      }
      output_numbers.push_back(numbers.at(output.id()));
      shapes.push_back(output.shape());
      dtypes.push_back(output.dtype());
    }
    num_values = numbers.size();
  }

  const char* name() const override { return "Tape"; }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::logic_error("A tape cannot run on the GPU.");
  }

  // Every value stays alive until the whole step has run, as one of the encoder's temporaries.
  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    auto& encoder = mx::cpu::get_command_encoder(stream());
    std::vector<mx::array> values = inputs, step_inputs, step_outputs;
    values.reserve(num_values);
    for (const Step& step : steps) {
      if (step.constant) {
        values.push_back(*step.constant);
        continue;
      }
      step_inputs.clear();
      step_outputs.clear();
      for (const int number : step.inputs) step_inputs.push_back(values[number]);
      for (const auto& [shape, dtype] : step.outputs) {
        step_outputs.emplace_back(shape, dtype, step.primitive, std::vector<mx::array>{});
        values.push_back(step_outputs.back());
        encoder.add_temporary(step_outputs.back());
      }
      step.primitive->eval_cpu(step_inputs, step_outputs);
    }
    for (size_t i = 0; i < outputs.size(); i++)
      outputs[i].copy_shared_buffer(values[output_numbers[i]]);
    // MLX may drop this primitive, and with it the constants, before the queued work has run.
    encoder.add_temporaries(std::move(values));
  }

  std::vector<mx::Shape> shapes;  // of the outputs
  std::vector<mx::Dtype> dtypes;

 private:
  // Either a constant, or an operation on earlier values. Values are numbered as they arise.
  struct Step {
    std::optional<mx::array> constant;
    std::shared_ptr<mx::Primitive> primitive;
    std::vector<int> inputs;
    std::vector<std::pair<mx::Shape, mx::Dtype>> outputs;
  };

  std::vector<Step> steps;
  std::vector<int> output_numbers;
  size_t num_values;
};
