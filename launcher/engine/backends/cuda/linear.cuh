// The matmul x * W^T on the tensor cores, with the weights dequantized in registers. staging.cuh
// defines the terms run, step and turn.
//
// W is the left operand of `mma`, so only eight rows of x are needed to fill the right operand. A
// dot product may be summed in any order, so at each step a lane takes one run of consecutive
// weights from each of its rows of W, and x is read in the matching order.
struct Matrix {
  const char *codes, *scales, *zeros;
  const half_bits* bias;
  const float* peak;  // nvfp4's global scale: each expert's largest weight
  unsigned outputs;
};

// One thread block's share of the work: `rows` rows, for the outputs from `first_output` on. Its
// row i is read from row source(i) of x, and written to row target(i) of the result.
template <typename Source, typename Target>
struct Share {
  unsigned expert, first_output;
  int rows;
  Source source;
  Target target;
};

template <typename P>
using Sums = float[P::TILES][P::COLUMNS][4];

// Accumulate one step of a warp into `sums`, for the first COLUMNS x 8 rows of x.
template <typename P, int COLUMNS>
__device__ __forceinline__ void multiply(Sums<P>& sums, const typename P::Run* runs, const Inputs<P>& inputs, const char* buffer) {
#pragma unroll
  for (int p = 0; p < P::Run::LENGTH / 8; p++) {
    pair a[P::TILES][2][4];
#pragma unroll
    for (int i = 0; i < P::TILES * 8; i++) a[i / 8][i / 4 % 2][i % 4] = runs[i / 4].expand(4 * p + i % 4);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      const uint4 b = inputs.piece(buffer, c, p);
#pragma unroll
      for (int r = 0; r < P::TILES; r++) {
        mma<P::Run::BF16>(sums[r][c], a[r][0][0], a[r][1][0], a[r][0][1], a[r][1][1], b.x, b.y);
        mma<P::Run::BF16>(sums[r][c], a[r][0][2], a[r][1][2], a[r][0][3], a[r][1][3], b.z, b.w);
      }
    }
  }
}

// The epilogue: apply the global scale, the bias and the activation, and write the results. The
// sums pass through shared memory, to reduce over the warps that split the inputs and to coalesce
// the writes.
template <typename P, typename Gate, typename Share>
__device__ __forceinline__ void store(const Sums<P>& sums, const Matrix* matrices, Gate gate, const Share& share, void* out) {
  constexpr int JOINED = P::JOINED, OUTPUTS = P::OUTPUTS;
  auto results = (float(*)[P::ROWS][P::WEIGHT_ROWS + 4])shared_memory();
  static_assert(P::ALONG * sizeof(*results) <= P::SHARED_BYTES, "the sums must fit");
  static_assert(P::THREADS >= OUTPUTS, "each output needs a thread");
#pragma unroll
  for (int i = 0; i < P::TILES * P::COLUMNS * 4; i++) {
    const int r = i / 4 / P::COLUMNS, c = i / 4 % P::COLUMNS, e = i % 4;
    results[P::run() / 4][c * 8 + threadIdx.x % 4 * 2 + e % 2][P::weight_row() + P::half_offset(2 * r + e / 2)] = sums[r][c][e];
  }
  const unsigned column = threadIdx.x % OUTPUTS, output = share.first_output + column, outputs = matrices[0].outputs;
  const unsigned split = P::SPLITS > 1 ? blockIdx.z : 0;
  float bias[JOINED] = {}, factor[JOINED];
#pragma unroll
  for (int m = 0; m < JOINED; m++) {
    factor[m] = matrices[m].peak ? matrices[m].peak[share.expert] / (448 * 6) : P::Run::UNIT;
    if (matrices[m].bias && !split && output < outputs)
      bias[m] = to_float<P::Run::BF16>(matrices[m].bias[share.expert * outputs + output]);
  }
  __syncthreads();
  if (output >= outputs) return;
#pragma unroll 4
  for (int i = 0; i < P::ROWS; i += P::THREADS / OUTPUTS) {
    const int row = i + threadIdx.x / OUTPUTS;
    if (row >= share.rows) break;
    float totals[JOINED] = {};
#pragma unroll
    for (int m = 0; m < JOINED; m++) {
#pragma unroll
      for (int w = 0; w < P::ALONG; w++) totals[m] += results[w][row][m * OUTPUTS + column];
      totals[m] = totals[m] * factor[m] + bias[m];
    }
    const float value = gate(totals[0], totals[JOINED - 1]);
    const size_t at = size_t(share.target(row) * P::SPLITS + split) * outputs + output;
    if (P::SPLITS > 1) ((float*)out)[at] = value;
    else ((half_bits*)out)[at] = to_pair<P::Run::BF16>(value, 0);
  }
}

