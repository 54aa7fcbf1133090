// The matmul's software pipeline, which copies a thread block's tiles of x and W into shared memory
// several iterations before they are multiplied. The copies are asynchronous. Plain loads cannot
// run so far ahead, because a warp that waits for one of its loads waits for them all.
//
// Terms used here and in linear.cuh:
// - inputs and outputs: the K and N dimensions of x * W^T;
// - run: the consecutive weights that one lane reads at once (see formats.cuh);
// - step: four runs along K, which a warp multiplies at once;
// - turn: one iteration of the main loop, in which each warp takes one step.

// Divide, rounding up.
__device__ constexpr int cover(int total, int divisor) { return (total + divisor - 1) / divisor; }

// The tile shape. A warp takes TILES x 16 rows of W and COLUMNS x 8 rows of x. A block has ACROSS
// warps over the outputs, times ALONG warps over the inputs. Shared memory is a ring buffer of
// STAGES turns: one stage is multiplied while the others fill.
template <int TILES_, int COLUMNS_, int ACROSS_, int ALONG_, int STAGES_>
struct Tiling {
  static constexpr int TILES = TILES_, COLUMNS = COLUMNS_, ACROSS = ACROSS_, ALONG = ALONG_, STAGES = STAGES_;
  static constexpr int ROWS = 8 * COLUMNS, WEIGHT_ROWS = 16 * TILES * ACROSS, THREADS = 32 * ACROSS * ALONG;
};

// All the compile-time parameters of one matmul kernel.
// - JOINED is 2 where a gated activation combines two matrices (gate and up) into one output, else
//   1.
// - SPLITS is the split-K factor. With more than one, each blockIdx.z takes a part of the inputs
//   and writes float32 partial sums.
// - RAGGED is true if a matrix's outputs end in the middle of a block's tile.
// - PERIOD is the number of turns whose scales are copied at once, since a short copy costs as much
//   as a long one.
// - OVERHANGS is true if the last turn reaches past the end of the inputs.
template <typename Run_, typename Tiling, int INPUTS_, int JOINED_, int SPLITS_, bool RAGGED_, int PERIOD_, int SHARED_BYTES_>
struct Plan : Tiling {
  using Run = Run_;
  static constexpr int INPUTS = INPUTS_, JOINED = JOINED_, SPLITS = SPLITS_;
  static constexpr int PERIOD = PERIOD_, SHARED_BYTES = SHARED_BYTES_;
  static constexpr int OUTPUTS = Tiling::WEIGHT_ROWS / JOINED, TURN = 4 * Run::LENGTH * Tiling::ALONG;
  static constexpr int TURNS = SPLITS > 1 ? cover(INPUTS, TURN * PERIOD * SPLITS) * PERIOD : cover(INPUTS, TURN);
  static constexpr bool RAGGED = RAGGED_, OVERHANGS = TURNS * TURN * SPLITS > INPUTS;

  // Return this lane's first row of W in the block's tile. Lanes 4g to 4g + 3 share a row. Lanes
  // that read at the same moment are four rows apart, which avoids bank conflicts.
  static __device__ __forceinline__ unsigned weight_row() {
    const unsigned g = threadIdx.x % 32 / 4;
    return threadIdx.x / 32 / Tiling::ALONG * (OUTPUTS / Tiling::ACROSS) + g / 2 + g % 2 * 4;
  }

  // Return the distance in rows from `weight_row()` to half h (eight rows) of the warp's tiles.
  // With a gated activation, the halves alternate between the two matrices.
  static __device__ constexpr int half_offset(int h) { return h % JOINED * OUTPUTS + h / JOINED * 8; }

  static __device__ __forceinline__ unsigned first_turn() { return SPLITS > 1 ? blockIdx.z * TURNS : 0; }

  // Return the index of this lane's run within a turn.
  static __device__ __forceinline__ unsigned run() { return threadIdx.x / 32 % Tiling::ALONG * 4 + threadIdx.x % 4; }
};

// Stages one array of W, such as its codes or its scales, which has SIZE bytes for every PER
// inputs. A buffer holds a slice of each row, enough for PERIOD turns. If rows are not aligned to
// words (SKEWED), the buffer holds the whole words that cover the slices. Bytes past a row's end
// are set to zero.
template <typename P, int SIZE, int PER, int PERIOD>
struct Slices {
  static constexpr int ROW = P::INPUTS / PER * SIZE, SLICE = PERIOD * P::TURN / PER * SIZE;
  static constexpr bool SKEWED = ROW % 4, WHOLE = !P::OVERHANGS && ROW % SLICE == 0;
  static constexpr int UNIT = ROW % 16 == 0 ? 16 : ROW % 8 == 0 ? 8 : 4, UNITS = SLICE / UNIT + SKEWED;
  // Avoid bank conflicts between rows that are read together: pad the rows, or swap the halves of
  // their 128-byte lines.
  static constexpr bool SWIZZLED = P::Run::LENGTH / PER * SIZE == 16 && SLICE % 128 == 0;
  static constexpr int PITCH = SLICE < 32 || SWIZZLED ? UNITS * UNIT : cover(UNITS * UNIT, 16) * 16 | 16;
  static constexpr int BUFFERS = 1 + cover(P::STAGES - 1, PERIOD), BUFFER = P::WEIGHT_ROWS * PITCH;
  static constexpr int BYTES = BUFFERS * BUFFER;
  static constexpr int LANES = UNITS % 16 == 0 ? 16 : UNITS > 4 ? 8 : UNITS > 2 ? 4 : UNITS;
  static constexpr int STRIDE = P::THREADS / LANES / P::JOINED;  // between the rows that a thread copies
  static_assert(SLICE % 16 == 0 && STRIDE % 4 == 0, "a thread's copies must all have the same skew");

