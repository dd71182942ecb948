// One vector type for the instruction set that this file is being compiled for.
#pragma once

#include <cstdint>
#include <utility>

#include "calls.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define DASS_INLINE __attribute__((always_inline))
#define DASS_UNROLL _Pragma("GCC unroll 32")

namespace dass::DASS_ISA {

constexpr Isa kIsa = Isa::DASS_ISA;
constexpr int kLanes = kIsa == Isa::avx512 ? 16 : kIsa == Isa::avx2 ? 8 : 4;
#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kIsa == Isa::avx512 ? 32 : 16;
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef std::uint32_t UnalignedBits __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index clamp(Index value, Index low, Index high) { return min(max(value, low), high); }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

inline DASS_INLINE Vec splat(float value) { return value - Vec{}; }
inline DASS_INLINE Vec load(const float* from) {
  return *reinterpret_cast<const UnalignedVec*>(from);
}
inline DASS_INLINE Bits load(const std::uint32_t* from) {
  return *reinterpret_cast<const UnalignedBits*>(from);
}
inline DASS_INLINE void store(float* to, Vec value) {
  *reinterpret_cast<UnalignedVec*>(to) = value;
}

// The first `count` lanes, and zeros after them. Memory past those lanes is not touched.
inline DASS_INLINE Vec load(const float* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
#if defined(__AVX512F__)
  if constexpr (kLanes == 16) return (Vec)_mm512_maskz_loadu_ps((1u << count) - 1, from);
#endif
  Vec value{};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

inline DASS_INLINE void store(float* to, Vec value, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, value);
#if defined(__AVX512F__)
  if constexpr (kLanes == 16) return _mm512_mask_storeu_ps(to, (1u << count) - 1, (__m512)value);
#endif
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

inline double sum_lanes(Vec value) {
  double total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += value[lane];
  return total;
}

// Written as comparisons so that NaN passes through both, as it does in PyTorch.
inline DASS_INLINE Vec relu(Vec value) { return value < 0 ? Vec{} : value; }
inline DASS_INLINE Vec relu_grad(Vec output, Vec grad) { return output <= 0 ? Vec{} : grad; }

template <int kFrom, int... kLane>
inline DASS_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Bits{(kFrom + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

inline DASS_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  DASS_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec mixed[kLanes];
    DASS_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
    DASS_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

}  // namespace dass::DASS_ISA
