// Sixteen frames of up to 64 channels in one warp's registers, and their product with a tap.
#pragma once

#include "dropout.cuh"
#include "instructions.cuh"
#include "narrow.cuh"

namespace dass::gpu {

constexpr int kRowFrames = 16;

// Lane 4g + t holds frames g and g + 8, and of each the channels 16j + 4t + i as v[.][4j + i].
// Weights are packed so that a product's result has this same layout.
struct Rows {
  float v[2][16];
};

DASS_DEVICE int lane() { return threadIdx.x % 32; }
DASS_DEVICE int frame_of(int r) { return lane() / 4 + 8 * r; }
DASS_DEVICE int channel_of(int c) { return c / 4 * 16 + lane() % 4 * 4 + c % 4; }

// The same, for the quads of tile.cuh.
struct RowsMapping {
  DASS_DEVICE int row(int quad) const { return frame_of(quad / 4); }
  DASS_DEVICE int column(int quad) const { return channel_of(quad % 4 * 4); }
};

template <class Visit>
DASS_DEVICE void for_each_value(Visit visit) {
  DASS_UNROLL
  for (int r = 0; r < 2; ++r) {
    DASS_UNROLL
    for (int c = 0; c < 16; ++c) visit(r, c);
  }
}

// One bit for each of a lane's values.
struct Bits {
  std::uint32_t all;
  DASS_DEVICE bool operator()(int r, int c) const { return all >> (16 * r + c) & 1; }
};

DASS_DEVICE Bits real_bits(const Tile& tile, int channels) {
  std::uint32_t row = 0;
  DASS_UNROLL
  for (int j = 0; j < 4; ++j)
    row |= ((1u << min(max(channels - channel_of(4 * j), 0), 4)) - 1) << 4 * j;
  return {(tile.is_real(frame_of(0)) ? row : 0) | (tile.is_real(frame_of(1)) ? row << 16 : 0)};
}

// A select, since a padded channel may hold NaN: its zero weights may have met an infinity.
DASS_DEVICE void keep(Rows& x, Bits bits) {
  for_each_value([&](int r, int c) { x.v[r][c] = bits(r, c) ? x.v[r][c] : 0; });
}

// It needs no data, so it runs before the previous kernel has finished.
DASS_DEVICE Bits kept_bits(const Dropout& dropout, const Tile& tile) {
  if (!dropout.seed) return {~0u};
  const std::uint64_t stream = stream_key(dropout), video = derive_key(stream, tile.video);
  const std::uint32_t frames[] = {counter_key(video, tile.first + frame_of(0)),
                                  counter_key(video, tile.first + frame_of(1))};
  std::uint32_t bits = 0;
  DASS_UNROLL
  for (int c = 0; c < 16; ++c) {
    const std::uint32_t channel = counter_key(stream, channel_of(c));
    DASS_UNROLL
    for (int r = 0; r < 2; ++r)
      bits |= std::uint32_t(is_kept(dropout, frames[r], channel)) << (16 * r + c);
  }
  return {bits};
}

// Multiplies, where a select would do, so that a dropped NaN stays NaN as in PyTorch.
DASS_DEVICE void drop(Rows& x, Bits kept, const Dropout& dropout) {
  const float scale = dropout.seed ? dropout.scale : 1;
  for_each_value([&](int r, int c) { x.v[r][c] *= kept(r, c) ? scale : 0.f; });
}

DASS_DEVICE void add(Rows& sum, const Rows& x) {
  for_each_value([&](int r, int c) { sum.v[r][c] += x.v[r][c]; });
}

DASS_DEVICE Rows bias_rows(const float* bias) {
  Rows x;
  DASS_UNROLL
  for (int j = 0; j < 4; ++j) {
    const Quad quad = quad_at(bias + channel_of(4 * j));
    DASS_UNROLL
    for (int i = 0; i < 4; ++i) x.v[0][4 * j + i] = x.v[1][4 * j + i] = quad.lane[i];
  }
  return x;
}

// Over the channels of one frame, which four neighbouring lanes hold.
template <class Combine>
DASS_DEVICE float across_channels(const float (&values)[16], Combine combine) {
  float result = values[0];
  DASS_UNROLL
  for (int c = 1; c < 16; ++c) result = combine(result, values[c]);
  result = combine(result, __shfl_xor_sync(~0u, result, 1));
  return combine(result, __shfl_xor_sync(~0u, result, 2));
}

// A warp's frames of the planes.
template <class T>
class PlaneTile {
 public:
  // On their way from memory. They stay raw bits, so that nothing waits for them too early.
  struct Loaded {
    RawQuad<T> quads[2][4];

