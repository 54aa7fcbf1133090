// Causal paged attention with an online softmax, for sequences of any length and with no padding.
//
// A query is one token and one of the GROUP query heads that share a KV head, so those heads read
// the KV only once. A warp takes 16 x STACK queries, and every `splits`-th tile of their keys
// (split-K, as in flash decoding). With one split, the warp writes the result. With more, it writes
// its unnormalized sums, its largest score (`peak`) and its softmax denominator (`mass`), and
// `merge` combines the splits in a fixed order.
constexpr float LOG2_E = 1.44269504f;

// The sliding window.
struct Reach {
  int latest, keep;  // a query sees the `latest` tokens up to itself, and the sequence's first `keep`
};

// Return the attention sink's term in the softmax denominator, or 0 without sinks.
template <bool BF16>
__device__ __forceinline__ float sink_mass(const void* sinks, int head, float peak) {
  return sinks ? exp2f(to_float<BF16>(((const half_bits*)sinks)[head]) * LOG2_E - peak) : 0;
}

// Iterates over the KV tiles that a warp, or a whole block, attends to.
// - With no STAGES, each warp reads its tiles straight from global memory.
// - With STAGES, the block's warps share the tiles, which are copied to shared memory ahead of use.
// - A single stage is filled by halves: the values while the keys are in use, and the next keys
//   while the values are in use.
// - With two stages or more, the block dequantizes a quantized tile once for all its warps, into a
//   buffer after the stages.
template <typename KV, int STAGES, int THREADS>
struct Tiles {
  using Read = typename KV::template Form<(STAGES > 1)>;
  const Row& row;
  int layer, head, window, step, end, stride;  // step `window` - 1 stands for tile 0, which has the kept tokens
  int stage = 0;

  __device__ __forceinline__ int number(int at) const { return at < window ? 0 : at; }

  __device__ __forceinline__ void start() {
    if constexpr (STAGES == 1) fetch<true, false>(0);
#pragma unroll
    for (int ahead = 0; ahead < STAGES - 1; ahead++) fetch(ahead);
  }

  __device__ __forceinline__ const char* current() {
    if constexpr (STAGES == 0) {
      return KV::tile(row, layer, head, number(step));
    } else {
      wait_for_groups<(STAGES > 2 ? STAGES - 2 : 0)>();
      __syncthreads();
      fetch<(STAGES > 1)>(STAGES - 1);
      const char* tile = shared_memory() + stage * KV::TILE;
      if constexpr (Read::TILE == KV::TILE) {
        return tile;
      } else {
        char* expanded = shared_memory() + STAGES * KV::TILE;
        KV::template expand<THREADS / 32>(tile, expanded);
        __syncthreads();
        return expanded;
      }
    }
  }

  __device__ __forceinline__ void turn_to_values() {
    wait_for_groups<0>();
    __syncthreads();
    fetch<true, false>(1);
  }

  __device__ __forceinline__ void advance() { step += stride, stage = stage + 1 < STAGES ? stage + 1 : 0; }

  template <bool KEYS = true, bool VALUES = true>
  __device__ __forceinline__ void fetch(int ahead) {
    if (step + ahead * stride < end) {
      const char* from = KV::tile(row, layer, head, number(step + ahead * stride)) + threadIdx.x * 16;
      const Shared to = shared_address() + (stage + ahead) % at_least(STAGES, 1) * KV::TILE + threadIdx.x * 16;
      if (KEYS && VALUES) copy_tiles<THREADS, 0, KV::TILE>(to, from);
      else if (KEYS) copy_tiles<THREADS, 0, KV::VALUES>(to, from), copy_tiles<THREADS, KV::KEY_SCALES, KV::VALUE_SCALES>(to, from);
      else copy_tiles<THREADS, KV::VALUES, KV::KEY_SCALES>(to, from), copy_tiles<THREADS, KV::VALUE_SCALES, KV::TILE>(to, from);
    }
    end_group();
  }
};

