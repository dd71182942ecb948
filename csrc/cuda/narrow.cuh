// The launches of a stage of up to 64 channels, which stage.cu puts in order.
//
// Between launches, activations lie in planes: dense (videos, frames, row) arrays, where `row` is
// the widest width rounded up to a multiple of four, and the spare channels are zero.
// A slot is one tap of one convolution, as a 64 × 64 matrix. Backward has the same slots transposed
// and in reverse order, so each launch of either pass needs one run of consecutive slots.
#pragma once

#include "instructions.cuh"
#include "tile.cuh"

namespace dass::gpu {

template <class Operand>
constexpr int kSlotVectors = kTile * kTile * sizeof(Operand) / sizeof(uint4);

// Four channels of a plane as they lie in memory.
template <class T>
struct RawQuad {
  std::conditional_t<sizeof(T) == 4, uint4, uint2> bits;

  // Past the first-level cache, since no multiprocessor reads a frame twice.
  DASS_DEVICE void load(const T* from) {
    bits = __ldcg(reinterpret_cast<const decltype(bits)*>(from));
  }
  // The compiler splits some plain assignments into four stores.
  static DASS_DEVICE void store(T* to, const float* v) {
    if constexpr (sizeof(T) == 4)
      __stwb(reinterpret_cast<float4*>(to), float4{v[0], v[1], v[2], v[3]});
    else
      __stwb(reinterpret_cast<uint2*>(to),
             uint2{round_to_pair<T>(v[0], v[1]), round_to_pair<T>(v[2], v[3])});
  }
  DASS_DEVICE float value(int i) const {
    if constexpr (sizeof(T) == 4)
      return __uint_as_float(i == 0 ? bits.x : i == 1 ? bits.y : i == 2 ? bits.z : bits.w);
    else
      return half_bits_to_float<T>((i < 2 ? bits.x : bits.y) >> i % 2 * 16);
  }
};

// What a launch of either pass has. It starts from `from`, or else from a layer's taps. It may end
// by writing `to`, through its last slot if it `projects`.
struct Pass {
  Batch batch;
  int row, channels;
  const uint4* weights;
  int slots;
  View from;
  Taps taps;
  int own_tap;  // the one whose offset is zero
  bool is_dual;
  Dropout dropout;
  const float* mask;
  bool projects;
  View to;
  int to_channels;
};

// From `from`:      y = softmax(from) or from, + x
// A residual layer: hidden = relu(taps(x)),  y = (x + dropout(1×1(hidden))) · mask
// A dual layer:     hidden = relu(taps(x)),  y = (x + dropout(hidden)) · mask
struct NarrowForward : Pass {
  const float* biases;  // 64 for each slot
  bool has_softmax;
  const void* x;
  void *hidden, *y;  // each may be null
};

// First sum = upstream + from (through a slot if `from_projects`) or + taps(hidden_grad_above).
// With `hidden` it then goes back through that layer, as far as its ReLU's input. Otherwise it
// adds dropout(bypass) and leaves, through the softmax that gave `probabilities` if there was one.
struct NarrowBackward : Pass {
  bool from_projects;
  const void *upstream, *hidden_grad_above, *hidden, *bypass, *probabilities;
  void *from_copy, *grad, *branch_grad, *hidden_grad;
};

// With `overlaps`, the kernel before must be one of these two. They write no weights, seeds or
// lengths, which are all that a launch reads before it waits.
void launch(const NarrowForward& call, Precision precision, Dtype dtype, bool overlaps,
            const Queue& queue);
void launch(const NarrowBackward& call, Precision precision, Dtype dtype, bool overlaps,
            const Queue& queue);

// A slot's place among the parameters, or among their gradients.
struct Slot {
  float *weight, *bias;  // weight[(out · ins + in) · taps] is this tap's
  std::uint8_t outs, ins, taps;
};

struct PackSlots {
  int count;
  uint4 *forward, *backward;  // the second may be null
  float* biases;
  Slot slots[kMaxSlots];
};
void launch(const PackSlots& call, Precision precision, const Queue& queue);

// A slot's gradient is Σ_t grads[t] ⊗ planes[t + offset].
struct SlotSources {
  std::int16_t plane, grad_plane;
  int offset;
};
struct SlotGrads {
  Batch batch;
  int row;
  const void *planes, *grads;
  std::vector<SlotSources> sources;
  std::vector<Slot> results;
};
void launch(const SlotGrads& call, Dtype dtype, const Queue& queue);

// MS-TCN++'s layer is one convolution of five taps, whose weights are products of its three.
constexpr int kDualTaps = 5, kDualParameters = 6;
struct DualLayers {
  int count, channels;
  float* folded;  // each layer's (out, in, 5) weight and its bias, or their gradients
  float* grads;   // of the layers' own parameters, flat
  const float* parameters[kMaxSlots / kDualTaps][kDualParameters];
};
void fold(const DualLayers& layers, const Queue& queue);
void unfold_grads(const DualLayers& layers, const Queue& queue);

}  // namespace dass::gpu
