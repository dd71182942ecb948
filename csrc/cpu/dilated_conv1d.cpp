// A convolution over time, with optional dropout on the input of a projection:
//
//   y[:, t] = bias + Σ_tap weight[:, :, tap] · dropout(x)[:, t + offset(tap)]
//
// Most calls read channels-last frames in place. A projection's input may instead be wide, in
// another layout or under dropout. It is then copied through the cache in blocks of channels by
// frames, and dropout is applied during the copy. Backward reads x again and recomputes the mask.

#include "convolver.h"
#include "dropout.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kBlockFrames = 192, kBlockChannels = 64;

bool reads_blocks(const View& x, Index channels, const Conv& call) {
  return call.taps.count == 1 &&
         (call.input_dropout.rate > 0 || x.channel_stride != 1 || channels > 256);
}

// One block of a tensor after dropout.
class InputBlock {
 public:
  static constexpr Index kFrameRow = kBlockFrames + 16;  // an odd number of cache lines
  static constexpr Index kSize = kBlockChannels * kFrameRow;

  InputBlock(const View& view, const DropoutMask& mask, float* memory)
      : view_(view), mask_(mask), memory_(memory) {}

  // Calls visit(block, first_channel, channels, lookahead). A block has one row per frame.
  template <class Visit>
  void for_each(const Tile& tile, Index length, Index channels, Visit visit) const {
    std::uint32_t frame_keys[kBlockFrames];
    mask_.frame_keys(tile.video, tile.first, tile.count, frame_keys);
    for (Index channel = 0; channel < channels; channel += kBlockChannels) {
      const Index count = min(kBlockChannels, channels - channel);
      const Index next = channel + count < channels ? channel + count : 0;
      const Tile frames = next > 0 ? tile : following(tile, length);
      Lookahead lookahead;
      lookahead.add(frames_of(view_, frames, next), frames.count,
                    min(kBlockChannels, channels - next));
      visit(read(tile, channel, count, frame_keys), channel, count, lookahead);
    }
  }

 private:
  Matrix read(const Tile& tile, Index channel, Index channels,
              const std::uint32_t* frame_keys) const {
    std::uint32_t channel_keys[kBlockChannels];
    mask_.channel_keys(channel, channels, channel_keys);
    Matrix from = frames_of(view_, tile, channel);
    if (from.row_stride == 1) {
      drop_rows(mask_, from.transposed(), memory_, kFrameRow, channels, tile.count, channel_keys,
                frame_keys);
      return {memory_, 1, kFrameRow};
    }
    const Matrix block{memory_, kBlockChannels, 1};
    if (from.column_stride != 1) {
      copy(from, block, tile.count, channels);
      from = block;
    }
    drop_rows(mask_, from, memory_, kBlockChannels, tile.count, channels, frame_keys, channel_keys);
    return block;
  }

  View view_;
  DropoutMask mask_;
  float* memory_;
};

// A tensor as channels-last frames: itself if it is so, or else room for a copy.
class ChannelsLast {
 public:
  ChannelsLast(const View& view, const Batch& batch, Index channels)
      : memory_(view.channel_stride != 1, batch.videos * batch.frames * channels),
        frames(view.channel_stride == 1 ? Frames::of(view)
                                        : Frames{memory_[0], batch.frames * channels, channels}) {}

 private:
  const Buffers memory_;

 public:
  const Frames frames;
};

// Serves the forward pass and, with mirrored taps and weights, the input's gradient.
struct Convolution {
  const Batch& batch;
  const FrameParts& parts;
  PackedParameters packed;
  View from, to;

  // With `adds`, to what `to` holds.
  void over_frames(const Tiling& tiling, bool adds) const {
    const WeightShape& shape = packed.shape;
    const ChannelsLast source(from, batch, shape.in), target(to, batch, shape.out);
    const Convolver convolver(shape, parts.count());
    copy_frames(parts, from, source.frames.view(), shape.in);
    if (adds) copy_frames(parts, to, target.frames.view(), shape.out);
    share_slot_tiles(parts, tiling, [&](Index part, const SlotTile& tile) {
      if (adds)
        return convolver.add_to(part, tile, source.frames, packed.weight.data, target.frames,
                                target.frames);
      Lookahead lookahead;
      tile.look_at_next_sources(lookahead, source.frames, shape.in);
      tile.pairing.look_at(lookahead, target.frames, shape.out, tile.next());
      convolver.convolve(
          part, tile, source.frames, packed.weight.data, lookahead,
          [y = tile.rows_of(target.frames)](Index row, Index column, Vec value, Index lanes)
              DASS_INLINE { store(y[row] + column, value, lanes); });
    });
    copy_frames(parts, target.frames.view(), to, shape.out);
    zero_padding(to, batch, shape.out);
  }

