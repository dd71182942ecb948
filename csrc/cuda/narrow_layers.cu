// A narrow stage's layers and its first and last 1×1 convolutions; narrow.cuh gives the formulas.
//
// A warp takes 16 frames through a whole layer in its registers. Only weights use shared memory.
// A block's start, up to its first load of a plane, overlaps the previous launch on sm_90 and
// later. Backward reads each layer's hidden activation, and computes dropout again.

#include "rows.cuh"

namespace dass::gpu {
namespace {

constexpr int kMinWarps = 2, kMaxWarps = 4, kBlocksPerMultiprocessor = 2;

// Calls visit(tile, is_first) on each of this warp's tiles. All the warps of a block make a first
// call, since it has a barrier; one without a tile gets frames that lie past the end.
template <class Operand, class Visit>
DASS_DEVICE void for_each_tile(const Pass& pass, Visit visit) {
  uint4* weights = &shared_memory<uint4>();
  for (int i = threadIdx.x; i < pass.slots * kSlotVectors<Operand>; i += blockDim.x)
    start_copy(weights + i, pass.weights + i);
  const int warps = blockDim.x / 32, per_video = ceil_div(pass.batch.frames, kRowFrames);
  const unsigned tiles = pass.batch.videos * per_video;
  unsigned index = blockIdx.x * warps + threadIdx.x / 32;
  for (bool is_first = true; is_first || index < tiles; is_first = false) {
    const int video = index < tiles ? index / per_video : 0;
    const int first = (index < tiles ? index % per_video : per_video) * kRowFrames;
    visit(Tile{video, first, video_length(pass.batch, video)}, is_first);
    index += gridDim.x * warps;
  }
}

DASS_DEVICE void await_weights() {
  await_copies();
  __syncthreads();
}

template <class Operand>
DASS_DEVICE const uint4* slot(int index) {
  return &shared_memory<uint4>() + index * kSlotVectors<Operand>;
}

// A convolution's taps. The loads of three are in flight at once: the frames' own and two others.
template <class Operand, class T>
class TapLoads {
 public:
  DASS_DEVICE TapLoads(const Pass& pass, const PlaneTile<T>& planes, const void* plane)
      : pass_(pass), planes_(planes), plane_(plane), own_(planes.load(plane)) {
    load_pair(0);
  }

  DASS_DEVICE Rows own() const { return own_.rows(); }

  DASS_DEVICE void add_others(Rows& sum) {
    _Pragma("unroll 1") for (int other = 0; other < others(); other += 2) {
      multiply_add<Operand>(sum, pair_[0].rows(), slot<Operand>(tap(other)));
      if (other + 1 < others())
        multiply_add<Operand>(sum, pair_[1].rows(), slot<Operand>(tap(other + 1)));
      if (other + 2 < others()) load_pair(other + 2);
    }
  }

  DASS_DEVICE void add_own(Rows& sum) const {
    multiply_add<Operand>(sum, own(), slot<Operand>(pass_.own_tap));
  }

 private:
  DASS_DEVICE int others() const { return pass_.taps.count - 1; }
  DASS_DEVICE int tap(int other) const { return other + (other >= pass_.own_tap); }

  DASS_DEVICE void load_pair(int first) {
    DASS_UNROLL
    for (int i = 0; i < 2; ++i)
      pair_[i] = planes_.load(first + i < others() ? plane_ : nullptr,
                              tap_offset(pass_.taps, tap(first + i)));
  }

