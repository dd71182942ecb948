// Which keys each query of attention may see, a vector of queries at a time.
#pragma once

#include <cmath>

#include "dropout.h"
#include "exp.h"
#include "matmul.h"

namespace dass::DASS_ISA {

// What a soft mask adds to a hidden key's score: log2(1e-6 / (1 + 1e-6)).
constexpr float kSoftLog2 = -19.93157001f;

// A query that sees no key has a sum of zero. Dividing by this instead makes its result zero.
inline DASS_INLINE Vec or_one(Vec total) { return total == 0 ? splat(1) : total; }

// The two halves of the hash that drops weights, in which a key takes the place of a channel.
// Each is (videos, frames), with room to read a vector past the end. Both are null without dropout.
struct DropoutKeys {
  std::uint32_t *queries, *keys;
};

// The real frames that are candidates for any query of a tile.
inline Range keys_of(const Window& window, const Tile& tile, Index length) {
  const auto start = [&](Index frame) { return frame - frame % window.block; };
  return Range{start(tile.first) - window.before, start(tile.first + tile.count - 1) + window.after}
      .within({0, length});
}

// The factor by which dropout multiplies each weight of a tile.
class TileDropout {
 public:
  TileDropout(const Attention& call, const DropoutKeys& keys, const Tile& tile)
      : mask_(call.dropout, 0),
        queries_(keys.queries + tile.video * call.batch.frames + tile.first),
        keys_(keys.keys + tile.video * call.batch.frames) {}

  DASS_INLINE Vec apply(Vec value, Index key, Index query) const {
    return mask_.apply(value, load(queries_ + query), keys_[key]);
  }

 private:
  DropoutMask mask_;
  const std::uint32_t *queries_, *keys_;
};

class TileMask {
 public:
  TileMask(const Attention& call, const Tile& tile)
      : biases_(call.key_biases ? call.key_biases + tile.video * call.batch.frames : nullptr) {
    const Window& window = call.window;
    const Index length = call.batch.length(tile.video);
    const std::int32_t block = window.block, before = window.before, after = window.after;
    const std::int32_t first = tile.first, offset = first % block;
    Integers counter;
    for (int lane = 0; lane < kLanes; ++lane) counter[lane] = lane;
    for (Index query = 0; query < tile.count; query += kLanes, counter += kLanes) {
      // Vectors have no integer division, and these numbers are exact as floats.
      const Vec position = __builtin_convertvector(counter + offset, Vec) + 0.5f;
      const Integers blocks = __builtin_convertvector(position / float(block), Integers);
      const Integers start = first - offset + blocks * block, frame = first + counter;
      Lanes& lanes = lanes_[query / kLanes];
      lanes.begin = start - before, lanes.end = start + after;
      const bool corrected = window.mask == Mask::corrected;
      lanes.allowed_begin = corrected ? frame - before : lanes.begin;
      lanes.allowed_end = corrected ? frame + before : lanes.end - (window.mask == Mask::released);
      const Integers below = -lanes.begin, above = lanes.end - std::int32_t(length);
      const Integers outside = (below > 0 ? below : 0) + (above > 0 ? above : 0);
      lanes.zero_keys = window.mask == Mask::hard ? Vec{} : __builtin_convertvector(outside, Vec);
    }
    const Index last = tile.count - 1;
    open_ = {lanes_[last / kLanes].allowed_begin[last % kLanes], lanes_[0].allowed_end[0]};
  }

  bool is_open(const Range& keys) const {
    if (keys.begin < open_.begin || open_.end < keys.end) return false;
    int biased = 0;
    if (biases_)
      for (Index key = keys.begin; key < keys.end; ++key) biased |= biases_[key] != 0;
    return !biased;
  }
  // Under a soft mask, each candidate outside the video is a zero key that still counts.
  Vec zero_keys(std::size_t query) const { return lanes_[query / kLanes].zero_keys; }

  DASS_INLINE Vec score(Vec value, std::int32_t key, std::size_t query) const {
    const Lanes& lanes = lanes_[query / kLanes];
    return if_allowed(biases_ ? value + biases_[key] * kLog2E : value, key, query,
                      select(lanes.begin, key, lanes.end, value + kSoftLog2, splat(-INFINITY)));
  }
  DASS_INLINE Vec if_allowed(Vec value, std::int32_t key, std::size_t query,
                             Vec other = Vec{}) const {
    const Lanes& lanes = lanes_[query / kLanes];
    return select(lanes.allowed_begin, key, lanes.allowed_end, value, other);
  }

 private:
  // One unsigned comparison tests both ends.
  static DASS_INLINE Vec select(Integers begin, std::int32_t key, Integers end, Vec in, Vec out) {
    return std::uint32_t(key) - (Bits)begin < (Bits)end - (Bits)begin ? in : out;
  }

  struct Lanes {
    Integers begin, end, allowed_begin, allowed_end;
    Vec zero_keys;
  };
  const float* biases_;
  Range open_;
  Lanes lanes_[kPanelVectors] = {};
};

// Stands in for the mask where every query may see every key.
struct OpenMask {
  DASS_INLINE Vec score(Vec value, std::int32_t, std::size_t) const { return value; }
  DASS_INLINE Vec if_allowed(Vec value, std::int32_t, std::size_t) const { return value; }
};

// Calls visit(keys, mask) on pieces of at most `size` keys.
template <class Visit>
void for_each_chunk(const Range& keys, Index size, const TileMask& mask, Visit visit) {
  for (Index begin = keys.begin; begin < keys.end; begin += size) {
    const Range chunk{begin, min(begin + size, keys.end)};
    if (mask.is_open(chunk))
      visit(chunk, OpenMask{});
    else
      visit(chunk, mask);
  }
}

}  // namespace dass::DASS_ISA
