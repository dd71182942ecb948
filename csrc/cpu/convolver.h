// A convolution and its weights' gradient on one tile of channels-last frames. The tile is counted
// in slots, which pairs.h defines.
//
// A pair of frames reads x₀ to x₃, one step apart. With the four matrices of weights.h,
//
//   m₁ = (x₀ − x₂) · w₀             m₂ = (x₁ + x₂) · sum
//   m₃ = (x₂ − x₁) · alternating    m₄ = (x₃ − x₁) · w₂
//   y₀ = m₁ + m₂ + m₃               y₁ = m₂ − m₃ + m₄
//
// so neither frame reads anything outside its own taps. An unpaired frame takes one product per
// tap.
#pragma once

#include "weights.h"

namespace dass::DASS_ISA {

class Convolver {
 public:
  // `shape` is that of the convolution that is run, which may be a mirrored one.
  Convolver(const WeightShape& shape, Index parts)
      : shape_(shape),
        in_row_(padded_row(shape.in)),
        out_row_(padded_row(shape.out)),
        differences_(shape.paired ? 2 * parts : 0, kPairs * in_row_),
        halves_(shape.paired ? 2 * parts : 0, kPairs * out_row_),
        zeros_(1, in_row_) {
    fill_zero(zeros_[0], in_row_);
  }

  // Calls finish(row, column, value, lanes) as `multiply` does, with the tile's rows.
  template <class Finish>
  void convolve(Index part, const SlotTile& tile, const Frames& source, float* weights,
                Lookahead& lookahead, const Finish& finish) const {
    const PackedParameters packed(shape_, weights);
    const auto finish_rows = [&](const Product& product, Index first, Index step,
                                 const float* addend, Index stride) {
      multiply(product, lookahead, [=](Index row, Index column, Vec sum, Index lanes) DASS_INLINE {
        finish(first + row * step, column, sum + load(addend + row * stride + column), lanes);
      });
    };
    const auto tap_by_tap = [&](const Tile& frames, Index first_row) {
      for_each_run(frames, tile.taps, tile.length, [&](const Tile& run, Index tap, Index taps) {
        const Matrix x{source.at(run.video, run.first), source.stride, 1};
        finish_rows({x, packed.matrix(tap), run.count, shape_.in, shape_.out, tile.taps, tap, taps},
                    first_row + run.first - frames.first, 1, packed.bias, 0);
      });
    };
    tap_by_tap(tile.singles, 2 * tile.pairs);
    if (tile.pairs == 0) return;

    const auto product = [&](Index which) -> Product {
      return {differences(part, which), packed.matrix(kMatrices[which]), tile.pairs, shape_.in,
              shape_.out};
    };
    float *earlier = halves_[2 * part], *later = halves_[2 * part + 1];
    const Index stride = out_row_;
    combine<false>(part, tile, {0, tile.pairs}, source);
    multiply(product(1), lookahead,
             [=, bias = packed.bias](Index row, Index column, Vec sum, Index) DASS_INLINE {
               store(earlier + row * stride + column, sum + load(bias + column));
             });
    multiply(product(2), lookahead, [=](Index row, Index column, Vec sum, Index) DASS_INLINE {
      const Vec shared = load(earlier + row * stride + column);
      store(earlier + row * stride + column, shared + sum);
      store(later + row * stride + column, shared - sum);
    });
    if (combine<true>(part, tile, {0, tile.pairs}, source)) {
      finish_rows(product(0), 0, 2, earlier, stride);
      finish_rows(product(3), 1, 2, later, stride);
      return;
    }
    // The sums of a pair would turn an infinity into NaN.
    for (Index row = 0; row < 2 * tile.pairs; ++row)
      tap_by_tap({tile.video, tile.frames[row], 1}, row);
  }

  // to = addend + the convolution of source. The two may be the same.
  void add_to(Index part, const SlotTile& tile, const Frames& source, float* weights,
              const Frames& addend, const Frames& to) const {
    Lookahead lookahead;
    tile.pairing.look_at(lookahead, addend, shape_.out, tile);
    if (to.data != addend.data) tile.pairing.look_at(lookahead, to, shape_.out, tile);
    tile.look_at_next_sources(lookahead, source, shape_.in);
    convolve(part, tile, source, weights, lookahead,
             [from = tile.rows_of(addend), to = tile.rows_of(to)](
                 Index row, Index column, Vec value, Index lanes) DASS_INLINE {
               store(to[row] + column, load(from[row] + column, lanes) + value, lanes);
             });
  }

