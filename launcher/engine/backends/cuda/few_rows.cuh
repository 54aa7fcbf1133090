// A few rows of x times 4-bit affine weights on the tensor cores, to decode a few sequences or
// verify drafts.
//
// With so few rows, linear.cuh spends its time on dequantizing weights and on reading x again for
// every tile. Here each warp keeps one slice of the inputs in registers for the whole launch, and
// multiplies it by the raw codes of one tile of 16 weight rows after another. A quantization
// group's scale is applied to its sum, and the zeros are multiplied by the sums of x's groups.
//
// A code needs no conversion: alone in the low bits of a 16-bit float, it is a subnormal number,
// which the tensor cores multiply exactly.

// Eight rows of a warp's slice of x, as right operands of `mma`. Lane 4g + t holds inputs 8t to
// 8t + 7 of each piece of 32 inputs of row g, in the order in which `multiply` extracts the codes.
template <bool BF16, int GROUP, int SLICE>
struct HeldInputs {
  static constexpr int PIECES = SLICE / 32;
  // A bfloat16 subnormal is its bits times 2^-133, so x is multiplied by 2^70 to keep the products
  // in float32's range. A float16 subnormal is its bits times 2^-24.
  static constexpr float LIFT = 0x1p70f, PRODUCT_UNIT = BF16 ? 0x1p63f : 0x1p24f;
  static_assert(SLICE / GROUP <= 8, "one mma must take all of a slice's zeros");

  uint4 pieces[PIECES];
  pair means, remainders;  // of groups 2t and 2t + 1: the mean input, and the error of its rounding

  __device__ __forceinline__ void load(const uint4* x) {
#pragma unroll
    for (int p = 0; p < PIECES; p++) pieces[p] = x[4 * p];
  }

  // Find the groups' means with a matmul by a column for each group, and reorder the inputs.
  __device__ __forceinline__ void prepare() {
    float sums[2][4] = {};
#pragma unroll
    for (int p = 0; p < PIECES; p++) {
      const uint4 x = pieces[p];
      const pair share = threadIdx.x % 32 / 4 == p * 32 / GROUP ? to_pair<BF16>(1.f / GROUP, 1.f / GROUP) : 0;
      mma<BF16>(sums[p % 2], x.x, x.y, x.z, x.w, share, share);
      auto lifted = [](pair two, float factor) { return BF16 ? times<BF16>(two, to_pair<BF16>(factor, factor)) : two; };
      pieces[p] = {lifted(permute(x.x, x.z, 0x5410), LIFT), lifted(permute(x.x, x.z, 0x7632), LIFT / 16),
                   lifted(permute(x.y, x.w, 0x5410), LIFT), lifted(permute(x.y, x.w, 0x7632), LIFT / 16)};
    }
    auto mean = [&](int e) { return sums[0][e] + sums[0][e + 2] + (sums[1][e] + sums[1][e + 2]); };
    means = to_pair<BF16>(mean(0), mean(1));
    remainders = to_pair<BF16>(mean(0) - to_float<BF16>(means), mean(1) - to_float<BF16>(means >> 16));
  }

  // Add the product of piece p with a word of codes from each of a lane's two weight rows. In
  // bfloat16 the odd codes need no shift, since their inputs were divided by 16.
  __device__ __forceinline__ void multiply(float* sums, int p, unsigned upper, unsigned lower) const {
    auto even = [](unsigned word) { return word & 0x000f000f; };
    auto odd = [](unsigned word) { return BF16 ? word & 0x00f000f0 : word >> 4 & 0x000f000f; };
    mma<BF16>(sums, even(upper), even(lower), odd(upper), odd(lower), pieces[p].x, pieces[p].y);
    upper >>= 8, lower >>= 8;
    mma<BF16>(sums, even(upper), even(lower), odd(upper), odd(lower), pieces[p].z, pieces[p].w);
  }
};

