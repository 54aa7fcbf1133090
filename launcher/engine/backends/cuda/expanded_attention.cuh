// Kernels that turn one sequence's latent vectors into the pages of ordinary attention. They take
// whole pages, and a thread moves a piece of 16 bytes at a time.

// Copy the cached tokens into two plain matrices.
template <typename Latents>
__device__ __forceinline__ void gather_latents(const Row* row, int layer, uint4* latent, uint4* rope) {
  constexpr int LATENT = Latents::LATENT / 8, ROPE = Latents::ROPE / 8;
  const int index = blockIdx.x * blockDim.x + threadIdx.x, token = index / Latents::PIECES, piece = index % Latents::PIECES;
  uint4* to = piece < LATENT ? latent + token * LATENT + piece : rope + token * ROPE + piece - LATENT;
  *to = Latents::token(*row, layer, token)[piece];
}

// Write one tile of one head, as pages.cuh lays it out. `keys` is [heads, tokens, DK - ROPE], and
// `values` is [heads, DV, tokens]. Each head becomes a sequence of its own: `table` gets a Row for
// each, followed by their block tables.
template <typename KV, int ROPE>
__device__ __forceinline__ void pack_pages(
    const uint4* keys, const uint4* rope, const uint4* values, const Row* row, char* pages, Row* table) {
  constexpr int OWN = (KV::DK - ROPE) / 8;  // the pieces of a key that heads do not share
  const int n = blockIdx.x, tiles = gridDim.x;
  const long long head = blockIdx.y;
  uint4* tile = (uint4*)(pages + (head * tiles + n) * KV::TILE);
  for (int i = threadIdx.x; i < 4 * KV::DK; i += blockDim.x) {
    const int g = i / 4 % 8, token = n * 32 + g / 2 * 8 + i / 32 % 4 * 2 + g % 2, piece = i / 128 * 4 + i % 4;
    tile[i] = *(piece < OWN ? keys + (head * tiles * 32 + token) * OWN + piece : rope + token * (ROPE / 8) + piece - OWN);
  }
  for (int i = threadIdx.x; i < 4 * KV::DV; i += blockDim.x)
    tile[4 * KV::DK + i] = values[((head * KV::DV + i / 4) * tiles + n) * 4 + i % 4];
  if (threadIdx.x || n % 8) return;
  char** blocks = (char**)(table + gridDim.y) + head * tiles / 8;
  blocks[n / 8] = (char*)tile;
  if (!n) table[head] = {head * row->count, row->count, row->past, blocks};
}
