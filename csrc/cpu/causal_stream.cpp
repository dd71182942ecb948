// Causal stages on the next frames of a stream. Each stage is a 1×1, then layers
//
//   x[t] += w2 · relu(Σ_k w1[k] · x[t − (taps − 1 − k) · dilation] + b1) + b2
//
// then another 1×1, and a softmax or sigmoid. Each layer keeps, in a ring buffer, the past inputs
// that its first tap will still read. One call takes a tile of frames through every stage, because
// on a single frame a call from Python costs more than a layer does.

#include <cmath>

#include "matmul.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kTileFrames = 48;

// Walks along the weights and the rings, in the order in which they are used.
class TilePass {
 public:
  TilePass(const CausalStream& call, const Buffers& tiles, Index first, Index count)
      : x_(tiles[0]),
        hidden_(tiles[1]),
        gathered_(tiles[2]),
        weights_(call.weights),
        ring_(call.rings),
        position_(call.position + first),
        count_(count) {}

  void project_in(float* from, Index inputs, Index channels) {
    apply(from, inputs, x_, channels,
          [](Vec value, const float*, Index) DASS_INLINE { return value; });
  }

  void layer(Index channels, Index taps, Index dilation) {
    const Index reach = (taps - 1) * dilation;
    const std::size_t bytes = channels * sizeof(float);
    for (Index t = 0; t < count_; ++t)
      for (Index tap = 0; tap < taps; ++tap) {
        const Index source = t - reach + tap * dilation;
        const float* from = source >= 0 ? x_ + source * channels
                                        : ring_ + (position_ + reach + source) % reach * channels;
        std::memcpy(gathered_ + (t * taps + tap) * channels, from, bytes);
      }
    for (Index t = max(0, count_ - reach); t < count_; ++t)
      std::memcpy(ring_ + (position_ + t) % reach * channels, x_ + t * channels, bytes);
    ring_ += reach * channels;
    apply(gathered_, taps * channels, hidden_, channels,
          [](Vec value, const float*, Index) DASS_INLINE { return relu(value); });
    apply(hidden_, channels, x_, channels, [](Vec value, const float* x, Index lanes) DASS_INLINE {
      return load(x, lanes) + value;
    });
  }

  // Returns the probabilities, which last until the next stage's first layer.
  float* project_out(Index channels, Index classes, bool sigmoid) {
    apply(x_, channels, hidden_, classes,
          [](Vec value, const float*, Index) DASS_INLINE { return value; });
    if (sigmoid) {
      for (Index i = 0; i < count_ * classes; ++i) hidden_[i] = 1 / (1 + expf(-hidden_[i]));
      return hidden_;
    }
    for (float* row = hidden_; row < hidden_ + count_ * classes; row += classes) {
      float largest = row[0], total = 0;
      for (Index k = 1; k < classes; ++k) largest = row[k] > largest ? row[k] : largest;
      for (Index k = 0; k < classes; ++k) total += row[k] = expf(row[k] - largest);
      for (Index k = 0; k < classes; ++k) row[k] /= total;
    }
    return hidden_;
  }

 private:
  // to = finish(from · weights + bias), with the next weights.
  template <class Finish>
  void apply(float* from, Index depth, float* to, Index columns, Finish finish) {
    const Index row = round_up(columns, 16);
    Lookahead nothing;
    multiply({{from, depth, 1}, Panels::row_major(weights_, row), count_, depth, columns}, nothing,
             [=, bias = weights_ + depth * row](Index t, Index column, Vec sum, Index lanes)
                 DASS_INLINE {
                   float* at = to + t * columns + column;
                   store(at, finish(sum + load(bias + column), at, lanes), lanes);
                 });
    weights_ += (depth + 1) * row;
  }

  float *x_, *hidden_, *gathered_, *weights_, *ring_;
  const Index position_, count_;
};

void advance(const CausalStream& call) {
  [[maybe_unused]] const FlushDenormals flush;
  const Buffers tiles(3, kTileFrames * call.widest);
  for (Index first = 0; first < call.frames; first += kTileFrames) {
    const Index count = min(kTileFrames, call.frames - first);
    TilePass pass(call, tiles, first, count);
    const Index* next = call.plan;
    const bool sigmoid = *next++;
    Index width = *next++;
    float* values = call.x + first * width;
    for (Index stages = *next++; stages > 0; --stages) {
      const Index channels = *next++, classes = *next++;
      pass.project_in(values, width, channels);
      for (Index layers = *next++; layers > 0; --layers, next += 2)
        pass.layer(channels, next[0], next[1]);
      values = pass.project_out(channels, classes, sigmoid);
      width = classes;
    }
    std::memcpy(call.y + first * width, values, count * width * sizeof(float));
  }
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const CausalStream& call) {
  DASS_ISA::advance(call);
}
