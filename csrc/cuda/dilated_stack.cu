// hidden = relu(dilated_conv(x) + b1)        y = (x + dropout(w2 · hidden + b2)) · mask
//
// One launch a layer. A block takes 64 frames through both convolutions, 64 channels at a time.
// Backward reads x and hidden and recomputes dropout. Its launch for a layer first finishes the
// input gradient of the layer above, which needed the hidden gradient of other blocks' frames.
// The weights' gradients wait for one launch of weight_grads.cu over the whole stack.

#include "convolve.cuh"

namespace dass::gpu {
namespace {

DASS_DEVICE Quad masked(Quad quad, const float* mask, const Batch& batch, const Tile& tile,
                        int row) {
  if (!mask || !tile.is_real(row)) return quad;
  const float factor = mask[Index(tile.video) * batch.frames + tile.first + row];
  DASS_UNROLL
  for (int i = 0; i < 4; ++i) quad.lane[i] *= factor;
  return quad;
}

template <class P, class T>
__global__ void __launch_bounds__(kThreads) layer_forward_kernel(const LayerForward call) {
  TileMemory& memory = shared_memory<TileMemory>();
  const Tile tile = tile_at(call.batch, blockIdx.x);
  if (!tile.is_real(0)) return store_zeros<T>(call.y, call.batch, tile);
  const int channels = call.x.channels;

  const Mapping rows{false};
  Quad hidden[kQuads];
  for (int first = 0; first < channels; first += kTile) {
    Product<P> product(memory);
    convolve<T>(product, WeightTiles<P>(call.weights, channels, first), call.x, tile, call.taps,
                Dropout{}, memory.keys);
    product.finish();
    DASS_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int row = rows.row(q), channel = first + rows.column(q);
      Quad value = product.sum(row, rows.column(q)) + quad_at(call.biases + channel);
      // A comparison, where fmaxf would swallow NaN.
      DASS_UNROLL
      for (int i = 0; i < 4; ++i) value.lane[i] = value.lane[i] < 0 ? 0 : value.lane[i];
      hidden[q] = keep_real(value, tile, row, channel, channels);
      store<T>(call.hidden, call.batch, tile, row, channel, hidden[q]);
    }
  }

  const auto* pointwise = static_cast<const typename P::Operand*>(call.weights) +
                          Index(call.taps.count) * padded(channels) * padded(channels);
  const Mapping mapping = mapping_for(call.x, call.y);
  for (int first = 0; first < channels; first += kTile) {
    Fetched<T> input;
    input.fetch(call.x, mapping, tile, first);
    Product<P> product(memory);
    convolve_own<T>(product, WeightTiles<P>(pointwise, channels, first), hidden, rows, call.hidden,
                    channels, tile, memory.keys);
    memory.keys.prepare(call.dropout, tile, first);
    product.finish();
    DASS_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int row = mapping.row(q), column = mapping.column(q), channel = first + column;
      const Quad x = input.quad(call.x, q);
      const Quad branch =
          product.sum(row, column) + quad_at(call.biases + padded(channels) + channel);
      const Quad sum = x + memory.keys.apply(call.dropout, branch, row, column);
      const Quad y = masked(sum, call.mask, call.batch, tile, row);
      store<T>(call.y, call.batch, tile, row, channel, keep_real(y, tile, row, channel, channels));
      store<T>(call.x_copy, call.batch, tile, row, channel, x);
    }
  }
}

template <class P, class T>
__global__ void __launch_bounds__(kThreads) layer_backward_kernel(const LayerBackward call) {
  using Operand = typename P::Operand;
  TileMemory& memory = shared_memory<TileMemory>();
  if (call.dilation_slot && blockIdx.x == 0 && threadIdx.x == 0)
    *call.dilation_slot = call.dilation;
  const Tile tile = tile_at(call.batch, blockIdx.x);
  if (!tile.is_real(0)) return store_zeros<T>(call.grad, call.batch, tile);
  const int channels = call.upstream.channels;

  const Mapping mapping = mapping_for(call.upstream, call.grad);
  Quad branch_grad[kQuads];
  for (int first = 0; first < channels; first += kTile) {
    Fetched<T> upstream;
    upstream.fetch(call.upstream, mapping, tile, first);
    Product<P> product(memory);
    // With no layer above there are no taps, and the product is zero.
    convolve<Operand>(product, WeightTiles<P>(call.weights_above, channels, first),
                      call.hidden_grad_above, tile, call.taps_above, Dropout{}, memory.keys);
    memory.keys.prepare(call.dropout, tile, first);
    product.finish();
    DASS_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int row = mapping.row(q), column = mapping.column(q), channel = first + column;
      const Quad sum = upstream.quad(call.upstream, q) + product.sum(row, column);
      const Quad grad =
          keep_real(masked(sum, call.mask, call.batch, tile, row), tile, row, channel, channels);
      store<T>(call.grad, call.batch, tile, row, channel, grad);
      branch_grad[q] = memory.keys.apply(call.dropout, grad, row, column);
      store<Operand>(call.branch_grad, call.batch, tile, row, channel, branch_grad[q]);
    }
  }
  if (!call.hidden.data) return;

  const Mapping rows{false};
  for (int first = 0; first < channels; first += kTile) {
    Fetched<T> hidden;
    hidden.fetch(call.hidden, rows, tile, first);
    Product<P> product(memory);
    convolve_own<Operand>(product, WeightTiles<P>(call.pointwise_weights, channels, first),
                          branch_grad, mapping, call.branch_grad, channels, tile, memory.keys);
    product.finish();
    DASS_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const Quad output = hidden.quad(call.hidden, q);
      Quad grad = product.sum(rows.row(q), rows.column(q));
      DASS_UNROLL
      for (int i = 0; i < 4; ++i) grad.lane[i] = output.lane[i] <= 0 ? 0 : grad.lane[i];
      store<Operand>(call.hidden_grad, call.batch, tile, rows.row(q), first + rows.column(q), grad);
    }
  }
}

}  // namespace

void launch(const LayerForward& call, Stream stream) {
  with_types(call.precision, call.x.dtype, [&](auto precision, auto stored) {
    launch_kernel<TileMemory>(layer_forward_kernel<decltype(precision), decltype(stored)>,
                              count_tiles(call.batch), 1, kThreads, call, stream);
  });
}

void launch(const LayerBackward& call, Stream stream) {
  with_types(call.precision, call.upstream.dtype, [&](auto precision, auto stored) {
    launch_kernel<TileMemory>(layer_backward_kernel<decltype(precision), decltype(stored)>,
                              count_tiles(call.batch), 1, kThreads, call, stream);
  });
}

}  // namespace dass::gpu
