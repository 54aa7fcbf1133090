// Sampling in two kernels, by the steps that model/sampling.py lists. `process_logits` spreads a
// row over many blocks, and sums up each tile of it. `sample_row` then has one block for each row,
// and reads again only the tiles whose largest logit can matter. `argmax_part` and `argmax_row` serve
// a batch that is all greedy, in the same way.
constexpr int TILE = 256;         // tokens; a warp takes a tile
constexpr int SPAN = 8 * TILE;    // the tokens of one block of `process_logits`
constexpr unsigned ALL_LANES = 0xffffffff;

// A `RowParams`, and where the row's token counts lie among those of all rows.
struct RowParams {
  float temperature, top_k, top_p, log_min_p, uniform;
  float repetition_penalty, frequency_penalty, presence_penalty, bias_row, num_pending;
  int first_count, num_counts;
};

struct TileSummary {
  float max;          // +inf if the tile has a NaN
  float sum;          // of exp(logit - max)
  float scaled_sum;   // of exp((logit - max) / temperature)
};

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000); }

// Map floats to integers of the same order, all above 0, and back.
__device__ __forceinline__ unsigned ordered(float value) {
  const unsigned bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}
__device__ __forceinline__ float unordered(unsigned rank) {
  return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank);
}

__device__ __forceinline__ float shuffle(float value, int mask) { return __shfl_xor_sync(ALL_LANES, value, mask); }
__device__ __forceinline__ int shuffle(int value, int mask) { return __float_as_uint(shuffle(__uint_as_float(value), mask)); }
__device__ __forceinline__ float warp_max(float value) { return unordered(__reduce_max_sync(ALL_LANES, ordered(value))); }
__device__ __forceinline__ unsigned warp_min(unsigned value) { return ~__reduce_max_sync(ALL_LANES, ~value); }

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
  for (int mask = 1; mask < 32; mask *= 2) value += shuffle(value, mask);
  return value;
}

// Call `visit` with this lane's share of the indices below COUNT. The loop is unrolled, so that its
// loads do not wait for one another.
template <int COUNT, typename Visit>
__device__ __forceinline__ void over_lanes(Visit visit) {
#pragma unroll
  for (int first = 0; first < COUNT; first += 32)
    if (first + threadIdx.x % 32 < COUNT) visit(first + threadIdx.x % 32);
}

// Return a logit as it is compared: NaN becomes +inf, and -0 must tie with 0 in `ordered`.
__device__ __forceinline__ float comparable(float logit) { return logit != logit ? infinity() : logit == 0 ? 0 : logit; }

// The most likely of some tokens, the lowest id on a tie.
struct Best {
  float logit;
  unsigned token;

  // Offer tokens in ascending order.
  __device__ __forceinline__ void offer(Best other) { if (other.logit > logit) *this = other; }
  __device__ __forceinline__ Best of_warp() const {
    const float largest = warp_max(logit);
    return {largest, warp_min(logit == largest ? token : ~0u)};
  }
};

// Find the best token of one part of a row, with a block of one warp.
template <int VOCAB, int PART, typename Load>
__device__ __forceinline__ void argmax_part(Load load, Best* parts) {
  auto token_at = [](int i) { return min(int(blockIdx.x * PART + i * 32 + threadIdx.x), VOCAB - 1); };
  float logits[PART / 32];
#pragma unroll
  for (int i = 0; i < PART / 32; i++) logits[i] = load(token_at(i));
  Best best = {-infinity(), 0};
#pragma unroll
  for (int i = 0; i < PART / 32; i++) best.offer({comparable(logits[i]), unsigned(token_at(i))});
  best = best.of_warp();
  if (!threadIdx.x) parts[blockIdx.y * gridDim.x + blockIdx.x] = best;
}

