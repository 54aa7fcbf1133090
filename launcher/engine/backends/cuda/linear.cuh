// x * W^T for a few rows of x, reading W once. A block takes TILES x 16 outputs for COLS x 8 rows,
// and its warps split the inputs. A dot product may run in any order, so each lane takes the 32
// inputs that it can load widest, and nothing passes through shared memory on the way in.
struct Tile {
  const void *weight, *scales, *zeros;
  int first, outputs;
};

template <bool BF16, int BITS>
__device__ __forceinline__ void expand(const uint4* raw, int piece, pair scale, pair zero, pair* out) {
  const pair* words = (const pair*)raw + piece * (BITS / 4);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    if (BITS == 16) {
      out[i] = words[i];
    } else if (BITS == 8) {
      pair two = words[i / 2] >> (i % 2 * 16);
      out[i] = fma_pair<BF16>(to_pair<BF16>(two & 255, two >> 8 & 255), scale, zero);
    } else {  // Nibbles i and i + 4, put into the mantissa of a constant that is then subtracted.
      pair base = BF16 ? 0x43004300 : 0x64006400, one = BF16 ? 0x3f803f80 : 0x3c003c00;
      pair code = fma_pair<BF16>((words[0] >> 4 * i & 0x000f000f) | base, one, base | 0x80008000);
      out[i] = fma_pair<BF16>(code, scale, zero);
    }
  }
}

// Calls store(row, output within a tile, the sum for each tile).
template <bool BF16, int BITS, int GROUP, int K, int TILES, int COLS, int WARPS, typename Store>
__device__ __forceinline__ void product(const void* x, int rows, const Tile* tiles, Store store) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  constexpr int STRIDE = BITS == 16 ? 32 : 8, UNROLL = BITS * TILES > 8 || COLS > 1 ? 2 : 4;
  float sums[TILES][COLS][4] = {};
#pragma unroll UNROLL
  for (int pass = 0; pass < (K + WARPS * 128 - 1) / (WARPS * 128); pass++) {
    const int start = (pass * WARPS + warp) * 128 + t * (BITS == 16 ? 8 : 32);
    uint4 raw[TILES][2][BITS / 4];
    pair scale[TILES][2], zero[TILES][2];
#pragma unroll
    for (int i = 0; i < TILES * 2; i++) {
      const Tile& tile = tiles[i / 2];
      const long long row = min(tile.first + i % 2 * 8 + g, tile.outputs - 1) * (long long)K;
#pragma unroll
      for (int j = 0; j < BITS / 4; j++) {
        const int k = start + j * (BITS == 8 ? 16 : 32);
        raw[i / 2][i % 2][j] = __ldg((const uint4*)tile.weight + (row + (k < K ? k : 0)) / (128 / BITS));
      }
      if (BITS < 16) {
        const long long group = (row + (start < K ? start : 0)) / GROUP;
        scale[i / 2][i % 2] = __ldg((const half_bits*)tile.scales + group) * 0x10001u;
        zero[i / 2][i % 2] = __ldg((const half_bits*)tile.zeros + group) * 0x10001u;
      }
    }
#pragma unroll
    for (int piece = 0; piece < 4; piece++) {
      const int k = start + piece * STRIDE;
      pair a[TILES][2][4];
#pragma unroll
      for (int i = 0; i < TILES * 2; i++)
        expand<BF16, BITS>(raw[i / 2][i % 2], piece, scale[i / 2][i % 2], zero[i / 2][i % 2], a[i / 2][i % 2]);
#pragma unroll
      for (int c = 0; c < COLS; c++) {
        uint4 b = {0, 0, 0, 0};
        if (c * 8 + g < rows && k < K) b = __ldg((const uint4*)x + ((c * 8 + g) * K + k) / 8);
        if (BITS == 4)
          b = {__byte_perm(b.x, b.z, 0x5410), __byte_perm(b.x, b.z, 0x7632),
               __byte_perm(b.y, b.w, 0x5410), __byte_perm(b.y, b.w, 0x7632)};
#pragma unroll
        for (int r = 0; r < TILES; r++) {
          mma<BF16>(sums[r][c], a[r][0][0], a[r][1][0], a[r][0][1], a[r][1][1], b.x, b.y);
          mma<BF16>(sums[r][c], a[r][0][2], a[r][1][2], a[r][0][3], a[r][1][3], b.z, b.w);
        }
      }
    }
  }
  __shared__ float partial[WARPS][TILES][COLS * 128];
#pragma unroll
  for (int i = 0; i < TILES * COLS * 4; i++) {
    const int r = i / (COLS * 4), c = i / 4 % COLS, e = i % 4;
    partial[warp][r][(c * 8 + 2 * t + e % 2) * 16 + e / 2 * 8 + g] = sums[r][c][e];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < min(rows, COLS * 8) * 16; i += WARPS * 32) {
    float totals[TILES] = {};
#pragma unroll
    for (int j = 0; j < TILES * WARPS; j++) totals[j / WARPS] += partial[j % WARPS][j / WARPS][i];
    store(i / 16, i % 16, totals);
  }
}
