// Causal attention over paged KV, for rows of any length and with no padding.
//
// A page holds 256 tokens of every layer, as [layer][head][8 tiles][keys, values]. A tile's 32 keys
// and values are stored in the order in which the lanes of a warp feed them to `mma`, so each load
// is 512 contiguous bytes. `table` has four numbers for each row: its first token in this pass, its
// count, the tokens before them, and where in `table` the addresses of its pages begin.
template <int HEADS, int D>
__device__ __forceinline__ half_bits* kv_tile(const long long* pages, int layer, int head, int tile) {
  return (half_bits*)pages[tile / 8] + ((long long)(layer * HEADS + head) * 8 + tile % 8) * (64 * D);
}

template <int HEADS, int D>
__device__ __forceinline__ void append(
    const void* keys, const void* values, const long long* table, int layer, int index) {
  const long long* row = table + 4 * blockIdx.z;
  if (index >= row[1]) return;
  const int position = row[2] + index, slot = position % 32;
  half_bits* tile = kv_tile<HEADS, D>(table + row[3], layer, blockIdx.y, position / 32);
  for (int d = threadIdx.x; d < D; d += blockDim.x) {
    const long long from = ((row[0] + index) * HEADS + blockIdx.y) * D + d;
    const int key_lane = (slot / 8 * 2 + slot % 2) * 4 + d % 32 / 8;
    tile[((slot % 8 / 2 * (D / 32) + d / 32) * 32 + key_lane) * 8 + d % 8] = ((const half_bits*)keys)[from];
    tile[32 * D + (d * 4 + slot / 8) * 8 + slot % 8] = ((const half_bits*)values)[from];
  }
}

// A warp takes 16 queries: pairs of a token and one of the GROUP heads that share a KV head.
// When decoding there are few queries, so the warps share them and SPLIT the keys.
template <bool BF16, int HEADS, int GROUP, int D, int WARPS, bool SPLIT>
__device__ __forceinline__ void attend(
    const void* queries, void* out, const long long* table, int layer, float scale) {
  const long long* row = table + 4 * blockIdx.z;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int count = row[1] * GROUP, past = row[2], block = gridDim.x - 1 - blockIdx.x;
  const int first = (SPLIT ? block : block * WARPS + warp) * 16;
  if (first >= count) return;
  long long at[2];
  int last[2];
  uint4 q[2][D / 32];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const int query = min(first + h * 8 + g, count - 1);
    at[h] = (((row[0] + query / GROUP) * HEADS + blockIdx.y) * GROUP + query % GROUP) * D;
    last[h] = past + query / GROUP;
#pragma unroll
    for (int p = 0; p < D / 32; p++) q[h][p] = ((const uint4*)queries)[at[h] / 8 + p * 4 + t];
  }
  float sums[D / 8][4] = {}, peak[2] = {-1e30f, -1e30f}, mass[2] = {0, 0};
  const int tiles = (past + min(first + 15, count - 1) / GROUP) / 32 + 1;
  for (int n = SPLIT ? warp : 0; n < tiles; n += SPLIT ? WARPS : 1) {
    const uint4* tile = (const uint4*)kv_tile<HEADS, D>(table + row[3], layer, blockIdx.y, n) + lane;
    float s[4][4] = {};
#pragma unroll
    for (int i = 0; i < D / 8; i++) {
      const int j = i % 4, p = i / 4;
      const uint4 k = tile[(j * (D / 32) + p) * 32];
      mma<BF16>(s[j], q[0][p].x, q[1][p].x, q[0][p].y, q[1][p].y, k.x, k.y);
      mma<BF16>(s[j], q[0][p].z, q[1][p].z, q[0][p].w, q[1][p].w, k.z, k.w);
    }
    pair weights[2][4];
    float shrink[2];
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float score[8], top = peak[h];
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const bool seen = n * 32 + t * 8 + i <= last[h];
        score[i] = seen ? s[i / 2][h * 2 + i % 2] * (scale * 1.44269504f) : -2e30f;
        top = fmaxf(top, score[i]);
      }
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      shrink[h] = exp2f(peak[h] - top);
      peak[h] = top;
      mass[h] *= shrink[h];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float a = exp2f(score[2 * j] - top), b = exp2f(score[2 * j + 1] - top);
        mass[h] += a + b;
        weights[h][j] = to_pair<BF16>(a, b);
      }
    }
#pragma unroll
    for (int i = 0; i < D / 8; i++) {
      const uint4 v = tile[(D / 8 + i) * 32];
#pragma unroll
      for (int e = 0; e < 4; e++) sums[i][e] *= shrink[e / 2];
      mma<BF16>(sums[i], weights[0][0], weights[1][0], weights[0][1], weights[1][1], v.x, v.y);
      mma<BF16>(sums[i], weights[0][2], weights[1][2], weights[0][3], weights[1][3], v.z, v.w);
    }
  }
  if (SPLIT) {  // Fold the warps into the first, in a fixed order so that the result repeats.
    __shared__ float passed[D / 2 + 4][32];
    for (int w = min(tiles, WARPS) - 1; w > 0; w--) {
      if (warp == w) {
#pragma unroll
        for (int i = 0; i < D / 2; i++) passed[i][lane] = sums[i / 4][i % 4];
#pragma unroll
        for (int h = 0; h < 2; h++) passed[D / 2 + h][lane] = peak[h], passed[D / 2 + 2 + h][lane] = mass[h];
      }
      __syncthreads();
      if (warp == w - 1) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
          const float top = fmaxf(peak[h], passed[D / 2 + h][lane]);
          const float own = exp2f(peak[h] - top), other = exp2f(passed[D / 2 + h][lane] - top);
          peak[h] = top;
          mass[h] = mass[h] * own + passed[D / 2 + 2 + h][lane] * other;
#pragma unroll
          for (int i = 0; i < D / 4; i++) {
            float& sum = sums[i / 2][h * 2 + i % 2];
            sum = sum * own + passed[i / 2 * 4 + h * 2 + i % 2][lane] * other;
          }
        }
      }
    }
    if (warp) return;
  }
#pragma unroll
  for (int h = 0; h < 2; h++) {
    mass[h] += __shfl_xor_sync(~0u, mass[h], 1);
    mass[h] += __shfl_xor_sync(~0u, mass[h], 2);
    const float share = 1 / mass[h];
#pragma unroll
    for (int i = 0; i < D / 8; i++)
      if (first + h * 8 + g < count)
        ((pair*)out)[at[h] / 2 + i * 4 + t] = to_pair<BF16>(sums[i][h * 2] * share, sums[i][h * 2 + 1] * share);
  }
}
