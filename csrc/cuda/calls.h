// The calls that Python makes. Each queues all the launches of an op's forward or backward pass.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace dass::gpu {

using Index = std::int64_t;

enum class Dtype { float32, float16, bfloat16 };
// How products are taken. Sums are always float32.
enum class Precision { float32, tf32, float16, bfloat16 };

// A tensor (videos, channels, frames). Strides count elements. `data` is null for "none".
struct View {
  void* data;
  Dtype dtype;
  int channels;
  Index video_stride, channel_stride, frame_stride;
  bool vectors;  // whether any four channels from a multiple of four make one aligned access
};

struct Batch {
  int videos, frames;
  const Index* lengths;  // null when no video is padded
};

struct Dropout {
  const Index* seed;  // on the device, so that a replayed graph draws anew; null for none
  int offset;
  std::uint32_t threshold;
  float scale;
};

// Tap k of frame t reads frame t + first + k * step, and the first and the last tap lie `spread`
// further out.
struct Taps {
  int count, first, step, spread;
};

// Where a call's launches go, and where its scratch memory comes from.
struct Queue {
  int device;
  void* stream;
  std::function<void*(Index bytes)> allocate_bytes;

  template <class T>
  T* allocate(Index count) const {
    return static_cast<T*>(allocate_bytes(count * sizeof(T)));
  }
};

// Each convolution's weight, then its bias or null, dense in float32 as nn.Conv1d has them. One
// pointer may stand for all of them, or all of a stage's layers, end to end. Their gradients always
// come in that flat form.
using Parameters = std::vector<float*>;

// In a backward pass, x and y stand for their gradients.
struct Convolution {
  Batch batch;
  Precision precision;
  View x, y;
  Parameters parameters;
  Taps taps;
  Dropout dropout;
};

// Residual layers of any width and precision.
struct Stack {
  Batch batch;
  Precision precision;
  View x, y;
  Parameters parameters;
  std::vector<int> dilations;
  Taps taps;  // of a dilation of one
  Dropout dropout;
  const float* mask;  // (videos, frames); may be null
  void* saved;        // (2 · layers, plane_size) in the dtype of x; null when nothing is saved
};

struct Ltam {
  int radius;
  double scale;
  bool per_frame;
  double* attention;  // (videos, radius + 1), which forward writes and backward reads
};

// A stage of up to 64 channels; dass_kernels/reference/stage.py defines it. x and y have one dtype.
struct Stage {
  Batch batch;
  Precision precision;
  View x, y;
  Parameters parameters;
  int channels;
  bool has_softmax, has_entry, is_dual, has_classifier;
  std::vector<int> dilations;  // two for each dual layer
  Taps taps;                   // of a dilation of one
  Dropout dropout;
  const float* mask;
  bool attends;
  View positions;  // only forward reads them
  Dropout position_dropout;
  Ltam ltam;
  // Both are null when nothing is saved. dass_kernels/cuda/stage.py has their shapes.
  void *planes, *packed;
};

// y = residual + dropout((x + addend) where gate > 0), in one dtype. Only x and y are needed.
struct DropoutAdd {
  Batch batch;
  View x, addend, gate, residual, y;
  Dropout dropout;
};

struct Loss {
  Batch batch;
  std::vector<View> stages;  // in one dtype
  const Index* labels;       // (videos, frames)
  const float* weights;      // (videos, frames); may be null
  float smoothing, cap;
  float *loss, *grad;  // a number, and (stages, videos, classes, frames)
};

// total[i] = factor · Σ_split partials[split, i], in a fixed order.
struct SplitSum {
  const float* partials;
  Index splits, size;
  void* total;
  Dtype dtype = Dtype::float32;
  const float* factor = nullptr;
};

struct Adam {
  Index size;
  float *weights, *grad, *exp_avg, *exp_avg_sq, *steps;
  double rate, beta1, beta2, epsilon, weight_decay;
  float* mean;  // may be null
  double mean_power;
};

// Each throws std::runtime_error if CUDA refuses a launch. No batch may be empty.
void forward(const Convolution& call, const Queue& queue);
// The gradient of x may be none, and `grads` null.
void backward(const Convolution& call, const View& input, float* grads, const Queue& queue);
void forward(const Stack& call, const Queue& queue);
void backward(const Stack& call, float* grads, const Queue& queue);
void forward(const Stage& call, const Queue& queue);
void backward(const Stage& call, float* grads, const Queue& queue);
// The forward pass if grad_y is none, and otherwise the backward pass.
void run(const Ltam& call, const Batch& batch, const View& x, const View& grad_y,
         const View& result, const Queue& queue);
void run(const DropoutAdd& call, const Queue& queue);
void run(const Loss& call, const Queue& queue);
void run(const SplitSum& call, const Queue& queue);
void run(const Adam& call, const Queue& queue);

// The most taps that a stage's convolutions may have in all.
constexpr int kMaxSlots = 128;

struct Card {
  int multiprocessors, shared_bytes;
  int architecture;  // that the loaded code was written for, such as 90
};
// Makes it the current device. Throws if the driver or the card cannot run this build.
const Card& use_card(int device);

}  // namespace dass::gpu