// Write the best token of a row's parts, with a block of one warp.
template <int PARTS>
__device__ __forceinline__ void argmax_row(const Best* parts, unsigned* tokens, unsigned* host_tokens) {
  const int row = blockIdx.x;
  Best best = {-infinity(), 0};
  over_lanes<PARTS>([&](int part) { best.offer(parts[row * PARTS + part]); });
  best = best.of_warp();
  if (!threadIdx.x) tokens[row] = best.token, host_tokens[row] = fabsf(best.logit) < infinity() ? best.token : ~0u;
}

// Apply the bias, the penalties and the mask to one span of a row. Write the result in float32,
// padded with -inf to whole tiles, and each tile's summary. `load` reads a logit of the row.
template <int VOCAB, typename Load>
__device__ __forceinline__ void process_logits(
    Load load, const RowParams* rows, const unsigned* token_ids, const unsigned* token_occurrences,
    const unsigned* last_input, const float* biases, const unsigned* masks, float* processed, TileSummary* summaries) {
  constexpr int TILES = (VOCAB + TILE - 1) / TILE;
  __shared__ int occurrences[SPAN];  // twice the count in the completion, plus 1 if in the prompt
  const size_t row = blockIdx.y;
  const RowParams params = rows[row];
  const unsigned span_start = blockIdx.x * SPAN;
  const int tile = span_start / TILE + threadIdx.x / 32, lane = threadIdx.x % 32;
  float logits[TILE / 32], largest = -infinity();
#pragma unroll
  for (int i = 0; i < TILE / 32; i++) logits[i] = load(min(tile * TILE + i * 32 + lane, VOCAB - 1));
  for (int i = threadIdx.x; i < SPAN; i += blockDim.x) occurrences[i] = 0;
  __syncthreads();
  auto count = [&](unsigned token, int amount) {
    if (token - span_start < SPAN) atomicAdd(&occurrences[token - span_start], amount);
  };
  for (int i = threadIdx.x; i < params.num_counts; i += blockDim.x)
    count(token_ids[params.first_count + i], token_occurrences[params.first_count + i]);
  for (int i = threadIdx.x; i < int(params.num_pending); i += blockDim.x) count(last_input[-i], 2);
  __syncthreads();

  if (tile >= TILES) return;
#pragma unroll
  for (int i = 0; i < TILE / 32; i++) {
    const int token = tile * TILE + i * 32 + lane;
    float logit = -infinity();
    if (token < VOCAB && (!masks || masks[row * ((VOCAB + 31) / 32) + token / 32] >> lane & 1)) {
      logit = logits[i];
      if (params.bias_row) logit += biases[size_t(params.bias_row) * VOCAB + token];
      const int seen = occurrences[token - span_start];
      if (seen) logit = logit < 0 ? logit * params.repetition_penalty : logit / params.repetition_penalty;
      if (seen > 1) logit -= params.frequency_penalty * (seen / 2) + params.presence_penalty;
      logit = comparable(logit);
    }
    processed[row * TILES * TILE + token] = logits[i] = logit;
    largest = fmaxf(largest, logit);
  }
  largest = warp_max(largest);
  const float scale = params.temperature ? 1 / params.temperature : 1;
  float sum = 0, scaled_sum = 0;
  if (largest > -infinity()) {
#pragma unroll
    for (int i = 0; i < TILE / 32; i++) {
      sum += expf(logits[i] - largest);
      scaled_sum += expf((logits[i] - largest) * scale);
    }
  }
  const TileSummary summary = {largest, warp_sum(sum), warp_sum(scaled_sum)};
  if (!lane) summaries[row * TILES + tile] = summary;
}

template <typename T>
struct Found {
  int index;
  T remainder;  // how far into that weight the target lies
};

