// Mixture-of-experts routing: choose each token's top-k experts, group the choices by expert, and
// sum the experts' outputs. A choice is one (token, expert) pair.

// Choose the CHOSEN experts with the largest logits, with one warp per token. The scores are a
// softmax over the chosen logits if `renormalized`, else over all logits. A tie goes to the later
// expert, as with a stable sort.
template <bool BF16, int EXPERTS, int CHOSEN>
__device__ __forceinline__ void choose_experts(
    const half_bits* logits, int tokens, bool renormalized, unsigned* choices, half_bits* scores) {
  constexpr int PER_LANE = (EXPERTS + 31) / 32;
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  for (int token = blockIdx.x * warps + threadIdx.x / 32; token < tokens; token += gridDim.x * warps) {
    // A sort key holds the logit's bits, transformed to compare as an integer, above the expert's
    // number plus one. The key 0 means no expert.
    auto logit_of = [](unsigned key) { return to_float<BF16>(key >> 16 ^ (key >> 31 ? 0x8000 : 0xffff)); };
    unsigned keys[PER_LANE] = {}, best = 0, lane_key = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
      const int expert = i * 32 + lane;
      if (expert >= EXPERTS) break;
      const unsigned bits = logits[token * EXPERTS + expert];
      keys[i] = (bits ^ (bits >> 15 ? 0xffff : 0x8000)) << 16 | (expert + 1);
    }
    for (int place = 0; place < CHOSEN; place++) {
      unsigned top = 0;
#pragma unroll
      for (int i = 0; i < PER_LANE; i++) top = max(top, keys[i]);
      top = __reduce_max_sync(~0u, top);
#pragma unroll
      for (int i = 0; i < PER_LANE; i++) keys[i] = keys[i] == top ? 0 : keys[i];
      best = max(best, top), lane_key = place == lane ? top : lane_key;
    }
    auto weight_of = [&](unsigned key) { return key ? expf(logit_of(key) - logit_of(best)) : 0.f; };
    float total = weight_of(lane_key);
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) total += renormalized ? 0 : weight_of(keys[i]);
#pragma unroll
    for (int mask = 16; mask; mask /= 2) total += __shfl_xor_sync(~0u, total, mask);
    if (lane < CHOSEN) {
      choices[token * CHOSEN + lane] = (lane_key & 0xffff) - 1;
      scores[token * CHOSEN + lane] = to_pair<BF16>(weight_of(lane_key) / total, 0);
    }
  }
}

// Convert between a float and an integer that compares in the same way, and is above 0.
__device__ __forceinline__ unsigned sort_key(float x) { return __float_as_uint(x) ^ (__float_as_uint(x) >> 31 ? ~0u : 1u << 31); }
__device__ __forceinline__ float from_sort_key(unsigned key) { return __uint_as_float(key ^ (key >> 31 ? 1u << 31 : ~0u)); }

// Find the largest of a warp's keys, where key i of a lane is that of expert 32i + lane, and clear
// it. A tie goes to the earlier expert.
struct Best { unsigned key; int expert; };
template <int PER_LANE>
__device__ __forceinline__ Best take_best(unsigned (&keys)[PER_LANE]) {
  const int lane = threadIdx.x % 32;
  unsigned top = 0, from_end = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) top = max(top, keys[i]);
  top = __reduce_max_sync(~0u, top);
#pragma unroll
  for (int i = PER_LANE - 1; i >= 0; i--) from_end = keys[i] == top ? 32 * (PER_LANE - i) - lane : from_end;
  const int expert = 32 * PER_LANE - __reduce_max_sync(~0u, from_end);
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) keys[i] = i * 32 + lane == expert ? 0 : keys[i];
  return {top, expert};
}

