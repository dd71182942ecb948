// The arguments of each kernel. Python checks the tensors and allocates the results.
#pragma once

#include <cstdint>
#include <optional>

namespace dass {

using Index = std::int64_t;

enum class Isa { portable, avx2, avx512 };

#if defined(__x86_64__) && __has_include(<avx512bf16intrin.h>)
#define DASS_HAS_BFLOAT16
#endif
// Whether this thread's matrix products may round their operands to bfloat16.
inline thread_local bool rounds_products = false;

// A float32 tensor (videos, channels, frames). Strides count elements.
struct View {
  float* data;
  Index video_stride, channel_stride, frame_stride;
};

struct Batch {
  Index videos, frames;
  const Index* lengths;  // null when no video is padded
  int threads;

  // Clamped, because a compiled graph cannot check the values.
  Index length(Index video) const {
    if (!lengths || lengths[video] > frames) return frames;
    return lengths[video] < 0 ? 0 : lengths[video];
  }
};

struct Dropout {
  double rate;
  std::uint64_t seed;
};

// The kinds are in the order of dass_kernels/reference/activation.py.
struct Activation {
  enum Kind { relu, leaky_relu, gelu, gelu_tanh, silu, tanh, sigmoid, elu } kind;
  float slope;
};

// A contiguous weight (out, in, taps) and its bias, or their gradients. The bias may be null.
struct Parameters {
  float *weight, *bias;
};

// Tap k of frame t reads frame t + first + k * step. In a convolution, though not in a stack,
// the first and the last tap may lie `spread` further out.
struct Taps {
  Index count, first, step, spread;

