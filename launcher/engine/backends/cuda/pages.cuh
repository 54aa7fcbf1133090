// The layout of the paged KV cache, with the code that writes and reads it.
//
// A page holds 256 tokens of every layer, as [layer][head][8 tiles]. A tile holds 32 keys and then
// their values, stored as the fragments that a warp feeds to `mma`: 8 elements for each lane.
// Fragments are interleaved so that every load by a warp is 512 contiguous bytes. If BITS is under
// 16, every GROUP elements of a token share a scale and a bias, which are stored at the end of the
// tile.
template <bool BF16_, int HEADS_, int DK_, int DV_, int BITS, int GROUP>
struct Pages {
  static constexpr bool BF16 = BF16_, QUANTIZED = BITS < 16;
  static constexpr int HEADS = HEADS_, DK = DK_, DV = DV_;
  static constexpr int VALUES = 4 * DK * BITS, KEY_SCALES = VALUES + 4 * DV * BITS;
  static constexpr int VALUE_SCALES = KEY_SCALES + (BITS < 16) * DK / GROUP * 128;
  static constexpr int TILE = VALUE_SCALES + (BITS < 16) * DV / GROUP * 128;

  template <bool EXPANDED>
  using Form = Pages<BF16, HEADS, DK, DV, EXPANDED ? 16 : BITS, GROUP>;

  static __device__ __forceinline__ char* tile(const Row& row, int layer, int head, int n) {
    return row.blocks[n / 8] + ((long long)(layer * HEADS + head) * 8 + n % 8) * TILE;
  }

  // Load a fragment of keys, dequantized. Lane 4g + t gets eight dimensions, from 32(from + p) + 8t
  // on, of key 8(g / 2) + 2j + g % 2.
  static __device__ __forceinline__ uint4 keys(const char* tile, int from, int p, int j, int lane) {
    const uint4 codes = fragment(tile + from * 128 * BITS, p * 4 + j, lane);
    if (BITS == 16) return codes;
    const uint4 four = ((const uint4*)(tile + KEY_SCALES))[(from * 32 / GROUP + p * 32 / GROUP) * 8 + lane / 4];
    const pair both = word(four, j), scale = __byte_perm(both, 0, 0x1010), bias = __byte_perm(both, 0, 0x3232);
    return scaled(codes, {scale, scale, scale, scale}, {bias, bias, bias, bias});
  }

  // Load a fragment of values, dequantized. Lane 4g + t gets dimension 8(from + i) + g of eight
  // values, from value 8t on.
  static __device__ __forceinline__ uint4 values(const char* tile, int from, int i, int lane) {
    const uint4 codes = fragment(tile + VALUES + from * 32 * BITS, i, lane);
    if (BITS == 16) return codes;
    const uint4* scales = (const uint4*)(tile + VALUE_SCALES) + (from * 8 / GROUP + i * 8 / GROUP) * 8 + lane % 4;
    return scaled(codes, scales[0], scales[4]);
  }

  // Dequantize a tile into a 16-bit tile at `to`. The block's warps divide the fragments among
  // them.
  template <int WARPS>
  static __device__ __forceinline__ void expand(const char* tile, char* to) {
    static_assert(DK / 8 % WARPS == 0 && DV / 8 % WARPS == 0, "each warp takes as many");
    const int lane = threadIdx.x % 32;
    expand_part<DK / 8 / WARPS, WARPS>(to, [=](int i) { return keys(tile, 0, i / 4, i % 4, lane); });
    expand_part<DV / 8 / WARPS, WARPS>(to + Form<true>::VALUES, [=](int i) { return values(tile, 0, i, lane); });
  }

  // Write the new keys and values to the cache. A block stores one token of one head, and a thread
  // one dimension.
  static __device__ __forceinline__ void append(const void* k, const void* v, const Row* rows, int layer) {
    const Row row = rows[blockIdx.z];
    const int position = row.past + blockIdx.x, slot = position % 32, d = threadIdx.x;
    const long long token = (row.first + blockIdx.x) * HEADS + blockIdx.y;
    char* to = blockIdx.x < row.count ? tile(row, layer, blockIdx.y, position / 32) : nullptr;
    wait_for_inputs();
    if (!to) return;
    pair both;
    if (d < DK) {
      const int g = slot / 8 * 2 + slot % 2, j = slot % 8 / 2;
      put(to, d / 32 * 4 + j, g * 4 + d % 32 / 8, d % 8, encode((const half_bits*)k + token * DK, d, both));
      if (BITS < 16 && d % GROUP == 0) ((pair*)(to + KEY_SCALES))[d / GROUP * 32 + g * 4 + j] = both;
    }
    if (d < DV) {
      put(to + VALUES, d / 8, d % 8 * 4 + slot / 8, slot % 8, encode((const half_bits*)v + token * DV, d, both));
      half_bits* scales = (half_bits*)(to + VALUE_SCALES) + d / GROUP * 64 + slot;
      if (BITS < 16 && d % GROUP == 0) scales[0] = both, scales[32] = both >> 16;
    }
  }

