// The counter-based dropout mask; dass_kernels/reference/dropout.py defines it.
#pragma once

#include "tile.cuh"

namespace dass::gpu {

// One tile's keys, in shared memory. A barrier must separate `prepare` from `apply`, both ways.
class DropoutKeys {
 public:
  DASS_DEVICE void prepare(const Dropout& dropout, const Tile& tile, int first_channel) {
    if (!dropout.seed || threadIdx.x >= 2 * kTile) return;
    const bool for_frames = threadIdx.x < kTile;
    const int index = threadIdx.x % kTile;
    std::uint64_t key = mix64(*dropout.seed + kGolden * (dropout.offset + 1));
    if (for_frames) key = mix64(key + kGolden * (tile.video + 1));
    const std::uint32_t counter = (for_frames ? tile.first : first_channel) + index;
    (for_frames ? frames_ : channels_)[index] =
        mix32(mix32(counter + std::uint32_t(key)) ^ std::uint32_t(key >> 32));
  }

  // Multiplies, where a select would do, so that a dropped NaN stays NaN as in PyTorch.
  DASS_DEVICE Quad apply(const Dropout& dropout, Quad quad, int row, int column) const {
    if (!dropout.seed) return quad;
    DASS_UNROLL
    for (int i = 0; i < 4; ++i)
      quad.lane[i] *=
          mix32(frames_[row] + channels_[column + i]) >= dropout.threshold ? dropout.scale : 0.f;
    return quad;
  }

 private:
  static constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15;

  static DASS_DEVICE std::uint64_t mix64(std::uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  static DASS_DEVICE std::uint32_t mix32(std::uint32_t z) {
    z = (z ^ z >> 16) * 0x7feb352du;
    return (z ^ z >> 15) * 0x846ca68bu;
  }

  alignas(16) std::uint32_t frames_[kTile], channels_[kTile];
};

}  // namespace dass::gpu
