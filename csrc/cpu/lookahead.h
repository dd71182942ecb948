// Fetches the next tile's memory a few cache lines at a time, between a product's register tiles.
//
// Hardware prefetchers miss a tile's many short rows, and a burst of fetches would stall as long
// as the loads themselves.
#pragma once

#include "layout.h"

namespace dass::DASS_ISA {

class Lookahead {
 public:
  void add(Matrix matrix, Index rows, Index columns) {
    if (matrix.column_stride != 1) {
      matrix = matrix.transposed();
      std::swap(rows, columns);
    }
    if (matrix.column_stride != 1 || rows <= 0 || columns <= 0 || count_ == kMostRegions) return;
    if (matrix.row_stride == columns) {
      columns *= rows;
      rows = 1;
    }
    // One line more, since a row need not start on a line.
    regions_[count_++] = {matrix.data, matrix.row_stride, rows, (columns + 2 * kLine - 2) / kLine};
  }

  __attribute__((noinline)) void advance(Index lines) {
    while (lines > 0 && current_ < count_) {
      Region& region = regions_[current_];
      const Index stop = min(region.lines, line_ + lines);
      lines -= stop - line_;
      for (; line_ < stop; ++line_) __builtin_prefetch(region.row + line_ * kLine, 0, 2);
      if (line_ < region.lines) return;
      line_ = 0;
      region.row += region.stride;
      if (--region.rows == 0) ++current_;
    }
  }

 private:
  static constexpr Index kLine = 16;  // floats
  static constexpr int kMostRegions = 6;
  struct Region {
    const float* row;
    Index stride, rows, lines;
  };

  Region regions_[kMostRegions];
  int count_ = 0, current_ = 0;
  Index line_ = 0;
};

}  // namespace dass::DASS_ISA
