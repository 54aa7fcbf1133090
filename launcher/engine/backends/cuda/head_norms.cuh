// Apply RMSNorm to each head, and multiply by `scale`. If `weight` and `gate` are given, also
// multiply by weight * silu(gate). A thread takes eight elements, so a warp takes one head or
// several.
template <bool BF16, int WIDTH>
__device__ __forceinline__ void normalize_heads(
    const uint4* x, const uint4* weight, const uint4* gate, uint4* out, int heads, float eps, float scale) {
  constexpr int LANES = WIDTH / 8;
  const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool exists = index / LANES < heads;
  auto number = [](const uint4& piece, int i) { return to_float<BF16>(((const pair*)&piece)[i / 2] >> i % 2 * 16); };
  const uint4 inputs = x[exists * index];
  const uint4 gates = gate ? gate[exists * index] : uint4{};
  const uint4 weights = gate ? weight[index % LANES] : uint4{};
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) squares += number(inputs, i) * number(inputs, i);
  scale *= rsqrtf(lanes_sum<LANES>(squares) / WIDTH + eps);
  auto result = [&](int i) {
    const float normalized = number(inputs, i) * scale;
    return gate ? normalized * number(weights, i) * __fdividef(number(gates, i), 1 + expf(-number(gates, i))) : normalized;
  };
  auto two = [&](int i) { return to_pair<BF16>(result(2 * i), result(2 * i + 1)); };
  if (exists) out[index] = {two(0), two(1), two(2), two(3)};
}
