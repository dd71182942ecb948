// to[t] = bias + Σ_tap from[t + offset(tap)] · weights[tap], with dropout before or after.
//
// With transposed weights and negated offsets this is the input's gradient. A block computes
// one tile. Backward reads x again and recomputes the mask.

#include "convolve.cuh"

namespace dass::gpu {
namespace {

template <class P, class T>
__global__ void __launch_bounds__(kThreads) convolve_kernel(const Convolve call) {
  TileMemory& memory = shared_memory<TileMemory>();
  const Tile tile = tile_at(call.batch, blockIdx.x);
  const int first_channel = blockIdx.y * kTile;
  const Dropout before = call.drops_output ? Dropout{} : call.dropout;
  const Dropout after = call.drops_output ? call.dropout : Dropout{};

  Product<P> product(memory);
  if (tile.is_real(0))
    convolve<T>(product, WeightTiles<P>(call.weights, call.to.channels, first_channel), call.from,
                tile, call.taps, before, memory.keys);
  memory.keys.prepare(after, tile, first_channel);
  product.finish();

  const Mapping mapping = mapping_for(call.to);
  DASS_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    const int row = mapping.row(q), column = mapping.column(q), channel = first_channel + column;
    Quad y = product.sum(row, column);
    if (call.bias) y = y + quad_at(call.bias + channel);
    y = keep_real(memory.keys.apply(after, y, row, column), tile, row, channel, call.to.channels);
    if (call.to.dtype == Dtype::float32)
      store<float>(call.to, call.batch, tile, row, channel, y);
    else
      store<typename P::Operand>(call.to, call.batch, tile, row, channel, y);
  }
}

}  // namespace

void launch(const Convolve& call, Stream stream) {
  with_types(call.precision, call.from.dtype, [&](auto precision, auto stored) {
    launch_kernel<TileMemory>(convolve_kernel<decltype(precision), decltype(stored)>,
                              count_tiles(call.batch), ceil_div(call.to.channels, kTile), kThreads,
                              call, stream);
  });
}

}  // namespace dass::gpu
