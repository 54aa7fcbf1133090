// Dequantize a matrix, or some of its rows, to 16-bit floats. Run i of the result is run source(i)
// of the matrix. A thread dequantizes one run into shared memory, so that the block's writes are
// coalesced.
template <typename Run, int THREADS, typename Source>
__device__ __forceinline__ void expand(
    const char* codes, const char* scales, const char* zeros, uint4* out, int runs, Source source) {
  constexpr int PIECES = Run::LENGTH / 8;
  __shared__ uint4 staged[THREADS][PIECES + 1];
  const size_t first = size_t(blockIdx.x) * THREADS;
  if (first + threadIdx.x < runs) {
    const size_t source_run = source(unsigned(first + threadIdx.x)), group = source_run * Run::LENGTH / Run::GROUP * Run::SCALE_BYTES;
    Run run;
    run.load(codes + source_run * Run::WORDS * 4, scales + group, zeros + group);
    auto weights = [&](int i) { return Run::UNIT == 1 ? run.expand(i) : times<Run::BF16>(run.expand(i), to_pair<Run::BF16>(Run::UNIT, Run::UNIT)); };
#pragma unroll
    for (int p = 0; p < PIECES; p++) staged[threadIdx.x][p] = {weights(4 * p), weights(4 * p + 1), weights(4 * p + 2), weights(4 * p + 3)};
  }
  __syncthreads();
#pragma unroll
  for (int p = 0; p < PIECES; p++) {
    const int piece = p * THREADS + threadIdx.x;
    if (first + piece / PIECES < runs) out[first * PIECES + piece] = staged[piece / PIECES][piece % PIECES];
  }
}
