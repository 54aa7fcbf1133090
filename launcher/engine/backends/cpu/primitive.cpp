// The MLX primitive through which a kernel enters the lazy graph. `Kernel` in kernel.py calls it.
#include <cstring>
#include <vector>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"
#include "tape.h"

namespace mx = mlx::core;

// From Python's stable ABI. Declaring them here spares users Python's headers.
extern "C" {
void* PyTuple_GetItem(void* tuple, long index);
long PyTuple_Size(void* tuple);
void PyErr_SetString(void* type, const char* message);
extern void* PyExc_RuntimeError;
extern char _Py_NoneStruct;
}

namespace {

// The start of a call, as `Kernel` packs it. Each output's dtype, number of axes and shape
// follow, and then the kernel's scalars.
struct Header {
  void (*function)(void* const* pointers, const int64_t* scalars);
  int64_t scratch_bytes, num_outputs, num_scalars;
};

constexpr mx::Dtype DTYPES[] = {mx::float32, mx::bfloat16, mx::float16, mx::uint32};

// Returns the array inside an `mx.array`. nanobind stores its offset after the object's header.
// `kernel.py` checks this before the first call.
mx::array& array_in(void* object) {
  const int32_t offset = *(int32_t*)((char*)object + 2 * sizeof(void*));
  return *(mx::array*)((char*)object + offset);
}

// Copies an array with any strides into consecutive rows.
struct Compaction {
  const char* source;
  char* target;
  mx::Shape shape;
  mx::Strides strides;
  size_t item_bytes;

  void run() {
    size_t num_axes = shape.size();
    int64_t run_items = 1;  // the trailing axes that are already consecutive
    while (num_axes && (strides[num_axes - 1] == run_items || shape[num_axes - 1] == 1))
      run_items *= shape[--num_axes];
    copy(source, 0, num_axes, run_items * item_bytes);
  }

  void copy(const char* from, size_t axis, size_t num_axes, size_t run_bytes) {
    if (axis == num_axes) {
      target = (char*)mempcpy(target, from, run_bytes);
      return;
    }
    for (int64_t i = 0; i < shape[axis]; i++)
      copy(from + i * strides[axis] * (int64_t)item_bytes, axis + 1, num_axes, run_bytes);
  }
};

class CpuKernel : public mx::Primitive {
 public:
  CpuKernel(Header header, const int64_t* scalars, std::vector<bool> is_given)
      : Primitive(mx::default_stream(mx::Device::cpu)),
        header(header),
        scalars(scalars, scalars + header.num_scalars),
        is_given(std::move(is_given)) {}

  const char* name() const override { return "CpuKernel"; }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::logic_error("A CPU kernel cannot run on the GPU.");
  }

  // Allocates the outputs, and queues the kernel on the stream's thread. MLX keeps the inputs alive.
  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    std::vector<std::shared_ptr<mx::allocator::Data>> buffers;
    const auto allocate = [&](size_t num_bytes) {
      buffers.push_back(std::make_shared<mx::allocator::Data>(mx::allocator::malloc(num_bytes)));
      void* address = buffers.back()->buffer().raw_ptr();
      if (!address) throw std::bad_alloc();
      return (char*)address;
    };
    std::vector<void*> pointers;
    pointers.reserve(1 + is_given.size() + outputs.size());
    pointers.push_back(header.scratch_bytes ? allocate(header.scratch_bytes) : nullptr);
    std::vector<Compaction> compactions;
    auto input = inputs.begin();
    for (const bool given : is_given) {
      const char* address = given && input->size() ? input->data<char>() : nullptr;
      if (address && !input->flags().row_contiguous) {
        compactions.push_back(
            {address, allocate(input->nbytes()), input->shape(), input->strides(), input->itemsize()});
        address = compactions.back().target;
      }
      pointers.push_back((void*)address);
      input += given;
    }
    for (mx::array& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      if (!output.buffer().ptr()) throw std::bad_alloc();
      pointers.push_back(output.data<char>());
      buffers.push_back(output.data_shared_ptr());  // it may be dropped before the kernel has run
    }
    mx::scheduler::enqueue(
        stream(),
        [function = header.function, scalars = scalars, pointers = std::move(pointers),
         compactions = std::move(compactions), buffers = std::move(buffers)]() mutable {
          for (Compaction& compaction : compactions) compaction.run();
          function(pointers.data(), scalars.data());
        });
  }

 private:
  Header header;
  std::vector<int64_t> scalars;
  std::vector<bool> is_given;  // for each input of the kernel; the others are null
};

// Returns the arrays in a tuple.
std::vector<mx::array> arrays_in(void* tuple) {
  std::vector<mx::array> arrays;
  for (long i = 0; i < PyTuple_Size(tuple); i++) arrays.push_back(array_in(PyTuple_GetItem(tuple, i)));
  return arrays;
}

}  // namespace

// Adds a call to the graph. `arrays` is a tuple of the inputs, each an `mx.array` or None, and then
// one `mx.array` for each output, which is overwritten.
extern "C" void add_to_graph(const int64_t* call, void* arrays) try {
  Header header;
  std::memcpy(&header, call, sizeof header);
  call += sizeof header / sizeof *call;
  std::vector<mx::Shape> shapes;
  std::vector<mx::Dtype> dtypes;
  for (int i = 0; i < header.num_outputs; i++, call += 2 + call[1]) {
    dtypes.push_back(DTYPES[call[0]]);
    shapes.emplace_back(call + 2, call + 2 + call[1]);
  }
  const long num_inputs = PyTuple_Size(arrays) - header.num_outputs;
  std::vector<mx::array> inputs;
  inputs.reserve(num_inputs);
  std::vector<bool> is_given(num_inputs);
  for (long i = 0; i < num_inputs; i++) {
    void* object = PyTuple_GetItem(arrays, i);
    is_given[i] = object != &_Py_NoneStruct;
    if (is_given[i]) inputs.push_back(array_in(object));
  }
  const auto primitive = std::make_shared<CpuKernel>(header, call, std::move(is_given));
  const auto outputs = mx::array::make_arrays(std::move(shapes), dtypes, primitive, inputs);
  for (int i = 0; i < header.num_outputs; i++)
    array_in(PyTuple_GetItem(arrays, num_inputs + i)) = outputs[i];
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
}

// Overwrites an `mx.array` with one of its shape and dtype that has no values.
extern "C" void make_placeholder(void* object) {
  mx::array& array = array_in(object);
  array = mx::array(array.shape(), array.dtype(), nullptr, {});
}

// Overwrites `holder`, an `mx.array`, with one that only owns the tape of a graph.
extern "C" void record_tape(void* holder, void* inputs, void* outputs) try {
  const auto tape = std::make_shared<Tape>(arrays_in(inputs), arrays_in(outputs));
  array_in(holder) = mx::array({}, mx::uint32, tape, {});
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
}

// Adds a replay of the holder's tape to the graph, and overwrites each of `outputs` with its result.
extern "C" void replay_tape(void* holder, void* inputs, void* outputs) try {
  const auto tape = std::static_pointer_cast<Tape>(array_in(holder).primitive_ptr());
  const auto results = mx::array::make_arrays(tape->shapes, tape->dtypes, tape, arrays_in(inputs));
  for (size_t i = 0; i < results.size(); i++) array_in(PyTuple_GetItem(outputs, i)) = results[i];
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
}
