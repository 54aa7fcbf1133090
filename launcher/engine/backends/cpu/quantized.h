// Products with quantized weights, as dot products of bytes.
//
// A weight is `scale * code + bias`, with a scale and a bias for each group of columns. The input is
// rounded to 8 bits in the same groups. A group then adds
//   input scale * (scale * dot(codes, input codes) + bias * sum(input codes)).
//
// Activations have outliers, which would leave the rest of their group few levels. So the scale
// suits a group's second largest input, and the largest gets a second byte.
#pragma once

#include "panels.h"

constexpr int SPAN = 2048;  // the columns whose scales and biases are unpacked at once
constexpr int MIN_GROUP = 32, MAX_GROUP = 128;
constexpr int HIGH_SHIFT = 7;  // an outlier's code is its low byte plus its high byte shifted by this

struct Format {
  int64_t bits;  // 0 for weights that are not quantized
  int64_t group_size;
  int64_t is_mxfp4;
  Type type;  // of plain weights, of affine scales and biases, and of a layer's bias

  bool has_signed_codes() const { return bits == 8 && !TAKES_UNSIGNED_BYTES; }
};

// A quantized input row holds its codes, and then one of these for each group.
struct InputGroup {
  float scale, sum_of_codes;
  uint32_t outlier_quad;  // which four of the group's codes include its largest
  uint32_t high_bytes;    // for those four: what their codes have beyond a byte
};

// Rounds one input row to 8 bits, in the order in which `unpack_codes` gives the weights.
inline void quantize_input(char* row, const void* x, Type type, int64_t width, Format format) {
  const int per_byte = format.bits == 2 || format.bits == 4 ? 8 / format.bits : 1;
  const int per_word = 4 * per_byte;
  uint8_t places[16];  // where each of 16 consecutive inputs goes
  Bytes16 order;
  for (int i = 0; i < 16; i++) {
    places[i] = i - i % per_word + i % per_byte * 4 + i % per_word / per_byte;
    order[places[i]] = i;
  }
  InputGroup* group = (InputGroup*)(row + width);
  for (int64_t start = 0; start < width; start += format.group_size, group++) {
    // Magnitudes are compared as integers, whose lowest bits are replaced by their position.
    Ints firsts = {}, seconds = {};
    for (int i = 0; i < format.group_size; i += LANES) {
      const Ints keys = ((Ints)load(x, type, start + i) & 0x7fffff80) | (lane_numbers() + i);
      seconds = larger(seconds, smaller(firsts, keys));
      firsts = larger(firsts, keys);
    }
    const Ints first = reduce(firsts, larger);
    const Ints second = reduce(firsts == first ? seconds : firsts, larger);
    const Floats least_range = larger(splat(1e-25f), (Floats)(first | 0x7f) / (1 << HIGH_SHIFT));
    const Floats scale = larger((Floats)(second | 0x7f), least_range) / 127;  // NaN if any input is
    const Floats inverse = 1.0f / scale;
    int32_t codes[MAX_GROUP];
    Ints sum = {};
    for (int i = 0; i < format.group_size; i += LANES) {
      const Ints rounded = nearest(load(x, type, start + i) * inverse);
      const Bytes bytes = __builtin_convertvector(rounded, Bytes);
      std::memcpy(codes + i, &rounded, sizeof rounded);
      std::memcpy(row + start + i, &bytes, sizeof bytes);
      sum += rounded;
    }
    const uint32_t outlier = first[0] & 0x7f, place = outlier / 16 * 16 + places[outlier % 16];
    const int high = codes[outlier] / (1 << HIGH_SHIFT);
    row[start + outlier] = codes[outlier] % (1 << HIGH_SHIFT);
    *group = {scale[0], (float)reduce(sum, add)[0], place / 4,
              (uint32_t)(uint8_t)high << place % 4 * 8};
  }
  for (int64_t i = 0; i < width; i += 16) {
    const Bytes16 ordered = __builtin_shuffle(read<Bytes16>(row + i), order);
    std::memcpy(row + i, &ordered, 16);
  }
}

// Unpacks codes of any width, in their own order. Each 32 of them fill BITS words.
template <int BITS>
void spread_codes(const Words (*words)[2], int length, Words (*codes)[2]) {
  constexpr uint32_t TWO = (1 << 2 * BITS) - 1, ONE = ((1 << BITS) - 1) * 0x10001;
  for (int run = 0; run < length / 32; run++, words += BITS, codes += 8) {
    for (int half = 0; half < 2; half++) {
      UNROLL for (int quad = 0; quad < 8; quad++) {
        const int word = 4 * BITS * quad / 32, shift = 4 * BITS * quad % 32;
        Words four = words[word][half] >> shift;
        if (shift + 4 * BITS > 32) four |= words[word + 1][half] << (32 - shift);
        const Words pairs = (four & TWO) | (four << (16 - 2 * BITS) & TWO << 16);
        codes[quad][half] = (pairs & ONE) | (pairs << (8 - BITS) & ONE << 8);
      }
    }
  }
}

