// Implements zero padding by leaving taps that fall outside the video out of the product.
#pragma once

#include "parallel.h"

namespace dass::DASS_ISA {

// The frames of `tile` that still read a real frame when shifted by `offset`. May be empty.
inline Tile reaching_real_frames(const Tile& tile, Index offset, Index length) {
  const Index first = max(tile.first, -offset);
  return {tile.video, first, max(0, min(tile.first + tile.count, length - offset) - first)};
}

// As many frames again, or fewer at the end of the video.
inline Tile following(const Tile& tile, Index length) {
  return reaching_real_frames({tile.video, tile.first + tile.count, tile.count}, 0, length);
}

// Cuts a tile into runs of frames that read the same taps: visit(run, first_tap, tap_count).
template <class Visit>
void for_each_run(const Tile& tile, const Taps& taps, Index length, Visit visit) {
  const Index stop = tile.first + tile.count;
  for (Index frame = tile.first; frame < stop;) {
    Index low = 0, high = taps.count;
    while (low < high && frame + taps.offset(low) < 0) ++low;
    while (low < high && frame + taps.offset(high - 1) >= length) --high;
    Index end = stop;
    if (low > 0) end = min(end, -taps.offset(low - 1));
    if (low < high) end = min(end, length - taps.offset(high - 1));
    visit(Tile{tile.video, frame, end - frame}, low, high - low);
    frame = end;
  }
}

}  // namespace dass::DASS_ISA