  void over_blocks(const Dropout& from_dropout, const Dropout& to_dropout) const {
    const Index columns = packed.shape.out, row = padded_row(columns);
    const Buffers blocks(parts.count(), InputBlock::kSize), sums(parts.count(), kBlockFrames * row);
    const DropoutMask from_mask(from_dropout, 0), to_mask(to_dropout, 0);
    const Block channel_keys(row * sizeof(std::uint32_t));
    to_mask.channel_keys(0, columns, channel_keys.as<std::uint32_t>());

    parts.share_tiles(kBlockFrames, [&](Index part, const Tile& tile) {
      const Matrix sum{sums[part], row, 1};
      copy({packed.bias, 0, 1}, sum, tile.count, round_up(columns, kLanes));
      InputBlock(from, from_mask, blocks[part])
          .for_each(tile, batch.length(tile.video), packed.shape.in,
                    [&](const Matrix& block, Index first, Index channels, Lookahead& lookahead) {
                      accumulate(
                          {block, packed.weight.from_row(first), tile.count, channels, columns},
                          lookahead, Panels::row_major(sum.data, row));
                    });
      if (to_mask.active()) {
        std::uint32_t frame_keys[kBlockFrames];
        to_mask.frame_keys(tile.video, tile.first, tile.count, frame_keys);
        drop_rows(to_mask, sum, sum.data, row, tile.count, columns, frame_keys,
                  channel_keys.as<std::uint32_t>());
      }
      copy(sum, frames_of(to, tile), tile.count, columns);
    });
    zero_padding(to, batch, columns);
  }
};

// Frames are the output and the input's gradient.
enum class Result { frames, weight_grads };

Tiling tiling_of(const Conv& call, const Taps& taps, Result result) {
  // Three taps go as in the fused layers. With few channels, the transforms of others would cost
  // more than they save.
  if (call.taps.count == 1 || call.taps.count == 3 || taps.spread != 0 ||
      min(call.in_channels, call.out_channels) < 16)
    return taps;
  // Bundles of four would show a causal convolution the rounding of later frames.
  const bool two_sided = taps.first < 0 && taps.offset(taps.count - 1) > 0;
  const Index bundle = two_sided || result == Result::weight_grads ? 4 : 2;
  // The parts of a dual layer save less for each matrix that they pack.
  return {taps, bundle, (taps.count < call.taps.count ? 3 : 1) * kShortestBundled};
}

// One sweep over the frames, with all of a convolution's taps or some of them.
struct Sweep {
  Tiling tiling;
  WeightShape shape;
  FrameParts parts;
  bool adds;  // to an earlier sweep's frames
};

// A wide dual layer has two: its outer and its inner taps, which are each evenly spaced.
template <class Visit>
void for_each_sweep(const Conv& call, Result result, Visit visit) {
  const Taps& all = call.taps;
  const auto sweep = [&](const Taps& taps, Index tap_stride, bool adds) {
    const Tiling tiling = tiling_of(call, taps, result);
    const WeightShape shape{
        call.out_channels, call.in_channels, taps.count, tiling.bundles(call.batch.frames),
        tiling.bundle,     all.count,        tap_stride};
    visit(Sweep{tiling, shape, FrameParts(call.batch, max(2, tiling.bundle)), adds});
  };
  if (all.spread == 0 || all.count != 5 || min(call.in_channels, call.out_channels) < 128)
    return sweep(all, 1, false);
  sweep({2, all.offset(0), all.offset(4) - all.offset(0), 0}, 4, false);
  sweep({3, all.offset(1), all.step, 0}, 1, true);
}

void output(const ConvForward& call, const Sweep& sweep) {
  const WeightShape& shape = sweep.shape;
  const Parameters parameters{call.parameters.weight, sweep.adds ? nullptr : call.parameters.bias};
  const Buffers weights(1, shape.size());
  parallel(call.batch.threads, squares(shape),
           [&](Index square) { pack(shape, parameters, weights[0], square); });
  const Convolution convolution{call.batch, sweep.parts, {shape, weights[0]}, call.x, call.y};
  if (reads_blocks(call.x, shape.in, call))
    convolution.over_blocks(call.input_dropout, Dropout{});
  else
    convolution.over_frames(sweep.tiling, sweep.adds);
}

