// Converts between nn.Conv1d's parameters and the packed panels that the products read.
#pragma once

#include "matmul.h"
#include "pairs.h"

namespace dass::DASS_ISA {

// Rows (matrix, in) by columns (out), then the bias. Gradients are summed in this form too.
//
// Each tap has a matrix. Pairs of frames need two more: ½ (w₀ + w₁ + w₂) and ½ (w₀ − w₁ + w₂).
struct WeightShape {
  Index out, in, taps;
  bool paired = false;

  static constexpr Index kSum = 3, kAlternating = 4;

  Index matrices() const { return paired ? 5 : taps; }
  Index size() const { return Panels::packed_size(matrices() * in, out) + round_up(out, kLanes); }
  // That of the convolution that carries gradients to the input.
  WeightShape mirrored() const { return {in, out, taps, paired}; }
};

struct PackedParameters {
  WeightShape shape;
  Panels weight;
  float* bias;

  PackedParameters(const WeightShape& shape, float* memory)
      : shape(shape),
        weight(Panels::packed(memory, shape.matrices() * shape.in, shape.out)),
        bias(memory + Panels::packed_size(shape.matrices() * shape.in, shape.out)) {}

  Panels matrix(Index which) const { return weight.from_row(which * shape.in); }
  DASS_INLINE float* at(Index matrix, Index in, Index out) const {
    return weight.at(matrix * shape.in + in, out);
  }

  DASS_INLINE void add_pair_matrices(Index in, Index out) const {
    if (!shape.paired) return;
    const Vec outer = 0.5f * load(at(0, in, out)) + 0.5f * load(at(2, in, out));
    const Vec middle = 0.5f * load(at(1, in, out));
    store(at(shape.kSum, in, out), outer + middle);
    store(at(shape.kAlternating, in, out), outer - middle);
  }
};

// A vector of outputs by as many inputs, with all their taps. Lanes past the outputs are zero.
class WeightSquare {
 public:
  WeightSquare(const WeightShape& shape, float* weight, Index out, Index in)
      : outs(min(kLanes, shape.out - out)),
        ins(min(kLanes, shape.in - in)),
        taps_(shape.taps),
        plain_(weight + (out * shape.in + in) * shape.taps),
        stride_(shape.in * shape.taps) {}

  Vec& operator()(Index in, Index tap) { return columns_[in * taps_ + tap]; }
  void read() { copy_padded({plain_, 1, stride_}, floats(), kLanes, ins * taps_, outs); }
  void write() { transpose(floats(), kLanes, plain_, stride_, ins * taps_, outs); }

  const Index outs, ins;

 private:
  static constexpr Index kMostTaps = 63;  // as in dass_kernels/ops/checks.py

  float* floats() { return reinterpret_cast<float*>(columns_); }

  Index taps_;
  float* plain_;
  Index stride_;
  Vec columns_[kLanes * kMostTaps];
};

// A square's short rows would each wait for memory.
inline void fetch_outputs(const WeightShape& shape, float* weight, Index out) {
  const Index row = shape.in * shape.taps, floats = min(kLanes, shape.out - out) * row;
  for (Index i = 0; i < floats; i += 16) __builtin_prefetch(weight + out * row + i);
}

// Each of the three below does one vector of outputs, so that threads can share a weight.
inline Index output_vectors(const WeightShape& shape) { return ceil_div(shape.out, kLanes); }

inline void pack(const WeightShape& shape, const Parameters& parameters, float* memory,
                 Index vector) {
  const PackedParameters packed(shape, memory);
  const Index out = vector * kLanes;
  fetch_outputs(shape, parameters.weight, out);
  for (Index in = 0; in < shape.in; in += kLanes) {
    WeightSquare square(shape, parameters.weight, out, in);
    square.read();
    for (Index i = 0; i < square.ins; ++i) {
      for (Index tap = 0; tap < shape.taps; ++tap)
        store(packed.at(tap, in + i, out), square(i, tap));
      packed.add_pair_matrices(in + i, out);
    }
  }
  store(packed.bias + out, parameters.bias ? load(parameters.bias + out, shape.out - out) : Vec{});
}

// Into the form of shape.mirrored(), with the taps in reverse order and no bias.
inline void pack_mirrored(const WeightShape& shape, float* weight, float* memory, Index vector) {
  const PackedParameters packed(shape.mirrored(), memory);
  const Index out = vector * kLanes;
  fetch_outputs(shape, weight, out);
  for (Index in = 0; in < shape.in; in += kLanes) {
    WeightSquare square(shape, weight, out, in);
    square.read();
    for (Index tap = 0; tap < shape.taps; ++tap) {
      Vec rows[kLanes];
      DASS_UNROLL
      for (int i = 0; i < kLanes; ++i) rows[i] = i < square.ins ? square(i, tap) : Vec{};
      transpose_square(rows);
      DASS_UNROLL
      for (int o = 0; o < kLanes; ++o)
        if (o < square.outs) store(packed.at(shape.taps - 1 - tap, out + o, in), rows[o]);
    }
    for (Index o = 0; o < square.outs; ++o) packed.add_pair_matrices(out + o, in);
    if (vector == 0) store(packed.bias + in, Vec{});
  }
}

// Adds up the parts' sums in order, and leaves them zero. `sums` is the first part's.
inline void take_grads(const WeightShape& shape, float* sums, Index parts, Index part_stride,
                       const Parameters& grads, Index vector) {
  const PackedParameters packed(shape, sums);
  const Index out = vector * kLanes;
  const auto take = [=](float* at) DASS_INLINE {
    Vec total{};
    for (Index part = 0; part < parts; ++part, at += part_stride) {
      total += load(at);
      store(at, Vec{});
    }
    return total;
  };
  fetch_outputs(shape, grads.weight, out);
  for (Index in = 0; in < shape.in; in += kLanes) {
    WeightSquare square(shape, grads.weight, out, in);
    for (Index i = 0; i < square.ins; ++i) {
      for (Index tap = 0; tap < shape.taps; ++tap)
        square(i, tap) = take(packed.at(tap, in + i, out));
      if (!shape.paired) continue;
      const Vec sum = 0.5f * take(packed.at(shape.kSum, in + i, out));
      const Vec alternating = 0.5f * take(packed.at(shape.kAlternating, in + i, out));
      square(i, 0) += sum + alternating;
      square(i, 1) += sum - alternating;
      square(i, 2) += sum + alternating;
    }
    square.write();
  }
  store(grads.bias + out, take(packed.bias + out), shape.out - out);
}

}  // namespace dass::DASS_ISA
