// to[t] = bias + Σ_tap from[t + offset(tap)] · weights[tap], with dropout before or after.
//
// With transposed weights and negated offsets this is the input's gradient. A block computes
// one tile. Backward reads x again and recomputes the mask.

#include "convolve.cuh"

namespace dass::gpu {
namespace {

struct Convolve {
  Batch batch;
  Precision precision;
  View from, to;
  Taps taps;
  const void* weights;
  const float* bias;  // may be null
  Dropout dropout;
  bool drops_output;  // or else the input
};

template <class P, class T>
__global__ void __launch_bounds__(kThreads) convolve_kernel(const Convolve call) {
  if (!kIsCompiled<P>) return;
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

void launch(const Convolve& call, const Queue& queue) {
  const Grid grid = tile_grid(count_tiles(call.batch), ceil_div(call.to.channels, kTile));
  with_types(call.precision, call.from.dtype, [&](auto precision, auto stored) {
    launch_kernel(convolve_kernel<decltype(precision), decltype(stored)>, grid, call, queue);
  });
}

PackedParameters pack(const Convolution& call, bool transposed, const Queue& queue) {
  const Shape shape{call.y.channels, call.x.channels, call.taps.count};
  return gpu::pack(call.parameters, {shape}, call.precision, transposed, queue);
}

}  // namespace

void forward(const Convolution& call, const Queue& queue) {
  const PackedParameters packed = pack(call, false, queue);
  launch(Convolve{call.batch, call.precision, call.x, call.y, call.taps, packed.weights[0],
                  packed.biases, call.dropout, false},
         queue);
}

void backward(const Convolution& call, const View& input, float* grads, const Queue& queue) {
  if (call.x.data)
    launch(Convolve{call.batch, call.precision, call.y, call.x, negated(call.taps),
                    pack(call, true, queue).weights[0], nullptr, call.dropout, true},
           queue);
  if (grads)
    sum_weight_grads(
        {call.batch, call.precision, input, call.y, call.taps, nullptr, 1, call.dropout}, grads,
        queue);
}

}  // namespace dass::gpu
