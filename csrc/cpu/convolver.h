// A convolution and its weights' gradient on one tile of channels-last frames. The tile is counted
// in slots, which bundles.h defines.
//
// Bundles take the products of winograd.h, for one group of taps and one chunk of input channels
// at a time. A single frame takes one product per tap.
#pragma once

#include "bundles.h"
#include "weights.h"

namespace dass::DASS_ISA {

class Convolver {
 public:
  // `shape` is that of the convolution that is run, which may be a mirrored one.
  Convolver(const WeightShape& shape, Index parts)
      : shape_(shape),
        products_(shape.bundled ? shape.group(0).products : 0),
        chunk_(round_up(ceil_div(shape.in, max(1, ceil_div(shape.in, kMostChunk))), kLanes)),
        in_row_(padded_row(chunk_)),
        out_row_(padded_row(shape.out)),
        streams_(shape.taps * shape.in * shape.out > kCachedWeights),
        // A line more, or the planes' rows would share their cache sets.
        inputs_(products_ * parts, kTileBundles * in_row_ + 16),
        outputs_(products_ * parts, kTileBundles * out_row_ + 16),
        zeros_(1, in_row_) {
    fill_zero(zeros_[0], in_row_);
  }

  // Calls finish(row, column, value, lanes) as `multiply` does, with the tile's rows.
  template <class Finish>
  void convolve(Index part, const SlotTile& tile, const Frames& source, float* weights,
                Lookahead& lookahead, const Finish& finish) const {
    const PackedParameters packed(shape_, weights);
    Index row = tile.bundle * tile.bundles;
    const auto tap_by_tap = [&](const Tile& frames) {
      for_each_run(frames, tile.taps, tile.length, [&](const Tile& run, Index tap, Index taps) {
        const Matrix x{source.at(run.video, run.first), source.stride, 1};
        multiply(
            {x, packed.matrix(tap), run.count, shape_.in, shape_.out, tile.taps, tap, taps},
            lookahead,
            [finish, first = row, bias = packed.bias](Index row, Index column, Vec sum, Index lanes)
                DASS_INLINE { finish(first + row, column, sum + load(bias + column), lanes); });
        row += run.count;
      });
    };
    tile.pairing.for_each_single_run(tile, tap_by_tap);
    if (tile.bundles == 0) return;

    sum_products(part, tile, source, packed, lookahead);
    Index spoilt[kMostSlots], count = 0;
    with_winograd(shape_.bundle, shape_.group(0).taps, [&](auto winograd) {
      count = finish_bundles<decltype(winograd)>(part, tile.bundles, packed.bias, finish, spoilt);
    });
    for (Index i = 0; i < count; ++i)
      row = spoilt[i], tap_by_tap({tile.video, tile.frames[row], 1});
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
    const Index bundle = tile.bundle, stride = out_row_;
    accumulate_rows(grad, stride, tile.count, shape_.out, packed.bias);
    // Every `row_step`-th row, in runs of frames that lie `frame_step` apart.
    const auto tap_by_tap = [&](const Range rows, Index row_step, Index frame_step) {
      for (Index row = rows.begin, count; row < rows.end; row += count * row_step) {
        const Index frame = tile.frames[row];
        for (count = 1; row + count * row_step < rows.end; ++count)
          if (tile.frames[row + count * row_step] != frame + count * frame_step) break;
        for (Index tap = 0; tap < shape_.taps; ++tap) {
          const Index read = frame + tile.taps.offset(tap);
          const Range real{ceil_div(max(0, -read), frame_step),
                           min(count, ceil_div(max(0, tile.length - read), frame_step))};
          if (real.size() <= 0) continue;
          const Matrix x{source.at(tile.video, read + real.begin * frame_step), 1,
                         frame_step * source.stride};
          float* first = grad + (row + real.begin * row_step) * stride;
          accumulate(
              {x, Panels::row_major(first, row_step * stride), shape_.in, real.size(), shape_.out},
              lookahead, packed.matrix(tap));
        }
      }
    };
    tap_by_tap({bundle * tile.bundles, tile.count}, 1, 1);

    // A tap that reads padding must get exactly zero, or Adam would blow its rounding up.
    const Range inner = tile.bundles_clear_of_padding();
    for (const Range edge :
         {Range{0, bundle * inner.begin}, Range{bundle * inner.end, bundle * tile.bundles}}) {
      if (tile.taps.step + 1 < bundle)  // whichever way gives the longer runs
        tap_by_tap(edge, 1, tile.taps.step);
      else
        for (Index i = 0; i < bundle; ++i) tap_by_tap({edge.begin + i, edge.end}, bundle, 1);
    }
    if (inner.size() == 0) return;

    float* first = grad + bundle * inner.begin * stride;
    with_winograd(bundle, shape_.group(0).taps, [&](auto winograd) {
      transform_grads<decltype(winograd)>(part, first, inner.size());
    });
    for_each_product(
        part, tile, inner, source, packed, [&](Index p, const Matrix& x, const Chunk& chunk) {
          const Panels grads =
              p >= kFirstPoint
                  ? Panels::row_major(outputs(part, p), stride)
                  : Panels::row_major(first + p * (bundle - 1) * stride, bundle * stride);
          by_panels({x.transposed(), grads, chunk.depth, inner.size(), shape_.out}, chunk,
                    lookahead, Accumulate{chunk.weights});
        });
  }

