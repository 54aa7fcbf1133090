// Enough of CUDA to run our kernels on a CPU: each thread of a block is a fiber, and a warp-wide
// instruction is an exchange through memory between two barriers. It replaces primitives.cuh and
// warpgroup.cuh.
#include <setjmp.h>
#include <ucontext.h>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <numeric>
#define __device__
#define __forceinline__ inline
#define __shared__ static
using std::max, std::min;
typedef unsigned int pair;
typedef unsigned short half_bits;
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
static struct { int x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

static float quick_exp2(float x) { return exp2f(x); }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

struct Barrier { int waiting = 0, round = 0; };
static Barrier block_barrier, warp_barriers[32];
// Fibers switch with _longjmp, since swapcontext makes a system call each time.
static jmp_buf scheduler, fibers[1024];
static void yield() {
  if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}
static bool finished[1024];
static std::function<void()> kernel_body;

static void wait_at(Barrier& barrier, int size) {
  const int round = barrier.round;
  if (++barrier.waiting == size) barrier.waiting = 0, barrier.round++;
  while (barrier.round == round) yield();
}
static bool waited[1024];
static void wait_for_inputs() { waited[threadIdx.x] = true; }
static void start_next_kernel() {}
static void prefetch(const void* from, unsigned bytes) {
  if (uintptr_t(from) % 8 || bytes % 16) abort();  // MLX aligns CPU arrays to 8
}
static void __syncthreads() { wait_at(block_barrier, blockDim.x); }
template <typename T> static const T* exchange(T value) {
  static T slots[2][1024];
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  T* bank = slots[barrier.round % 2];
  bank[threadIdx.x] = value;
  wait_at(barrier, 32);
  return bank + threadIdx.x / 32 * 32;
}
static void __syncwarp() { wait_at(warp_barriers[threadIdx.x / 32], 32); }
static float __shfl_xor_sync(unsigned, float value, int mask) {
  const float* lanes = exchange(value);
  return lanes[threadIdx.x % 32 ^ mask];
}
static void atomicAnd(unsigned* address, unsigned bits) { *address &= bits; }
static void atomicOr(unsigned* address, unsigned bits) { *address |= bits; }
template <typename T> static T __ldg(const T* address) { return *address; }
static unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  const uint64_t both = uint64_t(b) << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (both >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
static unsigned permute(unsigned low, unsigned high, unsigned selector) {
  unsigned result = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; i++)
    if (selector >> 4 * i & 8) result = result & ~(255u << 8 * i) | (result >> 8 * i >> 7 & 1) * 255 << 8 * i;
  return result;
}
static unsigned mask_into(unsigned value, unsigned mask, unsigned rest) { return value & mask | rest; }
static unsigned __funnelshift_r(unsigned low, unsigned high, int by) { return (uint64_t(high) << 32 | low) >> by; }
static float __fdividef(float a, float b) { return a / b; }
static int atomicAdd(int* address, int value) { return (*address += value) - value; }
static unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* lanes = exchange(value);
  return *std::max_element(lanes, lanes + 32);
}
template <bool HIGH> int dot_bytes(unsigned shorts, unsigned bytes, int total) {
  return total + short(shorts) * int(bytes >> 16 * HIGH & 255) + short(shorts >> 16) * int(bytes >> 16 * HIGH + 8 & 255);
}
static unsigned kept(unsigned value) { return value; }

typedef unsigned Shared;
alignas(16) static char dynamic_shared[227 * 1024];  // the most that a Hopper gives a block
static char* shared_memory() { return dynamic_shared; }
static Shared shared_address() { return 0; }
template <bool TRANSPOSED> uint4 load_matrices(Shared row) {
  if (row % 16) abort();
  const Shared* rows = exchange(row);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto element = [&](int m, int r, int c) -> unsigned {
    return ((half_bits*)(dynamic_shared + rows[8 * m + (TRANSPOSED ? c : r)]))[TRANSPOSED ? r : c];
  };
  auto two = [&](int m) { return element(m, g, 2 * t) | element(m, g, 2 * t + 1) << 16; };
  return {two(0), two(1), two(2), two(3)};
}

// A copy spoils its target at once and lands as late as it may, so that a missing wait shows.
struct Copy { int group, bytes; char *to, data[16]; };
static std::deque<Copy> copies[1024];
static int groups[1024];
template <int BYTES> void begin_copy(Shared to, const void* from, int size) {
  if (to % BYTES || uintptr_t(from) % min(BYTES, 8)) abort();  // MLX aligns CPU arrays to 8
  Copy copy = {groups[threadIdx.x], BYTES, dynamic_shared + to};
  memcpy(copy.data, from, size), memset(copy.to, 255, BYTES);
  copies[threadIdx.x].push_back(copy);
}
static void end_group() { groups[threadIdx.x]++; }
template <int UNFINISHED> void wait_for_groups() {
  for (auto& own = copies[threadIdx.x]; own.size() && own[0].group < groups[threadIdx.x] - UNFINISHED; own.pop_front())
    memcpy(own[0].to, own[0].data, own[0].bytes);
}

