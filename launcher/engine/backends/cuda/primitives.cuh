// Wrappers for the PTX instructions that the kernels use. Every kernel's source begins with this
// file.
//
// A `pair` holds two 16-bit floats, the first in its low half. They are bfloat16 if BF16, else
// float16.
typedef unsigned int pair;
typedef unsigned short half_bits;

// Wait until the previous kernel has ended, then let the next kernel start early (programmatic
// dependent launch). This takes effect in a CUDA graph's replay, and does nothing in a plain
// launch.
__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Let the next kernel start even before this kernel has its inputs. Small, short kernels call this
// first, so that a matmul after a chain of them can load its weights while the chain runs.
__device__ __forceinline__ void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Prefetch `bytes`, a multiple of 16, into the L2 cache. This is only a hint.
__device__ __forceinline__ void prefetch(const void* from, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0],%1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// Compute c += a * b on the tensor cores, over a warp: a is 16x16 and b is 16x8.
// With g = lane / 4 and t = lane % 4, a lane holds:
// - a0, a2 from row g of a, and a1, a3 from row g + 8;
// - b0, b1 from column g of b;
// - columns 2t and 2t + 1 of rows g and g + 8 of c.
template <bool BF16>
__device__ __forceinline__ void mma(float* c, pair a0, pair a1, pair a2, pair a3, pair b0, pair b1) {
#define MMA(T) asm("mma.sync.aligned.m16n8k16.row.col.f32." T "." T ".f32 " \
    "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
    : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
    : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if (BF16) MMA("bf16"); else MMA("f16");
}

template <bool BF16>
__device__ __forceinline__ pair fma_pair(pair a, pair b, pair c) {
  pair d;
  if (BF16) asm("fma.rn.bf16x2 %0,%1,%2,%3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0,%1,%2,%3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

template <bool BF16>
__device__ __forceinline__ pair to_pair(float first, float second) {
  pair d;
  if (BF16) asm("cvt.rn.bf16x2.f32 %0,%1,%2;" : "=r"(d) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(d) : "f"(second), "f"(first));
  return d;
}

template <bool BF16>
__device__ __forceinline__ float to_float(half_bits bits) {
  if (BF16) return __uint_as_float(pair(bits) << 16);
  float value;
  asm("cvt.f32.f16 %0,%1;" : "=f"(value) : "h"(bits));
  return value;
}

// Shuffle bytes. Each hex digit of `selector` picks one of the eight bytes of `low` and `high`. A
// digit with 8 added fills the result's byte with the sign of the byte that it picks.
__device__ __forceinline__ unsigned permute(unsigned low, unsigned high, unsigned selector) {
  unsigned d;
  asm("prmt.b32 %0,%1,%2,%3;" : "=r"(d) : "r"(low), "r"(high), "r"(selector));
  return d;
}

// Compute (value & mask) | rest in one instruction. Given two constants, the compiler would emit
// two.
__device__ __forceinline__ unsigned mask_into(unsigned value, unsigned mask, unsigned rest) {
  unsigned d;
  asm("lop3.b32 %0,%1,%2,%3,0xea;" : "=r"(d) : "r"(value), "r"(mask), "r"(rest));
  return d;
}

// Return `total` plus the dot product of two signed 16-bit integers with two unsigned bytes: the
// upper two of `bytes` if HIGH, else the lower two.
template <bool HIGH>
__device__ __forceinline__ int dot_bytes(unsigned shorts, unsigned bytes, int total) {
  if (HIGH) asm("dp2a.hi.s32.u32 %0,%1,%2,%0;" : "+r"(total) : "r"(shorts), "r"(bytes));
  else asm("dp2a.lo.s32.u32 %0,%1,%2,%0;" : "+r"(total) : "r"(shorts), "r"(bytes));
  return total;
}

// The launch's dynamic shared memory. `shared_memory` returns a pointer for reads and writes, and
// `shared_address` returns the address that asynchronous copies take.
typedef unsigned Shared;
extern __shared__ __align__(128) uint4 dynamic_shared[];
__device__ __forceinline__ char* shared_memory() { return (char*)dynamic_shared; }
__device__ __forceinline__ Shared shared_address() { return __cvta_generic_to_shared(dynamic_shared); }

// Load four 8x8 matrices of 16-bit numbers over a warp. Lane 8m + r gives the address of row r of
// matrix m. Lane 4g + t gets columns 2t and 2t + 1 of row g of each matrix, or of its transpose.
template <bool TRANSPOSED>
__device__ __forceinline__ uint4 load_matrices(Shared row) {
  uint4 d;
#define LOAD(FORM) asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0,%1,%2,%3},[%4];" \
    : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w) : "r"(row) : "memory")
  if (TRANSPOSED) LOAD(".trans"); else LOAD("");
  return d;
}

// Start an asynchronous copy into BYTES (4, 8 or 16) of shared memory. The first `size` bytes come
// from global memory, and the rest are set to zero.
template <int BYTES>
__device__ __forceinline__ void begin_copy(Shared to, const void* from, int size) {
#define COPY(CACHE) asm volatile("cp.async." CACHE ".shared.global.L2::128B [%0],[%1],%2,%3;" \
    ::"r"(to), "l"(from), "n"(BYTES), "r"(size) : "memory")
  if constexpr (BYTES == 16) COPY("cg"); else COPY("ca");
}

// Commit the thread's copies since the last call as one group. `wait_for_groups` then waits until
// at most the UNFINISHED latest groups are still in flight.
__device__ __forceinline__ void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int UNFINISHED>
__device__ __forceinline__ void wait_for_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory"); }

// Return `value`, and force the compiler to keep it in a register instead of recomputing it in a
// loop.
__device__ __forceinline__ unsigned kept(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(x));
  return x;
}
