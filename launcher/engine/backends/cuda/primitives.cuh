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