// An mxfp4 code becomes 12 plus twice its value, which is a byte from 0 to 24.
constexpr Bytes16 MXFP4_BYTES = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// Unpacks `length` columns from `start` on, to one byte for each code and four codes in each lane.
inline void unpack_codes(
    Rows rows, Format format, int64_t start, int length, Prefetcher& ahead, Words (*codes)[2]) {
  const auto unpack = [&](auto take) {
    for_each_word<50>(rows, start * format.bits / 8, length * format.bits / 8, ahead, take);
  };
  if (format.is_mxfp4) {
    unpack([=](int64_t word, int half, Words lanes) {
      codes[2 * word][half] = look_up(MXFP4_BYTES, lanes & 0x0f0f0f0f);
      codes[2 * word + 1][half] = look_up(MXFP4_BYTES, lanes >> 4 & 0x0f0f0f0f);
    });
  } else if (format.bits == 4) {
    unpack([=](int64_t word, int half, Words lanes) {
      codes[2 * word][half] = lanes & 0x0f0f0f0f;
      codes[2 * word + 1][half] = lanes >> 4 & 0x0f0f0f0f;
    });
  } else if (format.bits == 2) {
    unpack([=](int64_t word, int half, Words lanes) {
      UNROLL for (int i = 0; i < 4; i++) codes[4 * word + i][half] = lanes >> 2 * i & 0x03030303;
    });
  } else {
    Words packed[CODE_CHUNK / 4][2];
    Words(*words)[2] = format.bits == 8 ? codes : packed;
    const uint32_t signs = format.has_signed_codes() ? 0x80808080 : 0;
    unpack([=](int64_t word, int half, Words lanes) { words[word][half] = lanes ^ signs; });
    if (format.bits == 1) spread_codes<1>(words, length, codes);
    if (format.bits == 3) spread_codes<3>(words, length, codes);
    if (format.bits == 5) spread_codes<5>(words, length, codes);
    if (format.bits == 6) spread_codes<6>(words, length, codes);
  }
}

// The scales and biases of one span of a panel.
struct Groups {
  Floats scales[SPAN / MIN_GROUP][2], biases[SPAN / MIN_GROUP][2];

  void unpack(Rows scale_rows, Rows bias_rows, Format format, int64_t first, int count,
              Prefetcher& scales_ahead, Prefetcher& biases_ahead) {
    if (format.is_mxfp4) {  // each scale is a byte: the exponent of a float32
      for_each_word(scale_rows, first, count, scales_ahead, [&](int64_t word, int half, Words lanes) {
        UNROLL for (int i = 0; i < 4; i++) {
          scales[4 * word + i][half] = (Floats)((lanes >> 8 * i & 0xff) << 23) * 0.5f;
          biases[4 * word + i][half] = scales[4 * word + i][half] * -12.0f;
        }
      });
      return;
    }
    unpack_floats(scale_rows, format.type, first, count, scales_ahead, scales);
    unpack_floats(bias_rows, format.type, first, count, biases_ahead, biases);
    for (int group = 0; format.has_signed_codes() && group < count; group++)
      for (int half = 0; half < 2; half++) biases[group][half] += 128.0f * scales[group][half];
  }
};

// Multiplies unpacked codes by `length` columns of each quantized input row, from `start` on.
// It does the half of the prefetching that `unpack_codes` leaves.
template <bool SIGNED>
void multiply_codes(const Words (*codes)[2], const Groups& groups, Format format,
                    const char* const* inputs, int num_rows, int64_t width, int start, int length,
                    Sums sums, Prefetcher& ahead) {
  const int group_size = format.group_size, group_bytes = PANEL * group_size * format.bits / 8;
  const int first_group = start / group_size, first_in_span = start % SPAN / group_size;
  for_each_tile(num_rows, [&]<int COUNT>(int first) {
    const char* rows[COUNT];
    UNROLL for (int row = 0; row < COUNT; row++) rows[row] = inputs[first + row];
    const Words(*weights)[2] = codes;
    int64_t column = start;
    for (int group = 0; column < start + length; group++) {
      const auto input_group = [&](int row) {
        return (const InputGroup*)(rows[row] + width) + first_group + group;
      };
      ahead.fetch(group_bytes / 4);
      Ints dots[COUNT][2];
      UNROLL for (int row = 0; row < COUNT; row++) {
        const Words* quad = weights[input_group(row)->outlier_quad];
        const Words high = input_group(row)->high_bytes + Words{};
        UNROLL for (int half = 0; half < 2; half++)
          dots[row][half] = dot<SIGNED>(Ints{}, quad[half], high) << HIGH_SHIFT;
      }
      for (const int64_t end = column + group_size; column < end;) {
        UNROLL for (int step = 0; step < 2; step++, column += 4, weights++) {
          UNROLL for (int row = 0; row < COUNT; row++) {
            const Words x = read<uint32_t>(rows[row] + column) + Words{};
            dots[row][0] = dot<SIGNED>(dots[row][0], (*weights)[0], x);
            dots[row][1] = dot<SIGNED>(dots[row][1], (*weights)[1], x);
          }
        }
      }
      ahead.fetch(group_bytes / 4);
      const Floats* scales = groups.scales[first_in_span + group];
      const Floats* biases = groups.biases[first_in_span + group];
      UNROLL for (int row = 0; row < COUNT; row++) {
        const float scale = input_group(row)->scale, sum_of_codes = input_group(row)->sum_of_codes;
        UNROLL for (int half = 0; half < 2; half++)
          sums.row(first + row)[half] +=
              scale * (to_floats(dots[row][half]) * scales[half] + sum_of_codes * biases[half]);
      }
    }
  });
}
