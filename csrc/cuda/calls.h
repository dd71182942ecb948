// What each kernel is given. dass_kernels/gpu allocates the tensors and orders the launches.
#pragma once

#include <cstdint>
#include <string>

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

// Weights are (taps, from, to) in the products' dtype, zero-padded to whole tiles.
struct Convolve {
  Batch batch;
  Precision precision;
  View from, to;
  Taps taps;
  const void* weights;
  const float* bias;  // may be null
  Dropout dropout;
  bool drops_output;  // or else the input
};

// With `dilations`, x and grad each hold two planes a layer, and taps.first and taps.step are in
// units of that layer's dilation.
struct WeightGrads {
  Batch batch;
  Precision precision;
  View x, grad;
  Taps taps;
  const int* dilations;
  int layers, splits;
  Dropout dropout;
  float* partials;  // (splits, layers, parameters), as nn.Conv1d orders weight and bias
};

struct LayerForward {
  Batch batch;
  Precision precision;
  View x, y, x_copy, hidden;  // x_copy may be none, and so may hidden up to 64 channels
  Taps taps;
  const void* weights;  // the dilated taps, then the 1×1
  const float* biases;  // (2, padded channels)
  Dropout dropout;
  const float* mask;  // (videos, frames); may be null
};

struct LayerBackward {
  Batch batch;
  Precision precision;
  View upstream, grad;  // grad = (upstream + the branch of the layer above) · mask; may be none
  View hidden_grad_above;
  Taps taps_above;
  const void* weights_above;
  View hidden, branch_grad, hidden_grad;  // none below the first layer
  const void* pointwise_weights;
  Dropout dropout;
  const float* mask;
  int dilation;
  int* dilation_slot;  // where WeightGrads will look for it
};

struct LtamCorrelate {
  Batch batch;
  View x, grad_y;  // without grad_y: the squared gaps of lags 0 to radius
  int radius, rows;
  float* partials;  // (videos, rows, lags)
};

struct LtamTaps {
  Batch batch;
  int radius, rows;
  double scale;
  bool per_frame, backward;
  const float* partials;
  double *sums, *attention;  // (videos, lags) of scratch, and (videos, radius + 1)
  float* taps;               // (videos, 2, radius + 1): for the signal, and in backward for x
};

struct LtamFilter {
  Batch batch;
  View signal, x, y;  // x is none in the forward pass
  int radius;
  const float* taps;
};

struct DropoutAdd {
  Batch batch;
  View x, gate, residual, y;  // in one dtype; gate and residual may be none
  Dropout dropout;
};

// As in csrc/cpu/calls.h.
struct Loss {
  Batch batch;
  int stages, classes;
  float cap;
  const float* logits;
  const Index* labels;
  const float *entropy_weights, *jump_weights;
  float *losses, *grad;
};

struct Stream {
  int device;
  void* handle;
};

// Each queues one kernel, and throws std::runtime_error if CUDA refuses it.
void launch(const Convolve& call, Stream stream);
void launch(const WeightGrads& call, Stream stream);
void launch(const LayerForward& call, Stream stream);
void launch(const LayerBackward& call, Stream stream);
void launch(const LtamCorrelate& call, Stream stream);
void launch(const LtamTaps& call, Stream stream);
void launch(const LtamFilter& call, Stream stream);
void launch(const DropoutAdd& call, Stream stream);
void launch(const Loss& call, Stream stream);

// How many rows of partial sums LtamCorrelate writes for each video.
int ltam_rows(int frames, int channels, int radius, bool backward);
// Empty if the kernels can run on the device.
std::string why_unusable(int device);

}  // namespace dass::gpu
