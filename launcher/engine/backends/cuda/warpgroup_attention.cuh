// Causal paged attention for long prefill chunks, on Hopper's warpgroup matmuls.
//
// A block takes 128 queries, as attention.cuh defines them, and each of its two warpgroups 64. They
// go through the keys in steps of 64, which is two tiles of a page. As in FlashAttention-3, a step's
// softmax runs while the tensor cores multiply the previous step's weights with their values.
//
// Shared memory holds two steps of keys, two of values, and the queries. Each is cut into slices
// whose rows have 32 numbers, the form that a `SharedMatrix` takes. Quantized KV is dequantized on its
// way there.

// Return the offset of a row's 16-byte piece in such a slice.
__device__ __forceinline__ int swizzled(int row, int piece) { return row * 64 + (piece ^ row / 2 % 4) * 16; }

// Dequantize a step's keys or values into shared memory. A warp takes 32 dimensions of one tile at a
// time, as four fragments. Both functions take (tile, which 32 dimensions, fragment).
template <int SIZE, typename Fragment, typename Offset>
__device__ __forceinline__ void expand_step(Fragment fragment_at, Offset offset_of) {
#pragma unroll
  for (int first = 0; first < SIZE / 16; first += 8) {
    const unsigned unit = first + threadIdx.x / 32 % 8;
    if (unit >= SIZE / 16) continue;
    uint4 fragments[4];
#pragma unroll
    for (int j = 0; j < 4; j++) fragments[j] = fragment_at(unit % 2, unit / 2, j);
#pragma unroll
    for (int j = 0; j < 4; j++) *(uint4*)(shared_memory() + offset_of(unit % 2, unit / 2, j)) = fragments[j];
  }
}

// Start bringing a step's keys to offset `to`. A slice has 32 dimensions, and a row for each key in order.
template <typename KV>
__device__ __forceinline__ void fetch_keys(int to, const char* tiles) {
  const int lane = threadIdx.x % 32, g = lane / 4;
  auto offset_of = [&](int tile, int p, int j) { return to + p * 4096 + tile * 2048 + swizzled(g / 2 * 8 + 2 * j + g % 2, lane % 4); };
  if constexpr (KV::QUANTIZED) {
    expand_step<KV::DK>([&](int tile, int p, int j) { return KV::keys(tiles + tile * KV::TILE, 0, p, j, lane); }, offset_of);
  } else {
    const Shared own = shared_address() + offset_of(0, threadIdx.x / 128, threadIdx.x / 32 % 4);
    tiles += threadIdx.x * 16;
#pragma unroll
    for (int i = 0; i < KV::DK / 32; i++) begin_copy<16>(own + i / 2 * 8192 + i % 2 * 2048, tiles + i % 2 * KV::TILE + i / 2 * 4096, 16);
  }
}

// Start bringing a step's values to offset `to`. A slice has one tile's 32 values, and a row for each dimension.
template <typename KV>
__device__ __forceinline__ void fetch_values(int to, const char* tiles) {
  if constexpr (KV::QUANTIZED) {
    const int lane = threadIdx.x % 32, own = to + swizzled(lane / 4, lane % 4);
    expand_step<KV::DV>([&](int tile, int p, int j) { return KV::values(tiles + tile * KV::TILE, 0, 4 * p + j, lane); },
                        [&](int tile, int p, int j) { return own + tile * KV::DV * 64 + (4 * p + j) * 512; });
  } else {
    const Shared own = shared_address() + to + swizzled(threadIdx.x / 4, threadIdx.x % 4);
    tiles += KV::VALUES + threadIdx.x * 16;
#pragma unroll
    for (int i = 0; i < KV::DV / 32; i++) begin_copy<16>(own + i / 2 * 4096 + i % 2 * KV::DV * 64, tiles + i % 2 * KV::TILE + i / 2 * 4096, 16);
  }
}

// The online softmax of a lane's two queries, in powers of two.
struct OnlineSoftmax {
  float peak[2] = {-1e30f, -1e30f}, mass[2] = {}, shrink[2];

  // Turn a step's scores into weights. Earlier sums must then be multiplied by `shrink`.
  __device__ __forceinline__ void weigh(float (&scores)[32], float scale) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float top = -3e38f;
#pragma unroll
      for (int i = 0; i < 16; i++) top = fmaxf(top, scores[i / 2 * 4 + h * 2 + i % 2]);
      top = lanes_max<4>(top) * scale;
      if (top < peak[h] + 8) top = peak[h];  // weights up to 2^8 do no harm, and spare most rescaling
      shrink[h] = quick_exp2(peak[h] - top);
      peak[h] = top;
      mass[h] *= shrink[h];
#pragma unroll
      for (int i = 0; i < 16; i++) {
        float& score = scores[i / 2 * 4 + h * 2 + i % 2];
        mass[h] += score = quick_exp2(score * scale - top);
      }
    }
  }
};

