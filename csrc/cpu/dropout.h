// The counter-based dropout mask; dass_kernels/reference/dropout.py defines it.
//
// An element's draw is a hash of its frame's key and its channel's key, so it depends on
// neither the memory layout nor the padding, and either axis can be the vector axis.
#pragma once

#include "simd.h"

namespace dass::DASS_ISA {

class DropoutMask {
 public:
  DropoutMask(const Dropout& dropout, Index offset)
      : stream_(mix64(dropout.seed + kGolden * (offset + 1))),
        threshold_(dropout.rate < 1 ? std::uint32_t(dropout.rate * 0x1p32) : 0),
        scale_(dropout.rate < 1 ? float(1 / (1 - dropout.rate)) : 0),
        active_(dropout.rate > 0) {}

  bool active() const { return active_; }

  // All three write whole vectors.
  void channel_keys(Index first, Index count, std::uint32_t* keys) const {
    fill_keys(stream_, first, count, keys);
  }
  void frame_keys(Index video, Index first, Index count, std::uint32_t* keys) const {
    fill_keys(video_stream(video), first, count, keys);
  }
  void frame_keys(Index video, const Index* frames, Index count, std::uint32_t* keys) const {
    for (Index i = 0; i < count; ++i) keys[i] = std::uint32_t(frames[i]);
    for (Index i = count; i % kLanes != 0; ++i) keys[i] = 0;
    const std::uint64_t key = video_stream(video);
    for (Index i = 0; i < count; i += kLanes) store_keys(key, load(keys + i), keys + i);
  }

  // Multiplies, where a select would do, so that a dropped NaN stays NaN as in PyTorch.
  DASS_INLINE Vec apply(Vec value, Bits keys, std::uint32_t other_axis_key) const {
    return value * (mix32(keys + other_axis_key) >= threshold_ ? splat(scale_) : Vec{});
  }

 private:
  static constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15;

  static std::uint64_t mix64(std::uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  static DASS_INLINE Bits mix32(Bits z) {
    z = (z ^ z >> 16) * 0x7feb352du;
    return (z ^ z >> 15) * 0x846ca68bu;
  }

  static void fill_keys(std::uint64_t key, Index first, Index count, std::uint32_t* keys) {
    Bits counters;
    for (int lane = 0; lane < kLanes; ++lane) counters[lane] = std::uint32_t(first + lane);
    for (Index i = 0; i < count; i += kLanes, counters += kLanes)
      store_keys(key, counters, keys + i);
  }

  static DASS_INLINE void store_keys(std::uint64_t key, Bits counters, std::uint32_t* keys) {
    *reinterpret_cast<UnalignedBits*>(keys) =
        mix32(mix32(counters + std::uint32_t(key)) ^ std::uint32_t(key >> 32));
  }

  std::uint64_t video_stream(Index video) const { return mix64(stream_ + kGolden * (video + 1)); }

  std::uint64_t stream_;
  std::uint32_t threshold_;
  float scale_;
  bool active_;
};

// to = dropout(from) on the contiguous rows from[row]. `to` and `column_keys` hold whole vectors.
template <class Rows>
__attribute__((noinline)) void drop_rows(const DropoutMask mask, const Rows from, float* to,
                                         Index to_stride, Index rows, Index columns,
                                         const std::uint32_t* row_keys,
                                         const std::uint32_t* column_keys) {
  const auto each_vector = [=](auto change) DASS_INLINE {
    for (Index row = 0; row < rows; ++row) {
      const float* source = from[row];
      float* target = to + row * to_stride;
      Index column = 0;
      for (; column + kLanes <= columns; column += kLanes)
        store(target + column, change(load(source + column), row, column));
      if (column < columns)
        store(target + column, change(load(source + column, columns - column), row, column));
    }
  };
  if (!mask.active()) return each_vector([](Vec value, Index, Index) DASS_INLINE { return value; });
  each_vector([=](Vec value, Index row, Index column) DASS_INLINE {
    return mask.apply(value, load(column_keys + column), row_keys[row]);
  });
}

}  // namespace dass::DASS_ISA
