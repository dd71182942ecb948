// Every PTX instruction that the kernels use. testing/emulator/twins.h emulates each on the host.
#pragma once

#include "launch.cuh"

#if !defined(__CUDACC__)
#include <twins.h>
#else

namespace dass::gpu {

DASS_DEVICE std::uint32_t round_to_tf32(float x) {
  std::uint32_t rounded = 0;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));  // one instruction; rna takes several
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
  return rounded;
}

template <class Half>
DASS_DEVICE std::uint32_t round_to_pair(float low, float high) {
  std::uint32_t pair = 0;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Half, __half>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

// A warp's c (16 × 8) += a (16 × depth) · b (depth × 8). With g = lane / 4 and t = lane % 4, a lane
// holds c0 (g, 2t), c1 (g, 2t+1), c2 (g+8, 2t) and c3 (g+8, 2t+1).
// float, as TF32 with depth 8: a0 (g, t), a1 (g+8, t), a2 (g, t+4), a3 (g+8, t+4); b0 (t, g) and
// b1 (t+4, g). Halves, with depth 16: each register is depths 2d and 2d+1 where TF32 has depth d.
template <class Operand>
DASS_DEVICE void mma(float& c0, float& c1, float& c2, float& c3, const std::uint32_t (&a)[4],
                     std::uint32_t b0, std::uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define DASS_MMA(shape)                                                               \
  asm("mma.sync.aligned." shape " {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};" \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Operand, float>)
    DASS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  else if constexpr (std::is_same_v<Operand, __half>)
    DASS_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  else
    DASS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
#undef DASS_MMA
#endif
}

DASS_DEVICE void start_copy(uint4* shared, const uint4* global) {
#if __CUDA_ARCH__ >= 800
  const auto address = std::uint32_t(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global));
#endif
}

// This thread's own. The other threads' need a barrier after it.
DASS_DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// In a launch that overlaps, what comes before this runs beside the previous kernel. It must write
// nothing, and read nothing that the previous kernel writes. The next kernel may start after it.
DASS_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace dass::gpu

#endif
