// hidden = relu(dilated_conv(x) + b1)        y = (x + dropout(w2 · hidden + b2)) · mask
//
// The general path, for what stage.cu does not take: strict float32, wide layers and large kernels.
// Each layer is one launch. A block takes 64 frames through both convolutions, 64 channels at a
// time. Backward reads x and hidden and recomputes dropout. A layer's input gradient needs the
// hidden gradient of other blocks' frames, so it is finished in the launch of the layer below. At
// the end, one launch of weight_grads.cu computes the weights' gradients of the whole stack.

#include "convolve.cuh"

namespace dass::gpu {
namespace {

struct LayerForward {
  Batch batch;
  View x, y, x_copy, hidden;  // x_copy may be none, and so may hidden up to 64 channels
  Taps taps;
  const void* weights;  // the dilated taps, then the 1×1
  const float* biases;  // (2, padded channels)
  Dropout dropout;
  const float* mask;
};

struct LayerBackward {
  Batch batch;
  View upstream, grad;  // grad = (upstream + the branch of the layer above) · mask; may be none
  View hidden_grad_above;
  Taps taps_above;
  const void* weights_above;
  View hidden, branch_grad, hidden_grad;  // none below the first layer
  const void* pointwise_weights;
  Dropout dropout;
  const float* mask;
  // The launch stores its dilation here for WeightGrads. Copying a table from the host could not
  // be captured in a graph.
  int dilation;
  int* dilation_slot;
};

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
  if (!kIsCompiled<P>) return;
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
  if (!kIsCompiled<P>) return;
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

// Channels-last activations, one after another.
class Planes {
 public:
  Planes(const Stack& call, Dtype dtype, void* data)
      : first_{data,
               dtype,
               call.x.channels,
               Index(call.batch.frames) * call.x.channels,
               1,
               call.x.channels,
               call.x.channels % 4 == 0},
        bytes_(plane_size(call.batch, call.x.channels) * bytes_of(dtype)) {}
  Planes(const Stack& call, Dtype dtype, int count, const Queue& queue)
      : Planes(call, dtype, nullptr) {
    if (count > 0) first_.data = queue.allocate_bytes(count * bytes_);
  }

  View operator[](int index) const {
    View view = first_;
    view.data = static_cast<char*>(view.data) + index * bytes_;
    return view;
  }

 private:
  View first_;
  Index bytes_;
};

PackedParameters pack(const Stack& call, bool transposed, const Queue& queue) {
  const int width = call.x.channels;
  std::vector<Shape> shapes;
  for (std::size_t layer = 0; layer < call.dilations.size(); ++layer)
    shapes.insert(shapes.end(), {{width, width, call.taps.count}, {width, width, 1}});
  return gpu::pack(call.parameters, shapes, call.precision, transposed, queue);
}

Taps taps_of(const Stack& call, int layer) {
  return {call.taps.count, call.taps.first * call.dilations[layer], call.dilations[layer], 0};
}

Dropout dropout_of(const Stack& call, int layer) {
  Dropout dropout = call.dropout;
  dropout.offset = layer;
  return dropout;
}

}  // namespace

void forward(const Stack& call, const Queue& queue) {
  const int depth = call.dilations.size(), channels = call.x.channels;
  const PackedParameters packed = pack(call, false, queue);
  // Without saving, the layers take turns with two planes, and a narrow hidden tile stays on chip.
  const int turns = std::min(depth - 1, 2), wide = channels > kTile;
  const Planes saved(call, call.x.dtype, call.saved);
  const Planes spare(call, call.x.dtype, call.saved ? 0 : turns + wide, queue);
  View x = call.x;
  for (int layer = 0; layer < depth; ++layer) {
    const View y = layer == depth - 1 ? call.y
                   : call.saved       ? saved[2 * layer + 2]
                                      : spare[layer % 2];
    const View hidden = call.saved ? saved[2 * layer + 1] : wide ? spare[turns] : View{};
    const LayerForward pass{call.batch,
                            x,
                            y,
                            call.saved && layer == 0 ? saved[0] : View{},
                            hidden,
                            taps_of(call, layer),
                            packed.weights[2 * layer],
                            packed.biases + 2 * layer * padded(channels),
                            dropout_of(call, layer),
                            call.mask};
    with_types(call.precision, call.x.dtype, [&](auto precision, auto stored) {
      launch_kernel(layer_forward_kernel<decltype(precision), decltype(stored)>,
                    tile_grid(count_tiles(call.batch)), pass, queue);
    });
    x = y;
  }
}

void backward(const Stack& call, float* grads, const Queue& queue) {
  const int depth = call.dilations.size();
  const PackedParameters packed = pack(call, true, queue);
  // Beside each saved input is the gradient of the convolution that read it.
  const Planes saved(call, call.x.dtype, call.saved);
  const Planes planes(call, operand_dtype(call.precision), 2 * depth, queue);
  const Planes spare(call, call.x.dtype, std::min(depth, 2), queue);
  int* dilations = queue.allocate<int>(depth);
  const auto launch = [&](const LayerBackward& pass) {
    with_types(call.precision, call.x.dtype, [&](auto precision, auto stored) {
      launch_kernel(layer_backward_kernel<decltype(precision), decltype(stored)>,
                    tile_grid(count_tiles(call.batch)), pass, queue);
    });
  };

  LayerBackward pass{call.batch, call.y};
  for (int layer = depth - 1; layer >= 0; --layer) {
    if (layer < depth - 1 || call.mask) pass.grad = spare[layer % 2];
    pass.hidden = saved[2 * layer + 1], pass.pointwise_weights = packed.weights[2 * layer + 1];
    pass.hidden_grad = planes[2 * layer], pass.branch_grad = planes[2 * layer + 1];
    pass.dropout = dropout_of(call, layer), pass.mask = call.mask;
    pass.dilation = call.dilations[layer], pass.dilation_slot = dilations + layer;
    launch(pass);
    pass = {call.batch,
            pass.grad.data ? pass.grad : pass.upstream,
            View{},
            pass.hidden_grad,
            negated(taps_of(call, layer)),
            packed.weights[2 * layer]};
  }
  pass.grad = call.x;
  launch(pass);
  sum_weight_grads(
      {call.batch, call.precision, saved[0], planes[0], call.taps, dilations, depth, Dropout{}},
      grads, queue);
}

}  // namespace dass::gpu