// Add the partial scores of two neighbouring warps, each of which took half of the keys'
// dimensions. Both warps get the sum.
template <typename Tiles>
__device__ __forceinline__ void add_halves(float (&scores)[4][4], Floats* scratch, Tiles& tiles) {
  Floats* this_half = scratch + threadIdx.x / 32 * 128 + threadIdx.x % 32;
  const Floats* other_half = scratch + (threadIdx.x / 32 ^ 1) * 128 + threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < 4; j++) this_half[j * 32] = {scores[j][0], scores[j][1], scores[j][2], scores[j][3]};
  tiles.turn_to_values();
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const Floats four = other_half[j * 32];
#pragma unroll
    for (int e = 0; e < 4; e++) scores[j][e] += four.at[e];
  }
}

// Compute attention for a warp's queries.
// - A value head that is too wide for a warp's registers is cut into PARTS. With one stage, the two
//   parts' warps (MATES) are in the same block, and also divide the keys' dimensions between them.
// - A team is the warps that go through the same tiles: one warp, or with STAGES a block. `teams`
//   is the number that the sequence with the most queries needs.
// - `cap` is the soft cap on the scores, or 0 for none.
// - With AHEAD, a query also sees its sequence's later tokens in the pass.
template <typename KV, int GROUP, int STACK, int PARTS, int WARPS, int STAGES, bool AHEAD>
__device__ __forceinline__ void attend(
    const void* queries, const void* sinks, void* out, float* stats, const Row* rows, int layer,
    int splits, int teams, Reach reach, float scale, float cap) {
  constexpr int MATES = STAGES == 1 ? 2 : 1, TEAM = STAGES ? WARPS / MATES : 1;
  constexpr int DK = KV::DK / MATES, DV = KV::DV / PARTS, HALVES = 2 * STACK;
  constexpr bool BF16 = KV::BF16, HOLD = DK <= 256;
  const Row row = rows[blockIdx.z];
  const int warp = (blockIdx.x * WARPS + threadIdx.x / 32) / MATES, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int mate = threadIdx.x / 32 % MATES, across = blockIdx.y * MATES + mate;
  const int head = across / PARTS, part = across % PARTS, split = warp / TEAM / teams;
  const int count = at_least(row.count, 1) * GROUP, past = row.past;
  const int team_first = (teams - 1 - warp / TEAM % teams) * TEAM * 16 * STACK, first = team_first + warp % TEAM * 16 * STACK;
  const int window = at_least(past + team_first / GROUP - reach.latest + 1, 0) / 32;
  const int newest = past + (AHEAD ? count - 1 : min(team_first + TEAM * 16 * STACK - 1, count - 1)) / GROUP;
  const int end = row.count ? newest / 32 + 1 : 0;
  Tiles<KV, STAGES, 32 * WARPS> tiles = {row, layer, head, window, window - (reach.keep && window) + split, end, splits};
  using Read = typename decltype(tiles)::Read;
  const bool idle = tiles.step >= end, spare = team_first >= count || split >= splits;
  if (!STAGES && !idle && !spare && !lane) prefetch(KV::tile(row, layer, head, tiles.number(tiles.step)), KV::TILE);
  wait_for_inputs();
  if (spare) return;
  tiles.start();
  int at[HALVES], last[HALVES];  // for each of the lane's queries: its index in the pass, and its position
  uint4 query_registers[HALVES][HOLD ? DK / 32 : 1];
#pragma unroll
  for (int h = 0; h < HALVES; h++) {
    const int query = min(first + h * 8 + g, count - 1);
    at[h] = ((row.first + query / GROUP) * KV::HEADS + head) * GROUP + query % GROUP;
    last[h] = past + query / GROUP;
#pragma unroll
    for (int p = 0; p < HOLD * DK / 32; p++) query_registers[h][p] = ((const uint4*)queries)[at[h] * (KV::DK / 8ll) + mate * DK / 8 + p * 4 + t];
  }
  float sums[STACK][DV / 8][4] = {}, peak[HALVES], mass[HALVES] = {};
#pragma unroll
  for (int h = 0; h < HALVES; h++) peak[h] = -1e30f;
  const int earliest = past + first / GROUP, latest = past + min(first + 16 * STACK - 1, count - 1) / GROUP;
  for (; tiles.step < end; tiles.advance()) {
    const char* tile = tiles.current();
    const int n = tiles.number(tiles.step);
    if (MATES == 1 && (first >= count || (!AHEAD && n * 32 > latest))) continue;
    float s[STACK][4][4] = {};
#pragma unroll
    for (int p = 0; p < DK / 32; p++) {
      uint4 q[HALVES];
#pragma unroll
      for (int h = 0; h < HALVES; h++)
        q[h] = HOLD ? query_registers[h][HOLD * p] : ((const uint4*)queries)[at[h] * (DK / 8ll) + p * 4 + t];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const uint4 k = Read::keys(tile, mate * DK / 32, p, j, lane);
#pragma unroll
        for (int m = 0; m < STACK; m++) {
          mma<BF16>(s[m][j], q[2 * m].x, q[2 * m + 1].x, q[2 * m].y, q[2 * m + 1].y, k.x, k.y);
          mma<BF16>(s[m][j], q[2 * m].z, q[2 * m + 1].z, q[2 * m].w, q[2 * m + 1].w, k.z, k.w);
        }
      }
    }
    if constexpr (MATES > 1) add_halves(s[0], (Floats*)(shared_memory() + KV::TILE), tiles);
    if (cap) {
#pragma unroll
      for (int i = 0; i < STACK * 16; i++) {
        float& score = s[i / 16][i / 4 % 4][i % 4];
        score = cap / scale * tanhf(score * (scale / cap));
      }
    }
    if (n * 32 + 31 > earliest || n * 32 <= latest - reach.latest) {
#pragma unroll
      for (int i = 0; i < HALVES * 8; i++) {
        const int h = i / 8, key = n * 32 + t * 8 + i % 8;
        if (key > (AHEAD ? newest : last[h]) || (key <= last[h] - reach.latest && key >= reach.keep))
          s[h / 2][i % 8 / 2][h % 2 * 2 + i % 2] = -3e38f;
      }
    }
    pair weights[HALVES][4];
    float shrink[HALVES];
    bool rose = false;
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
      float top = -3e38f;
#pragma unroll
      for (int i = 0; i < 8; i++) top = fmaxf(top, s[h / 2][i / 2][h % 2 * 2 + i % 2]);
      top = fmaxf(lanes_max<4>(top) * (scale * LOG2_E), peak[h]);
      shrink[h] = quick_exp2(peak[h] - top);
      rose |= top > peak[h];
      peak[h] = top;
      mass[h] *= shrink[h];
#pragma unroll
      for (int j = 0; j < 4; j++) {
        const float* two = s[h / 2][j] + h % 2 * 2;
        const float a = quick_exp2(two[0] * (scale * LOG2_E) - top), b = quick_exp2(two[1] * (scale * LOG2_E) - top);
        mass[h] += a + b;
        weights[h][j] = to_pair<BF16>(a, b);
      }
    }
    if (STAGES == 0 || __reduce_max_sync(~0u, (unsigned)rose)) {  // late in a sequence the peak seldom rises, so rescaling is skipped
#pragma unroll
      for (int i = 0; i < STACK * DV / 2; i++) sums[i / (DV / 2)][i / 4 % (DV / 8)][i % 4] *= shrink[i / (DV / 2) * 2 + i % 4 / 2];
    }