// Lay up to COUNT weights end to end, from `first` to `end`, and find the one that covers the point
// `target`, with one warp. A point past the end falls to the last weight that is not zero.
template <int COUNT, typename T, typename Weight>
__device__ __forceinline__ Found<T> search(Weight weight, T target, int first = 0, int end = COUNT) {
  constexpr unsigned PER_LANE = (COUNT + 31) / 32;
  const int lane = threadIdx.x % 32;
  T own = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; i++) {
    // Each lane starts elsewhere in its share, so that the lanes read different banks.
    const int index = first + lane * PER_LANE + (PER_LANE % 2 ? i : (i + lane) % PER_LANE);
    if (index < end) own += weight(index);
  }
  T start = 0, total = own;
  for (int mask = 1; mask < 32; mask *= 2) {
    const T other = shuffle(total, mask);
    if (lane & mask) start += other;
    total += other;
  }
  const int chosen = __reduce_max_sync(ALL_LANES, unsigned(own > 0 && start <= target ? lane : 0));
  target -= warp_sum<T>(lane == chosen ? start : 0);
  first += chosen * PER_LANE;
  if constexpr (PER_LANE > 1) return search<PER_LANE>(weight, target, first, min(end, first + int(PER_LANE)));
  else return {first, target};
}

// One row's processed logits, for the block that samples it.
//
// The filters work on keys of 30 bits. A token's key is its distance below the largest logit, in
// steps of 2^-24 temperatures, which are as fine as those of a float32 probability.
template <int TILES>
struct RowSampler {
  static constexpr int DIGIT_BITS = 10, BINS = 1 << DIGIT_BITS;
  static constexpr float KEYS_PER_UNIT = 1 << 24, MAX_DISTANCE = 63.99f;
  static constexpr float TOTAL_MASS = 1 << 30;  // the integer that stands for a probability of 1

  const float* logits;
  const TileSummary* summaries;
  const float* tile_maxima;  // in shared memory, like `tile_weights`
  float* tile_weights;
  float max_logit, scale;

  __device__ __forceinline__ int key_at(float distance) const { return fminf(distance, MAX_DISTANCE) * KEYS_PER_UNIT; }
  __device__ __forceinline__ int key_of(float logit) const { return key_at((max_logit - logit) * scale); }
  __device__ __forceinline__ float weight_of(float logit) const { return expf((logit - max_logit) * scale); }
  __device__ __forceinline__ float kept_weight(int token, int max_key) const {
    const float logit = logits[token];
    return weight_of(logit) * (key_of(logit) <= max_key);
  }

  // Call `visit` on each tile that has a token up to `max_key`, with one warp for a tile. Such
  // tiles are few, so a warp's lanes test 32 tiles at once.
  template <typename Visit>
  __device__ __forceinline__ void over_open_tiles(int max_key, Visit visit) const {
    for (int first = threadIdx.x / 32; first < TILES; first += blockDim.x) {
      const int own = first + threadIdx.x % 32 * (blockDim.x / 32);
      bool is_due = own < TILES && key_of(tile_maxima[own]) <= max_key;
      for (unsigned tile; (tile = warp_min(is_due ? own : TILES)) < TILES; is_due &= own != tile) visit(tile);
    }
  }

