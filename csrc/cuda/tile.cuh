// A block of 256 threads works on tiles of 64 frames by 64 channels. Each thread moves four
// quads of a tile, a quad being four channels of one frame.
#pragma once

#include "launch.cuh"

namespace dass::gpu {

constexpr int kTile = 64, kThreads = 256, kQuads = 4;

struct alignas(16) Quad {
  float lane[4];
};

template <class T>
struct alignas(4 * sizeof(T)) Packed {
  T lane[4];
};

struct Tile {
  int video, first, length;

  DASS_DEVICE bool is_real(int row) const { return unsigned(first + row) < unsigned(length); }
  DASS_DEVICE Tile shifted(int offset) const { return {video, first + offset, length}; }
};

DASS_DEVICE Tile tile_at(const Batch& batch, int index) {
  const int tiles = ceil_div(batch.frames, kTile), video = index / tiles;
  return {video, index % tiles * kTile, video_length(batch, video)};
}

inline Index count_tiles(const Batch& batch) {
  return Index(batch.videos) * ceil_div(batch.frames, kTile);
}

// Which quads are this thread's. A warp runs along the axis that is contiguous in memory.
struct Mapping {
  bool along_frames;

  DASS_DEVICE int row(int quad) const {
    return along_frames ? threadIdx.x % kTile : threadIdx.x / 16 + 16 * quad;
  }
  DASS_DEVICE int column(int quad) const {
    return along_frames ? threadIdx.x / kTile * 16 + 4 * quad : threadIdx.x % 16 * 4;
  }
};

DASS_DEVICE Mapping mapping_for(const View& view) {
  return {view.data && view.channel_stride != 1};
}
DASS_DEVICE Mapping mapping_for(const View& a, const View& b) {
  return {mapping_for(a).along_frames || mapping_for(b).along_frames};
}

// A thread's quads on their way from global memory, zero outside the video and its channels.
// They stay raw bits until `quad`, so that nothing waits for a load while a product runs.
template <class T, int kCount = kQuads>
class Fetched {
 public:
  template <class Map>
  DASS_DEVICE void fetch(const View& view, Map mapping, const Tile& tile, int first_channel) {
    DASS_UNROLL
    for (int q = 0; q < kCount; ++q) {
      const int row = mapping.row(q), channel = first_channel + mapping.column(q);
      std::uint32_t (&words)[4] = words_[q];
      words[0] = words[1] = words[2] = words[3] = 0;
      if (!tile.is_real(row) || channel >= view.channels) continue;
      const Bits* from = address<Bits>(view, tile.video, tile.first + row, channel);
      if (view.vectors) {
        if constexpr (sizeof(T) == 4) {
          const uint4 all = *reinterpret_cast<const uint4*>(from);
          words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
        } else {
          const uint2 all = *reinterpret_cast<const uint2*>(from);
          words[0] = all.x, words[1] = all.y;
        }
      } else {
        DASS_UNROLL
        for (int i = 0; i < 4; ++i)
          if (channel + i < view.channels) words[i] = from[i * view.channel_stride];
      }
    }
  }

  DASS_DEVICE Quad quad(const View& view, int q) const {
    Quad result;
    DASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 4) {
        result.lane[i] = __uint_as_float(words_[q][i]);
      } else {
        const Bits bits = view.vectors ? words_[q][i / 2] >> (i % 2 * 16) : words_[q][i];
        result.lane[i] = half_bits_to_float<T>(bits);
      }
    }
    return result;
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint16_t>;
  std::uint32_t words_[kCount][4];
};

// Zero outside the video and its channels, even where the quad holds NaN.
DASS_DEVICE Quad keep_real(Quad quad, const Tile& tile, int row, int channel, int channels) {
  DASS_UNROLL
  for (int i = 0; i < 4; ++i)
    if (!tile.is_real(row) || channel + i >= channels) quad.lane[i] = 0;
  return quad;
}

// Writes whatever part of the quad the tensor has, padding included.
template <class T>
DASS_DEVICE void store(const View& view, const Batch& batch, const Tile& tile, int row, int channel,
                       const Quad& quad) {
  if (!view.data || tile.first + row >= batch.frames || channel >= view.channels) return;
  T* to = address<T>(view, tile.video, tile.first + row, channel);
  Packed<T> packed;
  DASS_UNROLL
  for (int i = 0; i < 4; ++i) packed.lane[i] = from_float<T>(quad.lane[i]);
  if (view.vectors) {
    *reinterpret_cast<Packed<T>*>(to) = packed;
  } else {
    DASS_UNROLL
    for (int i = 0; i < 4; ++i)
      if (channel + i < view.channels) to[i * view.channel_stride] = packed.lane[i];
  }
}

template <class T>
DASS_DEVICE void store_zeros(const View& view, const Batch& batch, const Tile& tile) {
  const Mapping mapping = mapping_for(view);
  for (int first = 0; first < view.channels; first += kTile)
    for (int q = 0; q < kQuads; ++q)
      store<T>(view, batch, tile, mapping.row(q), first + mapping.column(q), Quad{});
}

DASS_DEVICE Quad operator+(Quad a, const Quad& b) {
  DASS_UNROLL
  for (int i = 0; i < 4; ++i) a.lane[i] += b.lane[i];
  return a;
}

DASS_DEVICE Quad quad_at(const float* values) { return *reinterpret_cast<const Quad*>(values); }

}  // namespace dass::gpu
