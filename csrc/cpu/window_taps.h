// Attention over a few taps, for which a matrix product would compute mostly hidden scores.
//
// Each vector lane holds one frame, and a tap is a shifted load, so every tensor must have
// contiguous frames. Backward recomputes the weights. It holds them and the scores' gradients until
// it returns, because a key's gradient sums over queries of other tiles.
#pragma once

#include "window_mask.h"

namespace dass::DASS_ISA {

constexpr Index kMostTaps = 16;

inline bool has_few_taps(const Window& window) {
  return window.block == 1 && window.before + window.after <= kMostTaps;
}

class TapAttention {
 public:
  TapAttention(const Attention& call, const DropoutKeys& keys)
      : call_(call),
        keys_(keys),
        taps_(call.window.before + call.window.after),
        parts_(call.batch),
        spare_(2 * parts_.count(), taps_ * kRow) {}

  void run(const AttentionForward&) const {
    parts_.share_tiles(kTile, [&](Index part, const Tile& tile) {
      float* weights = spare_[part];
      correlate(call_.q, call_.k, call_.key_channels, tile, weights);
      for (Index at = 0; at < tile.count; at += kLanes) {
        softmax(tile, at, weights);
        for (Index tap = 0; tap < taps_ && keys_.keys; ++tap)
          store(weights + tap * kRow + at, drop(load(weights + tap * kRow + at), tile, at, tap));
      }
      mix(weights, call_.v, call_.value_channels, 1, tile, call_.y);
    });
    zero_padding(call_.y, call_.batch, call_.value_channels);
  }

  void run(const AttentionBackward& call) const {
    const Index frames = call.batch.frames, d = call.key_channels, dv = call.value_channels;
    // For each video and tap, the weights after dropout and then the scores' gradients.
    const Buffers held(2 * call.batch.videos * taps_, frames);
    parts_.share_tiles(kTile, [&](Index part, const Tile& tile) {
      float *weights = spare_[2 * part], *grads = spare_[2 * part + 1];
      correlate(call.q, call.k, d, tile, weights);
      correlate(call.grad_y, call.v, dv, tile, grads);
      for (Index at = 0; at < tile.count; at += kLanes) {
        softmax(tile, at, weights);
        Vec kept[kMostTaps], mean{};
        for (Index tap = 0; tap < taps_; ++tap) {
          kept[tap] = load(weights + tap * kRow + at);
          if (keys_.keys) kept[tap] = drop(kept[tap], tile, at, tap);
          mean += kept[tap] * load(grads + tap * kRow + at);
        }
        for (Index tap = 0; tap < taps_; ++tap) {
          const Index own = tap * kRow + at, row = 2 * (tile.video * taps_ + tap);
          const Vec grad =
              (kept[tap] * load(grads + own) - load(weights + own) * mean) * call.scale;
          store(grads + own, grad);
          store(held[row] + tile.first + at, kept[tap], tile.count - at);
          store(held[row + 1] + tile.first + at, grad, tile.count - at);
        }
      }
      mix(grads, call.k, d, 1, tile, call.grad_q);
    });
    parts_.share_tiles(kTile, [&](Index part, const Tile& tile) {
      const Index length = call.batch.length(tile.video);
      for (Index which : {0, 1})
        for (Index tap = 0; tap < taps_; ++tap)
          for (Index at = 0; at < tile.count; at += kLanes)
            store(spare_[2 * part + which] + tap * kRow + at,
                  shifted(held[2 * (tile.video * taps_ + tap) + which],
                          tile.first + at - offset(tap), length));
      mix(spare_[2 * part], call.grad_y, dv, -1, tile, call.grad_v);
      mix(spare_[2 * part + 1], call.q, d, -1, tile, call.grad_k);
    });
    zero_padding(call.grad_q, call.batch, d);
    zero_padding(call.grad_k, call.batch, d);
    zero_padding(call.grad_v, call.batch, dv);
  }

 private:
  static constexpr Index kTile = 512, kRow = kTile + 16;
  static constexpr int kGroup = 4;  // channels that share one load of the weights

  Index offset(Index tap) const { return (tap - call_.window.before) * call_.dilation; }

  // The vector of frames from `first`, with zeros for those outside the video.
  template <class T>
  static DASS_INLINE auto shifted(const T* row, Index first, Index length) -> decltype(load(row)) {
    if (__builtin_expect(first >= 0 && first + kLanes <= length, 1)) return load(row + first);
    decltype(load(row)) values{};
    for (Index lane = max(-first, 0); lane < min(kLanes, length - first); ++lane)
      values[lane] = row[first + lane];
    return values;
  }

  // Calls visit(count, channel) for groups of channels, with the count as a constant.
  template <class Visit>
  static void for_each_group(Index channels, Visit visit) {
    Index channel = 0;
    for (; channel + kGroup <= channels; channel += kGroup)
      visit(std::integral_constant<int, kGroup>(), channel);
    for (; channel < channels; ++channel) visit(std::integral_constant<int, 1>(), channel);
  }