  const Pass& pass_;
  const PlaneTile<T>& planes_;
  const void* plane_;
  typename PlaneTile<T>::Loaded own_, pair_[2];
};

DASS_DEVICE void times_mask(Rows& x, const Pass& pass, const Tile& tile) {
  if (!pass.mask) return;
  const float* mask = pass.mask + Index(tile.video) * pass.batch.frames + tile.first;
  const float factors[] = {tile.is_real(frame_of(0)) ? mask[frame_of(0)] : 0,
                           tile.is_real(frame_of(1)) ? mask[frame_of(1)] : 0};
  for_each_value([&](int r, int c) { x.v[r][c] *= factors[r]; });
}

DASS_DEVICE float plus(float a, float b) { return a + b; }

DASS_DEVICE void softmax(Rows& x, Bits real) {
  for_each_value([&](int r, int c) { x.v[r][c] = real(r, c) ? x.v[r][c] : -INFINITY; });
  DASS_UNROLL
  for (float (&row)[16] : x.v) {
    const float largest = across_channels(row, [](float a, float b) { return fmaxf(a, b); });
    DASS_UNROLL
    for (float& value : row) value = expf(value - largest);
    const float factor = 1 / across_channels(row, plus);
    DASS_UNROLL
    for (float& value : row) value *= factor;
  }
}

DASS_DEVICE void softmax_backward(Rows& grad, const Rows& probabilities) {
  Rows terms;
  for_each_value([&](int r, int c) { terms.v[r][c] = grad.v[r][c] * probabilities.v[r][c]; });
  const float means[] = {across_channels(terms.v[0], plus), across_channels(terms.v[1], plus)};
  for_each_value(
      [&](int r, int c) { grad.v[r][c] = probabilities.v[r][c] * (grad.v[r][c] - means[r]); });
}

template <class Operand, class T>
__global__ void __launch_bounds__(32 * kMaxWarps) narrow_forward_kernel(const NarrowForward call) {
  if (!kHasTensorCores) return;
  for_each_tile<Operand>(call, [&](const Tile& tile, bool is_first) {
    const PlaneTile<T> planes(tile, call.batch.frames, call.row);
    const Bits kept = kept_bits(call.dropout, tile), real = real_bits(tile, call.channels);
    Rows sum = bias_rows(call.biases);
    if (is_first) await_previous_kernel();
    TapLoads<Operand, T> x(call, planes, call.x);
    if (is_first) await_weights();

    Rows y = {};
    if (tile.is_real(0)) {
      if (call.from.data) {
        y = read<T>(call.from, tile);
        if (call.has_softmax) softmax(y, real);
      } else {
        x.add_others(sum);
        x.add_own(sum);
        if (!call.is_dual) y = bias_rows(call.biases + call.taps.count * kTile);
        // A comparison, where fmaxf would swallow NaN.
        for_each_value(
            [&](int r, int c) { sum.v[r][c] = sum.v[r][c] < 0 || !real(r, c) ? 0 : sum.v[r][c]; });
        planes.store(call.hidden, sum);
        if (call.is_dual)
          y = sum;
        else
          multiply_add<Operand>(y, sum, slot<Operand>(call.taps.count));
        drop(y, kept, call.dropout);
      }
      add(y, x.own());
      times_mask(y, call, tile);
      keep(y, real);
      planes.store(call.y, y);
      if (call.projects) {
        sum = bias_rows(call.biases + (call.slots - 1) * kTile);
        multiply_add<Operand>(sum, y, slot<Operand>(call.slots - 1));
        y = sum;
        keep(y, real_bits(tile, call.to_channels));
      }
    }
    if (call.to.data) write<T>(call.to, call.batch, tile, y);
  });
}

template <class Operand, class T>
__global__ void __launch_bounds__(32 * kMaxWarps)
    narrow_backward_kernel(const NarrowBackward call) {
  if (!kHasTensorCores) return;
  for_each_tile<Operand>(call, [&](const Tile& tile, bool is_first) {
    const PlaneTile<T> planes(tile, call.batch.frames, call.row);
    const Bits kept = kept_bits(call.dropout, tile), real = real_bits(tile, call.channels);
    if (is_first) await_previous_kernel();
    const auto upstream = planes.load(call.upstream);
    TapLoads<Operand, T> above(call, planes, call.hidden_grad_above);
    if (is_first) await_weights();

    Rows result = {};
    if (tile.is_real(0)) {
      Rows sum = upstream.rows();
      above.add_others(sum);
      // Only now are there registers for it, and it arrives during the next two products.
      const auto saved = planes.load(call.hidden ? call.hidden : call.probabilities);
      if (call.from.data) {
        const Rows grad_y = read<T>(call.from, tile);
        planes.store(call.from_copy, grad_y);
        if (call.from_projects)
          multiply_add<Operand>(sum, grad_y, slot<Operand>(0));
        else
          add(sum, grad_y);
      } else {
        above.add_own(sum);
      }
      if (call.bypass) {
        Rows bypass = planes.load(call.bypass).rows();
        drop(bypass, kept, call.dropout);
        add(sum, bypass);
      }
      times_mask(sum, call, tile);
      keep(sum, real);
      planes.store(call.grad, sum);
      if (call.hidden) {
        drop(sum, kept, call.dropout);
        planes.store(call.branch_grad, sum);
      }
      if (call.projects)
        multiply_add<Operand>(result, sum, slot<Operand>(call.slots - 1));
      else
        result = sum;
      const Rows activation = saved.rows();
      if (call.hidden) {
        // This zeroes the spare channels too.
        for_each_value(
            [&](int r, int c) { result.v[r][c] = activation.v[r][c] <= 0 ? 0 : result.v[r][c]; });
        planes.store(call.hidden_grad, result);
      } else {
        const Bits written = real_bits(tile, call.to_channels);
        keep(result, written);
        if (call.probabilities) softmax_backward(result, activation);
        keep(result, written);
      }
    }
    if (call.to.data) write<T>(call.to, call.batch, tile, result);
  });
}

template <class Operand, class Call>
void launch_pass(void (*kernel)(Call), const Call& call, bool overlaps, const Queue& queue) {
  const Card& card = use_card(queue.device);
  const Index tiles = Index(call.batch.videos) * ceil_div(call.batch.frames, kRowFrames);
  if (tiles > INT32_MAX) throw std::runtime_error("the batch has too many tiles for one launch");
  // One video then spreads over the whole card.
  const int warps =
      std::clamp<Index>(ceil_div<Index>(tiles, card.multiprocessors), kMinWarps, kMaxWarps);
  const Index blocks = std::min<Index>(ceil_div<Index>(tiles, warps),
                                       kBlocksPerMultiprocessor * card.multiprocessors);
  // Code for an earlier architecture has no wait in it, and would race.
  launch_kernel(kernel,
                {blocks, 1, 32 * warps, call.slots * kSlotVectors<Operand> * sizeof(uint4),
                 overlaps && card.architecture >= 90},
                call, queue);
}

}  // namespace

void launch(const NarrowForward& call, Precision precision, Dtype dtype, bool overlaps,
            const Queue& queue) {
  with_operands(precision, dtype, [&](auto operand, auto stored) {
    using Operand = decltype(operand);
    launch_pass<Operand>(narrow_forward_kernel<Operand, decltype(stored)>, call, overlaps, queue);
  });
}

void launch(const NarrowBackward& call, Precision precision, Dtype dtype, bool overlaps,
            const Queue& queue) {
  with_operands(precision, dtype, [&](auto operand, auto stored) {
    using Operand = decltype(operand);
    launch_pass<Operand>(narrow_backward_kernel<Operand, decltype(stored)>, call, overlaps, queue);
  });
}

}  // namespace dass::gpu