#pragma unroll
    for (int i = 0; i < DV / 8; i++) {
      const uint4 v = Read::values(tile, part * DV / 8, i, lane);
#pragma unroll
      for (int m = 0; m < STACK; m++) {
        const pair *upper = weights[2 * m], *lower = weights[2 * m + 1];
        mma<BF16>(sums[m][i], upper[0], lower[0], upper[1], lower[1], v.x, v.y);
        mma<BF16>(sums[m][i], upper[2], lower[2], upper[3], lower[3], v.z, v.w);
      }
    }
  }
#pragma unroll
  for (int h = 0; h < HALVES; h++) {
    const float total = lanes_sum<4>(mass[h]);
    if (first + h * 8 + g >= count) continue;
    const long long result = (long long)at[h] * splits + split, start = result * KV::DV + part * DV + 2 * t;
    if (splits > 1 && t == 0 && part == 0) stats[2 * result] = peak[h], stats[2 * result + 1] = idle ? -1 : total;
    if (idle) continue;
    const float share = 1 / (total + sink_mass<BF16>(sinks, at[h] % (KV::HEADS * GROUP), peak[h]));
#pragma unroll
    for (int i = 0; i < DV / 8; i++) {
      const float* two = sums[h / 2][i] + h % 2 * 2;
      if (splits == 1) ((pair*)out)[start / 2 + i * 4] = to_pair<BF16>(two[0] * share, two[1] * share);
      else ((Two*)out)[start / 2 + i * 4] = {two[0], two[1]};
    }
  }
}

