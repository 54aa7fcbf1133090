// Helpers for kernels that stream through activations, eight 16-bit numbers to a thread.
template <bool BF16>
__device__ __forceinline__ float number_at(const uint4& piece, int i) {
  return to_float<BF16>(((const pair*)&piece)[i / 2] >> i % 2 * 16);
}

// Return the piece whose number i is `result(i)`.
template <bool BF16, typename Result>
__device__ __forceinline__ uint4 piece_of(Result result) {
  auto two = [&](int i) { return to_pair<BF16>(result(2 * i), result(2 * i + 1)); };
  return {two(0), two(1), two(2), two(3)};
}

__device__ __forceinline__ float swish(float x, float steepness) {
  return __fdividef(x, 1 + quick_exp2(-1.44269504f * steepness * x));
}
