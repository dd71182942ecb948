// One tile of a convolution's output. A dilated halo can be many tiles wide, so each tap loads
// its own shifted tile, and the cache serves the overlap.
#pragma once

#include "parameters.cuh"
#include "product.cuh"

namespace dass::gpu {

// The taps that carry a gradient back to the input.
inline Taps negated(const Taps& taps) {
  return {taps.count, -taps.first, -taps.step, -taps.spread};
}

// The 64 columns from `first_column` of packed weights, a tile of rows at a time.
template <class P>
class WeightTiles {
 public:
  DASS_DEVICE WeightTiles(const void* weights, int columns, int first_column)
      : from_(static_cast<const Operand*>(weights)), row_(padded(columns)), column_(first_column) {}

  DASS_DEVICE void fetch(int tile) {
    DASS_UNROLL
    for (int q = 0; q < kQuads; ++q)
      fetched_[q] = *reinterpret_cast<const Packed<Operand>*>(
          from_ + Index(tile * kTile + rows().row(q)) * row_ + column_ + rows().column(q));
  }

  DASS_DEVICE void commit(const Product<P>& product) const {
    DASS_UNROLL
    for (int q = 0; q < kQuads; ++q)
      product.set_right(rows().row(q), rows().column(q), fetched_[q]);
  }

 private:
  using Operand = typename P::Operand;
  static DASS_DEVICE Mapping rows() { return {false}; }

  const Operand* from_;
  int row_, column_;
  Packed<Operand> fetched_[kQuads];
};

// product += Σ_tap dropout(from)[tile shifted by the tap] · weights[tap]
template <class T, class P>
DASS_DEVICE void convolve(Product<P>& product, WeightTiles<P> weights, const View& from,
                          const Tile& tile, const Taps& taps, const Dropout& dropout,
                          DropoutKeys& keys) {
  const auto misses_video = [&](int tap) {
    const int first = tile.first + tap_offset(taps, tap);
    return first >= tile.length || first + kTile <= 0;
  };
  int low = 0, high = taps.count;
  while (low < high && misses_video(low)) ++low;
  while (low < high && misses_video(high - 1)) --high;

  const int chunks = ceil_div(from.channels, kTile);
  const Mapping mapping = mapping_for(from);
  Fetched<T> fetched;
  product.run((high - low) * chunks,
              [&](int step) {
                const Tile source = tile.shifted(tap_offset(taps, low + step / chunks));
                fetched.fetch(from, mapping, source, step % chunks * kTile);
                weights.fetch(low * chunks + step);
                keys.prepare(dropout, source, step % chunks * kTile);
              },
              [&] {
                DASS_UNROLL
                for (int q = 0; q < kQuads; ++q) {
                  const int row = mapping.row(q), column = mapping.column(q);
                  product.set_left(row, column,
                                   keys.apply(dropout, fetched.quad(from, q), row, column));
                }
                weights.commit(product);
              });
}

// A 1×1 of a tile that the block has just computed. Up to 64 channels it is still in the
// registers `held`; a wider one is read back from `written`.
template <class T, class P>
DASS_DEVICE void convolve_own(Product<P>& product, WeightTiles<P> weights,
                              const Quad (&held)[kQuads], Mapping mapping, const View& written,
                              int channels, const Tile& tile, DropoutKeys& keys) {
  if (channels > kTile) {
    __syncthreads();
    return convolve<T>(product, weights, written, tile, Taps{1, 0, 0, 0}, Dropout{}, keys);
  }
  product.run(
      1, [&](int) { weights.fetch(0); },
      [&] {
        DASS_UNROLL
        for (int q = 0; q < kQuads; ++q)
          product.set_left(mapping.row(q), mapping.column(q), held[q]);
        weights.commit(product);
      });
}

}  // namespace dass::gpu
