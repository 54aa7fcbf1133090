// GEMV: one row of x times 4-bit affine weights, to decode one sequence.
//
// Dequantizing weights for the tensor cores takes so many instructions that linear.cuh cannot
// saturate the memory bandwidth. Here each thread keeps one run of 32 inputs in registers, as 16-bit
// integers, and takes its integer dot product with the packed codes of one row of W after another.
// The scale and the zero are applied once to each run's sum.

// A run of x in fixed point. The largest input gets 15 bits, so any input's error is at most 2^-15
// of the largest. This is less than the error of rounding each weight to a 16-bit float.
template <bool BF16>
struct FixedRun {
  unsigned even[8], odd[8];  // a byte of codes holds an even input's code in its low half, an odd one's in its high half
  float unit, sum;

  __device__ __forceinline__ void load(const uint4* x, bool exists) {
    alignas(16) pair pairs[16] = {};
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (exists) ((uint4*)pairs)[i] = x[i];
    float inputs[32], peaks[4] = {}, sums[4] = {};
#pragma unroll
    for (int i = 0; i < 32; i++) {
      inputs[i] = to_float<BF16>(pairs[i / 2] >> i % 2 * 16);
      peaks[i % 4] = fmaxf(peaks[i % 4], fabsf(inputs[i]));
      sums[i % 4] += inputs[i];
    }
    sum = sums[0] + sums[1] + (sums[2] + sums[3]);  // this sum also carries a NaN to the result
    const float peak = fmaxf(fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])), 1e-30f);
    // Scale by a power of two, so that inputs near the peak stay exact.
    const unsigned exponent = __float_as_uint(peak) >> 23;
    const float inverse = __uint_as_float(268 - exponent << 23);
    unit = __uint_as_float(exponent - 14 << 23);
    // Adding 1.5 * 2^23 rounds a float to an integer, which is then in its low bits.
    auto fixed = [&](int i) { return __float_as_uint(fmaf(inputs[i], inverse, 12582912.f)); };
#pragma unroll
    for (int i = 0; i < 8; i++) {
      even[i] = permute(fixed(4 * i), fixed(4 * i + 2), 0x5410);
      odd[i] = permute(fixed(4 * i + 1), fixed(4 * i + 3), 0x5410);
    }
  }

  __device__ __forceinline__ float dot(uint4 codes, float scale, float zero) const {
    const unsigned words[] = {codes.x, codes.y, codes.z, codes.w};
    int low = 0, high = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const unsigned lows = words[i] & 0x0f0f0f0f, highs = words[i] & 0xf0f0f0f0;
      low = dot_bytes<true>(even[2 * i + 1], lows, dot_bytes<false>(even[2 * i], lows, low));
      high = dot_bytes<true>(odd[2 * i + 1], highs, dot_bytes<false>(odd[2 * i], highs, high));
    }
    return (low + (high >> 4)) * unit * scale + zero * sum;
  }
};

// Sum each of four values over a warp. Lanes 8i to 8i + 7 get the sum of value i.
__device__ __forceinline__ float sum_four(const float (&values)[4]) {
  auto trade = [](float first, float second, int apart) {
    const bool upper = threadIdx.x & apart;
    return (upper ? second : first) + __shfl_xor_sync(~0u, upper ? first : second, apart);
  };
  return lanes_sum<8>(trade(trade(values[0], values[2], 16), trade(values[1], values[3], 16), 8));
}

