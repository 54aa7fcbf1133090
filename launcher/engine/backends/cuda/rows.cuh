// A pass's table has one Row for each sequence.
struct Row {
  long long first;  // its first token in this pass
  long long count;  // 0 in a row of padding, whose one token touches no block and gives zeros
  long long past;  // the tokens before them
  char* const* blocks;  // the address of each of its pages, or of its slot
};

__device__ __forceinline__ int at_least(int a, int b) { return a > b ? a : b; }

// Over each LANES neighbours of a warp.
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
