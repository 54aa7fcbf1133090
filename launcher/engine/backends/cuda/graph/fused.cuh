// Macros and functions for the generated, fused kernels (see loop.py).
//
// A block of THREADS threads holds a row of W values, with SLOTS(W) registers in each thread. Slots
// past the row's end repeat its last element, so they are safe to load, and INSIDE keeps them out
// of reductions and stores.
#define SLOTS(W) ((W + THREADS - 1) / THREADS)
#define EACH(W) _Pragma("unroll") for (int e = 0; e < SLOTS(W); e++)
#define INSIDE(W) (W % THREADS == 0 || threadIdx.x + e * THREADS < W)
#define LANE(W) unsigned(INSIDE(W) ? threadIdx.x + e * THREADS : W - 1)
#define FUNCTION __device__ __forceinline__

template <bool BF16> FUNCTION float rounded(float x) { return to_float<BF16>(to_pair<BF16>(x, 0)); }

// As in MLX, maximum and minimum propagate NaN, and a remainder has the sign of the divisor.
template <typename T> FUNCTION T larger(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> FUNCTION T smaller(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> FUNCTION T truncated(T a, T b) { return b ? a % b : 0; }
FUNCTION float truncated(float a, float b) { return fmodf(a, b); }
template <typename T> FUNCTION T modulo(T a, T b) {
  const T rest = truncated(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <typename T> FUNCTION T floor_divide(T a, T b) { return b ? (a - modulo(a, b)) / b : 0; }
FUNCTION float floor_divide(float a, float b) { return floorf(a / b); }
FUNCTION float power(float x, float n) { return n == 2 ? x * x : n == 3 ? x * x * x : powf(x, n); }
template <typename T> FUNCTION T power(T x, T n) {
  T result = n >= 0;
  for (; n > 0; n /= 2, x *= x) result *= n % 2 ? x : 1;
  return result;
}
FUNCTION float log_add_exp(float a, float b) {
  return larger(a, b) + (a == b ? 0.69314718f : log1pf(expf(-fabsf(a - b))));
}
FUNCTION float rotate(float element, float partner, float angle) {
  float sine, cosine;
  sincosf(angle, &sine, &cosine);
  return element * cosine + partner * sine;
}

// Wrap a negative index, and clamp the result so that an index out of range cannot fault the
// device.
FUNCTION unsigned position(long long index, long long size) {
  return smaller(larger(index < 0 ? index + size : index, 0ll), size - 1);
}

template <int BITS> FUNCTION unsigned bit_field(unsigned low, unsigned high, unsigned element) {
  return ((unsigned long long)high << 32 | low) >> element * BITS % 32 & (1 << BITS) - 1;
}
// Decode FP4 and FP8: move the bits to their places in a float16, then correct the exponent's bias.
FUNCTION float from_e2m1(unsigned x) { return to_float<false>((x & 8) << 12 | (x & 7) << 9) * 16384; }
FUNCTION float from_e4m3(unsigned x) { return to_float<false>((x & 128) << 8 | (x & 127) << 7) * 256; }
FUNCTION float from_e8m0(unsigned x) { return __uint_as_float(x ? x << 23 : 1 << 22); }

// Reduce a value over the block with `join`. Every thread gets the result.
template <int THREADS, typename Join>
FUNCTION float across_block(float value, float neutral, float* warps, Join join) {
  for (int mask = 16; mask; mask /= 2) value = join(value, __shfl_xor_sync(~0u, value, mask));
  if (THREADS == 32) return value;
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x % 32 < THREADS / 32 ? warps[threadIdx.x % 32] : neutral;
  for (int mask = 16; mask; mask /= 2) value = join(value, __shfl_xor_sync(~0u, value, mask));
  return value;
}

// Sort by counting each key's rank. The ranks must be a permutation whatever the keys are, so a NaN
// counts as infinity.
template <typename T> FUNCTION T orderable(T key) { return key; }
FUNCTION float orderable(float key) { return key == key ? key : __uint_as_float(0x7f800000u); }
template <int W, typename T> FUNCTION unsigned rank(const T* keys, unsigned at) {
  const T key = keys[at];
  unsigned before = 0;
#pragma unroll 16
  for (unsigned i = 0; i < W; i++) before += (keys[i] < key) | (keys[i] == key & i < at);
  return before;
}

// Copy `count` bytes, 16 in each thread. The pointers may be unaligned, since a slice of an array
// may begin anywhere.
FUNCTION void copy_bytes(void* to, const void* from, unsigned count) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count / 16 && ((unsigned long long)to | (unsigned long long)from) % 16 == 0) {
    ((uint4*)to)[at] = ((const uint4*)from)[at];
  } else {
    for (unsigned i = at * 16; i < smaller(at * 16 + 16, count); i++) ((char*)to)[i] = ((const char*)from)[i];
  }
}
