// The inner loops of every matrix product.
//
// A panel is PANEL consecutive rows of a matrix, which give PANEL outputs. It is unpacked a chunk at
// a time into the L1 cache, transposed so that each lane belongs to one output. Every row of the
// input then multiplies that chunk, with no sum across lanes. So weights stay in MLX's layout, are
// read once for a whole batch, and give a row the same result in any batch.
#pragma once

#include "simd.h"

constexpr int PANEL = 2 * LANES;
constexpr int FLOAT_CHUNK = 128;  // the most columns that are unpacked at once, as floats
constexpr int CODE_CHUNK = 512;   // and as bytes

// Walks through memory that will be read soon. A panel's rows are read side by side, which the
// hardware does not predict, so the next panel is fetched in order while this one is used.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const char* first, int64_t num_bytes)
      : next(first), end(first + num_bytes / STREAMS), stride(num_bytes / STREAMS) {}

  // Fetches at least this many more bytes. Small steps let the arithmetic go on meanwhile.
  INLINE void fetch(int num_bytes) {
    for (; num_bytes > 0 && next < end; num_bytes -= 64 * STREAMS, next += 64) {
      UNROLL for (int stream = 0; stream < STREAMS; stream++)
        __builtin_prefetch(next + stream * stride, 0, 2);
    }
  }

 private:
  static constexpr int STREAMS = 4;  // a core reads a third faster from four places than from one
  const char *next = nullptr, *end = nullptr;
  int64_t stride = 0;
};

// Some rows of a matrix in memory. Rows from `count` up to PANEL read as zeros.
struct Rows {
  const char* first;
  int64_t stride;  // in bytes
  int count;
};

// Calls `take(word, half, lanes)` for each 32-bit word of the rows' bytes [start, start + length).
// `half` is 0 for the panel's first LANES rows, and 1 for the others. Up to LANES - 1 words of zeros
// follow the last. It prefetches PERCENT of what it reads.
template <int PERCENT = 100, class Take>
INLINE void for_each_word(Rows rows, int64_t start, int length, Prefetcher& ahead, Take take) {
  for (int half = 0; half < 2; half++) {
    const int count = rows.count - half * LANES;
    for (int offset = 0; offset < length; offset += VECTOR_BYTES) {
      const char* source = rows.first + half * LANES * rows.stride + start + offset;
      Words square[LANES];
      if (count >= LANES && offset + VECTOR_BYTES <= length) {
        UNROLL for (int row = 0; row < LANES; row++, source += rows.stride) {
          square[row] = read<Words>(source);
          asm("" : "+r"(source));  // one running pointer, in place of LANES that spill
        }
      } else {
        const int num_bytes = std::min(length - offset, VECTOR_BYTES);
        UNROLL for (int row = 0; row < LANES; row++, source += rows.stride)
          square[row] = read_partial(source, row < count ? num_bytes : 0);
      }
      ahead.fetch(LANES * VECTOR_BYTES * PERCENT / 100);
      transpose(square);
      UNROLL for (int word = 0; word < LANES; word++)
        take(int64_t{offset / 4} + word, half, square[word]);
    }
  }
}

// Unpacks `length` columns of floating-point rows, from column `start` on.
inline void unpack_floats(
    Rows rows, Type type, int64_t start, int length, Prefetcher& ahead, Floats (*panel)[2]) {
  const auto unpack = [&](auto take) {
    for_each_word(rows, start * size_of(type), length * size_of(type), ahead, take);
  };
  if (type == FLOAT32) {
    unpack([=](int64_t word, int half, Words lanes) { panel[word][half] = (Floats)lanes; });
  } else if (type == BFLOAT16) {
    unpack([=](int64_t word, int half, Words lanes) {
      panel[2 * word][half] = (Floats)(lanes << 16);
      panel[2 * word + 1][half] = (Floats)(lanes & 0xffff0000);
    });
  } else {
    unpack([=](int64_t word, int half, Words lanes) {
      panel[2 * word][half] = from_float16(__builtin_convertvector(lanes, Halves));
      panel[2 * word + 1][half] = from_float16(__builtin_convertvector(lanes >> 16, Halves));
    });
  }
}

// Calls `tile<COUNT>(first)` for runs of rows whose sums fit in registers: long runs, then shorter.
template <int COUNT = TILE_ROWS, class Tile>
INLINE void for_each_tile(int num_rows, Tile tile, int first = 0) {
  for (; first + COUNT <= num_rows; first += COUNT) tile.template operator()<COUNT>(first);
  if constexpr (COUNT > 1) for_each_tile<(COUNT > 4 ? COUNT / 2 : COUNT - 1)>(num_rows, tile, first);
}

// Where the products of input row `r` are added: two vectors at `first + r * stride`.
struct Sums {
  Floats* first;
  int stride;

  Floats* row(int index) const { return first + index * stride; }
};

// Multiplies a panel by `length` columns of each input row, from column `start` on.
inline void multiply_floats(const Floats (*panel)[2], const char* const* inputs, int num_rows,
                            int64_t start, int length, Sums sums) {
  for_each_tile(num_rows, [&]<int COUNT>(int first) {
    Floats totals[COUNT][2] = {};
    for (int column = 0; column < length; column++) {
      UNROLL for (int row = 0; row < COUNT; row++) {
        const float x = read<float>(inputs[first + row] + 4 * (start + column));
        totals[row][0] += x * panel[column][0];
        totals[row][1] += x * panel[column][1];
      }
    }
    UNROLL for (int row = 0; row < COUNT; row++) {
      sums.row(first + row)[0] += totals[row][0];
      sums.row(first + row)[1] += totals[row][1];
    }
  });
}
