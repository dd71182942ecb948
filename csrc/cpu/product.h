// The operands of a matrix product. matmul.h defines the product.
#pragma once

#include "lookahead.h"

namespace dass::DASS_ISA {

constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kPanel = kPanelVectors * kLanes;

// A matrix whose columns come in panels of kPanel floats.
struct Panels {
  float* data;
  Index row_stride, panel_stride;

  // Each panel is contiguous: the form for weights and their gradients.
  static Panels packed(float* data, Index rows, Index columns) {
    const Index width = min(kPanel, round_up(columns, kLanes));
    return {data, width, rows * width};
  }
  static Index packed_size(Index rows, Index columns) {
    return packed(nullptr, rows, columns).panel_stride * ceil_div(columns, kPanel);
  }
  static Panels row_major(float* data, Index row_stride) { return {data, row_stride, kPanel}; }

  DASS_INLINE float* at(Index row, Index column) const {
    const std::size_t position = column;
    return data + row * row_stride + position / kPanel * panel_stride + position % kPanel;
  }
  Panels from_row(Index row) const { return {at(row, 0), row_stride, panel_stride}; }
};

struct Product {
  Matrix left;
  Panels right;
  Index rows, depth, columns;
  // Each tap reads `left` that many rows on, and `right` holds the taps one below the other.
  Taps taps = {1, 0, 0, 0};
  Index first_tap = 0, tap_count = 1;
  bool may_round = true;  // to bfloat16, if the caller asks for that
};

}  // namespace dass::DASS_ISA