// Compute OUTPUTS consecutive outputs in each block. A warp takes 1,024 of the inputs.
// A turn (one iteration of the main loop) takes four rows of weights: with a gated activation, two from each
// matrix. Each warp copies its part of those rows into its own ring buffer of STAGES turns, so
// warps do not wait for one another until the end.
template <bool BF16, int GROUP, int INPUTS, int JOINED, int OUTPUTS, int STAGES, int SHARED_BYTES, typename Gate, int COUNT>
__device__ __forceinline__ void matvec(const void* x, const Matrix (&matrices)[COUNT], Gate gate, void* const* outs) {
  constexpr int WARPS = cover(INPUTS, 1024), TURN_OUTPUTS = 4 / JOINED;
  constexpr int CODE_ROW = INPUTS / 2, SCALE_ROW = INPUTS / GROUP * 2, SCALE_SLICE = 1024 / GROUP * 2;
  constexpr int STAGE = 4 * 512 + 8 * SCALE_SLICE, UNIT = SCALE_SLICE / 4;
  static_assert(OUTPUTS % TURN_OUTPUTS == 0 && SCALE_ROW % UNIT == 0, "copies must be whole");
  static_assert(WARPS * (STAGES * STAGE + 4 * OUTPUTS * JOINED) <= SHARED_BYTES, "the stages and the sums must fit");

  Matrix chosen[] = {matrices[0], matrices[COUNT - 1]};
  void* out = outs[0];
  const unsigned first_output = choose_matrix<OUTPUTS, JOINED>(matrices, outs, blockIdx.x, chosen[0], out);
  const int outputs = min(chosen->outputs - first_output, unsigned(OUTPUTS)), turns = outputs / TURN_OUTPUTS;
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const bool has_run = INPUTS % 1024 == 0 || threadIdx.x < INPUTS / 32;

  // Four lanes copy each row's scales, and four its zeros.
  const unsigned scale_row = lane / 8, scale_start = warp * SCALE_SLICE + lane % 4 * UNIT;
  const bool second = JOINED > 1 && scale_row % 2, has_scales = INPUTS % 1024 == 0 || scale_start < SCALE_ROW;
  const char* scales = lane / 4 % 2 ? (second ? chosen[1].zeros : chosen[0].zeros) : (second ? chosen[1].scales : chosen[0].scales);
  scales += size_t(first_output + scale_row / JOINED) * SCALE_ROW + has_scales * scale_start;
  const size_t code_start = size_t(first_output) * CODE_ROW + has_run * threadIdx.x * 16;
  const Shared ring = shared_address() + warp * STAGES * STAGE;
  auto begin_turn = [&](int turn, int stage) {
    if (turn < turns) {
#pragma unroll
      for (int row = 0; row < 4; row++) {
        const char* codes = chosen[row % JOINED].codes + code_start + turn * (TURN_OUTPUTS * CODE_ROW);
        begin_copy<16>(ring + stage * STAGE + row * 512 + lane * 16, codes + row / JOINED * CODE_ROW, has_run * 16);
      }
      begin_copy<UNIT>(ring + stage * STAGE + 2048 + lane * UNIT, scales + turn * (TURN_OUTPUTS * SCALE_ROW), has_scales * UNIT);
    }
    end_group();
  };
#pragma unroll
  for (int turn = 0; turn < STAGES; turn++) begin_turn(turn, turn);
  wait_for_inputs();
  FixedRun<BF16> run;
  run.load((const uint4*)x + threadIdx.x * 4, has_run);

  auto sums = (float(*)[OUTPUTS * JOINED])(shared_memory() + WARPS * STAGES * STAGE);
#pragma unroll 1
  for (int turn = 0, stage = 0; turn < turns; turn++, stage = stage + 1 < STAGES ? stage + 1 : 0) {
    wait_for_groups<STAGES - 1>();
    __syncwarp();
    const char* buffer = shared_memory() + (warp * STAGES + stage) * STAGE;
    uint4 codes[4];
    half_bits factors[8];
#pragma unroll
    for (int row = 0; row < 4; row++) {
      codes[row] = ((const uint4*)buffer)[row * 32 + lane];
#pragma unroll
      for (int i = 2 * row; i < 2 * row + 2; i++) factors[i] = ((const half_bits*)(buffer + 2048 + i * SCALE_SLICE))[lane * 32 / GROUP];
    }
    __syncwarp();
    begin_turn(turn + STAGES, stage);
    float dots[4];
#pragma unroll
    for (int row = 0; row < 4; row++) dots[row] = run.dot(codes[row], to_float<BF16>(factors[2 * row]), to_float<BF16>(factors[2 * row + 1]));
    const float total = sum_four(dots);
    if (lane % 8 == 0) sums[warp][turn * 4 + lane / 8] = total;
  }
  __syncthreads();
  for (int output = threadIdx.x; output < outputs; output += 32 * WARPS) {
    float totals[JOINED] = {};
#pragma unroll
    for (int m = 0; m < JOINED; m++) {
      if (chosen[m].bias) totals[m] = to_float<BF16>(chosen[m].bias[first_output + output]);
#pragma unroll
      for (int w = 0; w < WARPS; w++) totals[m] += sums[w][output * JOINED + m];
    }
    ((half_bits*)out)[first_output + output] = to_pair<BF16>(gate(totals[0], totals[JOINED - 1]), 0);
  }
}
