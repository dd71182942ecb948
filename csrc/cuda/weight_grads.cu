// grad_weight[out, in, tap] = Σ_t grad[t, out] · dropout(x)[t + offset(tap), in]
// grad_bias[out] = Σ_t grad[t, out]
//
// One launch serves a convolution, or both convolutions of every layer in a stack. A block owns
// a 64×64 piece of one tap and every `splits`-th tile of frames, and writes a partial sum.

#include "parameters.cuh"
#include "product.cuh"

namespace dass::gpu {
namespace {

// About four blocks for each multiprocessor of a large card. A constant, so that the order of the
// sums is the same on every card.
constexpr Index kWantedBlocks = 512, kMinFramesPerSplit = 256;

struct Job {
  View x, grad;
  int first_in, first_out, tap, taps, offset;
  float* weight;  // followed by the bias
};

__host__ __device__ int taps_per_layer(const WeightGrads& call) {
  return call.taps.count + (call.dilations ? 1 : 0);
}

template <class P, class T>
DASS_DEVICE Job find_job(const WeightGrads& call) {
  const int in = call.x.channels, out = call.grad.channels;
  const int in_tiles = ceil_div(in, kTile), out_tiles = ceil_div(out, kTile);
  const int slot = blockIdx.x / (in_tiles * out_tiles), layer = slot / taps_per_layer(call);
  Job job{call.x, call.grad};
  job.first_in = blockIdx.x % in_tiles * kTile;
  job.first_out = blockIdx.x / in_tiles % out_tiles * kTile;
  job.tap = slot % taps_per_layer(call);
  job.taps = call.taps.count;
  job.offset = tap_offset(call.taps, job.tap);
  const Index first_size = Index(out) * (Index(in) * call.taps.count + 1);
  const Index layer_size = first_size + (call.dilations ? Index(out) * (in + 1) : 0);
  job.weight = call.partials + (Index(blockIdx.y) * call.layers + layer) * layer_size;
  if (call.dilations) {
    const bool pointwise = job.tap == call.taps.count;
    const Index plane = (2 * layer + pointwise) * plane_size(call.batch, in);
    job.x.data = static_cast<T*>(job.x.data) + plane;
    job.grad.data = static_cast<typename P::Operand*>(job.grad.data) + plane;
    job.offset = pointwise ? 0 : job.offset * call.dilations[layer];
    if (pointwise) job.tap = 0, job.taps = 1, job.weight += first_size;
  }
  return job;
}

template <class P, class T>
__global__ void __launch_bounds__(kThreads) weight_grads_kernel(const WeightGrads call) {
  if (!kIsCompiled<P>) return;
  TileMemory& memory = shared_memory<TileMemory>();
  const Job job = find_job<P, T>(call);
  const Mapping x_mapping = mapping_for(job.x), grad_mapping = mapping_for(job.grad);
  const int tiles = call.batch.videos * ceil_div(call.batch.frames, kTile);
  const bool owns_bias = job.tap == 0 && job.first_in == 0;
  const int bias_column = threadIdx.x % kTile, bias_part = threadIdx.x / kTile;
  constexpr int kBiasRows = kTile * kTile / kThreads;

  Product<P, true> product(memory);
  Fetched<T> x;
  Fetched<typename P::Operand> grad;
  float bias_sum = 0;
  product.run(
      ceil_div(tiles - int(blockIdx.y), call.splits),
      [&](int step) {
        const Tile tile = tile_at(call.batch, blockIdx.y + step * call.splits);
        // Padding frames must read nothing: their gradient is zero, but zero times inf is NaN.
        Tile source = tile.shifted(job.offset);
        source.length = max(0, tile.length + min(0, job.offset));
        x.fetch(job.x, x_mapping, source, job.first_in);
        grad.fetch(job.grad, grad_mapping, tile, job.first_out);
        memory.keys.prepare(call.dropout, source, job.first_in);
      },
      [&] {
        DASS_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          const int row = x_mapping.row(q), column = x_mapping.column(q);
          product.set_right(row, column,
                            memory.keys.apply(call.dropout, x.quad(job.x, q), row, column));
          product.set_left(grad_mapping.row(q), grad_mapping.column(q), grad.quad(job.grad, q));
        }
        if (!owns_bias) return;
        __syncthreads();
        float tile_sum = 0;
        DASS_UNROLL
        for (int i = 0; i < kBiasRows; ++i)
          tile_sum += product.get_left(bias_part * kBiasRows + i, bias_column);
        bias_sum += tile_sum;
      });
  memory.right[threadIdx.x] = bias_sum;
  product.finish();

  const int in = job.x.channels, out = job.grad.channels;
  const Mapping mapping{false};
  DASS_UNROLL
  for (int q = 0; q < kQuads; ++q) {
    const int row = job.first_out + mapping.row(q), column = job.first_in + mapping.column(q);
    const Quad sum = product.sum(mapping.row(q), mapping.column(q));
    DASS_UNROLL
    for (int i = 0; i < 4; ++i)
      if (row < out && column + i < in)
        job.weight[(Index(row) * in + column + i) * job.taps + job.tap] = sum.lane[i];
  }
  if (owns_bias && bias_part == 0 && job.first_out + bias_column < out) {
    for (int part = 1; part < kThreads / kTile; ++part)
      bias_sum += memory.right[part * kTile + bias_column];
    job.weight[Index(out) * in * job.taps + job.first_out + bias_column] = bias_sum;
  }
}

}  // namespace

void sum_weight_grads(WeightGrads call, float* grads, const Queue& queue) {
  const int ins = call.x.channels, outs = call.grad.channels, taps = taps_per_layer(call);
  const Index jobs = Index(call.layers) * taps * ceil_div(ins, kTile) * ceil_div(outs, kTile);
  const Index size = Index(call.layers) * outs * (Index(ins) * taps + (call.dilations ? 2 : 1));
  const Index frames = Index(call.batch.videos) * call.batch.frames;
  call.splits = std::max<Index>(std::min(kWantedBlocks / jobs, frames / kMinFramesPerSplit), 1);
  call.partials = call.splits == 1 ? grads : queue.allocate<float>(call.splits * size);
  with_types(call.precision, call.x.dtype, [&](auto precision, auto stored) {
    launch_kernel(weight_grads_kernel<decltype(precision), decltype(stored)>,
                  tile_grid(jobs, call.splits), call, queue);
  });
  if (call.splits > 1) run(SplitSum{call.partials, call.splits, size, grads}, queue);
}

}  // namespace dass::gpu
