// The per-sequence metadata that the attention and recurrent kernels read, and reductions over a
// warp.
//
// A forward pass's table has one Row for each sequence.
struct Row {
  long long first;  // the index of the sequence's first token in the pass (query_start_loc)
  long long count;  // the query length; 0 for padding, whose one token touches no block and gives zeros
  long long past;  // the number of tokens that are already cached
  char* const* blocks;  // the block table: the address of each KV page, or of the recurrent state's slot
};

__device__ __forceinline__ int at_least(int a, int b) { return a > b ? a : b; }

// Sum a value over each group of LANES consecutive lanes. Every lane of the group gets the result.
template <int LANES>
__device__ __forceinline__ float lanes_sum(float value) {
#pragma unroll
  for (int apart = 1; apart < LANES; apart *= 2) value += __shfl_xor_sync(~0u, value, apart);
  return value;
}

template <int LANES>
__device__ __forceinline__ float lanes_max(float value) {
#pragma unroll
  for (int apart = 1; apart < LANES; apart *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, apart));
  return value;
}

struct alignas(16) Floats { float at[4]; };
struct alignas(8) Two { float first, second; };