  const char* from;
  unsigned to, own;
  int rows_left, bytes_left;

  __device__ __forceinline__ Slices(const char* first, const char* second, unsigned first_row, int rows) {
    const unsigned matrix = threadIdx.x / LANES % P::JOINED, row = threadIdx.x / LANES / P::JOINED;
    const int lane = threadIdx.x % LANES * UNIT, start = P::first_turn() / PERIOD * SLICE + lane - (first_row + row) * ROW % 4;
    from = (matrix ? second : first) + size_t(first_row + row) * ROW + start;
    to = kept((matrix * P::OUTPUTS + row) * PITCH + lane ^ swizzle(row));
    own = kept(P::weight_row() * PITCH + (first_row + P::weight_row()) * ROW % 4 + P::run() * P::Run::LENGTH / PER * SIZE ^ swizzle(P::weight_row()));
    rows_left = kept(rows - row), bytes_left = ROW - start;
  }

  static __device__ constexpr unsigned swizzle(unsigned row) { return SWIZZLED ? row / 4 % 2 * 64 : 0; }

  __device__ __forceinline__ void begin(Shared buffers, unsigned turn) const {
    if (turn % PERIOD) return;
    const Shared buffer = buffers + turn / PERIOD % BUFFERS * BUFFER;
    const int start = turn / PERIOD * SLICE;
#pragma unroll
    for (int u = 0; u < UNITS; u += LANES) {
      const int size = WHOLE ? UNIT : max(min(bytes_left - start - u * UNIT, +UNIT), 0);
#pragma unroll
      for (int row = 0; row < P::OUTPUTS; row += STRIDE)
        if (((!P::RAGGED && P::OUTPUTS % STRIDE == 0) || row < rows_left) && (u + LANES <= UNITS || u + threadIdx.x % LANES < UNITS))
          begin_copy<UNIT>(buffer + (to ^ swizzle(row)) + (row * PITCH + u * UNIT), from + start + (row * ROW + u * UNIT), size);
    }
  }

  // Return the address of this lane's run in half h of its tiles.
  __device__ __forceinline__ const char* find(const char* buffers, unsigned turn, int h) const {
    return buffers + turn / PERIOD % BUFFERS * BUFFER + turn % PERIOD * P::TURN / PER * SIZE + own + P::half_offset(h) * PITCH;
  }
};

// Stages the rows of x, in pieces of eight inputs. The pieces are stored in the order in which
// lanes read them, and those of one run are swizzled over the banks. Rows past the end of x hold
// garbage, which affects only their own results.
template <typename P>
struct Inputs {
  static constexpr int PIECES = P::Run::LENGTH / 8, UNITS = P::TURN / 8, BUFFER = 16 * P::ROWS * UNITS;
  static constexpr int BYTES = P::STAGES * BUFFER;
  static constexpr int STRIDE = P::THREADS / UNITS, COPIES = cover(P::ROWS, STRIDE);

  const uint4* x;
  unsigned sources[COPIES], to, own;
  int rows_left;

  template <typename Source>
  __device__ __forceinline__ Inputs(const void* x, int rows, Source source)
      : x((const uint4*)x + P::first_turn() * UNITS) {
    const int unit = threadIdx.x % UNITS, row = threadIdx.x / UNITS;
#pragma unroll
    for (int i = 0; i < COPIES; i++) sources[i] = kept(source(min(row + i * STRIDE, rows - 1)) * (P::INPUTS / 8) + unit);
    to = kept(place(unit / PIECES, row, unit % PIECES)), own = kept(place(P::run(), threadIdx.x % 32 / 4, 0));
    rows_left = kept(rows - row);
  }

  static __device__ __forceinline__ unsigned place(unsigned run, unsigned row, unsigned piece) {
    const unsigned slot = ((run / 4 * P::ROWS + row) * 4 + run % 4) * PIECES + piece;
    return 16 * (slot ^ slot / 8 % PIECES);
  }

  __device__ __forceinline__ void begin(Shared buffers, unsigned turn) const {
    static_assert(STRIDE % 2 == 0, "a thread's rows must have the same swizzle");
    const int size = !P::OVERHANGS || (P::first_turn() + turn) * UNITS + threadIdx.x % UNITS < P::INPUTS / 8 ? 16 : 0;
#pragma unroll
    for (int i = 0; i < COPIES; i++)
      if (i * STRIDE < rows_left)
        begin_copy<16>(buffers + turn % P::STAGES * BUFFER + to + i * STRIDE * 64 * PIECES, x + turn * UNITS + sources[i], size);
  }

  __device__ __forceinline__ uint4 piece(const char* buffer, int column, int p) const {
    return *(const uint4*)(buffer + (own ^ 16 * p) + column * 512 * PIECES);
  }
};
