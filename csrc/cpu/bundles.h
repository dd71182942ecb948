// A bundle is two or four frames, one dilation apart, that share their products (see winograd.h).
//
// So a video's frames are processed in slots: first each bundle, and then the single frames at the
// end that fill none. The order depends only on the video's length and the convolution's shape.
#pragma once

#include "lookahead.h"
#include "taps.h"

namespace dass::DASS_ISA {

// A tile has kTileSlots slots, unless its bundles are of four.
constexpr Index kTileBundles = 48, kTileSlots = 2 * kTileBundles, kMostSlots = 4 * kTileBundles;

// A shorter video would not repay the packing of more matrices.
constexpr Index kShortestBundled = 64;

inline bool takes_pairs(const Taps& taps, Index length) {
  return taps.count == 3 && taps.spread == 0 && length >= kShortestBundled;
}

// How a convolution's frames are bundled. Bundles of 1 stand for none.
struct Tiling {
  Taps taps;
  Index bundle, shortest;

  // That of the fused layers.
  Tiling(const Taps& taps) : Tiling(taps, takes_pairs(taps, kShortestBundled) ? 2 : 1) {}
  Tiling(const Taps& taps, Index bundle, Index shortest = kShortestBundled)
      : taps(taps), bundle(bundle), shortest(shortest) {}

  // Where most taps read padding, it is cheaper to leave them out.
  bool bundles(Index length) const {
    return bundle > 1 && length >= max(shortest, (taps.count - 2) * taps.step);
  }
  Index slots() const { return max(kTileSlots, bundle * kTileBundles); }
  Tiling mirrored() const { return {taps.mirrored(), bundle, shortest}; }
};

// A dense or padded channels-last batch.
struct Frames {
  float* data;
  Index video_stride, stride;

  static Frames of(const View& view) { return {view.data, view.video_stride, view.frame_stride}; }
  View view() const { return {data, video_stride, 1, stride}; }
  float* at(Index video, Index frame) const { return data + video * video_stride + frame * stride; }
};

// Which frame each slot of a video holds.
class Bundling {
 public:
  Bundling(const Tiling& tiling, Index length)
      : size_(tiling.bundle), step_(tiling.taps.step), length_(length) {
    if (!tiling.bundles(length)) return;
    const Index block = size_ * step_;
    count_ = length / block * step_ + max(0, length % block - (block - step_));
  }

  Index bundles_in(const Tile& slots) const {
    return clamp(size_ * count_ - slots.first, 0, slots.count) / size_;
  }
  Index first_frame(Index bundle) const { return bundle + bundle / step_ * step_ * (size_ - 1); }

  // Calls visit(run) for the runs of consecutive single frames, which the last bundles part.
  template <class Visit>
  void for_each_single_run(const Tile& slots, Visit visit) const {
    const Index end = slots.first + slots.count - size_ * count_;
    Index single = max(0, slots.first - size_ * count_);
    if (single >= end) return;
    const Index gap = count_ % step_, run = gap > 0 ? step_ - gap : length_;
    for (Index count; single < end; single += count) {
      count = min(end - single, run - single % run);
      visit(Tile{slots.video, first_frame(count_) + single + single / run * gap, count});
    }
  }

  // Asks for the real frames that lie `offset` from those of the slots.
  void look_at(Lookahead& lookahead, const Frames& frames, Index channels, const Tile& slots,
               Index offset = 0) const {
    const auto add = [&](Index begin, Index end) {
      const Tile run = reaching_real_frames({slots.video, begin, end - begin}, offset, length_);
      lookahead.add({frames.at(run.video, run.first + offset), frames.stride, 1}, run.count,
                    channels);
    };
    if (const Index count = bundles_in(slots)) {
      const Index begin = first_frame(slots.first / size_), reach = (size_ - 1) * step_;
      const Index end = first_frame(slots.first / size_ + count - 1) + 1;
      if (count >= step_) {
        add(begin, end + reach);
      } else {
        const Index head = min(count, step_ - begin % step_);
        for (Index shift = 0; shift <= reach; shift += step_) {
          add(begin + shift, begin + shift + head);
          add(end + shift - (count - head), end + shift);
        }
      }
    }
    for_each_single_run(slots, [&](const Tile& run) { add(run.first, run.first + run.count); });
  }

 private:
  Index size_, step_, length_, count_ = 0;
};

// The frames in some slots, which start with a whole bundle. Each bundle has consecutive rows, and
// the singles follow.
struct SlotTile : Tile {
  SlotTile(const Tile& tile, const Tiling& tiling, Index length)
      : Tile(tile),
        taps(tiling.taps),
        length(length),
        pairing(tiling, length),
        bundle(tiling.bundle),
        bundles(pairing.bundles_in(tile)) {
    Index frame = pairing.first_frame(first / bundle), left = taps.step - frame % taps.step;
    Index* next = frames;
    for (Index i = 0; i < bundles; ++i, ++frame, next += bundle) {
      if (left-- == 0) frame += (bundle - 1) * taps.step, left = taps.step - 1;
      next[0] = frame, next[1] = frame + taps.step;
      if (bundle == 4) next[2] = frame + 2 * taps.step, next[3] = frame + 3 * taps.step;
    }
    pairing.for_each_single_run(tile, [&](const Tile& run) {
      for (Index i = 0; i < run.count; ++i) *next++ = run.first + i;
    });
  }

  Range bundles_clear_of_padding() const {
    Range clear{0, bundles};
    const Index last = taps.offset(taps.count - 1);
    while (clear.size() > 0 && frames[bundle * clear.begin] + taps.first < 0) ++clear.begin;
    while (clear.size() > 0 && frames[bundle * clear.end - 1] + last >= length) --clear.end;
    return clear;
  }

  // Where each row's frame lies.
  struct Rows {
    float* video;
    Index stride;
    const Index* frames;

    DASS_INLINE float* operator[](Index row) const { return video + frames[row] * stride; }
  };
  Rows rows_of(const Frames& batch) const { return {batch.at(video, 0), batch.stride, frames}; }

  Tile next() const { return following(*this, length); }
  // The frames that the last tap reads are new to the cache; the other taps come to them later.
  void look_at_next_sources(Lookahead& lookahead, const Frames& source, Index channels) const {
    pairing.look_at(lookahead, source, channels, next(), taps.offset(taps.count - 1));
  }

  Taps taps;
  Index length;
  Bundling pairing;
  Index bundle, bundles;
  Index frames[kMostSlots];
};

// Calls visit(part, tile) for tiles that cover the batch.
template <class Visit>
void for_each_slot_tile(const FrameParts& parts, const Tiling& tiling, Visit visit) {
  parts.for_each_tile(tiling.slots(), [&](Index part, const Tile& slots) {
    visit(part, SlotTile(slots, tiling, parts.batch().length(slots.video)));
  });
}
template <class Visit, class... Chores>
void share_slot_tiles(const FrameParts& parts, const Tiling& tiling, Visit visit,
                      Chores... chores) {
  const auto in_slots = [&](Index part, const Tile& slots) {
    visit(part, SlotTile(slots, tiling, parts.batch().length(slots.video)));
  };
  parts.share_tiles(tiling.slots(), in_slots, chores...);
}

}  // namespace dass::DASS_ISA