  // `grad` has the tile's rows, of padded_row(out) floats.
  void add_weight_grads(Index part, const SlotTile& tile, const Frames& source, float* grad,
                        float* sums, Lookahead& lookahead) const {
    const PackedParameters packed(shape_, sums);
    const Index stride = out_row_;
    accumulate_rows(grad, stride, tile.count, shape_.out, packed.bias);
    const auto tap_by_tap = [&](const Tile& frames, Index first_row, Index step) {
      for (Index tap = 0; tap < shape_.taps; ++tap) {
        const Tile run = reaching_real_frames(frames, tile.taps.offset(tap), tile.length);
        if (run.count == 0) continue;
        const Matrix x{source.at(run.video, run.first + tile.taps.offset(tap)), 1, source.stride};
        float* rows = grad + (first_row + (run.first - frames.first) * step) * stride;
        accumulate({x, Panels::row_major(rows, step * stride), shape_.in, run.count, shape_.out},
                   lookahead, packed.matrix(tap));
      }
    };
    tap_by_tap(tile.singles, 2 * tile.pairs, 1);

    // A tap that reads padding must get exactly zero, or Adam would blow its rounding up.
    const Range inner = tile.pairs_clear_of_padding();
    for (const Range edge : {Range{0, inner.begin}, Range{inner.end, tile.pairs}})
      for (Index row = 2 * edge.begin; edge.size() > 0 && row < 2 * edge.begin + 2; ++row)
        tap_by_tap({tile.video, tile.frames[row], edge.size()}, row, 2);
    if (inner.size() == 0) return;

    float *total = halves_[2 * part], *gap = halves_[2 * part + 1];
    float* first = grad + 2 * inner.begin * stride;
    for (Index pair = 0, columns = shape_.out; pair < inner.size(); ++pair)
      for (Index column = 0; column < columns; column += kLanes) {
        const float* at = first + 2 * pair * stride + column;
        const Vec earlier = load(at), later = load(at + stride);
        store(total + pair * stride + column, earlier + later);
        store(gap + pair * stride + column, earlier - later);
      }
    const Panels grads[] = {Panels::row_major(first, 2 * stride), Panels::row_major(total, stride),
                            Panels::row_major(gap, stride),
                            Panels::row_major(first + stride, 2 * stride)};
    const auto add = [&](Index which) {
      accumulate({differences(part, which).transposed(), grads[which], shape_.in, inner.size(),
                  shape_.out},
                 lookahead, packed.matrix(kMatrices[which]));
    };
    combine<false>(part, tile, inner, source);
    add(1), add(2);
    combine<true>(part, tile, inner, source);
    add(0), add(3);
  }

 private:
  static constexpr Index kPairs = kTileSlots / 2;
  static constexpr Index kMatrices[] = {0, WeightShape::kSum, WeightShape::kAlternating, 2};

  Matrix differences(Index part, Index which) const {
    return {differences_[2 * part + which / 2], in_row_, 1};
  }

  // The left factors of m₂ and m₃ or, in their place in the cache, of the outer m₁ and m₄.
  // Returns whether the outer ones are all finite.
  template <bool kOuter>
  __attribute__((noinline)) bool combine(Index part, const SlotTile& tile, const Range pairs,
                                         const Frames source) const {
    const Index channels = shape_.in, stride = in_row_, plane = differences_.stride();
    const Index first = tile.taps.first, step = tile.taps.step;
    const std::size_t length = tile.length;
    const float *video = source.at(tile.video, 0), *zeros = zeros_[0];
    float* to = differences_[2 * part];
    Vec zero_if_finite{};
    for (Index pair = pairs.begin; pair < pairs.end; ++pair, to += stride) {
      const float* x[4];
      DASS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const std::size_t frame = tile.frames[2 * pair] + first + i * step;
        x[i] = frame < length ? video + frame * source.stride : zeros;
      }
      Vec check{};
      const auto vector = [&](Index column, Index lanes) DASS_INLINE {
        const Vec x1 = load(x[1] + column, lanes), x2 = load(x[2] + column, lanes);
        const Vec a = kOuter ? load(x[0] + column, lanes) - x2 : x1 + x2;
        const Vec b = (kOuter ? load(x[3] + column, lanes) : x2) - x1;
        store(to + column, a);
        store(to + plane + column, b);
        if (kOuter) check += a + b;
      };
      Index column = 0;
      for (; column + kLanes <= channels; column += kLanes) vector(column, kLanes);
      if (column < channels) vector(column, channels - column);
      zero_if_finite += 0.f * check;
    }
    return sum_lanes(zero_if_finite) == 0;
  }

  const WeightShape shape_;
  const Index in_row_, out_row_;
  const Buffers differences_, halves_, zeros_;
};

}  // namespace dass::DASS_ISA