 private:
  static constexpr Index kMostChunk = 256, kCachedWeights = 1 << 20;

  // Some rows of one packed matrix, and the start of those that are used next.
  struct Chunk {
    Panels weights;
    Index depth;
    const float* next;
    bool is_first;
  };

  float* inputs(Index part, Index product) const { return inputs_[part * products_ + product]; }
  float* outputs(Index part, Index product) const { return outputs_[part * products_ + product]; }

  // Calls visit(product, transformed inputs, chunk).
  template <class Visit>
  void for_each_product(Index part, const SlotTile& tile, const Range bundles, const Frames& source,
                        const PackedParameters& packed, Visit visit) const {
    for (Index index = 0; index < shape_.groups(); ++index) {
      const WeightShape::Group group = shape_.group(index);
      for (Index in = 0; in < shape_.in; in += chunk_) {
        const Range channels{in, min(in + chunk_, shape_.in)};
        with_winograd(shape_.bundle, group.taps, [&](auto winograd) {
          transform_inputs<decltype(winograd)>(part, tile, bundles, source, group.first_tap,
                                               channels);
        });
        for (Index p = 0; p < group.products; ++p) {
          const float* next = p + 1 < group.products ? packed.at(group.matrix(p + 1), in, 0)
                              : channels.end < shape_.in
                                  ? packed.at(group.first_tap, channels.end, 0)
                                  : packed.at((group.first_tap + group.taps) % shape_.taps, 0, 0);
          visit(p, Matrix{inputs(part, p), in_row_, 1},
                Chunk{packed.matrix(group.matrix(p)).from_row(in), channels.size(), next,
                      index == 0 && in == 0});
        }
      }
    }
  }

  // As `multiply`. Weights that do not stay in the cache are fetched a panel ahead.
  template <class Finish>
  void by_panels(Product product, const Chunk& chunk, Lookahead& lookahead,
                 const Finish& finish) const {
    // The transforms of more products would magnify the rounding many times.
    product.may_round = products_ <= 4;
    for (Index panel = 0; panel * kPanel < product.columns; ++panel) {
      const Index next = (panel + 1) * kPanel;
      if (streams_)
        lookahead.hurry(next < product.columns ? chunk.weights.at(0, next) : chunk.next,
                        chunk.depth * chunk.weights.row_stride);
      multiply_panel<kPanelVectors>(product, panel, lookahead, finish);
    }
  }

  void sum_products(Index part, const SlotTile& tile, const Frames& source,
                    const PackedParameters& packed, Lookahead& lookahead) const {
    for_each_product(
        part, tile, {0, tile.bundles}, source, packed,
        [&](Index p, const Matrix& x, const Chunk& chunk) {
          const Product product{x, chunk.weights, tile.bundles, chunk.depth, shape_.out};
          if (!chunk.is_first)
            return by_panels(product, chunk, lookahead,
                             Accumulate{Panels::row_major(outputs(part, p), out_row_)});
          by_panels(
              product, chunk, lookahead,
              [to = outputs(part, p), stride = out_row_](Index row, Index column, Vec sum, Index)
                  DASS_INLINE { store(to + row * stride + column, sum); });
        });
  }

