// csrc/cuda/instructions.cuh on the CPU. tests/kernels/test_instructions.py holds the arithmetic
// to what an H100 gave.
#pragma once

#include <type_traits>

#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace dass::gpu {

// To the nearest, as on sm_90. Ties go to even there, and away from zero on earlier cards.
inline std::uint32_t round_to_tf32(float x, bool ties_away = false) {
  const auto bits = emulator::bit_cast<std::uint32_t>(x);
  if (std::isnan(x)) return ties_away ? bits & ~0x1fffu : 0x7fffe000;
  return (bits + 0xfff + (ties_away || (bits >> 13 & 1))) & ~0x1fffu;
}

template <class Half>
std::uint32_t round_to_pair(float low, float high) {
  if constexpr (std::is_same_v<Half, __half>)
    return __float2half_rn(low).bits | std::uint32_t(__float2half_rn(high).bits) << 16;
  else
    return __float2bfloat16_rn(low).bits | std::uint32_t(__float2bfloat16_rn(high).bits) << 16;
}

template <class Operand>
void mma(float& c0, float& c1, float& c2, float& c3, const std::uint32_t (&a)[4], std::uint32_t b0,
         std::uint32_t b1) {
  constexpr int kPerRegister = 4 / sizeof(Operand);
  struct Operands {
    float values[6][kPerRegister];  // of a, then of b
  } own;
  const std::uint32_t registers[] = {a[0], a[1], a[2], a[3], b0, b1};
  for (int r = 0; r < 6; ++r) {
    for (int i = 0; i < kPerRegister; ++i) {
      const std::uint16_t half = registers[r] >> 16 * i;
      if constexpr (std::is_same_v<Operand, float>)
        own.values[r][i] = __uint_as_float(registers[r] & ~0x1fffu);  // it cuts, and does not round
      else if constexpr (std::is_same_v<Operand, __half>)
        own.values[r][i] = __half2float(__ushort_as_half(half));
      else
        own.values[r][i] = __bfloat162float(__ushort_as_bfloat16(half));
    }
  }
  const Operands* lanes = emulator::share_with_warp(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float* sums[2][2] = {{&c0, &c1}, {&c2, &c3}};
  for (int row = 0; row < 2; ++row) {
    for (int column = 0; column < 2; ++column) {
      double sum = *sums[row][column];
      for (int depth = 0; depth < 8; ++depth) {
        const float* left = lanes[4 * g + depth % 4].values[row + depth / 4 * 2];
        const float* right = lanes[4 * (2 * t + column) + depth % 4].values[4 + depth / 4];
        for (int i = 0; i < kPerRegister; ++i) sum += double(left[i]) * right[i];
      }
      *sums[row][column] = float(sum);
    }
  }
}

// The copy happens only when it is awaited, so that a missing wait reads poison.
inline void start_copy(uint4* shared, const uint4* global) {
  emulator::thread().copies.emplace_back(shared, global);
}

inline void await_copies() {
  for (const auto& [shared, global] : emulator::thread().copies) *shared = *global;
  emulator::thread().copies.clear();
}

inline void await_previous_kernel() { emulator::thread().must_wait = false; }

}  // namespace dass::gpu