void input_grad(const ConvBackward& call, const Sweep& sweep, const Frames& grad_y) {
  const WeightShape& shape = sweep.shape;
  const Buffers weights(1, shape.mirrored().size());
  parallel(call.batch.threads, squares(shape),
           [&](Index square) { pack_mirrored(shape, call.parameters.weight, weights[0], square); });
  const Convolution convolution{
      call.batch, sweep.parts, {shape.mirrored(), weights[0]}, grad_y.view(), call.grad_x};
  if (reads_blocks(call.grad_x, shape.out, call))
    convolution.over_blocks(Dropout{}, call.input_dropout);
  else
    convolution.over_frames(sweep.tiling.mirrored(), sweep.adds);
}

void sum_over_frames(const ConvBackward& call, const Sweep& sweep, const Frames& grad_y,
                     const Buffers& sums) {
  const WeightShape& shape = sweep.shape;
  const Tiling& tiling = sweep.tiling;
  const FrameParts& parts = sweep.parts;
  const Index row = padded_row(shape.out);
  const ChannelsLast x(call.x, call.batch, shape.in);
  const Convolver convolver(shape, parts.count());
  const Buffers grads(parts.count(), tiling.slots() * row);
  copy_frames(parts, call.x, x.frames.view(), shape.in);
  for_each_slot_tile(parts, tiling, [&](Index part, const SlotTile& tile) {
    Lookahead lookahead;
    tile.look_at_next_sources(lookahead, x.frames, shape.in);
    tile.pairing.look_at(lookahead, grad_y, shape.out, tile.next());
    drop_rows(DropoutMask(Dropout{}, 0), tile.rows_of(grad_y), grads[part], row, tile.count,
              shape.out, nullptr, nullptr);
    convolver.add_weight_grads(part, tile, x.frames, grads[part], sums[part], lookahead);
  });
}

void sum_over_blocks(const ConvBackward& call, const Sweep& sweep, const Frames& grad_y,
                     const Buffers& sums) {
  const WeightShape& shape = sweep.shape;
  const FrameParts& parts = sweep.parts;
  const Index row = padded_row(shape.out);
  const Buffers blocks(parts.count(), InputBlock::kSize), grads(parts.count(), kBlockFrames * row);
  const DropoutMask mask(call.input_dropout, 0);
  parts.for_each_tile(kBlockFrames, [&](Index part, const Tile& tile) {
    const PackedParameters sum(shape, sums[part]);
    float* grad = grads[part];
    copy_padded(frames_of(grad_y.view(), tile), grad, row, tile.count, shape.out);
    accumulate_rows(grad, row, tile.count, shape.out, sum.bias);
    InputBlock(call.x, mask, blocks[part])
        .for_each(tile, call.batch.length(tile.video), shape.in,
                  [&](const Matrix& block, Index first, Index channels, Lookahead& lookahead) {
                    accumulate({block.transposed(), Panels::row_major(grad, row), channels,
                                tile.count, shape.out},
                               lookahead, sum.weight.from_row(first));
                  });
  });
}

void weight_grads(const ConvBackward& call, const Sweep& sweep, const Frames& grad_y) {
  const WeightShape& shape = sweep.shape;
  const Index parts = sweep.parts.count();
  const Buffers sums(parts, shape.size());
  clear(sums, parts, call.batch.threads);
  (reads_blocks(call.x, shape.in, call) ? sum_over_blocks : sum_over_frames)(call, sweep, grad_y,
                                                                             sums);
  parallel(call.batch.threads, squares(shape), [&](Index square) {
    take_grads(shape, sums[0], parts, sums.stride(), call.grads, square);
  });
}

void forward(const ConvForward& call) {
  for_each_sweep(call, Result::frames, [&](const Sweep& sweep) { output(call, sweep); });
}

void backward(const ConvBackward& call) {
  const ChannelsLast grad_y(call.grad_y, call.batch, call.out_channels);
  copy_frames(FrameParts(call.batch), call.grad_y, grad_y.frames.view(), call.out_channels);
  if (call.grad_x.data)
    for_each_sweep(call, Result::frames,
                   [&](const Sweep& sweep) { input_grad(call, sweep, grad_y.frames); });
  if (call.grads.weight)
    for_each_sweep(call, Result::weight_grads,
                   [&](const Sweep& sweep) { weight_grads(call, sweep, grad_y.frames); });
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const ConvForward& call) {
  DASS_ISA::forward(call);
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const ConvBackward& call) {
  DASS_ISA::backward(call);
}