template <bool BF16> float to_float(half_bits bits) {
  const unsigned wide = unsigned(bits) << 16;
  float value;
  _Float16 narrow;
  memcpy(&value, &wide, 4), memcpy(&narrow, &bits, 2);
  return BF16 ? value : float(narrow);
}
template <bool BF16> pair to_bits(float value) {
  unsigned wide;
  half_bits bits;
  const _Float16 narrow = value;
  memcpy(&wide, &value, 4), memcpy(&bits, &narrow, 2);
  return BF16 ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : bits;
}
template <bool BF16> pair to_pair(float a, float b) { return to_bits<BF16>(a) | to_bits<BF16>(b) << 16; }
template <bool BF16> pair fma_pair(pair a, pair b, pair c) {
  auto one = [&](int s) { return to_float<BF16>(a >> s) * to_float<BF16>(b >> s) + to_float<BF16>(c >> s); };
  return to_pair<BF16>(one(0), one(16));
}
template <bool BF16> void mma(float* c, pair a0, pair a1, pair a2, pair a3, pair b0, pair b1) {
  const auto* lanes = exchange(std::array<pair, 6>{a0, a1, a2, a3, b0, b1});
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int e = 0; e < 4; e++)
    for (int k = 0; k < 16; k++) {
      const pair a = lanes[g * 4 + k % 8 / 2][e / 2 + k / 8 * 2];
      const pair b = lanes[(2 * t + e % 2) * 4 + k % 8 / 2][4 + k / 8];
      c[e] += to_float<BF16>(a >> k % 2 * 16) * to_float<BF16>(b >> k % 2 * 16);
    }
}

// A warpgroup's matmul runs as late as it may, so that a missing wait or a reused buffer shows.
struct SharedMatrix {
  Shared start;
  SharedMatrix(Shared base, int offset) : start(base + offset) {}
  template <bool BF16> void read_row(int row, float* numbers) const {
    for (int k = 0; k < 16; k++) {
      const Shared address = start + 64 * row + 2 * k;
      numbers[k] = to_float<BF16>(*(half_bits*)(dynamic_shared + (address ^ (address >> 7 & 3) << 4)));
    }
  }
};
struct Matmul { int group; std::function<void()> run; };
static std::deque<Matmul> matmuls[256];
static int matmul_groups[256];
template <bool BF16, typename Rows> void defer_mma(float* c, Rows read_rows, SharedMatrix b, bool adds) {
  matmuls[threadIdx.x].push_back({matmul_groups[threadIdx.x], [=] {
    float rows[2][16], column[16];
    read_rows(rows);
    for (int n = 0; n < 16; n++) {
      b.read_row<BF16>(n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2, column);
      for (int h = 0; h < 2; h++) {
        float& sum = c[n / 2 * 4 + 2 * h + n % 2];
        sum = std::inner_product(column, column + 16, rows[h], adds ? sum : 0);
      }
    }
  }});
}
template <bool BF16> void begin_mma(float* c, SharedMatrix a, SharedMatrix b, bool adds) {
  defer_mma<BF16>(c, [=](auto rows) {
    for (int h = 0; h < 2; h++) a.read_row<BF16>(threadIdx.x / 32 % 4 * 16 + threadIdx.x / 4 % 8 + 8 * h, rows[h]);
  }, b, adds);
}
template <bool BF16> void begin_mma(float* c, const pair* a, SharedMatrix b, bool adds) {
  defer_mma<BF16>(c, [=](auto rows) {
    const auto* lanes = exchange(std::array<pair, 4>{a[0], a[1], a[2], a[3]}) + threadIdx.x % 32 / 4 * 4;
    for (int i = 0; i < 32; i++) rows[i / 16][i % 16] = to_float<BF16>(lanes[i % 8 / 2][i / 16 + i % 16 / 8 * 2] >> i % 2 * 16);
  }, b, adds);
}
static void begin_mmas() {}
static void end_mmas() { matmul_groups[threadIdx.x]++; }
template <int UNFINISHED> void wait_for_mmas() {
  for (auto& own = matmuls[threadIdx.x]; own.size() && own[0].group < matmul_groups[threadIdx.x] - UNFINISHED; own.pop_front())
    own[0].run();
}
template <typename Registers> void pin(Registers&) {}
static void publish_to_mmas() {}

// Run the current thread's fiber until it yields.
static void resume() {
  if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x], 1);
}

// Make the current thread's fiber, which runs the kernel once for each block, unless it exists.
static void make_fiber() {
  constexpr int STACK = 1 << 15;
  static std::unique_ptr<char[]> stacks[1024];
  if (stacks[threadIdx.x]) return;
  stacks[threadIdx.x].reset(new char[STACK]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[threadIdx.x].get(), context.uc_stack.ss_size = STACK;
  makecontext(&context, [] { while (true) yield(), kernel_body(), finished[threadIdx.x] = true; }, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

// False if a thread did not call wait_for_inputs.
static bool run_grid(const int* size, std::function<void()> body) {
  gridDim = {size[0], size[1], size[2]}, blockDim = {size[3], 1, 1}, kernel_body = body;
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) make_fiber();
  for (int block = 0; block < size[0] * size[1] * size[2]; block++) {
    blockIdx = {block % size[0], block / size[0] % size[1], block / size[0] / size[1]};
    for (int i = 0; i < blockDim.x; i++) finished[i] = waited[i] = false;
    while (std::count(finished, finished + blockDim.x, false))
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
        if (!finished[threadIdx.x]) resume();
    if (std::count(waited, waited + blockDim.x, false)) return false;
  }
  return true;
}
#define alignas(bytes)  // MLX aligns CPU arrays to 8 only
