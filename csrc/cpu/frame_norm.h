// The norms over each frame's channels, on a tile with one row per frame:
//
//   layer: n = (x − mean) / √(variance + ε)        max: n = x / (largest + ε)
//
// Backward measures each frame again, so nothing is saved.
#pragma once

#include <cmath>

#include "layout.h"

namespace dass::DASS_ISA {

// Every lane of the result combines term(column, lanes) over a row.
template <class Term, class Combine>
inline DASS_INLINE Vec reduce_row(Index columns, float neutral, Term term, Combine combine) {
  Vec total = splat(neutral);
  Index column = 0;
  for (; column + kLanes <= columns; column += kLanes) total = combine(total, term(column, kLanes));
  if (column < columns) {
    Integers lane;
    for (int i = 0; i < kLanes; ++i) lane[i] = i;
    const int lanes = columns - column;
    total = combine(total, lane < lanes ? term(column, lanes) : splat(neutral));
  }
  constexpr auto all = std::make_integer_sequence<int, kLanes>();
  DASS_UNROLL
  for (int round = 1; round < kLanes; round *= 2)
    total = combine(interleave<0>(total, total, all), interleave<kLanes / 2>(total, total, all));
  return total;
}

template <class Term>
inline DASS_INLINE Vec sum_row(Index columns, Term term) {
  return reduce_row(columns, 0, term, [](Vec a, Vec b) DASS_INLINE { return a + b; });
}

class FrameNorm {
 public:
  static constexpr Index kMostFrames = 64;

  FrameNorm(bool by_max, Index channels, float epsilon)
      : by_max_(by_max), channels_(channels), epsilon_(epsilon) {}

  void apply(Index frames, const Matrix x, const Matrix n) {
    const Index channels = channels_;
    for (Index row = 0; row < frames; ++row)
      by_max_ ? find_largest(row, x[row]) : measure(row, x[row]);
    for (Index row = 0; row < frames; ++row) {
      const float mean = by_max_ ? 0 : centres_[row], factor = factors_[row];
      for (Index column = 0; column < channels; column += kLanes)
        store(n[row] + column, (load(x[row] + column, channels - column) - mean) * factor);
    }
  }

  // After `apply`. The rows of `n` and `grad_n` hold whole vectors.
  void input_grad(Index frames, const Matrix x, const Matrix n, const Matrix grad_n,
                  const Matrix grad_x) const {
    const Index channels = channels_;
    for (Index row = 0; row < frames; ++row) {
      const float *own = n[row], *grad = grad_n[row], factor = factors_[row];
      const Vec products = sum_row(
          channels, [=](Index at, Index) DASS_INLINE { return load(grad + at) * load(own + at); });
      if (by_max_) {
        for (Index at = 0; at < channels; at += kLanes)
          store(grad_x[row] + at, load(grad + at) * factor, channels - at);
        // As in torch, the first of equal channels gets the gradient of the maximum.
        Index winner = 0;
        while (x[row][winner] != centres_[row] && !std::isnan(x[row][winner])) ++winner;
        grad_x[row][winner] -= products[0] * factor;
        continue;
      }
      const Vec sum =
          sum_row(channels, [=](Index at, Index) DASS_INLINE { return load(grad + at); });
      const float mean = sum[0] / channels, product_mean = products[0] / channels;
      for (Index at = 0; at < channels; at += kLanes)
        store(grad_x[row] + at, (load(grad + at) - mean - load(own + at) * product_mean) * factor,
              channels - at);
    }
  }

 private:
  DASS_INLINE void measure(Index row, const float* x) {
    const auto value = [=](Index at, Index lanes) DASS_INLINE { return load(x + at, lanes); };
    const float mean = sum_row(channels_, value)[0] / channels_;
    const Vec squares = sum_row(channels_, [=](Index at, Index lanes) DASS_INLINE {
      const Vec gap = value(at, lanes) - mean;
      return gap * gap;
    });
    centres_[row] = mean, factors_[row] = 1 / std::sqrt(squares[0] / channels_ + epsilon_);
  }

  DASS_INLINE void find_largest(Index row, const float* x) {
    const Vec largest = reduce_row(
        channels_, -INFINITY,
        [=](Index at, Index lanes) DASS_INLINE { return load(x + at, lanes); },
        [](Vec a, Vec b) DASS_INLINE { return (b > a) | (b != b) ? b : a; });
    centres_[row] = largest[0], factors_[row] = 1 / (largest[0] + epsilon_);
  }

  const bool by_max_;
  const Index channels_;
  const float epsilon_;
  float centres_[kMostFrames], factors_[kMostFrames];  // a centre is a mean or a maximum
};

}  // namespace dass::DASS_ISA