  // Like `search` on the integer `amount`s of the tokens up to `max_key`, in the order of their
  // keys, with one histogram for each digit. The index is a key, or `max_key` with a remainder of
  // -1 if the amounts do not reach the target. With MAXIMA, only each tile's best token and the
  // first digit count, which gives an upper bound on the key.
  template <bool MAXIMA, typename Amount>
  __device__ __forceinline__ Found<int> radix_select(Amount amount, int max_key, int target) const {
    int* histogram = (int*)shared_memory();
    Found<int>* digit = (Found<int>*)(histogram + BINS);
    int lowest_key = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
      for (int bin = threadIdx.x; bin < BINS; bin += blockDim.x) histogram[bin] = 0;
      __syncthreads();
      auto add = [&](float logit) {
        const int key = key_of(logit);
        if (key >= lowest_key && key <= max_key) atomicAdd(&histogram[(key - lowest_key) >> shift], amount(logit));
      };
      if (MAXIMA) {
        for (int tile = threadIdx.x; tile < TILES; tile += blockDim.x) add(tile_maxima[tile]);
      } else {
        over_open_tiles(max_key, [&](int tile) {
          float values[TILE / 32];
#pragma unroll
          for (int i = 0; i < TILE / 32; i++) values[i] = logits[tile * TILE + i * 32 + threadIdx.x % 32];
#pragma unroll
          for (int i = 0; i < TILE / 32; i++) add(values[i]);
        });
      }
      __syncthreads();
      if (threadIdx.x < 32) {
        Found<int> found = search<BINS>([&](int bin) { return histogram[bin]; }, target);
        if (found.remainder >= histogram[found.index]) found.remainder = -1;
        if (!threadIdx.x) *digit = found;
      }
      __syncthreads();
      target = digit->remainder;
      if (target < 0) return {max_key, -1};
      lowest_key += digit->index << shift;
      max_key = min(max_key, lowest_key + (1 << shift) - 1);
      if (MAXIMA) return {max_key, target};
    }
    return {lowest_key, target};
  }

  // Fill `tile_weights` with the weights of the tokens up to `max_key`, and return their sum.
  __device__ __forceinline__ float weigh_tiles(int max_key) const {
    const int lane = threadIdx.x % 32;
    __syncthreads();
    if (max_key == key_at(MAX_DISTANCE)) {
      for (int tile = threadIdx.x; tile < TILES; tile += blockDim.x)
        tile_weights[tile] = summaries[tile].scaled_sum * weight_of(tile_maxima[tile]);
    } else {
      for (int tile = threadIdx.x; tile < TILES; tile += blockDim.x)
        if (key_of(tile_maxima[tile]) > max_key) tile_weights[tile] = 0;
      over_open_tiles(max_key, [&](int tile) {
        float weight = 0;
#pragma unroll
        for (int i = 0; i < TILE / 32; i++) weight += kept_weight(tile * TILE + i * 32 + lane, max_key);
        weight = warp_sum(weight);
        if (!lane) tile_weights[tile] = weight;
      });
    }
    __syncthreads();
    float total = 0;
    over_lanes<TILES>([&](int tile) { total += tile_weights[tile]; });
    return warp_sum(total);
  }

  // Return the largest key that top-k, top-p and min-p all keep.
  __device__ __forceinline__ int cutoff(const RowParams& params) const {
    int max_key = key_at(MAX_DISTANCE);
    float ties_weight = 0;  // of those tokens at `max_key` that are among the top k
    if (params.top_k) {
      auto one = [](float) { return 1; };
      const int last_rank = int(params.top_k) - 1;
      // Tokens at the last key weigh nothing, and counting them would open every tile.
      max_key = radix_select<true>(one, max_key - 1, last_rank).index;
      const Found<int> last = radix_select<false>(one, max_key, last_rank);
      max_key = last.index;
      ties_weight = (last.remainder + 1) * expf(max_key / -KEYS_PER_UNIT);
    }
    if (params.top_p < 1) {
      int limit = params.top_k ? max_key - 1 : max_key;
      const float to_mass = TOTAL_MASS / (weigh_tiles(limit) + ties_weight);
      auto mass = [&](float logit) { return int(weight_of(logit) * to_mass + 0.5f); };
      const int target = params.top_p * TOTAL_MASS;
      if (!params.top_k) limit = radix_select<true>(mass, limit, target).index;
      const Found<int> last = radix_select<false>(mass, limit, target);
      if (last.remainder >= 0) max_key = last.index;
    }
    return min(max_key, key_at(-params.log_min_p));
  }

  // Invert the cumulative distribution of the kept tokens. Only the first warp gets the token.
  __device__ __forceinline__ int draw(const RowParams& params) const {
    const int max_key = cutoff(params);
    const float target = params.uniform * weigh_tiles(max_key);
    if (threadIdx.x >= 32) return 0;
    const Found<float> tile = search<TILES>([&](int index) { return tile_weights[index]; }, target);
    const int first = tile.index * TILE;
    return first + search<TILE>([&](int i) { return kept_weight(first + i, max_key); }, tile.remainder).index;
  }
};

