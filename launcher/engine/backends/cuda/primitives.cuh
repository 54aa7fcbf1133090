// The instructions that the kernels are built on. A `pair` holds two 16-bit floats, bfloat16 if
// BF16 and else float16, with the first in its low half.
typedef unsigned int pair;
typedef unsigned short half_bits;

// In a replayed step: wait until the kernel before has ended, then let the next one start early.
// In a plain launch it does nothing.
__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start even before this one has its inputs. A kernel that takes few threads
// and little time calls it first, so that a product after a chain of them fetches weights meanwhile.
__device__ __forceinline__ void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Asks for whole 16-byte units to be brought into the L2 cache. It is only a hint.
__device__ __forceinline__ void prefetch(const void* from, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0],%1;" ::"l"(from), "r"(bytes) : "memory");
#endif
}

// c += a * b over a warp: a is 16x16, b is 16x8. With g = lane / 4 and t = lane % 4, a lane holds
// a0, a2 of row g and a1, a3 of row g + 8; b0, b1 of column g; c of rows g, g + 8 at 2t, 2t + 1.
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

// Each digit of `selector` picks one of the eight bytes. With 8 added, it picks that byte's sign.
__device__ __forceinline__ unsigned permute(unsigned low, unsigned high, unsigned selector) {
  unsigned d;
  asm("prmt.b32 %0,%1,%2,%3;" : "=r"(d) : "r"(low), "r"(high), "r"(selector));
  return d;
}

// (value & mask) | rest. With two constants, the compiler would make two instructions of it.
__device__ __forceinline__ unsigned mask_into(unsigned value, unsigned mask, unsigned rest) {
  unsigned d;
  asm("lop3.b32 %0,%1,%2,%3,0xea;" : "=r"(d) : "r"(value), "r"(mask), "r"(rest));
  return d;
}

// total + the dot product of two signed 16-bit numbers with the low or the HIGH two unsigned bytes.
template <bool HIGH>
__device__ __forceinline__ int dot_bytes(unsigned shorts, unsigned bytes, int total) {
  if (HIGH) asm("dp2a.hi.s32.u32 %0,%1,%2,%0;" : "+r"(total) : "r"(shorts), "r"(bytes));
  else asm("dp2a.lo.s32.u32 %0,%1,%2,%0;" : "+r"(total) : "r"(shorts), "r"(bytes));
  return total;
}

// A launch's dynamic shared memory: to read and write, and as the address that copies take.
typedef unsigned Shared;
extern __shared__ __align__(128) uint4 dynamic_shared[];
__device__ __forceinline__ char* shared_memory() { return (char*)dynamic_shared; }
__device__ __forceinline__ Shared shared_address() { return __cvta_generic_to_shared(dynamic_shared); }

// Loads four 8x8 matrices of 16-bit numbers over a warp. Lane 8m + r gives the address of row r of
// matrix m. Lane 4g + t gets columns 2t and 2t + 1 of row g of each matrix, or of its transpose.
template <bool TRANSPOSED>
__device__ __forceinline__ uint4 load_matrices(Shared row) {
  uint4 d;
#define LOAD(FORM) asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0,%1,%2,%3},[%4];" \
    : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w) : "r"(row) : "memory")
  if (TRANSPOSED) LOAD(".trans"); else LOAD("");
  return d;
}

// Begins to fill BYTES (4, 8 or 16) of shared memory: `size` from global memory, the rest with zeros.
template <int BYTES>
__device__ __forceinline__ void begin_copy(Shared to, const void* from, int size) {
#define COPY(CACHE) asm volatile("cp.async." CACHE ".shared.global.L2::128B [%0],[%1],%2,%3;" \
    ::"r"(to), "l"(from), "n"(BYTES), "r"(size) : "memory")
  if constexpr (BYTES == 16) COPY("cg"); else COPY("ca");
}

// A thread's copies form groups, and it can wait until only its last few groups are unfinished.
__device__ __forceinline__ void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int UNFINISHED>
__device__ __forceinline__ void wait_for_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory"); }

// The same value, which the compiler must now keep in a register and not work out again in a loop.
__device__ __forceinline__ unsigned kept(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(x));
  return x;
}