 private:
  static constexpr int PER_LOAD = 16 / BITS;

  // Dequantize the keys or the values of a tile. Each warp gets its own copy of the code, so that
  // every shift is a constant. All reads come before any write: after a write, the compiler would
  // load the codes and the scales again.
  template <int PER_WARP, int WARPS, typename Fragment>
  static __device__ __forceinline__ void expand_part(char* to, Fragment fragment_at) {
    uint4 fragments[PER_WARP];
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
      if (warp != threadIdx.x / 32) continue;
#pragma unroll
      for (int i = 0; i < PER_WARP; i++) fragments[i] = fragment_at(warp * PER_WARP + i);
#pragma unroll
      for (int i = 0; i < PER_WARP; i++) ((uint4*)to)[(warp * PER_WARP + i) * 32 + threadIdx.x % 32] = fragments[i];
    }
  }

  static __device__ __forceinline__ pair word(uint4 words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
  }

  // Load a fragment's codes as four pairs of floats, not yet scaled. Under 8 bits, the even
  // elements fill the fragment's low half and the odd elements its high half.
  static __device__ __forceinline__ uint4 fragment(const char* base, int index, int lane) {
    const uint4 raw = ((const uint4*)base)[index / PER_LOAD * 32 + lane];
    if (BITS == 16) return raw;
    const int bit = index % PER_LOAD * 8 * BITS;
    pair out[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      if (BITS == 8) {  // Put the byte in the mantissa of 2^23, and subtract 2^23.
        const pair bytes = word(raw, bit / 32 + i / 2);
        out[i] = to_pair<BF16>(__uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7650 + i % 2 * 2)) - 8388608.f,
                               __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7651 + i % 2 * 2)) - 8388608.f);
      } else {
        pair codes = word(raw, bit / 32);
        if (BITS == 2) codes = __byte_perm(codes, 0, bit % 32 ? 0x4342 : 0x4140);
        const pair base = BF16 ? 0x43004300 : 0x64006400, one = BF16 ? 0x3f803f80 : 0x3c003c00;
        out[i] = fma_pair<BF16>(mask_into(codes >> BITS * i, ((1 << BITS) - 1) * 0x10001u, base), one, base | 0x80008000);
      }
    }
    return {out[0], out[1], out[2], out[3]};
  }

  static __device__ __forceinline__ uint4 scaled(uint4 codes, uint4 scale, uint4 bias) {
    return {fma_pair<BF16>(codes.x, scale.x, bias.x), fma_pair<BF16>(codes.y, scale.y, bias.y),
            fma_pair<BF16>(codes.z, scale.z, bias.z), fma_pair<BF16>(codes.w, scale.w, bias.w)};
  }

  // Quantize element d and return its code. `both` is set to the scale and the bias of its group.
  static __device__ __forceinline__ unsigned encode(const half_bits* numbers, int d, pair& both) {
    if (BITS == 16) return numbers[d];
    const float element = to_float<BF16>(numbers[d]), other = to_float<BF16>(numbers[d ^ (GROUP - 32)]);
    const float maximum = lanes_max<32>(fmaxf(element, other)), minimum = -lanes_max<32>(-fminf(element, other));
    const float max_code = (1 << BITS % 16) - 1;
    both = to_pair<BF16>(fmaxf((maximum - minimum) / max_code, 1e-7f), minimum);
    return fminf(rintf((element - minimum) / to_float<BF16>(both)), max_code);
  }

  // Store one code at its place in a fragment.
  static __device__ __forceinline__ void put(char* base, int index, int lane, int element, unsigned code) {
    char* at = base + (index / PER_LOAD * 32 + lane) * 16;
    if (BITS == 16) ((half_bits*)at)[element] = code;
    if (BITS == 8) at[index % 2 * 8 + element] = code;
    if (BITS < 8) {  // Use atomics, because other blocks write the same word.
      const int bit = (index % PER_LOAD * 8 + element % 2 * 4 + element / 2) * BITS;
      atomicAnd((unsigned*)at + bit / 32, ~(((1u << BITS) - 1) << bit % 32));
      atomicOr((unsigned*)at + bit / 32, code << bit % 32);
    }
  }
};

// Start copying bytes START to STOP of some tiles to shared memory, 16 for each thread at a time.
// `to` and `from` point at the thread's own first 16 bytes of the tiles.
template <int THREADS, int START, int STOP>
__device__ __forceinline__ void copy_tiles(Shared to, const char* from) {
#pragma unroll
  for (int at = START; at < STOP; at += THREADS * 16)
    if (at + THREADS * 16 <= STOP || at + threadIdx.x * 16 < STOP) begin_copy<16>(to + at, from + at, 16);
}
