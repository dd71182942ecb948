// With l = log_softmax(logits) and jump = l[c, t] − l[c, t−1], a frame's loss is
//
//   −entropy_weight[t] · l[label[t], t] + jump_weight · Σ_c min(jump², cap)
//
// The previous frame counts as a constant, so a frame's gradient depends only on its own loss, and
// the same pass writes it. Vectors run along the frames.

#include <cmath>

#include "exp.h"
#include "layout.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kTileFrames = 256;

// l = (logit − largest) − log_total. Kept apart, since their sum would round away small l.
struct Normalizers {
  // From the frame before the tile.
  float largest[kTileFrames + 2 * kLanes], log_total[kTileFrames + 2 * kLanes];

  Normalizers(const Loss& call, const float* logits, const Tile& tile) {
    for (Index i = tile.first == 0; i <= tile.count; i += kLanes) {
      const Index lanes = tile.count + 1 - i;
      const float* from = logits + tile.first + i - 1;
      Vec top = splat(-INFINITY), total{};
      for (Index c = 0; c < call.classes; ++c)
        top = larger(top, load(from + c * call.batch.frames, lanes));
      for (Index c = 0; c < call.classes; ++c)
        total += exp(load(from + c * call.batch.frames, lanes) - top);
      store(largest + i, top);
      store(log_total + i, log2(total) / kLog2E);
    }
  }

  DASS_INLINE Vec log_probability(const float* logits, Index i, Index lanes) const {
    return load(logits, lanes) - load(largest + i + 1, lanes) - load(log_total + i + 1, lanes);
  }
};

void run_tile(const Loss& call, Index stage, const Tile& tile) {
  const Index frames = call.batch.frames, row = stage * call.batch.videos + tile.video;
  const float* logits = call.logits + row * call.classes * frames;
  float* grad = call.grad + row * call.classes * frames;
  const Normalizers normalizers(call, logits, tile);

  // Frame 0 has no frame before it, and takes a vector of its own.
  for (Index i = 0, lanes; i < tile.count; i += lanes) {
    const Index frame = tile.first + i, at = tile.video * frames + frame;
    lanes = frame == 0 ? 1 : min(kLanes, tile.count - i);
    Vec labels{};
    for (int lane = 0; lane < lanes; ++lane) labels[lane] = call.labels[at + lane];
    const Vec entropy_weight = load(call.entropy_weights + at, lanes);
    const float jump_weight = call.jump_weights[tile.video];

    Vec loss{}, grad_total{};
    for (Index c = 0; c < call.classes; ++c) {
      const float* from = logits + c * frames + frame;
      const Vec own = normalizers.log_probability(from, i, lanes);
      loss -= labels == float(c) ? entropy_weight * own : Vec{};
      Vec slope = labels == float(c) ? -entropy_weight : Vec{};
      if (frame > 0) {
        const Vec jump = own - normalizers.log_probability(from - 1, i - 1, lanes);
        const auto capped = jump * jump > call.cap;
        loss += jump_weight * (capped ? splat(call.cap) : jump * jump);
        slope += capped ? Vec{} : 2 * jump_weight * jump;
      }
      grad_total += slope;
      store(grad + c * frames + frame, slope, lanes);
    }
    for (Index c = 0; c < call.classes; ++c) {
      const Vec probability =
          exp(normalizers.log_probability(logits + c * frames + frame, i, lanes));
      float* to = grad + c * frames + frame;
      store(to, load(to, lanes) - probability * grad_total, lanes);
    }
    store(call.losses + row * frames + frame, loss, lanes);
  }
}

void loss_and_gradient(const Loss& call) {
  FrameParts(call.batch).for_each_tile(kTileFrames, [&](Index, const Tile& tile) {
    for (Index stage = 0; stage < call.stages; ++stage) run_tile(call, stage, tile);
  });
  const Index frames = call.batch.frames, size = call.classes * frames;
  for (Index row = 0; row < call.stages * call.batch.videos; row += call.batch.videos) {
    zero_padding({call.grad + row * size, size, frames, 1}, call.batch, call.classes);
    zero_padding({call.losses + row * frames, frames, frames, 1}, call.batch, 1);
  }
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const Loss& call) {
  DASS_ISA::loss_and_gradient(call);
}
