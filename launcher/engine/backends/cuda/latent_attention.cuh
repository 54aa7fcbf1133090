// Multi-head latent attention (MLA) over pages, with the up-projections absorbed: every head attends
// to the same latent vectors, which are both the keys and the values. So a tile of tokens is copied
// to shared memory once, and read from there both ways. attention.cuh has the split-K scheme and
// its `merge`.
//
// A page holds 256 tokens of every layer, as [layer][token]. A token is its latent vector, followed
// by its rotary key.
template <bool BF16_, int LATENT_, int ROPE_>
struct LatentPages {
  static constexpr bool BF16 = BF16_;
  static constexpr int LATENT = LATENT_, ROPE = ROPE_;
  static constexpr int PIECES = (LATENT + ROPE) / 8;  // of 16 bytes, in a token
  // In shared memory a token is padded to an odd number of pieces, against bank conflicts.
  static constexpr int PITCH = 16 * (PIECES + 1), STAGE = 32 * PITCH;

  static __device__ __forceinline__ uint4* token(const Row& row, int layer, int position) {
    return (uint4*)row.blocks[position / 256] + (layer * 256ll + position % 256) * PIECES;
  }

  // Write the new tokens to the cache. A block stores one token, and a thread one piece.
  static __device__ __forceinline__ void append(const uint4* latent, const uint4* rope, const Row* rows, int layer) {
    start_next_kernel();
    const Row row = rows[blockIdx.z];
    const long long index = row.first + blockIdx.x;
    const int piece = threadIdx.x;
    uint4* to = blockIdx.x < row.count && piece < PIECES ? token(row, layer, row.past + blockIdx.x) : nullptr;
    wait_for_inputs();
    if (to) to[piece] = piece < LATENT / 8 ? latent[index * (LATENT / 8) + piece] : rope[index * (ROPE / 8) + piece - LATENT / 8];
  }

  // Start copying tile n, of 32 tokens, to shared memory.
  template <int THREADS>
  static __device__ __forceinline__ void fetch(Shared stage, const Row& row, int layer, int n) {
    constexpr int LANES = THREADS / 32;  // for each token
    const int piece = threadIdx.x % LANES;
    const uint4* from = token(row, layer, n * 32 + threadIdx.x / LANES) + piece;
    const Shared to = stage + threadIdx.x / LANES * PITCH + piece * 16;
#pragma unroll
    for (int i = 0; i < PIECES; i += LANES)
      if (i + LANES <= PIECES || i + piece < PIECES) begin_copy<16>(to + i * 16, from + i, 16);
  }
};

// Load a lane's part of the left operand of `mma`: 16 dimensions of the queries in rows g and g + 8.
__device__ __forceinline__ uint4 load_queries(const pair* upper, const pair* lower, int step) {
  const int at = step * 8 + threadIdx.x % 4;
  return {upper[at], lower[at], upper[at + 4], lower[at + 4]};
}

// Add the products of 16 queries with a tile's 32 keys, over the 16 dimensions that begin at `keys`.
template <typename KV>
__device__ __forceinline__ void add_scores(float (&scores)[4][4], uint4 q, Shared keys) {
#pragma unroll
  for (int j = 0; j < 4; j += 2) {
    const uint4 k = load_matrices<false>(keys + j * 8 * KV::PITCH);
    mma<KV::BF16>(scores[j], q.x, q.y, q.z, q.w, k.x, k.y);
    mma<KV::BF16>(scores[j + 1], q.x, q.y, q.z, q.w, k.z, k.w);
  }
}

