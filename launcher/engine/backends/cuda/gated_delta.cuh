// What a gated delta layer does before and after its scan, in one pass each. A thread takes eight
// channels, so a warp takes one head or several.

// Apply the causal convolution and SiLU, and write q, k and v apart. Each head of q and k is
// L2-normalized, and q also divided by sqrt(DK). A thread takes SPAN tokens. As in `convolve`, only
// the first span's threads read and write the slot's history, which is at `offset`.
template <bool BF16, int KEY_CHANNELS, int VALUE_CHANNELS, int DK, int TAPS, int SPAN>
__device__ __forceinline__ void convolve_heads(
    const uint4* x, const uint4* weight, uint4* q, uint4* k, uint4* v, const Row* rows, long long offset, float eps) {
  constexpr int KEYS = KEY_CHANNELS / 8, PIECES = 2 * KEYS + VALUE_CHANNELS / 8, AHEAD = 4;
  const Row row = rows[blockIdx.z];
  const int index = blockIdx.x * blockDim.x + threadIdx.x, begin = blockIdx.y * SPAN, count = row.count;
  if (begin >= count) return;
  const int column = min(index, PIECES - 1), width = column < 2 * KEYS ? KEYS : PIECES - 2 * KEYS;
  uint4* out = (column < KEYS ? q + column : column < 2 * KEYS ? k + column - KEYS : v + column - 2 * KEYS) + row.first * width;
  uint4* history = (uint4*)(row.blocks[0] + offset) + (TAPS - 1) * PIECES + column;
  x += row.first * PIECES + column;
  auto input = [&](long long token) { return (token < 0 ? history : x)[token * PIECES]; };
  uint4 taps[TAPS], window[TAPS - 1 + AHEAD];
#pragma unroll
  for (int i = 0; i < TAPS; i++) taps[i] = weight[column * TAPS + i];
#pragma unroll
  for (int i = 0; i < TAPS - 1; i++) window[i] = input(begin + i + 1 - TAPS);
  if (!begin && index < PIECES) {
#pragma unroll
    for (int i = 1 - TAPS; i < 0; i++) history[i * PIECES] = input(count + i);
  }
  for (int first = begin; first < min(begin + SPAN, count); first += AHEAD) {
#pragma unroll
    for (int a = 0; a < AHEAD; a++) window[TAPS - 1 + a] = x[(long long)min(first + a, count - 1) * PIECES];
#pragma unroll
    for (int a = 0; a < AHEAD; a++) {
      float activated[8], squares = 0;
#pragma unroll
      for (int c = 0; c < 8; c++) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < TAPS; i++) sum += number_at<BF16>(taps[(c * TAPS + i) / 8], (c * TAPS + i) % 8) * number_at<BF16>(window[a + i], c);
        activated[c] = swish(sum, 1);
        squares += activated[c] * activated[c];
      }
      squares = lanes_sum<DK / 8>(squares) + eps;
      const float scale = column < 2 * KEYS ? rsqrtf(column < KEYS ? squares * DK : squares) : 1;
      if (index < PIECES && first + a < count)
        out[(long long)(first + a) * width] = piece_of<BF16>([&](int c) { return activated[c] * scale; });
    }
#pragma unroll
    for (int i = 0; i < TAPS - 1; i++) window[i] = window[AHEAD + i];
  }
}

// Apply RMSNorm to each head of `x`, and multiply by weight * silu(gate).
template <bool BF16, int WIDTH>
__device__ __forceinline__ void normalize_heads(const uint4* x, const uint4* weight, const uint4* gate, uint4* out, int heads, float eps) {
  constexpr int LANES = WIDTH / 8;
  const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const bool exists = index / LANES < heads;
  const uint4 inputs = x[exists * index], gates = gate[exists * index], weights = weight[index % LANES];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) squares += number_at<BF16>(inputs, i) * number_at<BF16>(inputs, i);
  const float scale = rsqrtf(lanes_sum<LANES>(squares) / WIDTH + eps);
  auto result = [&](int i) { return number_at<BF16>(inputs, i) * scale * number_at<BF16>(weights, i) * swish(number_at<BF16>(gates, i), 1); };
  if (exists) out[index] = piece_of<BF16>(result);
}
