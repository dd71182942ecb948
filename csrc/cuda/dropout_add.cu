// y = residual + dropout((x + addend) where gate > 0), with one block per tile.
//
// With x as the gate, this applies a ReLU. Backward is the same launch on the gradient, gated by x,
// and recomputes the mask.

#include "dropout.cuh"

namespace dass::gpu {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads) dropout_add_kernel(const DropoutAdd call) {
  DropoutKeys& keys = shared_memory<DropoutKeys>();
  const Tile tile = tile_at(call.batch, blockIdx.x);
  const int first = blockIdx.y * kTile;
  const Mapping mapping = mapping_for(call.y);
  // A view that is none has no channels, and so reads as zero.
  Fetched<T> x, addend, gate, residual;
  x.fetch(call.x, mapping, tile, first);
  addend.fetch(call.addend, mapping, tile, first);
  gate.fetch(call.gate, mapping, tile, first);
  residual.fetch(call.residual, mapping, tile, first);
  keys.prepare(call.dropout, tile, first);
  __syncthreads();
  DASS_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    const int row = mapping.row(q), column = mapping.column(q);
    Quad value = x.quad(call.x, q) + addend.quad(call.addend, q);
    const Quad gates = gate.quad(call.gate, q);
    DASS_UNROLL
    for (int i = 0; i < 4; ++i)
      if (call.gate.data && gates.lane[i] <= 0) value.lane[i] = 0;
    store<T>(call.y, call.batch, tile, row, first + column,
             residual.quad(call.residual, q) + keys.apply(call.dropout, value, row, column));
  }
}

}  // namespace

void run(const DropoutAdd& call, const Queue& queue) {
  const Grid grid{count_tiles(call.batch), ceil_div(call.y.channels, kTile), kThreads,
                  sizeof(DropoutKeys)};
  with_dtype(call.y.dtype, [&](auto stored) {
    launch_kernel(dropout_add_kernel<decltype(stored)>, grid, call, queue);
  });
}

}  // namespace dass::gpu