// Multiply up to 8 x COLUMNS rows. The blocks take the tiles in rotation, one in each turn. With a
// gated activation (JOINED is 2), a tile has eight rows of each matrix. Each of a block's WARPS
// takes SLICE inputs, and copies its part of each tile into its own ring buffer of STAGES turns.
// With several SPLITS, each blockIdx.y takes a part of the inputs and writes float32 partial sums.
template <bool BF16, int GROUP, int INPUTS, int JOINED, int COLUMNS, int SLICE, int WARPS, int STAGES, int SHARED_BYTES, typename Gate, int COUNT>
__device__ __forceinline__ void few_rows(const void* x, int rows, const Matrix (&matrices)[COUNT], Gate gate, void* const* outs) {
  using Held = HeldInputs<BF16, GROUP, SLICE>;
  constexpr int SPLITS = cover(INPUTS, SLICE * WARPS), OUTPUTS = 16 / JOINED, GROUPS = SLICE / GROUP;
  constexpr int CODE_ROW = INPUTS / 2, CODE_SLICE = SLICE / 2, SCALE_ROW = INPUTS / GROUP * 2, SCALE_SLICE = 2 * GROUPS;
  constexpr int SCALES = 16 * CODE_SLICE, ZEROS = SCALES + 16 * SCALE_SLICE, STAGE = ZEROS + 16 * SCALE_SLICE;
  constexpr int ROW_LANES = CODE_SLICE / 16, COPY_ROWS = 32 / ROW_LANES;  // of one copy instruction
  static_assert(INPUTS % SLICE == 0 && CODE_SLICE % 128 == 0 && STAGE % 128 == 0, "slices must be whole lines");
  static_assert(WARPS * (STAGES * STAGE + COLUMNS * 512) <= SHARED_BYTES, "the stages and the sums must fit");

  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const unsigned split = SPLITS > 1 ? blockIdx.y : 0, slice = split * WARPS + warp;
  const bool has_slice = INPUTS % (SLICE * WARPS) == 0 || slice < INPUTS / SLICE;
  unsigned tiles = 0;
#pragma unroll
  for (int i = 0; i < COUNT / JOINED; i++) tiles += matrices[i].outputs / OUTPUTS;

  // The 16-byte units of a row's codes are swizzled, so that eight rows lie in different banks.
  auto place = [](unsigned row, unsigned unit) { return row * CODE_SLICE + (unit ^ row % 8) * 16; };
  const Shared ring = shared_address() + warp * STAGES * STAGE;
  const unsigned copy_to = kept(place(lane / ROW_LANES, lane % ROW_LANES)), read_from = kept(place(lane % 16, lane / 16));
  const unsigned code_start = kept(lane / ROW_LANES * CODE_ROW + slice * CODE_SLICE + lane % ROW_LANES * 16);
  const unsigned scale_start = kept(lane % OUTPUTS * SCALE_ROW + slice * SCALE_SLICE);
  auto begin_tile = [&](unsigned tile, int stage) {
    if (tile < tiles && has_slice) {
      Matrix chosen[] = {matrices[0], matrices[COUNT - 1]};
      void* out = outs[0];
      const size_t first = choose_matrix<OUTPUTS, JOINED>(matrices, outs, tile, chosen[0], out);
#pragma unroll
      for (int row = 0; row < 16; row += COPY_ROWS) {
        const char* codes = chosen[row / OUTPUTS].codes + first * CODE_ROW + code_start;
        begin_copy<16>(ring + stage * STAGE + (copy_to ^ row % 8 * 16) + row * CODE_SLICE, codes + row % OUTPUTS * CODE_ROW, 16);
      }
      const bool second = lane % 16 >= OUTPUTS;
      const char* scales = lane < 16 ? (second ? chosen[1].scales : chosen[0].scales) : (second ? chosen[1].zeros : chosen[0].zeros);
      begin_copy<SCALE_SLICE>(ring + stage * STAGE + SCALES + lane * SCALE_SLICE, scales + first * SCALE_ROW + scale_start, SCALE_SLICE);
    }
    end_group();
  };

  // Add up the warps' sums of a tile for the eight rows of column c, and write the results.
  auto partial_sums = (Floats(*)[WARPS][32])(shared_memory() + WARPS * STAGES * STAGE);
  auto add_up = [&](unsigned tile, unsigned c) {
    Matrix chosen[] = {matrices[0], matrices[COUNT - 1]};
    void* out = outs[0];
    const unsigned first = choose_matrix<OUTPUTS, JOINED>(matrices, outs, tile, chosen[0], out) + g;
    float totals[4] = {};
#pragma unroll 4
    for (int w = 0; w < WARPS; w++) {
      const Floats part = partial_sums[c][w][lane];
#pragma unroll
      for (int e = 0; e < 4; e++) totals[e] += part.at[e];
    }
#pragma unroll
    for (int e = 0; e < 4; e++) {
      const half_bits* bias = chosen[e / 2 % JOINED].bias;
      totals[e] = totals[e] * GROUP + (bias && !split ? to_float<BF16>(bias[first + e / 2 * 8 % OUTPUTS]) : 0);
    }
#pragma unroll
    for (int e = 0; e < 4 / JOINED; e++) {
      const unsigned row = 8 * c + 2 * t + e % 2, at = (row * SPLITS + split) * chosen->outputs + first + e / 2 * 8;
      if (row >= rows) continue;
      const float value = gate(totals[e], totals[e + 2 * (JOINED - 1)]);
      if (SPLITS > 1) ((float*)out)[at] = value;
      else ((half_bits*)out)[at] = to_pair<BF16>(value, 0);
    }
  };

#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) begin_tile(blockIdx.x + stage * gridDim.x, stage);
  wait_for_inputs();
  Held held[COLUMNS];  // rows past the end of x repeat its last
  if (has_slice) {
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) held[c].load((const uint4*)x + min(8 * c + g, rows - 1u) * (INPUTS / 8) + slice * (SLICE / 8) + t);
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) held[c].prepare();
  }