// Choose the CHOSEN experts with the largest sigmoid(logit) + bias, with one warp per token. Outside
// the KEPT groups of experts whose two best add up to most, that sum counts as 0. The scores have no
// bias. Each logit comes as SPLITS partial sums.
template <int EXPERTS, int CHOSEN, int GROUPS, int KEPT, int SPLITS, bool NORMALIZED>
__device__ __forceinline__ void choose_by_sigmoid(
    const float* logits, const float* bias, int tokens, float factor, unsigned* choices, float* scores) {
  constexpr int PER_LANE = (EXPERTS + 31) / 32, GROUP_SIZE = EXPERTS / GROUPS;
  const int lane = threadIdx.x % 32, warps = blockDim.x / 32;
  for (int token = blockIdx.x * warps + threadIdx.x / 32; token < tokens; token += gridDim.x * warps) {
    auto score_of = [&](int expert) {
      float logit = 0;
#pragma unroll
      for (int split = 0; split < SPLITS; split++) logit += logits[(size_t(token) * SPLITS + split) * EXPERTS + expert];
      return 1 / (1 + expf(-logit));
    };
    unsigned keys[PER_LANE] = {};
#pragma unroll
    for (int i = 0; i < PER_LANE; i++)
      if (i * 32 + lane < EXPERTS) keys[i] = sort_key(score_of(i * 32 + lane) + bias[i * 32 + lane]);
    if constexpr (KEPT < GROUPS) {
      unsigned group_keys[1] = {}, kept_groups = 0;  // a lane has one group's key
#pragma unroll
      for (int group = 0; group < GROUPS; group++) {
        unsigned members[PER_LANE];
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) members[i] = (i * 32 + lane) / GROUP_SIZE == group ? keys[i] : 0;
        const float best = from_sort_key(take_best(members).key), second = from_sort_key(take_best(members).key);
        if (lane == group) group_keys[0] = sort_key(best + second);
      }
      for (int place = 0; place < KEPT; place++) kept_groups |= 1u << take_best(group_keys).expert;
#pragma unroll
      for (int i = 0; i < PER_LANE; i++)
        if (i * 32 + lane < EXPERTS && !(kept_groups >> (i * 32 + lane) / GROUP_SIZE & 1)) keys[i] = sort_key(0);
    }
    int expert = 0;
    for (int place = 0; place < CHOSEN; place++) {
      const int best = take_best(keys).expert;
      expert = place == lane ? min(best, EXPERTS - 1) : expert;
    }
    const float score = lane < CHOSEN ? score_of(expert) : 0;
    float total = score;
#pragma unroll
    for (int mask = 16; mask; mask /= 2) total += __shfl_xor_sync(~0u, total, mask);
    if (lane < CHOSEN) {
      choices[token * CHOSEN + lane] = expert;
      scores[token * CHOSEN + lane] = (NORMALIZED ? score / (total + 1e-20f) : score) * factor;
    }
  }
}

// Sort the choices into at most `capacity` expert groups (`batches`), each with up to `rows`
// choices of one expert. One block does all the work. A group is 2 + `rows` integers: the expert,
// the number of choices, and the choices' indices. Their order varies from run to run, and no
// result depends on it.
template <int EXPERTS>
__device__ __forceinline__ void group_by_expert(const unsigned* choices, int count, int rows, int capacity, int* batches) {
  __shared__ int counts[EXPERTS], first_batches[EXPERTS], used;
  auto expert_of = [&](int choice) { return min(choices[choice], EXPERTS - 1u); };
  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) counts[e] = used = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) atomicAdd(&counts[expert_of(i)], 1);
  __syncthreads();
  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) {
    if (!counts[e]) continue;
    int* batch = batches + (first_batches[e] = atomicAdd(&used, (counts[e] + rows - 1) / rows)) * (2 + rows);
    for (int left = counts[e]; left > 0; left -= rows, batch += 2 + rows) batch[0] = e, batch[1] = min(left, rows);
  }
  __syncthreads();
  for (int i = used + threadIdx.x; i < capacity; i += blockDim.x) batches[i * (2 + rows) + 1] = 0;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int expert = expert_of(i), place = atomicAdd(&counts[expert], -1) - 1;
    batches[(first_batches[expert] + place / rows) * (2 + rows) + 2 + place % rows] = i;
  }
}

// Sum each token's expert outputs, weighted by the router's scores. A thread takes eight outputs of
// one token.
template <bool BF16, int CHOSEN, int WIDTH>
__device__ __forceinline__ void weighted_sum(const uint4* results, const half_bits* scores, uint4* out, int tokens) {
  constexpr int PIECES = WIDTH / 8;
  const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x, token = index / PIECES;
  if (token >= tokens) return;
  float sums[8] = {};
#pragma unroll
  for (int choice = 0; choice < CHOSEN; choice++) {
    const uint4 piece = results[(token * CHOSEN + choice) * PIECES + index % PIECES];
    const pair pairs[] = {piece.x, piece.y, piece.z, piece.w};
    const float score = to_float<BF16>(scores[token * CHOSEN + choice]);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] += score * to_float<BF16>(pairs[i / 2] >> i % 2 * 16);
  }
  out[index] = {to_pair<BF16>(sums[0], sums[1]), to_pair<BF16>(sums[2], sums[3]), to_pair<BF16>(sums[4], sums[5]), to_pair<BF16>(sums[6], sums[7])};
}
