// Prefetches the next tile's memory from inside a product's innermost loop, a cache line at a time.
//
// Hardware prefetchers miss a tile's many short rows, and a burst of fetches would stall as long
// as the loads themselves.
#pragma once

#include "layout.h"

namespace dass::DASS_ISA {

// Evenly spaced addresses. It stays on its last one, so the loop that it is in needs no branch.
struct Trail {
  std::uintptr_t at, step, last;

  DASS_INLINE void fetch() {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    at = at + step < last ? at + step : last;
  }
};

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
    const Index lines = (4 * columns + 2 * kLine - 8) / kLine, stride = 4 * matrix.row_stride;
    const auto start = reinterpret_cast<std::uintptr_t>(matrix.data);
    regions_[count_++] = lines >= rows ? Region{start, rows, stride, lines, kLine}
                                       : Region{start, lines, kLine, rows, stride};
  }

  // Goes before all else, in place of what did so far.
  void hurry(const float* data, Index floats) {
    urgent_ = reinterpret_cast<std::uintptr_t>(data), urgent_end_ = urgent_ + 4 * floats;
  }

  // Up to `lines` lines. When none is left, one that is in the cache.
  DASS_INLINE Trail take(Index lines) {
    if (urgent_ < urgent_end_)
      return {std::exchange(urgent_, urgent_ + lines * kLine), kLine, urgent_end_};
    const auto self = reinterpret_cast<std::uintptr_t>(this);
    if (current_ == count_ || lines == 0) return {self, 0, self};
    Region& region = regions_[current_];
    const Index count = min(region.length - done_, lines);
    const std::uintptr_t first = region.start + done_ * region.step;
    const Trail trail{first, std::uintptr_t(region.step), first + (count - 1) * region.step};
    if ((done_ += count) == region.length) {
      done_ = 0;
      region.start += region.trail_stride;
      if (--region.trails == 0) ++current_;
    }
    return trail;
  }

  // All at once, where the products are too short.
  void advance(Index lines) {
    while (lines > 0 && current_ < count_) {
      Trail trail = take(lines);
      for (bool more = true; more; --lines) more = trail.at < trail.last, trail.fetch();
    }
  }

 private:
  static constexpr Index kLine = 64;  // bytes
  static constexpr int kMostRegions = 14;
  // Trails run along the longer axis.
  struct Region {
    std::uintptr_t start;
    Index trails, trail_stride, length, step;
  };

  Region regions_[kMostRegions];
  int count_ = 0, current_ = 0;
  Index done_ = 0;
  std::uintptr_t urgent_ = 0, urgent_end_ = 0;
};

}  // namespace dass::DASS_ISA