  // Calls visit(i, vector) for `kCount` rows, unless the vector lies wholly outside the video.
  template <int kCount, class Visit>
  static DASS_INLINE void read(const float* rows, Index stride, Index first, Index length,
                               Visit visit) {
    if (first >= 0 && first + kLanes <= length) {
      DASS_UNROLL
      for (int i = 0; i < kCount; ++i) visit(i, load(rows + i * stride + first));
    } else if (first > -kLanes && first < length) {
      DASS_UNROLL
      for (int i = 0; i < kCount; ++i) visit(i, shifted(rows + i * stride, first, length));
    }
  }

  // sums[tap][t] = left[t] · right[t + offset(tap)]
  void correlate(const View left, const View right, Index channels, const Tile tile,
                 float* sums) const {
    const Index length = call_.batch.length(tile.video), taps = taps_;
    const Index first = tile.first + offset(0), step = call_.dilation;
    fill_zero(sums, taps * kRow);
    for_each_group(channels, [=](auto count, Index channel) {
      constexpr int kCount = decltype(count)::value;
      const float* lefts = address(left, tile.video, channel, 0);
      const float* rights = address(right, tile.video, channel, 0);
      for (Index at = 0; at < tile.count; at += kLanes) {
        Vec own[kCount] = {};
        read<kCount>(lefts, left.channel_stride, tile.first + at, length,
                     [&](int i, Vec value) DASS_INLINE { own[i] = value; });
        for (Index tap = 0; tap < taps; ++tap) {
          Vec sum = load(sums + tap * kRow + at);
          read<kCount>(rights, right.channel_stride, first + at + tap * step, length,
                       [&](int i, Vec value) DASS_INLINE { sum += own[i] * value; });
          store(sums + tap * kRow + at, sum);
        }
      }
    });
  }

  // to[t] = Σ_tap weights[tap][t] · from[t + sign · offset(tap)]
  void mix(const float* weights, const View from, Index channels, Index sign, const Tile tile,
           const View to) const {
    const Index length = call_.batch.length(tile.video), taps = taps_;
    const Index first = tile.first + sign * offset(0), step = sign * call_.dilation;
    for_each_group(channels, [=](auto count, Index channel) {
      constexpr int kCount = decltype(count)::value;
      const float* rows = address(from, tile.video, channel, 0);
      float* results = address(to, tile.video, channel, tile.first);
      for (Index at = 0; at < tile.count; at += kLanes) {
        Vec sums[kCount] = {};
        for (Index tap = 0; tap < taps; ++tap) {
          const Vec weight = load(weights + tap * kRow + at);
          read<kCount>(rows, from.channel_stride, first + at + tap * step, length,
                       [&](int i, Vec value) DASS_INLINE { sums[i] += weight * value; });
        }
        DASS_UNROLL
        for (int i = 0; i < kCount; ++i)
          store(results + i * to.channel_stride + at, sums[i], tile.count - at);
      }
    });
  }

  // Turns one vector of each tap's products into weights. A tap outside the video has a zero key.
  void softmax(const Tile& tile, Index at, float* products) const {
    const Index length = call_.batch.length(tile.video);
    const Vec outside = splat(call_.window.mask == Mask::hard ? -INFINITY : kSoftLog2);
    Integers lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    Vec scores[kMostTaps], top = splat(-3e38f), total{};
    for (Index tap = 0; tap < taps_; ++tap) {
      const Index key = tile.first + at + offset(tap);
      Vec score = load(products + tap * kRow + at) * call_.scale;
      if (call_.key_biases)
        score += shifted(call_.key_biases + tile.video * call_.batch.frames, key, length);
      const Bits frames = (Bits)(lanes + std::int32_t(key));
      scores[tap] = frames < std::uint32_t(length) ? score * kLog2E : outside;
      top = larger(top, scores[tap]);
    }
    for (Index tap = 0; tap < taps_; ++tap) total += scores[tap] = exp2(scores[tap] - top);
    const Vec share = 1 / or_one(total);
    for (Index tap = 0; tap < taps_; ++tap) store(products + tap * kRow + at, scores[tap] * share);
  }

  Vec drop(Vec weights, const Tile& tile, Index at, Index tap) const {
    const Index start = tile.video * call_.batch.frames, frame = tile.first + at;
    const Bits keys = shifted(keys_.keys + start, frame + offset(tap), call_.batch.frames);
    return dropout_.apply(weights, keys + load(keys_.queries + start + frame), 0);
  }

  const Attention& call_;
  const DropoutKeys keys_;
  const DropoutMask dropout_{call_.dropout, 0};
  const Index taps_;
  const FrameParts parts_;
  const Buffers spare_;
};

}  // namespace dass::DASS_ISA
