// Converts between nn.Conv1d's parameters and the packed panels that the products read.
#pragma once

#include "matmul.h"

namespace dass::DASS_ISA {

struct WeightShape {
  Index out, in, taps;

  // Rows (tap, in) by columns (out), then the bias. Gradients are summed in this form too.
  Index size() const { return Panels::packed_size(taps * in, out) + round_up(out, kLanes); }
  // Rows (mirrored tap, out) by columns (in), which carries gradients to the input.
  Index mirrored_size() const { return Panels::packed_size(taps * out, in); }
};

struct PackedParameters {
  Panels weight;
  float* bias;

  PackedParameters(const WeightShape& shape, float* memory)
      : weight(Panels::packed(memory, shape.taps * shape.in, shape.out)),
        bias(memory + Panels::packed_size(shape.taps * shape.in, shape.out)) {}
};

// Calls move(plain, packed, rows, columns) on matching pieces of the two forms.
template <class Move>
void for_each_piece(const WeightShape& shape, float* weight, const Panels& packed, Move move) {
  for (Index out = 0; out < shape.out; out += kPanel) {
    const Index columns = min(kPanel, shape.out - out);
    for (Index tap = 0; tap < shape.taps; ++tap)
      move(Matrix{weight + out * shape.in * shape.taps + tap, shape.taps, shape.in * shape.taps},
           Matrix{packed.at(tap * shape.in, out), packed.row_stride, 1}, shape.in, columns);
  }
}

inline void pack(const WeightShape& shape, const Parameters& parameters, float* memory) {
  const PackedParameters packed(shape, memory);
  for_each_piece(shape, parameters.weight, packed.weight,
                 [](Matrix plain, Matrix panel, Index rows, Index columns) {
                   copy_padded(plain, panel.data, panel.row_stride, rows, columns);
                 });
  fill_zero(packed.bias, round_up(shape.out, kLanes));
  if (parameters.bias) std::memcpy(packed.bias, parameters.bias, shape.out * sizeof(float));
}

inline void unpack(const WeightShape& shape, float* memory, const Parameters& parameters) {
  const PackedParameters packed(shape, memory);
  for_each_piece(shape, parameters.weight, packed.weight,
                 [](Matrix plain, Matrix panel, Index rows, Index columns) {
                   copy(panel, plain, rows, columns);
                 });
  if (parameters.bias) std::memcpy(parameters.bias, packed.bias, shape.out * sizeof(float));
}

inline Panels mirrored_panels(const WeightShape& shape, float* memory) {
  return Panels::packed(memory, shape.taps * shape.out, shape.in);
}

inline void pack_mirrored(const WeightShape& shape, float* weight, float* memory) {
  const Panels packed = mirrored_panels(shape, memory);
  for (Index in = 0; in < shape.in; in += kPanel)
    for (Index tap = 0; tap < shape.taps; ++tap)
      copy_padded({weight + in * shape.taps + tap, shape.in * shape.taps, shape.taps},
                  packed.at((shape.taps - 1 - tap) * shape.out, in), packed.row_stride, shape.out,
                  min(kPanel, shape.in - in));
}

}  // namespace dass::DASS_ISA
