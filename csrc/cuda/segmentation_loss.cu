// Each frame's loss and gradient; csrc/cpu/segmentation_loss.cpp gives the formulas.
//
// A thread takes one frame of one stage, so a warp reads and writes consecutive floats.

#include "launch.cuh"

namespace dass::gpu {
namespace {

constexpr int kThreads = 128;
struct NoMemory {};

// log_softmax over one frame's classes.
struct Frame {
  const float* logits;
  Index stride;
  float largest = -INFINITY, log_total = 0;

  DASS_DEVICE Frame(const float* logits, Index stride, int classes)
      : logits(logits), stride(stride) {
    float total = 0;
    for (int c = 0; c < classes; ++c) largest = fmaxf(largest, logits[c * stride]);
    for (int c = 0; c < classes; ++c) total += expf(logits[c * stride] - largest);
    log_total = logf(total);
  }
  DASS_DEVICE float operator[](int c) const { return logits[c * stride] - largest - log_total; }
};

__global__ void __launch_bounds__(kThreads) loss_kernel(const Loss call) {
  const int frames = call.batch.frames, blocks = ceil_div(frames, kThreads);
  const int video = blockIdx.x / blocks, frame = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (frame >= frames) return;
  const Index row = Index(blockIdx.y) * call.batch.videos + video;
  const Index start = row * call.classes * frames + frame, at = Index(video) * frames + frame;
  float* grad = call.grad + start;
  float loss = 0;
  if (frame < video_length(call.batch, video)) {
    // Frame 0 stands in for the one before it, and so has no jump.
    const Frame own(call.logits + start, frames, call.classes);
    const Frame before(call.logits + start - (frame > 0), frames, call.classes);
    const float entropy_weight = call.entropy_weights[at], jump_weight = call.jump_weights[video];
    const Index label = call.labels[at];
    float grad_total = 0;
    for (int c = 0; c < call.classes; ++c) {
      const float jump = own[c] - before[c];
      const bool capped = jump * jump > call.cap;
      float slope = capped ? 0 : 2 * jump_weight * jump;
      loss += jump_weight * (capped ? call.cap : jump * jump);
      if (c == label) loss -= entropy_weight * own[c], slope -= entropy_weight;
      grad_total += slope;
      grad[Index(c) * frames] = slope;
    }
    for (int c = 0; c < call.classes; ++c) grad[Index(c) * frames] -= expf(own[c]) * grad_total;
  } else {
    for (int c = 0; c < call.classes; ++c) grad[Index(c) * frames] = 0;
  }
  call.losses[row * frames + frame] = loss;
}

}  // namespace

void launch(const Loss& call, Stream stream) {
  launch_kernel<NoMemory>(loss_kernel,
                          Index(call.batch.videos) * ceil_div(call.batch.frames, kThreads),
                          call.stages, kThreads, call, stream);
}

}  // namespace dass::gpu
