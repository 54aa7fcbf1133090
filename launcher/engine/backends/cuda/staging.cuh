// Copying a block's part of x and W into shared memory, several turns before it is multiplied.
// Plain loads cannot run so far ahead: a warp that waits for one of them waits for them all.

__device__ constexpr int cover(int total, int each) { return (total + each - 1) / each; }

// A warp takes TILES x 16 rows of W and COLUMNS x 8 rows of x, four runs of inputs at a step. A block
// has ACROSS warps over the outputs, times ALONG over the inputs. A turn is a step of each warp,
// and shared memory is a ring of STAGES turns: one is multiplied while the others fill.
template <int TILES_, int COLUMNS_, int ACROSS_, int ALONG_, int STAGES_>
struct Tiling {
  static constexpr int TILES = TILES_, COLUMNS = COLUMNS_, ACROSS = ACROSS_, ALONG = ALONG_, STAGES = STAGES_;
  static constexpr int ROWS = 8 * COLUMNS, WEIGHT_ROWS = 16 * TILES * ACROSS, THREADS = 32 * ACROSS * ALONG;
};

// JOINED is 2 where a gate makes one output of two matrices. With several SPLITS each layer of the
// grid takes a part of the inputs, and writes float32 partial sums. RAGGED is whether a
// matrix ends within a block. Scales are copied for PERIOD turns at once, since a short copy costs
// as much as a long one.
template <typename Run_, typename Tiling, int INPUTS_, int JOINED_, int SPLITS_, bool RAGGED_, int PERIOD_, int SHARED_BYTES_>
struct Plan : Tiling {
  using Run = Run_;
  static constexpr int INPUTS = INPUTS_, JOINED = JOINED_, SPLITS = SPLITS_;
  static constexpr int PERIOD = PERIOD_, SHARED_BYTES = SHARED_BYTES_;
  static constexpr int OUTPUTS = Tiling::WEIGHT_ROWS / JOINED, TURN = 4 * Run::LENGTH * Tiling::ALONG;
  static constexpr int TURNS = SPLITS > 1 ? cover(INPUTS, TURN * PERIOD * SPLITS) * PERIOD : cover(INPUTS, TURN);
  static constexpr bool RAGGED = RAGGED_, OVERHANGS = TURNS * TURN * SPLITS > INPUTS;

  // The row of W, within a warp's, that lanes 4g to 4g + 3 take. Lanes that read at the same moment
  // are four rows apart, which puts them in different banks.
  static __device__ __forceinline__ unsigned weight_row() {
    const unsigned g = threadIdx.x % 32 / 4;
    return threadIdx.x / 32 / Tiling::ALONG * (OUTPUTS / Tiling::ACROSS) + g / 2 + g % 2 * 4;
  }

  // The rows from there to half h of the warp's tiles. With a gate, the halves alternate matrices.
  static __device__ constexpr int half_offset(int h) { return h % JOINED * OUTPUTS + h / JOINED * 8; }

  static __device__ __forceinline__ unsigned first_turn() { return SPLITS > 1 ? blockIdx.z * TURNS : 0; }

  // Which of a turn's runs the lane takes.
  static __device__ __forceinline__ unsigned run() { return threadIdx.x / 32 % Tiling::ALONG * 4 + threadIdx.x % 4; }
};

// One array of W, such as its codes or its scales, with SIZE bytes for each PER inputs. A buffer holds
// a slice of each row, for PERIOD turns. Where rows do not begin on words, it holds the words that
// cover the slices. Whatever lies past a row's end becomes zero.
template <typename P, int SIZE, int PER, int PERIOD>
struct Slices {
  static constexpr int ROW = P::INPUTS / PER * SIZE, SLICE = PERIOD * P::TURN / PER * SIZE;
  static constexpr bool SKEWED = ROW % 4, WHOLE = !P::OVERHANGS && ROW % SLICE == 0;
  static constexpr int UNIT = ROW % 16 == 0 ? 16 : ROW % 8 == 0 ? 8 : 4, UNITS = SLICE / UNIT + SKEWED;
  // Rows that are read together lie in different banks: padded, or with the halves of lines swapped.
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
        if (((!P::RAGGED && STRIDE <= P::OUTPUTS) || row < rows_left) && (u + LANES <= UNITS || u + threadIdx.x % LANES < UNITS))
          begin_copy<UNIT>(buffer + (to ^ swizzle(row)) + (row * PITCH + u * UNIT), from + start + (row * ROW + u * UNIT), size);
    }
  }

  // The lane's run in half h of its tiles.
  __device__ __forceinline__ const char* find(const char* buffers, unsigned turn, int h) const {
    return buffers + turn / PERIOD % BUFFERS * BUFFER + turn % PERIOD * P::TURN / PER * SIZE + own + P::half_offset(h) * PITCH;
  }
};

// The rows of x, in pieces of eight inputs. They lie in the order in which lanes read them, with
// the pieces of a run swizzled over the banks. Rows that do not exist spoil only their own results.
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