  template <class W>
  __attribute__((noinline)) void transform_inputs(Index part, const SlotTile& tile,
                                                  const Range bundles, const Frames source,
                                                  Index tap, const Range channels) const {
    const Index stride = in_row_, plane = inputs_.stride(), columns = channels.size();
    const Index first = tile.taps.offset(tap), step = tile.taps.step;
    const std::size_t length = tile.length;
    const float *video = source.at(tile.video, 0) + channels.begin, *zeros = zeros_[0];
    float* to = inputs(part, 0);
    for (Index bundle = bundles.begin; bundle < bundles.end; ++bundle, to += stride) {
      const float* rows[W::kProducts];
      DASS_UNROLL
      for (int i = 0; i < W::kProducts; ++i) {
        const std::size_t frame = tile.frames[W::kFrames * bundle] + first + i * step;
        rows[i] = frame < length ? video + frame * source.stride : zeros;
      }
      const auto vector = [&](Index column, Index lanes) DASS_INLINE {
        Vec x[W::kProducts];
        DASS_UNROLL
        for (int i = 0; i < W::kProducts; ++i) x[i] = load(rows[i] + column, lanes);
        DASS_UNROLL
        for (int p = 0; p < W::kProducts; ++p) store(to + p * plane + column, W::input(p, x));
      };
      Index column = 0;
      for (; column + kLanes <= columns; column += kLanes) vector(column, kLanes);
      if (column < columns) vector(column, columns - column);
    }
  }

  // The transforms turn an infinity into NaN, and may carry it to other frames. It then fills the
  // frame's row, so those rows are left out here, and listed in `spoilt`. Returns their number.
  template <class W, class Finish>
  __attribute__((noinline)) Index finish_bundles(Index part, Index bundles, const float* bias,
                                                 const Finish finish, Index* spoilt) const {
    const Index stride = out_row_, plane = outputs_.stride(), columns = shape_.out;
    const float* from = outputs(part, 0);
    Index count = 0;
    for (Index row = 0; row < W::kFrames * bundles; row += W::kFrames, from += stride) {
      bool finite[W::kFrames] = {};
      for (Index column = 0; column < columns; column += kLanes) {
        Vec products[W::kProducts];
        DASS_UNROLL
        for (int p = 0; p < W::kProducts; ++p) products[p] = load(from + p * plane + column);
        products[kFirstPoint] += load(bias + column);  // every frame takes this product once
        DASS_UNROLL
        for (int i = 0; i < W::kFrames; ++i) {
          const Vec y = W::output(i, products);
          if (column == 0 && !(finite[i] = __builtin_isfinite(y[0]))) spoilt[count++] = row + i;
          if (__builtin_expect(finite[i], 1)) finish(row + i, column, y, columns - column);
        }
      }
    }
    return count;
  }

  // The first two products' gradients are those of a bundle's first and last frames.
  template <class W>
  __attribute__((noinline)) void transform_grads(Index part, const float* from,
                                                 Index bundles) const {
    const Index stride = out_row_, plane = outputs_.stride(), columns = shape_.out;
    float* to = outputs(part, 0);
    for (; bundles > 0; --bundles, from += W::kFrames * stride, to += stride)
      for (Index column = 0; column < columns; column += kLanes) {
        Vec grads[W::kFrames];
        DASS_UNROLL
        for (int i = 0; i < W::kFrames; ++i) grads[i] = load(from + i * stride + column);
        DASS_UNROLL
        for (int p = kFirstPoint; p < W::kProducts; ++p)
          store(to + p * plane + column, W::product_grad(p, grads));
      }
  }

  const WeightShape shape_;
  const Index products_, chunk_, in_row_, out_row_;
  const bool streams_;
  const Buffers inputs_, outputs_, zeros_;
};

}  // namespace dass::DASS_ISA
