// Exponentials and logarithms for softmaxes.
#pragma once

#include <cmath>
#include <initializer_list>

#include "simd.h"

namespace dass::DASS_ISA {

constexpr float kLog2E = 1.44269504088896341f;

// 2^x to two units in the last place, for x below 127. It is zero below −126, and keeps NaN.
inline DASS_INLINE Vec exp2(Vec x) {
  // Adding this rounds x, and leaves the exponent of 2^round(x) in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec rounded = x + kRounder, fraction = x - (rounded - kRounder);
  Vec series = splat(1.5403530e-4f);
  DASS_UNROLL
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f})
    series = series * fraction + term;
  return x < -126 ? Vec{} : series * (Vec)((Bits)rounded << 23);
}

inline DASS_INLINE Vec exp(Vec x) { return exp2(x * kLog2E); }

// To two units in the last place, for positive normal x. It keeps NaN.
inline DASS_INLINE Vec log2(Vec x) {
  // x = 2^exponent · m, with m between √½ and √2; then ln m = 2 atanh(s).
  const Integers exponent = (Integers)((Bits)x - 0x3f3504f3) >> 23;
  const Vec m = (Vec)((Bits)x - ((Bits)exponent << 23)), s = (m - 1) / (m + 1);
  Vec series = splat(1 / 9.f);
  DASS_UNROLL
  for (float term : {1 / 7.f, 1 / 5.f, 1 / 3.f, 1.f}) series = series * (s * s) + term;
  return x == x ? __builtin_convertvector(exponent, Vec) + 2 * kLog2E * s * series : x;
}

// Skips NaN in `value`, which then shows in the exponentials.
inline DASS_INLINE Vec larger(Vec largest, Vec value) { return value > largest ? value : largest; }

}  // namespace dass::DASS_ISA