    DASS_DEVICE Rows rows() const {
      Rows x;
      for_each_value([&](int r, int c) { x.v[r][c] = quads[r][c / 4].value(c % 4); });
      return x;
    }
  };

  DASS_DEVICE PlaneTile(const Tile& tile, int frames, int row)
      : tile_(tile),
        row_(row),
        start_((Index(tile.video) * frames + tile.first + frame_of(0)) * row + channel_of(0)) {}

  // Zero outside the video, and if there is no plane.
  DASS_DEVICE Loaded load(const void* plane, int offset = 0) const {
    Loaded loaded = {};
    DASS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const bool real = plane && tile_.is_real(frame_of(r) + offset);
      const Index at = start_ + Index(8 * r + offset) * row_;
      DASS_UNROLL
      for (int j = 0; j < 4; ++j)
        if (real && channel_of(4 * j) < row_)
          loaded.quads[r][j].load(static_cast<const T*>(plane) + at + 16 * j);
    }
    return loaded;
  }

  // Padding frames are left as they are, since nothing reads them.
  DASS_DEVICE void store(void* plane, const Rows& x) const {
    DASS_UNROLL
    for (int r = 0; r < 2; ++r) {
      const bool real = plane && tile_.is_real(frame_of(r));
      DASS_UNROLL
      for (int j = 0; j < 4; ++j)
        if (real && channel_of(4 * j) < row_)
          RawQuad<T>::store(static_cast<T*>(plane) + start_ + 8 * r * row_ + 16 * j,
                            x.v[r] + 4 * j);
    }
  }

 private:
  Tile tile_;
  int row_;
  Index start_;
};

// A tensor with any strides.
template <class T>
DASS_DEVICE Rows read(const View& view, const Tile& tile) {
  Fetched<T, 8> fetched;
  fetched.fetch(view, RowsMapping{}, tile, 0);
  Rows x;
  for_each_value([&](int r, int c) { x.v[r][c] = fetched.quad(view, 4 * r + c / 4).lane[c % 4]; });
  return x;
}

template <class T>
DASS_DEVICE void write(const View& view, const Batch& batch, const Tile& tile, const Rows& x) {
  DASS_UNROLL
  for (int q = 0; q < 8; ++q) {
    const float* v = x.v[q / 4] + q % 4 * 4;
    store<T>(view, batch, tile, RowsMapping{}.row(q), RowsMapping{}.column(q),
             {{v[0], v[1], v[2], v[3]}});
  }
}

// sum += x · tap, where the tap is in shared memory as narrow_parameters.cu packs it.
template <class Operand>
DASS_DEVICE void multiply_add(Rows& sum, const Rows& x, const uint4* tap) {
  const auto add_columns = [&](int n, const std::uint32_t (&a)[4], unsigned b0, unsigned b1) {
    float *top = sum.v[0] + 2 * n, *low = sum.v[1] + 2 * n;
    mma<Operand>(top[0], top[1], low[0], low[1], a, b0, b1);
  };
  DASS_UNROLL
  for (int j = 0; j < 4; ++j) {
    const float *top = x.v[0] + 4 * j, *low = x.v[1] + 4 * j;
    if constexpr (sizeof(Operand) == 2) {
      const std::uint32_t a[] = {
          round_to_pair<Operand>(top[0], top[1]), round_to_pair<Operand>(low[0], low[1]),
          round_to_pair<Operand>(top[2], top[3]), round_to_pair<Operand>(low[2], low[3])};
      DASS_UNROLL
      for (int n = 0; n < 4; ++n) {
        const uint4 b = tap[(j * 4 + n) * 32 + lane()];
        add_columns(2 * n, a, b.x, b.y);
        add_columns(2 * n + 1, a, b.z, b.w);
      }
    } else {
      uint4 b[8];
      DASS_UNROLL
      for (int n = 0; n < 8; ++n) b[n] = tap[(j * 8 + n) * 32 + lane()];
      DASS_UNROLL
      for (int h = 0; h < 2; ++h) {
        const std::uint32_t a[] = {round_to_tf32(top[2 * h]), round_to_tf32(low[2 * h]),
                                   round_to_tf32(top[2 * h + 1]), round_to_tf32(low[2 * h + 1])};
        DASS_UNROLL
        for (int n = 0; n < 8; ++n) add_columns(n, a, h ? b[n].z : b[n].x, h ? b[n].w : b[n].y);
      }
    }
  }
}

}  // namespace dass::gpu