// Compute attention for a block's 16 x GROUPS queries, over every `splits`-th tile. A query is one
// token and one of HEADS heads. A group's result is too wide for one warp's registers, so PARTS
// warps divide its dimensions, and add up their partial scores through shared memory.
template <typename KV, int HEADS, int GROUPS, int PARTS, int SHARED_BYTES>
__device__ __forceinline__ void attend_latent(
    const pair* queries, const pair* rope_queries, void* out, float* stats, const Row* rows, int layer, float scale) {
  constexpr int WIDTH = KV::LATENT / PARTS, STEPS = WIDTH / 16, ROPE_STEPS = (KV::ROPE / 16 + PARTS - 1) / PARTS;
  constexpr int THREADS = 32 * GROUPS * PARTS;
  constexpr bool BF16 = KV::BF16;
  static_assert(2 * KV::STAGE + THREADS * 64 <= SHARED_BYTES, "two stages and the scores must fit");
  const Row row = rows[blockIdx.z];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, part = warp % PARTS;
  const int split = blockIdx.y, splits = gridDim.y, count = at_least(row.count, 1) * HEADS, past = row.past;
  // The last queries have the most keys, so their blocks come first.
  const int block_first = (gridDim.x - 1 - blockIdx.x) * 16 * GROUPS, first = block_first + warp / PARTS * 16;
  const int end = row.count ? (past + min(block_first + 16 * GROUPS - 1, count - 1) / HEADS) / 32 + 1 : 0;
  const bool idle = split >= end, spare = block_first >= count;
  if (!idle && !spare && !threadIdx.x) prefetch(KV::token(row, layer, split * 32), 32 * KV::PIECES * 16);
  wait_for_inputs();
  if (spare) return;
  const Shared stages = shared_address();
  if (!idle) KV::template fetch<THREADS>(stages, row, layer, split);
  end_group();

  // The lane's two queries, within the sequence and within the pass.
  auto query = [=](int h) { return min(first + h * 8 + g, count - 1); };
  auto at = [&](int h) { return rows[blockIdx.z].first * HEADS + query(h); };  // loaded again, to spare registers
  uint4 q[STEPS] = {}, rope_q[ROPE_STEPS] = {};
  if (!idle) {
#pragma unroll
    for (int p = 0; p < STEPS; p++)
      q[p] = load_queries(queries + at(0) * (KV::LATENT / 2), queries + at(1) * (KV::LATENT / 2), part * STEPS + p);
#pragma unroll
    for (int p = 0; p < ROPE_STEPS; p++)
      if (p * PARTS + part < KV::ROPE / 16)
        rope_q[p] = load_queries(rope_queries + at(0) * (KV::ROPE / 2), rope_queries + at(1) * (KV::ROPE / 2), p * PARTS + part);
  }

  float sums[WIDTH / 8][4] = {}, peak[2] = {-1e30f, -1e30f}, mass[2] = {};
  Floats* const group_scores = (Floats*)(shared_memory() + 2 * KV::STAGE) + (warp - part) * 128 + lane;
  for (int n = split, stage = 0; n < end; n += splits, stage ^= 1) {
    wait_for_groups<0>();
    __syncthreads();
    if (n + splits < end) KV::template fetch<THREADS>(stages + (stage ^ 1) * KV::STAGE, row, layer, n + splits);
    end_group();
    const Shared tile = stages + stage * KV::STAGE;
    const Shared keys = tile + (lane / 16 * 8 + lane % 8) * KV::PITCH + lane / 8 % 2 * 16;
    const bool has_queries = first < count;

    // Score e of s[j] is that of query 8(e / 2) + g and key 8j + 2t + e % 2.
    float s[4][4] = {};
    if (has_queries) {
#pragma unroll
      for (int p = 0; p < STEPS; p++) add_scores<KV>(s, q[p], keys + (part * STEPS + p) * 32);
#pragma unroll
      for (int i = 0; i < 16; i++) s[i / 4][i % 4] *= scale;
#pragma unroll
      for (int p = 0; p < ROPE_STEPS; p++)
        if (p * PARTS + part < KV::ROPE / 16) add_scores<KV>(s, rope_q[p], keys + 2 * KV::LATENT + (p * PARTS + part) * 32);
#pragma unroll
      for (int j = 0; j < 4; j++) group_scores[part * 128 + j * 32] = {s[j][0], s[j][1], s[j][2], s[j][3]};
    }
    __syncthreads();
    if (!has_queries) continue;
    // Every warp of the group adds in the same order, so that all get the same softmax.
#pragma unroll
    for (int i = 0; i < 4 * PARTS; i++) {
      const Floats four = group_scores[i * 32];
#pragma unroll
      for (int e = 0; e < 4; e++) s[i % 4][e] = i < 4 ? four.at[e] : s[i % 4][e] + four.at[e];
    }
    if (n * 32 + 31 > past + first / HEADS) {
#pragma unroll
      for (int i = 0; i < 16; i++)
        if (n * 32 + i / 4 * 8 + 2 * t + i % 2 > past + query(i % 4 / 2) / HEADS) s[i / 4][i % 4] = -2e38f;
    }

    pair weights[2][4];
    float shrink[2];
    bool rose = false;
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float top = -2e38f;
#pragma unroll
      for (int i = 0; i < 8; i++) top = fmaxf(top, s[i / 2][h * 2 + i % 2]);
      top = fmaxf(lanes_max<4>(top) * LOG2_E, peak[h]);
      shrink[h] = quick_exp2(peak[h] - top);
      rose |= top > peak[h];
      peak[h] = top;
      mass[h] *= shrink[h];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float a = quick_exp2(s[j][h * 2] * LOG2_E - top), b = quick_exp2(s[j][h * 2 + 1] * LOG2_E - top);
        mass[h] += a + b;
        weights[h][j] = to_pair<BF16>(a, b);
      }
    }
    if (__reduce_max_sync(~0u, (unsigned)rose)) {  // late in a sequence the peak seldom rises
#pragma unroll
      for (int i = 0; i < WIDTH / 2; i++) sums[i / 4][i % 4] *= shrink[i % 4 / 2];
    }
    const Shared values = tile + lane * KV::PITCH + part * WIDTH * 2;
#pragma unroll
    for (int i = 0; i < WIDTH / 8; i++) {
      const uint4 v = load_matrices<true>(values + i * 16);
      mma<BF16>(sums[i], weights[0][0], weights[1][0], weights[0][1], weights[1][1], v.x, v.y);
      mma<BF16>(sums[i], weights[0][2], weights[1][2], weights[0][3], weights[1][3], v.z, v.w);
    }
  }

#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float total = lanes_sum<4>(mass[h]);
    if (first + h * 8 + g >= count) continue;
    const long long result = at(h) * splits + split, start = (result * KV::LATENT + part * WIDTH) / 2 + t;
    if (splits > 1 && t == 0 && part == 0) stats[2 * result] = peak[h], stats[2 * result + 1] = idle ? -1 : total;
    if (splits > 1 && idle) continue;
    const float share = idle ? 0 : 1 / total;  // a padding row gets zeros
#pragma unroll
    for (int i = 0; i < WIDTH / 8; i++) {
      const float* two = sums[i] + h * 2;
      if (splits == 1) ((pair*)out)[start + i * 4] = to_pair<BF16>(two[0] * share, two[1] * share);
      else ((Two*)out)[start + i * 4] = {two[0], two[1]};
    }
  }
}