#pragma unroll 1
  for (unsigned tile = blockIdx.x, stage = 0; tile < tiles; tile += gridDim.x) {
    wait_for_groups<STAGES - 1>();
    __syncwarp();
    Floats sums[COLUMNS] = {};
    if (has_slice) {
      const char* buffer = shared_memory() + (warp * STAGES + stage) * STAGE;
      const pair* scales = (const pair*)(buffer + SCALES + g * SCALE_SLICE);
      float group_sums[COLUMNS][4];
      uint4 codes;
#pragma unroll
      for (int p = 0; p < Held::PIECES; p++) {
        if (p % 2 == 0) codes = load_matrices<false>(ring + stage * STAGE + (read_from ^ p % 8 * 16) + p / 8 * 128);
        const int group = p * 32 / GROUP;
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
          for (int e = 0; e < 4 && p * 32 % GROUP == 0; e++) group_sums[c][e] = 0;
          held[c].multiply(group_sums[c], p, p % 2 ? codes.z : codes.x, p % 2 ? codes.w : codes.y);
#pragma unroll
          for (int e = 0; e < 4 && (p + 1) * 32 % GROUP == 0; e++)
            sums[c].at[e] += group_sums[c][e] * to_float<BF16>(scales[e / 2 * 2 * SCALE_SLICE + group / 2] >> group % 2 * 16);
        }
      }
      // The sums are kept divided by GROUP, so that means can stand for x's sums, which might
      // overflow float16.
      const pair* zeros = (const pair*)(buffer + ZEROS + g * SCALE_SLICE) + t % (GROUPS / 2);
      const pair upper = zeros[0], lower = zeros[2 * SCALE_SLICE];
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) {
#pragma unroll
        for (int e = 0; e < 4; e++) sums[c].at[e] *= Held::PRODUCT_UNIT / GROUP;
        mma<BF16>(sums[c].at, upper, lower, upper, lower, held[c].means, held[c].remainders);
      }
    }
    __syncwarp();
    begin_tile(tile + STAGES * gridDim.x, stage);
    stage = stage + 1 < STAGES ? stage + 1 : 0;

    __syncthreads();
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) partial_sums[c][warp][lane] = sums[c];
    __syncthreads();
    // A multiprocessor deals its warps to four schedulers. Those with fewer warps do the adding.
#pragma unroll 1
    for (unsigned c = (warp + WARPS - WARPS % 4) % WARPS; c < COLUMNS; c += WARPS) add_up(tile, c);
  }
}
