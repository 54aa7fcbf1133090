// Dequantization of each weight format to 16-bit floats, in registers.
//
// A format is a struct that holds one run: the LENGTH consecutive weights, of BITS bits each, that
// one lane reads at once. A weight's quantized value is its code. Each quantization group of GROUP
// weights also has SCALE_BYTES in each of GROUP_ARRAYS arrays: its scale, and perhaps its zero
// (MLX's bias). `load` reads the run, and `expand(i)` returns weights 2i and 2i + 1, dequantized
// and divided by UNIT, which is a power of two.
template <bool IS_BF16, int BITS_, int GROUP_, int SCALE_BYTES_, int GROUP_ARRAYS_>
struct Packed {
  static constexpr bool BF16 = IS_BF16;
  static constexpr int BITS = BITS_, GROUP = GROUP_, SCALE_BYTES = SCALE_BYTES_, GROUP_ARRAYS = GROUP_ARRAYS_;
  static constexpr int LENGTH = BITS < 8 ? 32 : 128 / BITS, WORDS = LENGTH * BITS / 32;
  static constexpr float UNIT = 1;
  alignas(16) unsigned words[WORDS];

  __device__ __forceinline__ void read(const char* codes) {
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
      if (WORDS == 4 && i == 0) *(uint4*)words = *(const uint4*)codes;
      else if (WORDS % 4 == 2 && i % 2 == 0) ((uint2*)words)[i / 2] = ((const uint2*)codes)[i / 2];
      else if (WORDS % 2) words[i] = ((const unsigned*)codes)[i];
    }
  }
};

template <bool BF16>
__device__ __forceinline__ pair times(pair a, pair b) { return fma_pair<BF16>(a, b, 0x80008000); }

// Unquantized 16-bit weights.
template <bool BF16>
struct Plain : Packed<BF16, 16, 32, 1, 0> {
  __device__ __forceinline__ void load(const char* codes, const char*, const char*) { this->read(codes); }
  __device__ __forceinline__ pair expand(int i) const { return this->words[i]; }
};

// Return a pair of bfloat16 that are both 2^exponent.
__device__ constexpr pair power_pair(int exponent) { return (127 + exponent << 7) * 0x10001u; }

// Affine quantization: weight = code * scale + zero. Codes are packed from the lowest bit up, and
// may cross from one word into the next.
//
// Read as a bfloat16, a byte is already a float: itself times 2^-133. So one multiply-add makes the
// weights, if the scale makes up for that factor. It has room for 2^101, and UNIT is the rest.
template <bool BF16, int BITS, int GROUP>
struct Affine : Packed<BF16, BITS, GROUP, 2, 2> {
  static constexpr float UNIT = BF16 ? 0x1p32f : 1;
  pair scale, zero;

  __device__ __forceinline__ void load(const char* codes, const char* scales, const char* zeros) {
    this->read(codes);
    scale = *(const half_bits*)scales * 0x10001u, zero = *(const half_bits*)zeros * 0x10001u;
    if (!BF16) return;
    // The second of two 4-bit codes stays in the high half of its byte.
    scale = times<BF16>(scale, power_pair(101) & 0xffff | power_pair(BITS == 4 ? 97 : 101) << 16);
    zero = times<BF16>(zero, power_pair(-32));
  }

  // Return the word that holds the code at `bit`, shifted so that the code begins a byte. Many
  // codes share one shifted word.
  __device__ __forceinline__ unsigned aligned(int bit) const {
    const unsigned* word = this->words + bit / 32;
    return bit % 32 + BITS > 32 ? __funnelshift_r(word[0], word[1], bit % 8) : word[0] >> bit % 8;
  }

  __device__ __forceinline__ pair expand(int i) const {
    constexpr pair MASK = ((1 << BITS) - 1) * 0x10001;
    const int first = 2 * i * BITS, second = first + BITS;
    const unsigned word = this->words[first / 32];
    const unsigned two = permute(aligned(first), aligned(second), first / 8 % 4 | (4 + second / 8 % 4) << 8);
    pair code;
    // A float16 code is put in the mantissa of 1024, which is then subtracted.
    if (!BF16) code = fma_pair<BF16>(mask_into(two, MASK, 0x64006400), 0x3c003c00, 0xe400e400);
    else if (BITS == 4) code = permute(word & 0x0f0f0f0f, word & 0xf0f0f0f0, 0x8480 + i % 4 * 0x101);
    else if (BITS == 8) code = permute(word, 0, 0x4140 + i % 2 * 0x202);
    else code = two & MASK;
    return fma_pair<BF16>(code, scale, zero);
  }
};

// Convert two FP4 or FP8 numbers, each at the top of a byte, to a pair. Their bits are moved to
// where a 16-bit float has them, and a multiplication then corrects the exponent's bias, also for
// subnormals.
template <bool BF16, int EXPONENT, int MANTISSA>
__device__ __forceinline__ pair widen(unsigned low, int low_byte, unsigned high, int high_byte) {
  constexpr int WIDE = BF16 ? 7 : 10, BIAS = BF16 ? 127 : 15;
  constexpr pair MASK = (0x8000 | ((1 << (EXPONENT + MANTISSA)) - 1) << (WIDE - MANTISSA)) * 0x10001u;
  constexpr pair CORRECTION = ((2 * BIAS + 1 - (1 << (EXPONENT - 1))) << WIDE) * 0x10001u;
  const unsigned two = permute(low, high, 0xc480 + low_byte * 0x11 + high_byte * 0x1100);
  return times<BF16>(two << (WIDE + EXPONENT - 7) & MASK, CORRECTION);
}

// Floating-point codes, E2M1 or E4M3. In mxfp4 and mxfp8, 32 codes share a power-of-two scale. In
// nvfp4, 16 codes share an E4M3 scale.
template <bool BF16, int BITS, int GROUP>
struct SmallFloat : Packed<BF16, BITS, GROUP, 1, 1> {
  unsigned scales;

  __device__ __forceinline__ void load(const char* codes, const char* from, const char*) {
    this->read(codes);
    scales = GROUP == 16 ? *(const unsigned short*)from : *(const unsigned char*)from;
  }

  __device__ __forceinline__ pair expand(int i) const {
    const unsigned word = this->words[i * BITS / 16];
    const pair code = BITS == 4 ? widen<BF16, 2, 1>(word << 4, i % 4, word, i % 4)
                                : widen<BF16, 4, 3>(word, i % 2 * 2, word, i % 2 * 2 + 1);
    if (GROUP == 16) return times<BF16>(code, widen<BF16, 4, 3>(scales, i / 8, scales, i / 8));
    const float power = __uint_as_float(scales << 23);
    return times<BF16>(code, to_pair<BF16>(power, power));
  }
};