// The main loop: compute one block's share of the matmul. The first weights are requested before
// `wait_for_inputs`, so that they load while the previous kernel runs.
template <typename P, typename Gate, typename Share>
__device__ __forceinline__ void product(const void* x, const Matrix* matrices, Gate gate, const Share& share, void* out) {
  using Run = typename P::Run;
  using Codes = Slices<P, Run::BITS, 8, 1>;
  using Scales = Slices<P, Run::SCALE_BYTES, Run::GROUP, P::PERIOD>;
  constexpr int CODES = Inputs<P>::BYTES, SCALES = CODES + Codes::BYTES, ZEROS = SCALES + Scales::BYTES;
  static_assert(SCALES + Run::GROUP_ARRAYS * Scales::BYTES <= P::SHARED_BYTES, "the stages must fit");
  constexpr int AHEAD = P::STAGES - 1 < P::TURNS ? P::STAGES - 1 : P::TURNS;

  const Matrix &first = matrices[0], &second = matrices[P::JOINED - 1];
  const unsigned first_row = share.expert * first.outputs + share.first_output;
  const int rows = P::RAGGED ? min(first.outputs - share.first_output, unsigned(P::OUTPUTS)) : P::OUTPUTS;
  const Codes codes(first.codes, second.codes, first_row, rows);
  const Scales scales(first.scales, second.scales, first_row, rows), zeros(first.zeros, second.zeros, first_row, rows);
  const Shared ring = kept(shared_address());
  auto begin_weights = [&](unsigned turn) {
    codes.begin(ring + CODES, turn);
    if (Run::GROUP_ARRAYS > 0) scales.begin(ring + SCALES, turn);
    if (Run::GROUP_ARRAYS > 1) zeros.begin(ring + ZEROS, turn);
  };
#pragma unroll
  for (int turn = 0; turn < AHEAD; turn++) begin_weights(turn);
  wait_for_inputs();
  const Inputs<P> inputs(x, share.rows, share.source);
#pragma unroll
  for (int turn = 0; turn < AHEAD; turn++) inputs.begin(ring, turn), end_group();

  // A warp past the end of the outputs, or of the inputs, only helps to copy.
  const int inputs_left = P::INPUTS - P::first_turn() * P::TURN - P::run() / 4 * (P::TURN / P::ALONG);
  const int useful_turns = P::RAGGED && P::weight_row() / 8 * 8 >= rows ? 0 : P::OVERHANGS ? cover(inputs_left, P::TURN) : P::TURNS;
  const char* memory = shared_memory();
  Sums<P> sums = {};
#pragma unroll 1
  for (unsigned turn = 0; turn < P::TURNS; turn++) {
    wait_for_groups<AHEAD - 1>();
    __syncthreads();
    Run runs[2 * P::TILES];
#pragma unroll
    for (int h = 0; h < 2 * P::TILES; h++)
      runs[h].load(codes.find(memory + CODES, turn, h), scales.find(memory + SCALES, turn, h), scales.find(memory + ZEROS, turn, h));
    if (turn + AHEAD < P::TURNS) begin_weights(turn + AHEAD), inputs.begin(ring, turn + AHEAD);
    end_group();
    if (int(turn) >= useful_turns) continue;
    const char* buffer = memory + turn % P::STAGES * Inputs<P>::BUFFER;
    if (P::COLUMNS > 2 && share.rows <= P::COLUMNS / 2 * 8) multiply<P, P::COLUMNS / 2>(sums, runs, inputs, buffer);
    else multiply<P, P::COLUMNS>(sums, runs, inputs, buffer);
  }
  __syncthreads();
  store<P>(sums, matrices, gate, share, out);
}

