// The scan of recurrent.cuh for prefill: on the tensor cores, a chunk of 16 tokens at a time.
//
// With S the state before a chunk, and g[t] the product of its decays up to token t:
//   r[t] = v[t] - DELTA g[t] S k[t]
//   y[t] = g[t] S q[t] + sum over j of to_output[t][j] r[j]
//   S    = g[15] S + sum over t and j of to_state[t][j] r[j] k[t]'
// to_output and to_state do not depend on S, so `prepare_chunks` computes them for all chunks in
// parallel. `scan_chunks` then goes through the chunks in order. S and r stay in float32, and are
// rounded to bfloat16 only as operands of a matmul.
constexpr int CHUNK = 16;

struct alignas(16) Chunk {
  half_bits to_output[CHUNK][CHUNK], to_state[CHUNK][CHUNK];
  float decays[CHUNK];  // g
};

// Return the index of a sequence's first chunk in the pass. One spare chunk per sequence keeps the
// ranges apart, whatever the lengths of the earlier sequences.
__device__ __forceinline__ long long first_chunk(const Row& row) { return row.first / CHUNK + blockIdx.z; }

// Compute to_output, to_state and g. A warp takes one chunk of one head. Tokens past the sequence's
// end get a decay of 1 and a gain of 0.
template <bool DELTA, int KEY_HEADS, int HEADS, int DK, int WARPS>
__device__ __forceinline__ void prepare_chunks(
    const uint4* q, const uint4* k, const float* decay, const float* gain, Chunk* chunks, const Row* rows) {
  struct Scratch { float overlaps[2][CHUNK][CHUNK], decays[CHUNK], gains[CHUNK]; };
  alignas(16) __shared__ Scratch scratches[WARPS];
  Scratch& scratch = scratches[threadIdx.x / 32];
  const Row row = rows[blockIdx.z];
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int head = blockIdx.y * WARPS + threadIdx.x / 32, begin = blockIdx.x * CHUNK;
  if (head >= HEADS || begin >= row.count) return;
  auto token = [&](int i) { return row.first + min(begin + i, int(row.count) - 1); };
  if (lane < CHUNK) {
    const bool exists = begin + lane < row.count;
    scratch.decays[lane] = exists ? decay[token(lane) * HEADS + head] : 1;
    scratch.gains[lane] = exists ? gain[token(lane) * HEADS + head] : 0;
  }

  // overlaps[0][i][j] is q[i] . k[j], and overlaps[1][i][j] is k[i] . k[j].
  float products[2][2][4] = {};
#pragma unroll
  for (int piece = 0; piece < DK / 32; piece++) {
    uint4 vectors[2][2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const long long at = (token(8 * half + g) * KEY_HEADS + head / (HEADS / KEY_HEADS)) * (DK / 8) + 4 * piece + t;
      vectors[0][half] = q[at];
      vectors[1][half] = k[at];
    }
#pragma unroll
    for (int i = 0; i < (DELTA ? 4 : 2); i++) {
      const uint4 upper = vectors[i / 2][0], lower = vectors[i / 2][1], keys = vectors[1][i % 2];
      mma<true>(products[i / 2][i % 2], upper.x, lower.x, upper.y, lower.y, keys.x, keys.y);
      mma<true>(products[i / 2][i % 2], upper.z, lower.z, upper.w, lower.w, keys.z, keys.w);
    }
  }
#pragma unroll
  for (int i = 0; i < 16; i++) scratch.overlaps[i / 8][i / 2 % 2 * 8 + g][i / 4 % 2 * 8 + 2 * t + i % 2] = products[i / 8][i / 4 % 2][i % 4];
  __syncwarp();
  if (lane >= CHUNK) return;

  // Lane j runs the recurrence on r[j] alone. updates[i] is the coefficient of r[j] k[i]' in S.
  Chunk& chunk = chunks[(first_chunk(row) + blockIdx.x) * HEADS + head];
  float updates[CHUNK], decayed = 1;
#pragma unroll
  for (int i = 0; i < CHUNK; i++) {
    float known = 0, output = 0;
    decayed *= scratch.decays[i];
#pragma unroll
    for (int j = 0; j < i; j++) {
      updates[j] *= scratch.decays[i];
      if (DELTA) known += updates[j] * scratch.overlaps[1][i][j];
      output += updates[j] * scratch.overlaps[0][i][j];
    }
    updates[i] = scratch.gains[i] * ((i == lane) - known);
    chunk.to_output[i][lane] = to_pair<true>(output + updates[i] * scratch.overlaps[0][i][i], 0);
    if (i == lane) chunk.decays[i] = decayed;
  }
#pragma unroll
  for (int i = 0; i < CHUNK; i++) chunk.to_state[i][lane] = to_pair<true>(updates[i], 0);
}

