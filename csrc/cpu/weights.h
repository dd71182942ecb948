// Converts between nn.Conv1d's parameters and the packed panels that the products read.
#pragma once

#include <utility>

#include "matmul.h"
#include "winograd.h"

namespace dass::DASS_ISA {

// Rows (matrix, in) by columns (out), then the bias. Gradients are summed in this form too.
//
// Each tap has a matrix. For bundles of frames, each group of taps has one more for each of its
// products but the first two.
struct WeightShape {
  Index out, in, taps;
  bool bundled = false;
  Index bundle = 2;
  // The taps may be only some of nn.Conv1d's: `stride` apart, in the middle of `plain_taps`.
  Index plain_taps = taps, stride = 1;

  struct Group {
    Index first_tap, taps, products, first_matrix;

    Index matrix(Index product) const {
      return product >= kFirstPoint ? first_matrix + product - kFirstPoint
                                    : first_tap + product * (taps - 1);
    }
  };
  Index groups() const { return bundled ? ceil_div(taps, kMostGroupTaps) : 0; }
  // As equal as can be, the longer ones first.
  Group group(Index index) const {
    const Index size = taps / groups(), longer = taps % groups();
    const Index first = index * size + min(index, longer), own = size + (index < longer);
    return {first, own, bundle + own - 1, taps + first + index * (bundle - 1 - kFirstPoint)};
  }

  Index matrices() const { return bundled ? group(groups()).first_matrix : taps; }
  Index size() const { return Panels::packed_size(matrices() * in, out) + round_up(out, kLanes); }
  // That of the convolution that carries gradients to the input.
  WeightShape mirrored() const { return {in, out, taps, bundled, bundle, plain_taps, stride}; }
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

  // Calls visit(winograd, group) for each group of taps.
  template <class Visit>
  DASS_INLINE void for_each_group(Visit visit) const {
    for (Index index = 0; index < shape.groups(); ++index) {
      const WeightShape::Group group = shape.group(index);
      with_winograd(shape.bundle, group.taps, [&](auto winograd) { visit(winograd, group); });
    }
  }

  // Fills the groups' matrices from those of the taps, for one vector of outputs.
  void transform(const Range ins, Index out) const {
    const Index row = weight.row_stride, plane = shape.in * row;
    for_each_group([&](auto winograd, const WeightShape::Group& group) {
      using W = decltype(winograd);
      const float* from = at(group.first_tap, ins.begin, out);
      float* to = at(group.first_matrix, ins.begin, out);
      for (Index in = ins.size(); in > 0; --in, from += row, to += row) {
        Vec taps[W::kTaps];
        DASS_UNROLL
        for (int k = 0; k < W::kTaps; ++k) taps[k] = load(from + k * plane);
        DASS_UNROLL
        for (int p = kFirstPoint; p < W::kProducts; ++p)
          store(to + (p - kFirstPoint) * plane, W::weight(p, taps));
      }
    });
  }
};

// A vector of outputs by as many inputs, with all their taps. Lanes past the outputs are zero.
class WeightSquare {
 public:
  WeightSquare(const WeightShape& shape, float* weight, Index out, Index in)
      : outs(min(kLanes, shape.out - out)),
        ins(min(kLanes, shape.in - in)),
        taps_(shape.plain_taps),
        first_tap_((taps_ - 1 - (shape.taps - 1) * shape.stride) / 2),
        tap_stride_(shape.stride),
        plain_(weight + (out * shape.in + in) * taps_),
        stride_(shape.in * taps_) {}

  Vec& operator()(Index in, Index tap) {
    return columns_[in * taps_ + first_tap_ + tap * tap_stride_];
  }
  void read() { copy_padded({plain_, 1, stride_}, floats(), kLanes, ins * taps_, outs); }
  void write() { transpose(floats(), kLanes, plain_, stride_, ins * taps_, outs); }

  const Index outs, ins;

 private:
  static constexpr Index kMostTaps = 63;  // as in dass_kernels/ops/checks.py

  float* floats() { return reinterpret_cast<float*>(columns_); }

  Index taps_, first_tap_, tap_stride_;
  float* plain_;
  Index stride_;
  Vec columns_[kLanes * kMostTaps];
};

// Each of the three functions below does one of these squares, so that threads can share a weight.
inline Index squares(const WeightShape& shape) {
  return ceil_div(shape.out, kLanes) * ceil_div(shape.in, kLanes);
}

// A square's first output and input. Its short rows would each wait for memory, so the first
// square of these outputs fetches them all.
inline std::pair<Index, Index> start_square(const WeightShape& shape, float* weight, Index index) {
  const Index across = ceil_div(shape.in, kLanes), row = shape.in * shape.plain_taps;
  const Index out = index / across * kLanes, in = index % across * kLanes;
  const Index floats = in == 0 ? min(kLanes, shape.out - out) * row : 0;
  for (Index i = 0; i < floats; i += 16) __builtin_prefetch(weight + out * row + i);
  return {out, in};
}

inline void pack(const WeightShape& shape, const Parameters& parameters, float* memory,
                 Index index) {
  const PackedParameters packed(shape, memory);
  const auto [out, in] = start_square(shape, parameters.weight, index);
  WeightSquare square(shape, parameters.weight, out, in);
  square.read();
  for (Index i = 0; i < square.ins; ++i) {
    for (Index tap = 0; tap < shape.taps; ++tap) store(packed.at(tap, in + i, out), square(i, tap));
  }
  packed.transform({in, in + square.ins}, out);
  if (in == 0)
    store(packed.bias + out, parameters.bias ? load(parameters.bias + out, square.outs) : Vec{});
}

// Into the form of shape.mirrored(), with the taps in reverse order and no bias.
inline void pack_mirrored(const WeightShape& shape, float* weight, float* memory, Index index) {
  const PackedParameters packed(shape.mirrored(), memory);
  const auto [out, in] = start_square(shape, weight, index);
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
  packed.transform({out, out + square.outs}, in);
  if (out == 0) store(packed.bias + in, Vec{});
}

// Adds up the parts' sums in order, and leaves them zero. `sums` is the first part's.
inline void take_grads(const WeightShape& shape, float* sums, Index parts, Index part_stride,
                       const Parameters& grads, Index index) {
  const PackedParameters packed(shape, sums);
  const auto [out, in] = start_square(shape, grads.weight, index);
  const auto take = [=](float* at) DASS_INLINE {
    Vec total{};
    for (Index part = 0; part < parts; ++part, at += part_stride) {
      total += load(at);
      store(at, Vec{});
    }
    return total;
  };
  WeightSquare square(shape, grads.weight, out, in);
  if (shape.taps < shape.plain_taps) square.read();  // to keep the other taps
  for (Index i = 0; i < square.ins; ++i)
    for (Index tap = 0; tap < shape.taps; ++tap) square(i, tap) = take(packed.at(tap, in + i, out));
  packed.for_each_group([&, out = out, in = in](auto winograd, const WeightShape::Group& group) {
    using W = decltype(winograd);
    for (Index i = 0; i < square.ins; ++i) {
      Vec grads[W::kProducts] = {};
      DASS_UNROLL
      for (int p = kFirstPoint; p < W::kProducts; ++p)
        grads[p] = take(packed.at(group.matrix(p), in + i, out));
      DASS_UNROLL
      for (int k = 0; k < W::kTaps; ++k) square(i, group.first_tap + k) += W::tap_grad(k, grads);
    }
  });
  square.write();
  if (in == 0) store(grads.bias + out, take(packed.bias + out), square.outs);
}

}  // namespace dass::DASS_ISA
