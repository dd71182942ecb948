// The loss and its gradient; csrc/cpu/segmentation_loss.cpp gives the formulas.
//
// The first launch computes each video's weights. In the second, a thread takes one frame of one
// stage, and a block adds up its frames' losses. The third adds up the blocks.

#include "launch.cuh"

namespace dass::gpu {
namespace {

constexpr int kThreads = 128, kWeighingThreads = 1024, kStagesPerLaunch = 16;
constexpr Index kIgnoredLabel = -100;

struct VideoWeights {
  float total, videos, jump;
};

struct Labels {
  Batch batch;
  const Index* labels;
  const float* weights;
  int classes;
  float smoothing, cap;
  VideoWeights* videos;

  DASS_DEVICE float share(Index at) const {
    return labels[at] == kIgnoredLabel ? 0 : weights ? weights[at] : 1;
  }
};

template <int kCount>
struct Sums {
  float values[kCount];
  DASS_DEVICE float of_block(float value) {
    return reduce(values, value, 1, [](float a, float b) { return a + b; });
  }
};

// One block a video.
__global__ void __launch_bounds__(kWeighingThreads) weigh_kernel(const Labels call) {
  auto& sums = shared_memory<Sums<kWeighingThreads>>();
  const int length = video_length(call.batch, blockIdx.x);
  float total = 0, videos = 0;
  _Pragma("unroll 4") for (int frame = threadIdx.x; frame < length; frame += kWeighingThreads) {
    total += call.share(Index(blockIdx.x) * call.batch.frames + frame);
  }
  for (int video = threadIdx.x; video < call.batch.videos; video += kWeighingThreads)
    videos += video_length(call.batch, video) > 0;
  total = sums.of_block(total), videos = fmaxf(sums.of_block(videos), 1);
  if (threadIdx.x == 0)
    call.videos[blockIdx.x] = {total < FLT_MIN ? FLT_MIN : total, videos,
                               call.smoothing / call.classes / max(length - 1, 1) / videos};
}

// log_softmax over one frame's classes.
template <class T>
struct Frame {
  const T* logits;
  Index stride;
  float largest = -INFINITY, log_total = 0;

  DASS_DEVICE Frame(const View& view, int video, int frame)
      : logits(address<T>(view, video, frame, 0)), stride(view.channel_stride) {
    float total = 0;
    for (int c = 0; c < view.channels; ++c) largest = fmaxf(largest, logit(c));
    for (int c = 0; c < view.channels; ++c) total += expf(logit(c) - largest);
    log_total = logf(total);
  }
  DASS_DEVICE float logit(int c) const { return to_float(logits[c * stride]); }
  DASS_DEVICE float operator[](int c) const { return logit(c) - largest - log_total; }
};

struct StageLosses : Labels {
  float *losses, *grad;  // (stages, blocks), and (stages, videos, classes, frames)
  View stages[kStagesPerLaunch];
};

template <class T>
__global__ void __launch_bounds__(kThreads) loss_kernel(const StageLosses call) {
  const int frames = call.batch.frames, blocks = ceil_div(frames, kThreads);
  const int video = blockIdx.x / blocks, frame = blockIdx.x % blocks * kThreads + threadIdx.x;
  const Index row = Index(blockIdx.y) * call.batch.videos + video;
  float* grad = call.grad + row * call.classes * frames + frame;
  float loss = 0;
  if (frame < video_length(call.batch, video)) {
    // Frame 0 stands in for the one before it, and so has no jump.
    const View logits = call.stages[blockIdx.y];
    const Frame<T> own(logits, video, frame), before(logits, video, frame - (frame > 0));
    const VideoWeights weights = call.videos[video];
    const Index at = Index(video) * frames + frame, given = call.labels[at];
    const Index label = min(max(given, Index(0)), Index(call.classes - 1));
    // The labels cannot be checked without waiting, so a bad one makes the loss NaN.
    const float entropy_weight = given != label && given != kIgnoredLabel
                                     ? NAN
                                     : call.share(at) / weights.total / weights.videos;
    const auto slope = [&](int c) {
      const float jump = own[c] - before[c];
      return (jump * jump > call.cap ? 0 : 2 * weights.jump * jump) -
             (c == label ? entropy_weight : 0);
    };
    float slopes = 0;
    for (int c = 0; c < call.classes; ++c) {
      const float jump = own[c] - before[c];
      loss += weights.jump * (jump * jump > call.cap ? call.cap : jump * jump);
      slopes += slope(c);
    }
    loss -= entropy_weight * own[int(label)];
    for (int c = 0; c < call.classes; ++c)
      grad[Index(c) * frames] = slope(c) - expf(own[c]) * slopes;
  } else if (frame < frames) {
    for (int c = 0; c < call.classes; ++c) grad[Index(c) * frames] = 0;
  }
  loss = shared_memory<Sums<kThreads>>().of_block(loss);
  if (threadIdx.x == 0) call.losses[Index(blockIdx.y) * gridDim.x + blockIdx.x] = loss;
}

}  // namespace

void run(const Loss& call, const Queue& queue) {
  const int stages = call.stages.size(), classes = call.stages[0].channels;
  const Index videos = call.batch.videos, blocks = videos * ceil_div(call.batch.frames, kThreads);
  const Labels labels{call.batch,
                      call.labels,
                      call.weights,
                      classes,
                      call.smoothing,
                      call.cap,
                      queue.allocate<VideoWeights>(videos)};
  launch_kernel(weigh_kernel, {videos, 1, kWeighingThreads, sizeof(Sums<kWeighingThreads>)}, labels,
                queue);
  float* losses = queue.allocate<float>(stages * blocks);
  for (int first = 0; first < stages; first += kStagesPerLaunch) {
    const int count = std::min(stages - first, kStagesPerLaunch);
    StageLosses some{labels, losses + first * blocks,
                     call.grad + first * videos * classes * call.batch.frames};
    std::copy_n(call.stages.begin() + first, count, some.stages);
    with_dtype(call.stages[0].dtype, [&](auto stored) {
      launch_kernel(loss_kernel<decltype(stored)>,
                    {blocks, count, kThreads, sizeof(Sums<kThreads>)}, some, queue);
    });
  }
  run(SplitSum{losses, stages * blocks, 1, call.loss}, queue);
}

}  // namespace dass::gpu