// Compute attention for a block's queries. Their first HELD dimensions stay in registers.
// With RING, quantized tiles are copied two steps ahead, to a ring of three steps after the queries.
template <typename KV, int GROUP, int HELD, bool RING>
__device__ __forceinline__ void attend_by_warpgroups(const uint4* queries, pair* out, const Row* rows, int layer, float scale) {
  constexpr int DK = KV::DK, DV = KV::DV, KEY_BYTES = 128 * DK, VALUE_BYTES = 128 * DV;
  constexpr bool BF16 = KV::BF16;
  const Row row = rows[blockIdx.z];
  const int head = blockIdx.x, count = row.count * GROUP, past = row.past, t = threadIdx.x % 4;
  const int first = (gridDim.y - 1 - blockIdx.y) * 128;  // the longest blocks start first
  if (first >= count) return;
  const int steps = (past + min(first + 127, count - 1) / GROUP) / 64 + 1;
  const int own_first = first + threadIdx.x / 32 * 16 + threadIdx.x / 4 % 8;  // the lane's other query is 8 later
  const Shared keys = shared_address(), values = keys + 2 * KEY_BYTES, staged = values + 2 * VALUE_BYTES;
  auto index_of = [&](int query) {
    query = min(query, count - 1);
    return ((row.first + query / GROUP) * KV::HEADS + head) * GROUP + query % GROUP;
  };
  auto tiles_of = [&](int step) { return KV::tile(row, layer, head, 2 * min(step, steps - 1)); };
  auto ring_at = [](int step) { return 2 * (KEY_BYTES + VALUE_BYTES) + 256 * (DK - HELD) + step % 3 * 2 * KV::TILE; };
  auto fill_ring = [&](int step, const char* from) {
    const int own = threadIdx.x * 16;
    copy_tiles<256, 0, 2 * KV::TILE>(keys + ring_at(step) + own, from + own);
  };

  const char *tiles = tiles_of(0), *next_tiles = tiles_of(1);
  fetch_keys<KV>(0, tiles);
  if constexpr (RING) fill_ring(0, tiles), fill_ring(1, next_tiles);
  pair held[HELD / 4];
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const pair* query = (const pair*)(queries + index_of(own_first + 8 * h) * (DK / 8));
#pragma unroll
    for (int i = 0; i < HELD / 8; i++) held[2 * i + h] = query[4 * i + t];
#pragma unroll
    for (int i = HELD / 32; i < DK / 32; i++)
      begin_copy<16>(staged + (i - HELD / 32) * 8192 + swizzled(own_first - first + 8 * h, t), query + 16 * i + 4 * t, 16);
  }
  end_group();

  float scores[32], sums[DV / 2] = {};
  pair weights[16];
  OnlineSoftmax softmax;
  auto await_copies = [&] { wait_for_groups<0>(), publish_to_mmas(), __syncthreads(); };
  auto fetch_after = [&](int step) {  // this step's values, and the next step's keys
    if constexpr (RING) fill_ring(step + 2, tiles_of(step + 2));
    fetch_keys<KV>((step + 1) % 2 * KEY_BYTES, RING ? shared_memory() + ring_at(step + 1) : next_tiles);
    fetch_values<KV>(2 * KEY_BYTES + step % 2 * VALUE_BYTES, RING ? shared_memory() + ring_at(step) : tiles);
    end_group();
    tiles = next_tiles, next_tiles = tiles_of(step + 2);
  };
  auto begin_scores = [&](int step) {
    begin_mmas();
#pragma unroll
    for (int i = 0; i < DK / 16; i++) {
      const SharedMatrix k(keys + step % 2 * KEY_BYTES, i / 2 * 4096 + i % 2 * 32);
      if (i < HELD / 16) begin_mma<BF16>(scores, held + 4 * i, k, i);
      else begin_mma<BF16>(scores, SharedMatrix(staged + threadIdx.x / 128 * 4096, (i / 2 - HELD / 32) * 8192 + i % 2 * 32), k, i);
    }
    end_mmas();
  };
  auto begin_sums = [&](int step) {
    begin_mmas();
#pragma unroll
    for (int i = 0; i < DV / 16; i++) {
      const int k = i / (DV / 64), part = i % (DV / 64);
      const SharedMatrix v(values + step % 2 * VALUE_BYTES, k / 2 * DV * 64 + part * 4096 + k % 2 * 32);
      begin_mma<BF16>(sums + 32 * part, weights + 4 * k, v, true);
    }
    end_mmas();
  };
  auto weigh = [&](int step) {
    pin(scores);
    if (step * 64 + 63 > past + first / GROUP) {
#pragma unroll
      for (int i = 0; i < 32; i++)
        if (step * 64 + i / 4 * 8 + 2 * t + i % 2 > past + (own_first + i / 2 % 2 * 8) / GROUP) scores[i] = -3e38f;
    }
    softmax.weigh(scores, scale * 1.44269504f);
    pin(scores);
  };
  auto round_weights = [&] {
#pragma unroll
    for (int i = 0; i < 16; i++) weights[i] = to_pair<BF16>(scores[2 * i], scores[2 * i + 1]);
    pin(weights), pin(sums);
  };

  await_copies();
  begin_scores(0);
  fetch_after(0);
  wait_for_mmas<0>();
  weigh(0);
  round_weights();
  for (int step = 1; step < steps; step++) {
    // Each warpgroup starts its copies while the other's matmuls keep the tensor cores busy.
    const bool copies_first = threadIdx.x >= 128;
    await_copies();
    if (copies_first) fetch_after(step);
    begin_scores(step);
    begin_sums(step - 1);
    if (!copies_first) fetch_after(step);
    wait_for_mmas<1>();
    weigh(step);
    wait_for_mmas<0>();
    pin(sums), pin(scores);
    if (__reduce_max_sync(~0u, unsigned(softmax.shrink[0] < 1 || softmax.shrink[1] < 1))) {
#pragma unroll
      for (int i = 0; i < DV / 2; i++) sums[i] *= softmax.shrink[i / 2 % 2];
    }
    round_weights();
  }
  await_copies();
  begin_sums(steps - 1);
  wait_for_mmas<0>();
  pin(sums);
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float share = 1 / lanes_sum<4>(softmax.mass[h]);
    if (own_first + 8 * h >= count) continue;
    pair* result = out + index_of(own_first + 8 * h) * (DV / 2) + t;
#pragma unroll
    for (int i = 0; i < DV / 8; i++) result[4 * i] = to_pair<BF16>(sums[4 * i + 2 * h] * share, sums[4 * i + 2 * h + 1] * share);
  }
}
