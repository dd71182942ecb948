// Winograd's F(m, r): m frames, one dilation apart, take r taps in n = m + r − 1 products.
//
//   y[j] = Σ_p outputs[j][p] · (Σ_i inputs[p][i] · x[i]) · (Σ_k weights[p][k] · w[k])
//
// Product p evaluates polynomials at a point: 0, infinity, and then kPoints. The first two have
// the first and the last tap as their weights. Every tile takes its points from the start of this
// one list, so the products of a long kernel's groups of taps are summed before `outputs` applies.
//
// With m = 2 no frame reads outside its own taps. With m = 4 the other inputs cancel, but for
// their rounding.
#pragma once

#include "simd.h"

namespace dass::DASS_ISA {

// More points would cost too much accuracy.
constexpr double kPoints[] = {1, -1, 2, -2, 0.5, -0.5};
constexpr int kFirstPoint = 2, kMostProducts = 8, kMostGroupTaps = 5;

struct Table {
  float at[kMostProducts][kMostProducts];

  constexpr Table transposed() const {
    Table result{};
    for (int i = 0; i < kMostProducts; ++i)
      for (int j = 0; j < kMostProducts; ++j) result.at[i][j] = at[j][i];
    return result;
  }
};

struct Tables {
  Table inputs{}, weights{}, outputs{};

  constexpr Tables(int frames, int taps) {
    const int products = frames + taps - 1;
    outputs.at[0][0] = outputs.at[frames - 1][1] = 1;
    for (int p = 0; p < products; ++p) {
      // The polynomial that is zero at every other finite point, and its value at this one.
      const double point = p < kFirstPoint ? 0 : kPoints[p - kFirstPoint];
      double polynomial[kMostProducts] = {1}, value = 1;
      for (int other = 0; other < products; ++other) {
        if (other == p || other == 1) continue;
        const double root = other == 0 ? 0 : kPoints[other - kFirstPoint];
        for (int i = products - 1; i >= 0; --i)
          polynomial[i] = (i > 0 ? polynomial[i - 1] : 0) - root * polynomial[i];
        value *= point - root;
      }
      for (int i = 0; i < products; ++i) inputs.at[p][i] = polynomial[i] / (p == 0 ? value : 1);
      double power = 1;
      for (int i = 0; p >= kFirstPoint && i < max(frames, taps); ++i, power *= point)
        weights.at[p][i] = power / value, outputs.at[i][p] = power;
    }
  }
};

// Σ factors[i] · values[i] for every kStep-th i below `end`, from the last down. The factors are
// constants, so their zeros and ones cost nothing. With the sign taken out, the compiler also
// sees that opposite points share their even and odd sums.
template <int kStep>
inline DASS_INLINE Vec weighted_sum(const float* factors, const Vec* values, int end) {
  Vec sum = -Vec{};
  float sign = 0;
  DASS_UNROLL
  for (int i = end - 1; i >= 0; i -= kStep) {
    if (factors[i] == 0) continue;
    if (sign == 0) sign = factors[i] > 0 ? 1 : -1;
    sum += sign * factors[i] * values[i];
  }
  return sign < 0 ? -sum : sum;
}

template <int kBundle, int kGroupTaps>
struct Winograd {
  static constexpr int kFrames = kBundle, kTaps = kGroupTaps, kProducts = kFrames + kTaps - 1;

  static DASS_INLINE Vec input(int product, const Vec (&x)[kProducts]) {
    return by_parity(kTables.inputs.at[product], x, kProducts);
  }
  static DASS_INLINE Vec weight(int product, const Vec (&w)[kTaps]) {
    return by_parity(kTables.weights.at[product], w, kTaps);
  }
  static DASS_INLINE Vec output(int frame, const Vec (&products)[kProducts]) {
    return weighted_sum<1>(kTables.outputs.at[frame], products, kProducts);
  }
  // The gradients of the last two.
  static DASS_INLINE Vec tap_grad(int tap, const Vec (&weight_grads)[kProducts]) {
    return weighted_sum<1>(kTapGrads.at[tap], weight_grads, kProducts);
  }
  static DASS_INLINE Vec product_grad(int product, const Vec (&grad_y)[kFrames]) {
    return by_parity(kProductGrads.at[product], grad_y, kFrames);
  }

 private:
  static constexpr Tables kTables{kFrames, kTaps};
  static constexpr Table kTapGrads = kTables.weights.transposed();
  static constexpr Table kProductGrads = kTables.outputs.transposed();

  static DASS_INLINE Vec by_parity(const float* factors, const Vec* values, int count) {
    return weighted_sum<2>(factors, values, count) + weighted_sum<2>(factors, values, count - 1);
  }
};

// Calls visit(Winograd<frames, taps>()), for 2 or 4 frames and 2 to kMostGroupTaps taps.
template <int kTaps = kMostGroupTaps, class Visit>
inline DASS_INLINE void with_winograd(Index frames, Index taps, Visit visit) {
  if constexpr (kTaps > 2) {
    if (taps < kTaps) return with_winograd<kTaps - 1>(frames, taps, visit);
  }
  return frames == 2 ? visit(Winograd<2, kTaps>()) : visit(Winograd<4, kTaps>());
}

}  // namespace dass::DASS_ISA