// Combine one query's splits, at most MAX_SPLITS of them, in each block. Splits that had no tile
// come last, and have a mass of -1.
template <bool BF16, int HEADS, int DV, int THREADS, int MAX_SPLITS>
__device__ __forceinline__ void merge(const Floats* sums, const Two* stats, const void* sinks, void* out, int splits) {
  constexpr int WIDTH = DV / 4, TEAMS = THREADS / WIDTH, PER_LANE = MAX_SPLITS / 32;
  const int column = threadIdx.x % WIDTH, team = threadIdx.x / WIDTH;
  stats += (long long)blockIdx.x * splits, sums += (long long)blockIdx.x * splits * WIDTH;
  Two seen[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) seen[i] = i * 32 + threadIdx.x % 32 < splits ? stats[i * 32 + threadIdx.x % 32] : Two{-1e30f, -1};
  float peak = -1e30f, mass = 0, used = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) peak = fmaxf(peak, seen[i].first), used += !(seen[i].second < 0);
  peak = lanes_max<32>(peak), used = lanes_sum<32>(used);
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) mass += seen[i].second < 0 ? 0 : seen[i].second * exp2f(seen[i].first - peak);
  const float share = 1 / (lanes_sum<32>(mass) + sink_mass<BF16>(sinks, blockIdx.x % HEADS, peak));
  __shared__ Floats folded[THREADS];
  Floats partial = {};
  for (int first = team; first < (team < TEAMS ? (int)used : 0); first += 4 * TEAMS) {
#pragma unroll
    for (int n = 0; n < 4; n++) {  // with no branch, so that the loads overlap
      const int i = first + n * TEAMS, split = min(i, (int)used - 1);
      const Floats four = sums[split * WIDTH + column];
      const float weight = exp2f(stats[split].first - peak) * share * (i == split);
#pragma unroll
      for (int e = 0; e < 4; e++) partial.at[e] += weight * four.at[e];
    }
  }
  folded[threadIdx.x] = partial;
  __syncthreads();
  if (team) return;
#pragma unroll
  for (int i = 4; i < 4 * TEAMS; i++) partial.at[i % 4] += folded[i / 4 * WIDTH + column].at[i % 4];
  pair* result = (pair*)out + ((long long)blockIdx.x * WIDTH + column) * 2;
  result[0] = to_pair<BF16>(partial.at[0], partial.at[1]), result[1] = to_pair<BF16>(partial.at[2], partial.at[3]);
}
