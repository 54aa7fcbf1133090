// Vectors and the few operations on them that differ between AVX-512, AVX2 and NEON.
// All other code is written once, with GCC's vector extensions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#include <immintrin.h>
#define AVX512 1
constexpr int LANES = 16, TILE_ROWS = 8;
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define AVX2 1
constexpr int LANES = 8, TILE_ROWS = 4;
#elif defined(__aarch64__)
#include <arm_neon.h>
#define NEON 1
constexpr int LANES = 4, TILE_ROWS = 8;
#else
#error "the kernels need AVX2 or NEON"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

constexpr int VECTOR_BYTES = 4 * LANES;
typedef float Floats __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef uint8_t Bytes16 __attribute__((vector_size(16)));

// The floating-point types, numbered as in kernel.py.
enum Type : int64_t { FLOAT32, BFLOAT16, FLOAT16 };

constexpr int size_of(Type type) { return type == FLOAT32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
INLINE T read(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

// Reads fewer bytes than a vector has, and fills the rest with zeros.
INLINE Words read_partial(const void* source, int num_bytes) {
#if AVX512
  return (Words)_mm512_maskz_loadu_epi8(_bzhi_u64(~0ull, num_bytes), source);
#else
  Words words = {};
  std::memcpy(&words, source, num_bytes);
  return words;
#endif
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(numbers);
}

// Combines all lanes with `combine`, and leaves the result in each.
template <class Vector, class Combine>
INLINE Vector reduce(Vector values, Combine combine) {
  UNROLL for (int distance = LANES / 2; distance; distance /= 2)
    values = combine(values, __builtin_shuffle(values, lane_numbers() ^ distance));
  return values;
}

constexpr auto add = [](auto a, auto b) { return a + b; };
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto smaller = [](auto a, auto b) { return a < b ? a : b; };

#if AVX512

INLINE Words widen(Halves x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Floats from_float16(Halves x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Halves to_float16(Floats x) { return (Halves)_mm512_cvtps_ph(x, 0); }
INLINE Ints nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }

INLINE Words look_up(Bytes16 table, Words indices) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)indices);
}

#elif AVX2

INLINE Words widen(Halves x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Floats from_float16(Halves x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Halves to_float16(Floats x) { return (Halves)_mm256_cvtps_ph(x, 0); }
INLINE Ints nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }

INLINE Words look_up(Bytes16 table, Words indices) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)indices);
}

#else

INLINE Words widen(Halves x) { return (Words)vmovl_u16((uint16x4_t)x); }
INLINE Floats from_float16(Halves x) { return (Floats)vcvt_f32_f16((float16x4_t)x); }
INLINE Halves to_float16(Floats x) { return (Halves)vcvt_f16_f32((float32x4_t)x); }
INLINE Ints nearest(Floats x) { return (Ints)vcvtnq_s32_f32((float32x4_t)x); }

INLINE Words look_up(Bytes16 table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

#endif

// Whether `dot` takes weights of up to 255. If not, 8-bit weights are centred and passed as SIGNED.
#if AVX512 || defined(__AVXVNNI__)
constexpr bool TAKES_UNSIGNED_BYTES = true;
#else
constexpr bool TAKES_UNSIGNED_BYTES = false;
#endif

// Adds to each lane of `sums` the dot product of that lane's four weights and four signed inputs.
template <bool SIGNED>
INLINE Ints dot(Ints sums, Words weights, Words inputs) {
#if AVX512
  // With the intrinsic, GCC copies each sum to another register and back.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
  return sums;
#elif defined(__AVXVNNI__)
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
#elif AVX2
  const __m256i w = (__m256i)weights, x = (__m256i)inputs;
  const __m256i pairs = SIGNED ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                               : _mm256_maddubs_epi16(w, x);
  sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sums));  // or GCC reorders the additions, and runs out of registers
  return sums;
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
#else
  const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x));
  return (Ints)vpadalq_s16((int32x4_t)sums, pairs);
#endif
}