// Yields a row's tokens from the most likely down, the lower id first on a tie, with one warp.
template <int TILES>
struct Ranking {
  const float* logits;
  unsigned* tile_best;  // each tile's best `ordered` logit that is left; only one lane uses an entry
  unsigned last_value = 0, last_token = 0;

  __device__ __forceinline__ unsigned next() {
    const int lane = threadIdx.x;
    unsigned own_best = 0, own_tile = 0;
    over_lanes<TILES>([&](int tile) {
      if (tile_best[tile] > own_best) own_best = tile_best[tile], own_tile = tile;
    });
    const unsigned value = __reduce_max_sync(ALL_LANES, own_best);
    const unsigned tile = warp_min(own_best == value ? own_tile : ~0u);

    unsigned values[TILE / 32], token = ~0u, rest = 0;
#pragma unroll
    for (int i = 0; i < TILE / 32; i++) {
      const unsigned id = tile * TILE + i * 32 + lane;
      values[i] = ordered(logits[id]);
      if (values[i] == value && (value != last_value || id > last_token)) token = min(token, id);
    }
    token = warp_min(token);
#pragma unroll
    for (int i = 0; i < TILE / 32; i++)
      if (values[i] < value || (values[i] == value && tile * TILE + i * 32 + lane > token)) rest = max(rest, values[i]);
    rest = __reduce_max_sync(ALL_LANES, rest);
    if (lane == tile % 32) tile_best[tile] = rest;
    last_value = value;
    return last_token = token;
  }
};

// Sample one row, and write what `SamplerOutput` holds. `num_alternatives` is -1 for no logprobs.
template <int VOCAB>
__device__ __forceinline__ void sample_row(
    const RowParams params, const float* processed, const TileSummary* summaries,
    unsigned* tokens, unsigned* host_tokens, float* logprobs, int num_alternatives) {
  constexpr int TILES = (VOCAB + TILE - 1) / TILE;
  __shared__ float tile_maxima[TILES], tile_sums[TILES], tile_weights[TILES];
  __shared__ unsigned tile_best[TILES];
  const size_t row = blockIdx.x;
  const int lane = threadIdx.x % 32;
  const float* logits = processed + row * TILES * TILE;
  summaries += row * TILES;
  for (int tile = threadIdx.x; tile < TILES; tile += blockDim.x) {
    tile_maxima[tile] = summaries[tile].max;
    tile_sums[tile] = summaries[tile].sum;
    tile_best[tile] = ordered(summaries[tile].max);
  }
  __syncthreads();
  float max_logit = -infinity();
  over_lanes<TILES>([&](int tile) { max_logit = fmaxf(max_logit, tile_maxima[tile]); });
  max_logit = warp_max(max_logit);
  const bool is_finite = fabsf(max_logit) < infinity();

  const bool is_random = is_finite && params.temperature;
  unsigned token = 0;
  if (is_random)
    token = RowSampler<TILES>{logits, summaries, tile_maxima, tile_weights, max_logit, 1 / params.temperature}.draw(params);
  if (threadIdx.x >= 32) return;
  Ranking<TILES> ranking = {logits, tile_best};
  const unsigned best = !is_random || num_alternatives > 0 ? ranking.next() : 0;
  if (!is_random) token = best;
  if (!lane) tokens[row] = token, host_tokens[row] = is_finite ? token : ~0u;
  if (num_alternatives < 0) return;

  float total = 0;
  over_lanes<TILES>([&](int tile) { total += tile_sums[tile] * expf(tile_maxima[tile] - max_logit); });
  const float log_total = max_logit + logf(warp_sum(total));
  logprobs += row * (1 + 2 * num_alternatives);
  if (!lane) logprobs[0] = logits[token] - log_total;
  for (int rank = 0; rank < num_alternatives; rank++) {
    const unsigned alternative = rank ? ranking.next() : best;
    if (!lane) logprobs[1 + rank] = alternative, logprobs[1 + num_alternatives + rank] = logits[alternative] - log_total;
  }
}
