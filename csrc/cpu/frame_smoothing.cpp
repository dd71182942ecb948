// ASRF's smoothing. A row z is one class of one stage and video, and t runs from 1. With
//
//   later = softmax(z[1:])    earlier = softmax(z[:−1])    jump[t] = ln(later[t] / earlier[t−1])
//
// the row's loss is Σ weight[t] · min(jump², cap). With slope[t] its derivative by jump[t],
//
//   grad[t] = slope[t] − slope[t+1] − (later[t] − earlier[t]) · Σ slope
//
// One pass over the features gives the weights for all rows. Vectors run along the frames.

#include <cmath>

#include "exp.h"
#include "layout.h"

namespace dass::DASS_ISA {
namespace {

// Long enough that each channel's run streams from memory, while the sums stay in the cache.
constexpr Index kTileFrames = 4096;

inline DASS_INLINE Vec first_lanes(Vec value, Index lanes, float rest) {
  if (lanes >= kLanes) return value;
  for (Index lane = lanes; lane < kLanes; ++lane) value[lane] = rest;
  return value;
}

// Adds the squared steps of kRows channels whose frames are contiguous.
template <int kRows>
void add_squares(const float* x, Index stride, Index count, float* squares) {
  for (Index i = 0; i < count; i += kLanes) {
    Vec sum{};
    DASS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const float* at = x + row * stride + i;
      const Vec step = load(at, count - i) - load(at - 1, count - i);
      sum += step * step;
    }
    store(squares + i, load(squares + i, count - i) + sum, count - i);
  }
}

// ‖x[t] − x[t−1]‖² for the tile's frames, which do not include frame 0.
void squared_distances(const FrameSmoothing& call, const Tile& tile, float* squares) {
  const Matrix x = frames_of(call.features, tile);
  const Index channels = call.channels;
  if (x.row_stride == 1) {
    fill_zero(squares, tile.count);
    Index c = 0;
    for (; c + 8 <= channels; c += 8)
      add_squares<8>(x.at(0, c), x.column_stride, tile.count, squares);
    for (; c < channels; ++c) add_squares<1>(x.at(0, c), 0, tile.count, squares);
    return;
  }
  for (Index row = 0; row < tile.count; ++row) {
    Vec sum{};
    for (Index c = 0; c < channels; c += kLanes) {
      const Vec step = load(x[row] + c, channels - c) - load(x[row - 1] + c, channels - c);
      sum += step * step;
    }
    squares[row] = sum_lanes(sum);
  }
}

// Each frame's weight, which includes the divisors of the means.
void weigh(const FrameSmoothing& call, float* weights) {
  const Batch& batch = call.batch;
  Index videos = 0;
  for (Index video = 0; video < batch.videos; ++video) videos += batch.length(video) > 0;
  FrameParts(batch).for_each_tile(kTileFrames, [&](Index, Tile tile) {
    if (tile.first == 0) ++tile.first, --tile.count;
    if (tile.count == 0) return;
    float* to = weights + tile.video * batch.frames + tile.first;
    const float factor = call.smoothing / (videos * call.classes * (batch.length(tile.video) - 1));
    const float rate = -0.5f / (call.sigma * call.sigma);
    if (call.features.data) squared_distances(call, tile, to);
    for (Index i = 0; i < tile.count; ++i)
      to[i] = call.features.data ? factor * std::exp(rate * std::sqrt(to[i])) : factor;
  });
}

// A log-probability is (z − largest) − log_total. Their sum would round away small ones.
struct Softmax {
  float largest = -INFINITY, log_total;

  Softmax(const float* z, Index count) {
    Vec top = splat(-INFINITY), total{};
    for (Index i = 0; i < count; i += kLanes)
      top = larger(top, first_lanes(load(z + i, count - i), count - i, -INFINITY));
    for (int lane = 0; lane < kLanes; ++lane) largest = top[lane] > largest ? top[lane] : largest;
    for (Index i = 0; i < count; i += kLanes)
      total += first_lanes(exp(load(z + i, count - i) - largest), count - i, 0);
    log_total = std::log(sum_lanes(total));
  }

  DASS_INLINE Vec log_of(Vec z) const { return z - largest - log_total; }
};

// Returns the row's loss. `slopes` is scratch memory.
float run_row(const float* z, const float* weights, Index steps, float cap, float* slopes,
              float* grad) {
  const Softmax later(z + 1, steps), earlier(z, steps);
  const float shift =
      (double(later.largest) - earlier.largest) + (later.log_total - earlier.log_total);
  Vec loss{}, slope_total{};
  for (Index i = 0; i < steps; i += kLanes) {
    const Index lanes = steps - i;
    const Vec weight = load(weights + i + 1, lanes);
    const Vec jump = load(z + i + 1, lanes) - load(z + i, lanes) - shift;
    const auto capped = jump * jump > cap;
    const Vec slope = capped ? Vec{} : 2 * weight * jump;
    loss += weight * (capped ? splat(cap) : jump * jump);
    slope_total += slope;
    store(slopes + i, slope, lanes);
  }
  const float total = sum_lanes(slope_total);
  // Each step gives a gradient to its earlier frame, and then to its later one.
  grad[steps] = 0;
  for (Index i = 0; i < steps; i += kLanes) {
    const Vec share = exp(earlier.log_of(load(z + i, steps - i)));
    store(grad + i, share * total - load(slopes + i, steps - i), steps - i);
  }
  for (Index i = 0; i < steps; i += kLanes) {
    const Index lanes = steps - i;
    const Vec own = load(slopes + i, lanes) - exp(later.log_of(load(z + i + 1, lanes))) * total;
    store(grad + i + 1, load(grad + i + 1, lanes) + own, lanes);
  }
  return sum_lanes(loss);
}

void loss_and_gradient(const FrameSmoothing& call) {
  const Batch& batch = call.batch;
  const Index rows = call.stages * batch.videos * call.classes, frames = batch.frames;
  const Index parts = clamp(rows, 1, batch.threads);
  const Buffers weights(1, batch.videos * frames), slopes(parts, frames);
  weigh(call, weights[0]);
  parallel(batch.threads, parts, [&](Index part) {
    for (Index row = part; row < rows; row += parts) {
      const Index video = row / call.classes % batch.videos, length = batch.length(video);
      const Index written = length > 1 ? length : 0;
      float* grad = call.grad + row * frames;
      call.losses[row] = written == 0
                             ? 0
                             : run_row(call.logits + row * frames, weights[0] + video * frames,
                                       length - 1, call.cap, slopes[part], grad);
      if (written < frames) fill_zero(grad + written, frames - written);
    }
  });
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const FrameSmoothing& call) {
  DASS_ISA::loss_and_gradient(call);
}