  Index offset(Index tap) const {
    return first + tap * step + spread * ((tap == count - 1) - (tap == 0));
  }
  // The taps that carry a gradient back to the input, in reverse order.
  Taps mirrored() const { return {count, -first - (count - 1) * step, step, spread}; }
};

struct Ltam {
  Batch batch;
  Index channels, radius;
  double scale;
  bool per_frame;     // whether to divide the scale by each video's length
  double* attention;  // (videos, radius + 1): lags 0 to radius
  View x;
};
struct LtamForward : Ltam {
  View y;
};
struct LtamBackward : Ltam {
  View grad_y, grad_x;
};

struct Conv {
  Batch batch;
  Index in_channels, out_channels;
  Taps taps;
  Dropout input_dropout;
  Parameters parameters;
  View x;
};
struct ConvForward : Conv {
  View y;
};
struct ConvBackward : Conv {
  View grad_y, grad_x;  // grad_x.data is null when it is not wanted
  Parameters grads;     // likewise grads.weight
};

struct Layer {
  Parameters dilated, pointwise;
};
struct Stack {
  Batch batch;
  Index channels, depth;
  const Layer* layers;  // (depth)
  const Taps* taps;     // (depth)
  Activation activation;
  Dropout dropout;
  const float* mask;  // (videos, frames); may be null
  float* saved;       // (depth, 2, videos, frames, channels); null when no backward follows
};
struct StackForward : Stack {
  View x, y;
};
struct StackBackward : Stack {
  View grad_y, grad_x;
  const Layer* grads;  // (depth)
};

// All contiguous.
struct CausalStream {
  // 1 for a sigmoid, the input's width and the number of stages; for each stage its channels,
  // classes and number of layers; and for each layer its taps and dilation.
  const Index* plan;
  // Each convolution has a row for each (tap, input) and one for its bias, padded to 16 floats.
  float *weights, *rings, *x, *y;
  Index widest;            // row of any tile, but for the input's
  Index position, frames;  // how many came before, and how many now
};

// dass_kernels/arguments.py describes the options, as `TailPass`.
struct Tail {
  Batch batch;
  Index channels;  // of x
  enum Norm { none = -1, batch_norm, instance, layer, max_norm } norm;
  bool measures;
  float epsilon;
  std::optional<Activation> activation, post;
  bool gated, channel_dropout;
  Dropout dropout;
  Parameters affine;  // the norm's; both may be null
  float* moments;     // (3, groups, channels), for batch and instance norm
  const float* mask;  // (videos, frames); may be null
  View x, residual;   // the data of residual may be null, and in backward that of x
};
struct TailForward : Tail {
  bool has_moments;  // or else it writes them
  View y;
};
struct TailBackward : Tail {
  View grad_y, grad_x, grad_residual;  // grad_residual.data is null when it is not wanted
  Parameters grads;                    // likewise grads.weight
};

// dass_kernels/reference/window_attention.py defines these two.
enum class Mask { hard, released, corrected, soft };
struct Window {
  Index block, before, after;
  Mask mask;
};

struct Attention {
  Batch batch;
  Index key_channels, value_channels;
  Window window;
  float scale;
  const float* key_biases;  // (videos, frames): added to the scores of allowed keys; may be null
  float* log_sums;          // (videos, frames): of each softmax's denominator, in base two
  View q, k, v, y;
  Index dilation = 1;    // the window lies within each class of frames that are equal modulo this
  Dropout dropout = {};  // on the weights
};
struct AttentionForward : Attention {};
struct AttentionBackward : Attention {
  View grad_y, grad_q, grad_k, grad_v;
};

// Every view is channels last.
struct AttentionResidual {
  Batch batch;
  Index channels, key_channels, value_channels;
  Taps taps;
  Window window;
  float scale, alpha, epsilon;
  Activation activation;
  Dropout dropout;
  float* saved;
  View x, memory;                        // memory.data may be null
  const float *frame_mask, *key_biases;  // (videos, frames); both may be null
};
struct AttentionResidualForward : AttentionResidual {
  const Parameters* parameters;  // (6)
  View y;
};
struct AttentionResidualBackward : AttentionResidual {
  const Parameters *parameters, *grads;
  View grad_y, grad_x, grad_memory;
};

// Every view has contiguous frames.
struct TapLayer {
  Batch batch;
  Index channels;
  Taps taps;
  float epsilon;
  const Parameters* parameters;  // (4): the convolution, qkv, inner and outer
  float* log_sums;               // room for the attention's
  View x, share, y;              // share.data may be null
};

// All contiguous.
struct Loss {
  Batch batch;
  Index stages, classes;
  float cap;
  const float* logits;  // (stages, videos, classes, frames), and so is `grad`
  const Index* labels;  // (videos, frames), and so is `entropy_weights`
  const float* entropy_weights;
  const float* jump_weights;  // (videos)
  float *losses, *grad;       // `losses` is (stages, videos, frames)
};

// All but the features are contiguous.
struct FrameSmoothing {
  Batch batch;
  Index stages, classes, channels;
  float smoothing, cap, sigma;
  View features;         // data may be null; either the channels or the frames are contiguous
  const float* logits;   // (stages, videos, classes, frames), and so is `grad`
  float *losses, *grad;  // `losses` is (stages, videos, classes)
};

// All are contiguous rows of channels. The batch's frames are the clips.
struct SpanPool {
  Batch batch;
  Index channels, dense;
  std::uint8_t* winners;  // a row for each span; null in inference
};
struct SpanPoolForward : SpanPool {
  const float* x;
  float* y;
};
struct SpanPoolBackward : SpanPool {
  const float* grad_y;
  float* grad_x;
};

// The best labelling of a video's pieces under a semi-Markov model. All arrays are contiguous.
struct SegmentPath {
  Index pieces, classes, longest;  // `longest` is the most pieces in a segment
  const Index* cuts;               // pieces + 1 frames
  const float* evidence;           // (pieces, classes)
  const double *first, *last, *between, *mean, *factor;
  Index* labels;
};

// y = (some frames of x − mean) / deviation. Without `mean`, just those frames.
struct GatherFrames {
  Index channels, count;
  int threads;
  const Index* frames;
  const float *mean, *deviation;
  View x, y;
};

// Multiply-adds on registers alone, which the benchmarks time to find the machine's peak.
struct FmaLoop {
  Index rounds;
  int threads;
  double* flops;
};

// Each kernel file is compiled once per instruction set and defines its own specialisations.
template <Isa isa, class Call>
void run(const Call& call);

}  // namespace dass