// The layout of a chunk's inputs in shared memory. Rows are padded, so that any eight consecutive
// rows lie in different banks.
template <int DK, int WARPS>
struct ChunkStage {
  static constexpr int KEY_PITCH = 2 * DK + 16, VALUE_PITCH = 32 * WARPS + 16;
  static constexpr int QUERIES = 0, KEYS = CHUNK * KEY_PITCH, VALUES = 2 * KEYS;
  static constexpr int MATRICES = VALUES + CHUNK * VALUE_PITCH, BYTES = MATRICES + sizeof(Chunk);
};

// Go through a sequence's chunks in order, writing y and updating S. A warp keeps 16 rows of one
// head's S in registers, laid out as `mma` accumulators. A block's warps share a head, and a ring
// buffer of STAGES chunks.
template <bool DELTA, int KEY_HEADS, int HEADS, int DK, int DV, int WARPS, int STAGES, int SHARED_BYTES>
__device__ __forceinline__ void scan_chunks(
    const uint4* q, const uint4* k, const uint4* v, const Chunk* chunks, pair* out, const Row* rows, long long offset) {
  using Stage = ChunkStage<DK, WARPS>;
  static_assert(STAGES * Stage::BYTES <= SHARED_BYTES, "the stages must fit");
  constexpr int THREADS = 32 * WARPS;
  const Row row = rows[blockIdx.z];
  const int count = row.count, warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int block_start = blockIdx.x * 16 * WARPS, warp_start = block_start + 16 * warp, head = block_start / DV;
  out += (row.first * HEADS * DV + warp_start) / 2;
  if (count == 0) {
    if (lane < 8) out[lane] = 0;
    return;
  }
  const long long key_start = (row.first * KEY_HEADS + head / (HEADS / KEY_HEADS)) * (DK / 8);
  q += key_start;
  k += key_start;
  v += (row.first * HEADS * DV + block_start) / 8;
  chunks += first_chunk(row) * HEADS + head;

  auto begin_chunk = [&](int number) {
    const Shared stage = shared_address() + number % STAGES * Stage::BYTES;
    auto copy_rows = [&](Shared to, const uint4* from, int units, int token_units) {
#pragma unroll
      for (int first = 0; first < CHUNK * units; first += THREADS) {
        const unsigned i = (first + threadIdx.x) / units, unit = (first + threadIdx.x) % units;
        const unsigned token = min(number * CHUNK + int(i), count - 1);
        if (CHUNK * units % THREADS == 0 || i < CHUNK) begin_copy<16>(to + (i * (units + 1) + unit) * 16, from + (token * token_units + unit), 16);
      }
    };
    if (number * CHUNK < count) {
      copy_rows(stage + Stage::QUERIES, q, DK / 8, KEY_HEADS * DK / 8);
      copy_rows(stage + Stage::KEYS, k, DK / 8, KEY_HEADS * DK / 8);
      copy_rows(stage + Stage::VALUES, v, 2 * WARPS, HEADS * DV / 8);
#pragma unroll
      for (int first = 0; first < sizeof(Chunk) / 16; first += THREADS)
        if (first + threadIdx.x < sizeof(Chunk) / 16)
          begin_copy<16>(stage + Stage::MATRICES + (first + threadIdx.x) * 16, (const uint4*)(chunks + number * HEADS) + first + threadIdx.x, 16);
    }
    end_group();
  };
#pragma unroll
  for (int number = 0; number < STAGES - 1; number++) begin_chunk(number);

  Two* slot = (Two*)(row.blocks[0] + offset) + (warp_start + g) * (DK / 2) + t;
  float state[DK / 8][4];
#pragma unroll
  for (int i = 0; i < DK / 4; i++) {
    const Two two = slot[i % 2 * 4 * DK + i / 2 * 4];
    state[i / 2][i % 2 * 2] = two.first;
    state[i / 2][i % 2 * 2 + 1] = two.second;
  }
  // Round the accumulators of two adjacent `mma` tiles to bfloat16, as the left operand of another.
  auto rounded = [](const float* left, const float* right) {
    return uint4{to_pair<true>(left[0], left[1]), to_pair<true>(left[2], left[3]), to_pair<true>(right[0], right[1]), to_pair<true>(right[2], right[3])};
  };
#pragma unroll 1
  for (int number = 0; number * CHUNK < count; number++) {
    wait_for_groups<STAGES - 2>();
    __syncthreads();
    const Shared stage = shared_address() + number % STAGES * Stage::BYTES;
    const float* decays = ((const Chunk*)(shared_memory() + number % STAGES * Stage::BYTES + Stage::MATRICES))->decays;
    // Return this lane's address for loading a 16x16 tile as four quarters: upper left, lower left,
    // upper right and lower right.
    auto tile = [&](int start, int pitch) { return stage + start + lane % 16 * pitch + lane / 16 * 16; };

    float known[2][4] = {}, outputs[2][4] = {};  // S k as [row of S][token]; S q as [token][row of S]
#pragma unroll
    for (int i = 0; i < DK / 16; i++) {
      const uint4 s = rounded(state[2 * i], state[2 * i + 1]);
      if (DELTA) {
        const uint4 keys = load_matrices<false>(tile(Stage::KEYS + 32 * i, Stage::KEY_PITCH));
        mma<true>(known[0], s.x, s.y, s.z, s.w, keys.x, keys.z);
        mma<true>(known[1], s.x, s.y, s.z, s.w, keys.y, keys.w);
      }
      const uint4 queries = load_matrices<false>(tile(Stage::QUERIES + 32 * i, Stage::KEY_PITCH));
      mma<true>(outputs[0], queries.x, queries.y, queries.z, queries.w, s.x, s.z);
      mma<true>(outputs[1], queries.x, queries.y, queries.z, queries.w, s.y, s.w);
    }
    begin_chunk(number + STAGES - 1);

    const uint4 values = load_matrices<true>(tile(Stage::VALUES + 32 * warp, Stage::VALUE_PITCH));
    const pair value_pairs[2][2] = {{values.x, values.z}, {values.y, values.w}};
    float residuals[2][4], updates[2][4] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const int half = i / 4, e = i % 4;
      residuals[half][e] = to_float<true>(value_pairs[half][e / 2] >> e % 2 * 16) - decays[8 * half + 2 * t + e % 2] * known[half][e];
      outputs[half][e] *= decays[e / 2 * 8 + g];
    }
    const uint4 r = rounded(residuals[0], residuals[1]);
    const uint4 to_output = load_matrices<false>(tile(Stage::MATRICES, 2 * CHUNK));
    const uint4 to_state = load_matrices<false>(tile(Stage::MATRICES + 2 * CHUNK * CHUNK, 2 * CHUNK));
    mma<true>(updates[0], r.x, r.y, r.z, r.w, to_state.x, to_state.z);
    mma<true>(updates[1], r.x, r.y, r.z, r.w, to_state.y, to_state.w);
    mma<true>(outputs[0], to_output.x, to_output.y, to_output.z, to_output.w, r.x, r.z);
    mma<true>(outputs[1], to_output.x, to_output.y, to_output.z, to_output.w, r.y, r.w);

    const uint4 u = rounded(updates[0], updates[1]);
    const float chunk_decay = decays[CHUNK - 1];
#pragma unroll
    for (int i = 0; i < DK / 16; i++) {
      const uint4 keys = load_matrices<true>(tile(Stage::KEYS + 32 * i, Stage::KEY_PITCH));
#pragma unroll
      for (int e = 0; e < 8; e++) state[2 * i + e / 4][e % 4] *= chunk_decay;
      mma<true>(state[2 * i], u.x, u.y, u.z, u.w, keys.x, keys.y);
      mma<true>(state[2 * i + 1], u.x, u.y, u.z, u.w, keys.z, keys.w);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const long long token = number * CHUNK + i / 2 * 8 + g;
      const float* two = outputs[i % 2] + i / 2 * 2;
      if (token < count) out[token * (HEADS * DV / 2) + i % 2 * 4 + t] = to_pair<true>(two[0], two[1]);
    }
  }
#pragma unroll
  for (int i = 0; i < DK / 4; i++) slot[i % 2 * 4 * DK + i / 2 * 4] = {state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]};
}