// Transposes a square of words. The first two rounds stay within 128 bits, where shuffles are cheap.
INLINE void transpose(Words (&rows)[LANES]) {
  const Ints lane = lane_numbers(), quad = lane & ~3;
  const Ints words = quad + (lane & 3) / 2 + (lane & 1) * LANES;
  const Ints pairs = quad + (lane & 1) + (lane & 2) / 2 * LANES;
  UNROLL for (int row = 0; row < LANES; row += 4) {
    Words* four = rows + row;
    const Words low01 = __builtin_shuffle(four[0], four[1], words);
    const Words high01 = __builtin_shuffle(four[0], four[1], words + 2);
    const Words low23 = __builtin_shuffle(four[2], four[3], words);
    const Words high23 = __builtin_shuffle(four[2], four[3], words + 2);
    four[0] = __builtin_shuffle(low01, low23, pairs);
    four[1] = __builtin_shuffle(low01, low23, pairs + 2);
    four[2] = __builtin_shuffle(high01, high23, pairs);
    four[3] = __builtin_shuffle(high01, high23, pairs + 2);
  }
  const Ints even_quads = 2 * quad + (lane & 3);
  UNROLL for (int distance = 4; distance < LANES; distance *= 2) {
    UNROLL for (int row = 0; row < LANES; row++) {
      if (row & distance) continue;
      const Words first = rows[row], second = rows[row + distance];
      rows[row] = __builtin_shuffle(first, second, even_quads);
      rows[row + distance] = __builtin_shuffle(first, second, even_quads + 4);
    }
  }
}

// Loads `count` numbers, or a whole vector if there are more, from element `index` on.
INLINE Floats load(const void* array, Type type, int64_t index, int64_t count = LANES) {
  const char* source = (const char*)array + index * size_of(type);
  Words partial;
  if (count < LANES) {
    partial = read_partial(source, count * size_of(type));
    source = (const char*)&partial;
  }
  if (type == FLOAT32) return read<Floats>(source);
  const Halves halves = read<Halves>(source);
  return type == BFLOAT16 ? (Floats)(widen(halves) << 16) : from_float16(halves);
}

INLINE Halves to_bfloat16(Floats values) {
  const Words bits = (Words)values;
  const Words rounded = values == values ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Halves);
}

// The opposite of `load`. It rounds to the nearest number of `type`.
INLINE void store(void* array, Type type, int64_t index, Floats values, int64_t count = LANES) {
  char* target = (char*)array + index * size_of(type);
  if (type == FLOAT32) {
    if (count >= LANES) std::memcpy(target, &values, sizeof values);
    else std::memcpy(target, &values, 4 * count);
    return;
  }
  const Halves halves = type == BFLOAT16 ? to_bfloat16(values) : to_float16(values);
  if (count >= LANES) std::memcpy(target, &halves, sizeof halves);
  else std::memcpy(target, &halves, 2 * count);
}

// Copies `count` numbers, converting their type.
inline void convert(void* target, Type target_type, const void* source, Type type, int64_t count) {
  for (int64_t i = 0; i < count; i += LANES)
    store(target, target_type, i, load(source, type, i, count - i), count - i);
}

// e to the power of x, to float32's precision. It is 0 below -87, and NaN for NaN.
INLINE Floats exponential(Floats x) {
  const Floats bounded = x > 88.0f ? splat(88) : x;
  const Ints exponent = nearest(bounded * 1.44269504f);
  // ln 2 is split in two, so that the first product is exact.
  const Floats rest =
      bounded - to_floats(exponent) * 0.693359375f + to_floats(exponent) * 2.12194440e-4f;
  Floats series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = series * rest + term;
  return x < -87.0f ? Floats{} : series * (Floats)(((Words)exponent + 127) << 23);
}

INLINE Floats logistic(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats square = x * x;  // near 0 the logistic form cancels, so a series takes over
  const Floats series = x + x * square * (-1.0f / 3 + square * (2.0f / 15 - square * 17 / 315));
  return square < 0.04f ? series : 2.0f * logistic(2.0f * x) - 1.0f;
}