// Find which of several matrices a block works on, and return the block's first output in that
// matrix. `chosen` and `out` come in as the first matrix and its result, and are set to the
// block's. Each matrix has its own result, unless a gated activation joins two.
template <int OUTPUTS, int JOINED, int COUNT>
__device__ __forceinline__ unsigned choose_matrix(
    const Matrix (&matrices)[COUNT], void* const* outs, unsigned block, Matrix& chosen, void*& out) {
  unsigned first_block = 0, start = 0;
#pragma unroll
  for (int i = 1; i < COUNT / JOINED; i++) {
    start += cover(matrices[i - 1].outputs, OUTPUTS);
    // Select field by field, since selecting among whole structs would put them in local memory.
    auto take = [&](auto& field, auto value) { field = block >= start ? value : field; };
    take(chosen.codes, matrices[i].codes), take(chosen.scales, matrices[i].scales), take(chosen.zeros, matrices[i].zeros);
    take(chosen.bias, matrices[i].bias), take(chosen.outputs, matrices[i].outputs);
    take(out, outs[i]), take(first_block, start);
  }
  return (block - first_block) * OUTPUTS;
}

// The matmul of dense layers. Consecutive blocks take the same weights for different rows of x, so
// that the weights come from the cache.
template <typename P, typename Gate, int COUNT>
__device__ __forceinline__ void dense_product(const void* x, int rows, const Matrix (&matrices)[COUNT], Gate gate, void* const* outs) {
  Matrix chosen[] = {matrices[0], matrices[COUNT - 1]};
  void* out = outs[0];
  const unsigned first_output = choose_matrix<P::OUTPUTS, P::JOINED>(matrices, outs, blockIdx.y, chosen[0], out);
  const int top = blockIdx.x * P::ROWS;
  auto row = [=](unsigned i) { return top + i; };
  const Share<decltype(row), decltype(row)> share = {0, first_output, min(rows - top, +P::ROWS), row, row};
  product<P>(x, chosen, gate, share, out);
}

// The matmul of a layer with a matrix for each of HEADS heads, with one head for each blockIdx.z.
// The rows of x and of the result are [token][head].
template <typename P, unsigned HEADS, typename Gate>
__device__ __forceinline__ void head_product(const void* x, int tokens, const Matrix* matrices, Gate gate, void* out) {
  const int top = blockIdx.x * P::ROWS;
  auto row = [=](unsigned i) { return (top + i) * HEADS + blockIdx.z; };
  const Share<decltype(row), decltype(row)> share = {unsigned(blockIdx.z), unsigned(blockIdx.y * P::OUTPUTS), min(tokens - top, +P::ROWS), row, row};
  product<P>(x, matrices, gate, share, out);
}

// The grouped matmul of a mixture of experts, with one expert group for each blockIdx.y. `batches`
// is the table that `group_by_expert` wrote. Every FAN consecutive choices read the same row of x.
template <typename P, unsigned FAN, typename Gate>
__device__ __forceinline__ void expert_product(const void* x, const unsigned* batches, const Matrix* matrices, Gate gate, void* out) {
  wait_for_inputs();
  const unsigned* batch = batches + blockIdx.y * (2 + P::ROWS);
  auto choice = [=](unsigned i) { return batch[2 + i]; };
  auto token = [=](unsigned i) { return batch[2 + i] / FAN; };
  const unsigned first_output = blockIdx.x * P::OUTPUTS;
  const Share<decltype(token), decltype(choice)> share = {batch[0], first_output, int(batch[1]), token, choice};
  if (share.rows) product<P>(x, matrices, gate, share, out);
}
