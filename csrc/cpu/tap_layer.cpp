// DiffAct's layer without dropout or a backward pass, on channels-first frames:
//
//   q, k, v = qkv(x), plus `share` on q and k     n = instance_norm(conv(x) + attention(q, k, v))
//   y = x + outer(relu(inner(n)))
//
// Vectors run along the frames and the weights are broadcast, so a narrow layer wastes no lane and
// nothing is transposed for the attention.

#include <cmath>

#include "matmul.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kTileFrames = 2 * kPanel, kRow = kTileFrames + 16;

class TapLayerPass {
 public:
  explicit TapLayerPass(const TapLayer& call)
      : call_(call),
        width_(call.channels),
        row_(padded_row(call.batch.frames + kLanes)),
        parts_(call.batch),
        planes_(1, call.batch.videos * 4 * width_ * row_),
        scratch_(parts_.count(), call.taps.count * width_ * kRow) {}

  void run() const {
    parts_.share_tiles(kTileFrames, [&](Index part, const Tile& tile) { project(part, tile); });
    const Window window{1, call_.taps.count / 2, call_.taps.count / 2 + 1, Mask::soft};
    // The result's memory holds the attention's until the norm has read it.
    dass::run<kIsa>(AttentionForward{
        {call_.batch, width_, width_, window, 1 / std::sqrt(float(width_)), nullptr, call_.log_sums,
         plane(kQuery), plane(kKey), plane(kValue), call_.y, call_.taps.step}});
    parallel(call_.batch.threads, call_.batch.videos * width_,
             [&](Index row) { normalize(row / width_, row % width_); });
    parts_.share_tiles(kTileFrames, [&](Index part, const Tile& tile) { finish(part, tile); });
  }

 private:
  enum Plane { kQuery, kKey, kValue, kMixed };

  View plane(Plane which) const {
    return {planes_[0] + which * width_ * row_, 4 * width_ * row_, row_, 1};
  }
  static Matrix rows_of(const View& view, const Tile& tile) {
    return frames_of(view, tile).transposed();
  }

  // to = finish(weight · from + bias), for `count` frames.
  template <class Finish>
  static void apply(const Parameters& own, Index rows, Index depth, const Panels from, Index count,
                    const Matrix to, Finish finish) {
    Lookahead nothing;
    multiply({{own.weight, depth, 1}, from, rows, depth, count}, nothing,
             [=, bias = own.bias](Index row, Index frame, Vec sum, Index lanes) DASS_INLINE {
               store(to[row] + frame, finish(sum + bias[row], row, frame, lanes), lanes);
             });
  }

  void project(Index part, const Tile& tile) const {
    const Index taps = call_.taps.count, length = call_.batch.length(tile.video);
    float* shifted = scratch_[part];
    for (Index tap = 0; tap < taps; ++tap) {
      const Index first = tile.first + call_.taps.offset(tap);
      const Index low = clamp(-first, 0, tile.count), high = clamp(length - first, low, tile.count);
      for (Index channel = 0; channel < width_; ++channel) {
        float* to = shifted + (channel * taps + tap) * kRow;
        if (high - low < kTileFrames)
          for (Index at = 0; at < kTileFrames; at += kLanes) store(to + at, Vec{});
        for (Index at = low; at < high; at += kLanes)
          store(to + at, load(address(call_.x, tile.video, channel, first + at), high - at));
      }
    }
    const auto keep = [](Vec value, Index, Index, Index) DASS_INLINE { return value; };
    apply(call_.parameters[0], width_, taps * width_, Panels::row_major(shifted, kRow), tile.count,
          rows_of(plane(kMixed), tile), keep);
    const Matrix share = call_.share.data ? rows_of(call_.share, tile) : Matrix{};
    apply(call_.parameters[1], 3 * width_, width_,
          Panels::row_major(shifted + taps / 2 * kRow, taps * kRow), tile.count,
          rows_of(plane(kQuery), tile),
          [share, shared = share.data ? 2 * width_ : 0](Vec value, Index row, Index frame,
                                                        Index lanes) DASS_INLINE {
            return row < shared ? value + load(share[row] + frame, lanes) : value;
          });
  }

  void normalize(Index video, Index channel) const {
    const Index length = call_.batch.length(video);
    float* mixed = address(plane(kMixed), video, channel, 0);
    const float* attended = address(call_.y, video, channel, 0);
    // Stores update(at) in `mixed`, and returns the mean of the new values or of their squares. The
    // runs are short, since a float32 sum over a long video would lose digits.
    const auto rewrite = [&](bool squares, auto update) {
      double total = 0;
      for (Index first = 0; first < length; first += 4096) {
        Vec sum{};
        for (Index at = first; at < min(first + 4096, length); at += kLanes) {
          store(mixed + at, update(at), length - at);
          const Vec value = load(mixed + at, length - at);
          sum += squares ? value * value : value;
        }
        total += sum_lanes(sum);
      }
      return float(total / max(length, 1));
    };
    const auto own = [&](Index at) { return load(mixed + at, length - at); };
    const float mean =
        rewrite(false, [&](Index at) { return own(at) + load(attended + at, length - at); });
    const float variance = rewrite(true, [&](Index at) { return own(at) - mean; });
    const float factor = 1 / std::sqrt(variance + call_.epsilon);
    for (Index at = 0; at < length; at += kLanes) store(mixed + at, own(at) * factor);
  }

  void finish(Index part, const Tile& tile) const {
    const Matrix hidden{scratch_[part], kRow, 1}, x = rows_of(call_.x, tile);
    apply(call_.parameters[2], width_, width_,
          Panels::row_major(rows_of(plane(kMixed), tile).data, row_), tile.count, hidden,
          [](Vec value, Index, Index, Index) DASS_INLINE { return relu(value); });
    apply(call_.parameters[3], width_, width_, Panels::row_major(hidden.data, kRow), tile.count,
          rows_of(call_.y, tile), [x](Vec value, Index row, Index frame, Index lanes) DASS_INLINE {
            return value + load(x[row] + frame, lanes);
          });
  }

  const TapLayer& call_;
  const Index width_, row_;
  const FrameParts parts_;
  const Buffers planes_, scratch_;
};

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const TapLayer& call) {
  DASS_ISA::TapLayerPass(call).run();
}
