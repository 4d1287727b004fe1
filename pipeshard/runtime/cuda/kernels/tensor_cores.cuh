// The instructions of sm_80 that feed and drive tensor cores. The tests put another file in its
// place. All threads of a warp must call the first three together.
#pragma once

#include <cstdint>

namespace pipeshard::cuda {

// Four 8x8 matrices of 16-bit elements, from shared memory. Lanes 8i to 8i+7 give the rows of the
// i-th, and a lane gets the pair at row lane/4 and column 2*(lane%4) of each.
__device__ __forceinline__ void LoadMatrices(uint32_t (&pairs)[4], const uint4* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row))));
}

__device__ __forceinline__ void LoadTransposedMatrices(uint32_t (&pairs)[4], const uint4* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row))));
}

// c[16,8] += a[16,16] b[16,8], in bfloat16. With g = lane/4 and t = 2*(lane%4), a lane has the
// pairs of `a` at (g,t), (g+8,t), (g,t+8) and (g+8,t+8); those of b's column g at t and t+8; and
// those of `c` at (g,t) and (g+8,t).
__device__ __forceinline__ void MultiplyAdd(float (&c)[4], const uint32_t (&a)[4], uint32_t b_low,
                                            uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// Begins to copy 16 bytes to shared memory; or, unless they exist, to write zeros there.
__device__ __forceinline__ void BeginCopy(uint4* shared, const void* global, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(shared))),
               "l"(global), "r"(exists ? 16 : 0));
}

// Those of this thread.
__device__ __forceinline__ void AwaitCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Within two units of the last place.
__device__ __forceinline__ float FastExp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace pipeshard::cuda
