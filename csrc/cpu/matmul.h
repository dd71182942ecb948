// The register-tiled product behind every convolution and weight gradient:
//
//   sum[row, column] = Σ_tap Σ_k left[tap][row, k] · right[tap][k, column]
//
// `left` is broadcast one float at a time, so it can have any strides; `right` is read in whole
// vectors. Each finished vector goes to an epilogue while it is still in its register.
#pragma once

#include "bfloat16.h"

namespace dass::DASS_ISA {

template <int kRows, int kVectors, class Finish>
inline DASS_INLINE void multiply_tile(const Product& product, Index row, Index column,
                                      Lookahead& lookahead, const Finish& finish) {
  Trail ahead = lookahead.take(product.depth / 2 * product.tap_count);
  Vec sums[kRows][kVectors] = {};
  const Index row_stride = product.left.row_stride, depth_stride = product.left.column_stride;
  const Index right_stride = product.right.row_stride;
  const float* right = product.right.at(0, column);
  for (Index tap = 0; tap < product.tap_count; ++tap) {
    const float* left = product.left.at(row + product.taps.offset(product.first_tap + tap), 0);
    const auto step = [&]() DASS_INLINE {
      Vec weights[kVectors];
      DASS_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = load(right + v * kLanes);
      DASS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec value = splat(left[r * row_stride]);
        DASS_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += value * weights[v];
      }
      left += depth_stride, right += right_stride;
    };
    // A line for every two steps is often enough to keep up with the input projection.
    for (Index k = product.depth / 2; k > 0; --k) ahead.fetch(), step(), step();
    if (product.depth % 2) step();
  }
  const Index last_lanes = product.columns - column - (kVectors - 1) * kLanes;
  DASS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    DASS_UNROLL
    for (int v = 0; v < kVectors; ++v)
      finish(row + r, column + v * kLanes, sums[r][v], v + 1 < kVectors ? kLanes : last_lanes);
  }
}

#if defined(DASS_BFLOAT16)
// Not inlined, so that float32 products do without its large stack frame.
template <int kVectors, class Finish>
__attribute__((noinline)) void multiply_rounded(const Product product, Index column,
                                                Lookahead& lookahead, const Finish finish) {
  RoundedPanel rounded(product, column, kVectors);
  const Index last_lanes = product.columns - column - (kVectors - 1) * kLanes;
  for (Index row = 0; row < product.rows;) {
    const Index rows = rounded.multiply<kVectors>(row, lookahead);
    for (Index r = 0; r < rows; ++r, ++row) {
      DASS_UNROLL
      for (int v = 0; v < kVectors; ++v)
        finish(row, column + v * kLanes, rounded.sums[r][v],
               v + 1 < kVectors ? kLanes : last_lanes);
    }
  }
}
#endif

template <int kVectors, class Finish>
__attribute__((noinline)) void multiply_panel(const Product product, Index panel,
                                              Lookahead& lookahead, const Finish finish) {
  const Index column = panel * kPanel;
  if constexpr (kVectors > 1) {
    if (product.columns - column <= (kVectors - 1) * kLanes)
      return multiply_panel<kVectors - 1>(product, panel, lookahead, finish);
  }
#if defined(DASS_BFLOAT16)
  if (RoundedPanel::takes(product))
    return multiply_rounded<kVectors>(product, column, lookahead, finish);
#endif
  // Eight or more independent sums hide the multiply-add's latency.
  constexpr int kRows = kVectors <= kPanelVectors / 2 ? 8 : 6;
  Index row = 0;
  for (; row + kRows <= product.rows; row += kRows)
    multiply_tile<kRows, kVectors>(product, row, column, lookahead, finish);
  if (row + 4 <= product.rows) {
    multiply_tile<4, kVectors>(product, row, column, lookahead, finish);
    row += 4;
  }
  if (row + 2 <= product.rows) {
    multiply_tile<2, kVectors>(product, row, column, lookahead, finish);
    row += 2;
  }
  if (row < product.rows) multiply_tile<1, kVectors>(product, row, column, lookahead, finish);
}

// Calls finish(row, column, sum, lanes) for each vector. With `lanes` below kLanes, only that
// many columns exist. `finish` should capture by value: its captures then stay in registers.
template <class Finish>
void multiply(const Product& product, Lookahead& lookahead, const Finish& finish) {
  for (Index panel = 0; panel * kPanel < product.columns; ++panel)
    multiply_panel<kPanelVectors>(product, panel, lookahead, finish);
}

struct Accumulate {
  Panels total;

  DASS_INLINE void operator()(Index row, Index column, Vec sum, Index) const {
    float* target = total.at(row, column);
    store(target, load(target) + sum);
  }
};

// total += left · right
inline void accumulate(const Product& product, Lookahead& lookahead, const Panels total) {
  multiply(product, lookahead, Accumulate{total});
}

// total += the sum of the rows, which hold whole vectors.
inline void accumulate_rows(const float* from, Index stride, Index rows, Index columns,
                            float* total) {
  for (Index column = 0; column < columns; column += kLanes) {
    // Four sums, since one would wait on itself.
    Vec sums[4] = {};
    Index row = 0;
    for (; row + 4 <= rows; row += 4) {
      DASS_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += load(from + (row + i) * stride + column);
    }
    for (; row < rows; ++row) sums[0] += load(from + row * stride + column);
    store(total + column, load(total + column) + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
  }
}

}  // namespace dass::DASS_ISA
