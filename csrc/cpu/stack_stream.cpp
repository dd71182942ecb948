// Causal residual layers on the next frames of a stream, in place:
//
//   x[t] += w2 · relu(Σ_k w1[k] · x[t − (taps − 1 − k) · dilation] + b1) + b2
//
// Each layer keeps the inputs that its first tap will still read in a ring. A tile of frames goes
// through all the layers before the next starts, so a lone frame reads each weight once.

#include "matmul.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kTileFrames = 48;

void advance(const StackStream& call) {
  [[maybe_unused]] const FlushDenormals flush;
  const Index channels = call.channels, row = call.weight_row, depth = call.taps * channels;
  const std::size_t bytes = channels * sizeof(float);
  const Buffers gathered(1, kTileFrames * depth), hidden(1, kTileFrames * row);
  Lookahead nothing;

  for (Index first = 0; first < call.frames; first += kTileFrames) {
    const Index count = min(kTileFrames, call.frames - first), position = call.position + first;
    float *x = call.x + first * channels, *ring = call.rings, *weights = call.weights;
    for (Index layer = 0; layer < call.depth; ++layer) {
      const Index reach = (call.taps - 1) * call.dilations[layer];
      for (Index t = 0; t < count; ++t)
        for (Index tap = 0; tap < call.taps; ++tap) {
          const Index source = t - reach + tap * call.dilations[layer];
          const float* from = source >= 0 ? x + source * channels
                                          : ring + (position + reach + source) % reach * channels;
          std::memcpy(gathered[0] + t * depth + tap * channels, from, bytes);
        }
      for (Index t = max(0, count - reach); t < count; ++t)
        std::memcpy(ring + (position + t) % reach * channels, x + t * channels, bytes);
      ring += reach * channels;

      multiply(
          {{gathered[0], depth, 1}, Panels::row_major(weights, row), count, depth, channels},
          nothing,
          [to = hidden[0], row, bias = weights + depth * row](Index t, Index column, Vec sum, Index)
              DASS_INLINE { store(to + t * row + column, relu(sum + load(bias + column))); });
      weights += (depth + 1) * row;
      multiply({{hidden[0], row, 1}, Panels::row_major(weights, row), count, channels, channels},
               nothing,
               [x, channels, bias = weights + channels * row](Index t, Index column, Vec sum,
                                                              Index lanes) DASS_INLINE {
                 float* at = x + t * channels + column;
                 store(at, load(at, lanes) + (sum + load(bias + column)), lanes);
               });
      weights += (channels + 1) * row;
    }
  }
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const StackStream& call) {
  DASS_ISA::advance(call);
}
