// The counter-based dropout mask; dass_kernels/reference/dropout.py defines it.
#pragma once

#include "tile.cuh"

namespace dass::gpu {

DASS_DEVICE std::uint64_t derive_key(std::uint64_t key, int index) {
  std::uint64_t z = key + 0x9e3779b97f4a7c15 * (index + 1);
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

DASS_DEVICE std::uint32_t mix32(std::uint32_t z) {
  z = (z ^ z >> 16) * 0x7feb352du;
  return (z ^ z >> 15) * 0x846ca68bu;
}

// Channels count from this key, and a video's frames from derive_key(it, video).
DASS_DEVICE std::uint64_t stream_key(const Dropout& dropout) {
  return derive_key(*dropout.seed, dropout.offset);
}

DASS_DEVICE std::uint32_t counter_key(std::uint64_t key, std::uint32_t counter) {
  return mix32(mix32(counter + std::uint32_t(key)) ^ std::uint32_t(key >> 32));
}

DASS_DEVICE bool is_kept(const Dropout& dropout, std::uint32_t frame, std::uint32_t channel) {
  return mix32(frame + channel) >= dropout.threshold;
}

// One tile's keys, in shared memory. A barrier must separate `prepare` from `apply`, both ways.
class DropoutKeys {
 public:
  DASS_DEVICE void prepare(const Dropout& dropout, const Tile& tile, int first_channel) {
    if (!dropout.seed || threadIdx.x >= 2 * kTile) return;
    const bool for_frames = threadIdx.x < kTile;
    const int index = threadIdx.x % kTile;
    std::uint64_t key = stream_key(dropout);
    if (for_frames) key = derive_key(key, tile.video);
    (for_frames ? frames_ : channels_)[index] =
        counter_key(key, (for_frames ? tile.first : first_channel) + index);
  }

  // Multiplies, where a select would do, so that a dropped NaN stays NaN as in PyTorch.
  DASS_DEVICE Quad apply(const Dropout& dropout, Quad quad, int row, int column) const {
    if (!dropout.seed) return quad;
    DASS_UNROLL
    for (int i = 0; i < 4; ++i)
      quad.lane[i] *= is_kept(dropout, frames_[row], channels_[column + i]) ? dropout.scale : 0.f;
    return quad;
  }

 private:
  alignas(16) std::uint32_t frames_[kTile], channels_[kTile];
};

}  // namespace dass::gpu
