// Winograd's F(2,3): with three taps, two frames one dilation apart need four products, not six.
//
// So a video's frames are processed in slots: first each pair of frames, and then the frames at the
// end that have no partner. The order depends only on the video's length and the taps.
#pragma once

#include "lookahead.h"
#include "taps.h"

namespace dass::DASS_ISA {

constexpr Index kTileSlots = 96;

// A shorter video would not repay the packing of two more matrices.
inline bool takes_pairs(const Taps& taps, Index length) {
  return taps.count == 3 && taps.spread == 0 && length >= 64;
}

// A dense or padded channels-last batch.
struct Frames {
  float* data;
  Index video_stride, stride;

  static Frames of(const View& view) { return {view.data, view.video_stride, view.frame_stride}; }
  View view() const { return {data, video_stride, 1, stride}; }
  float* at(Index video, Index frame) const { return data + video * video_stride + frame * stride; }
};

class Pairing {
 public:
  Pairing(const Taps& taps, Index length)
      : step_(taps.step),
        length_(length),
        pairs_(takes_pairs(taps, length)
                   ? length / (2 * step_) * step_ + max(0, length % (2 * step_) - step_)
                   : 0) {}

  Index pairs_in(const Tile& slots) const {
    return clamp(2 * pairs_ - slots.first, 0, slots.count) / 2;
  }
  Tile singles_in(const Tile& slots) const {
    const Index paired = 2 * pairs_in(slots);
    return {slots.video, earlier_frame(pairs_) + slots.first + paired - 2 * pairs_,
            slots.count - paired};
  }
  Index earlier_frame(Index pair) const { return pair + pair / step_ * step_; }

  // Asks for the real frames that lie `offset` from those of the slots.
  void look_at(Lookahead& lookahead, const Frames& frames, Index channels, const Tile& slots,
               Index offset = 0) const {
    const auto add = [&](Index begin, Index end) {
      const Tile run = reaching_real_frames({slots.video, begin, end - begin}, offset, length_);
      lookahead.add({frames.at(run.video, run.first + offset), frames.stride, 1}, run.count,
                    channels);
    };
    if (const Index count = pairs_in(slots)) {
      const Index begin = earlier_frame(slots.first / 2);
      const Index end = earlier_frame(slots.first / 2 + count - 1) + 1;
      if (end - begin == count) {
        add(begin, end);
        add(begin + step_, end + step_);
      } else {
        add(begin, begin - begin % step_ + step_);
        add(begin + step_, end);
        add(round_up(end, step_), end + step_);
      }
    }
    const Tile singles = singles_in(slots);
    add(singles.first, singles.first + singles.count);
  }

 private:
  Index step_, length_, pairs_;
};

// The frames in some slots, of which the first is even. Rows 2i and 2i + 1 are pair i, and the
// singles follow.
struct SlotTile : Tile {
  SlotTile(const Tile& tile, const Taps& taps, Index length)
      : Tile(tile),
        taps(taps),
        length(length),
        pairing(taps, length),
        pairs(pairing.pairs_in(tile)),
        singles(pairing.singles_in(tile)) {
    Index frame = pairing.earlier_frame(first / 2), left = taps.step - frame % taps.step;
    for (Index pair = 0; pair < pairs; ++pair, ++frame) {
      if (left-- == 0) frame += taps.step, left = taps.step - 1;
      frames[2 * pair] = frame, frames[2 * pair + 1] = frame + taps.step;
    }
    for (Index i = 0; i < singles.count; ++i) frames[2 * pairs + i] = singles.first + i;
  }

  // Before and after these, the earlier frames of the tile's pairs are consecutive.
  Range pairs_clear_of_padding() const {
    Range clear{0, pairs};
    while (clear.size() > 0 && frames[2 * clear.begin] + taps.first < 0) ++clear.begin;
    while (clear.size() > 0 && frames[2 * clear.end - 1] + taps.offset(2) >= length) --clear.end;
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
  Pairing pairing;
  Index pairs;
  Tile singles;
  Index frames[kTileSlots];
};

// Calls visit(part, tile) for tiles that cover the batch.
template <class Visit>
void for_each_slot_tile(const FrameParts& parts, const Taps& taps, Visit visit) {
  parts.for_each_tile(kTileSlots, [&](Index part, const Tile& slots) {
    visit(part, SlotTile(slots, taps, parts.batch().length(slots.video)));
  });
}
template <class Visit>
void share_slot_tiles(const FrameParts& parts, const Taps& taps, Visit visit) {
  parts.share_tiles(kTileSlots, [&](Index part, const Tile& slots) {
    visit(part, SlotTile(slots, taps, parts.batch().length(slots.video)));
  });
}

}  // namespace dass::DASS_ISA
