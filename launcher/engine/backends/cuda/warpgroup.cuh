// Wrappers for Hopper's warpgroup matmuls (wgmma), which four warps issue together and which run
// asynchronously. Like primitives.cuh, this file is replaced in the emulator.
#ifdef __CUDACC__

// Describes a matrix in shared memory that has 64 rows of 16 numbers. Rows are 64 bytes apart, and
// their 16-byte pieces are swizzled: bits 7 and 8 of an address are XORed into its bits 4 and 5.
struct SharedMatrix {
  unsigned long long descriptor;
  __device__ __forceinline__ SharedMatrix(Shared base, int offset)
      : descriptor(2ull << 62 | (512ull / 16) << 32 | ((1u << 16) + base / 16 + offset / 16)) {}
};

#define EIGHT(c, i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define SUMS(c) EIGHT(c, 0), EIGHT(c, 8), EIGHT(c, 16), EIGHT(c, 24)
#define WGMMA(T) "wgmma.mma_async.sync.aligned.m64n64k16.f32." T "." T " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10," \
    "%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31},"

// Start c = a * b' over a warpgroup, or with `adds` c += a * b'. Each warp has 16 rows of c, as
// eight tiles in the layout of `mma`, and those rows of a if it is in registers.
template <bool BF16>
__device__ __forceinline__ void begin_mma(float* c, SharedMatrix a, SharedMatrix b, bool adds) {
#define FROM_SHARED(T) asm volatile("{.reg .pred p; setp.ne.b32 p,%34,0;" WGMMA(T) "%32,%33,p,1,1,0,0;}" \
    : SUMS(c) : "l"(a.descriptor), "l"(b.descriptor), "r"(int(adds)))
  if (BF16) FROM_SHARED("bf16"); else FROM_SHARED("f16");
}

template <bool BF16>
__device__ __forceinline__ void begin_mma(float* c, const pair* a, SharedMatrix b, bool adds) {
#define FROM_REGISTERS(T) asm volatile("{.reg .pred p; setp.ne.b32 p,%37,0;" WGMMA(T) "{%32,%33,%34,%35},%36,p,1,1,0;}" \
    : SUMS(c) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor), "r"(int(adds)))
  if (BF16) FROM_REGISTERS("bf16"); else FROM_REGISTERS("f16");
}

// Matmuls are issued in groups, between `begin_mmas` and `end_mmas`. `wait_for_mmas` waits until at
// most the UNFINISHED latest groups are still running.
__device__ __forceinline__ void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void end_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int UNFINISHED>
__device__ __forceinline__ void wait_for_mmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory"); }

// Keep the compiler from moving any use of these registers across this point.
template <int COUNT>
__device__ __forceinline__ void pin(float (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(registers[i]));
}

template <int COUNT>
__device__ __forceinline__ void pin(pair (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+r"(registers[i]));
}

// Make this thread's writes to shared memory visible to matmuls that follow the next barrier.
__device__ __forceinline__ void publish_to_mmas() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#endif
