// A convolution over time, with optional dropout on its input:
//
//   y[:, t] = bias + Σ_tap weight[:, :, tap] · dropout(x)[:, t + offset(tap)]
//
// With one tap it is the input projection. The input passes through the cache in blocks of
// channels by frames, in its own layout, and takes its dropout on the way. Backward reads x
// again and recomputes the mask.

#include "dropout.h"
#include "taps.h"
#include "weights.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kTileFrames = 192;
constexpr Index kBlockChannels = 64;

// One block of a tensor after dropout.
class InputBlock {
 public:
  static constexpr Index kFrameRow = kTileFrames + 16;  // an odd number of cache lines
  static constexpr Index kSize = kBlockChannels * kFrameRow;

  InputBlock(const View& view, const DropoutMask& mask, float* memory)
      : view_(view), mask_(mask), memory_(memory) {}

  // The result has one row per frame.
  Matrix read(const Tile& frames, Index channel, Index channels) const {
    std::uint32_t frame_keys[kTileFrames], channel_keys[kBlockChannels];
    if (mask_.active()) {
      mask_.frame_keys(frames.video, frames.first, frames.count, frame_keys);
      mask_.channel_keys(channel, channels, channel_keys);
    }
    Matrix from = frames_of(view_, frames, channel);
    if (from.row_stride == 1) {
      drop_rows(mask_, from.data, from.column_stride, memory_, kFrameRow, channels, frames.count,
                channel_keys, frame_keys);
      return {memory_, 1, kFrameRow};
    }
    const Matrix block{memory_, kBlockChannels, 1};
    if (from.column_stride != 1) {
      copy(from, block, frames.count, channels);
      from = block;
    }
    drop_rows(mask_, from.data, from.row_stride, memory_, kBlockChannels, frames.count, channels,
              frame_keys, channel_keys);
    return block;
  }

  // Calls visit(block, run, weight_row, channels, lookahead) for each block that `tile` reads.
  template <class Visit>
  void for_each(const Tile& tile, const Taps& taps, Index length, Index channels,
                Visit visit) const {
    for (Index tap = 0; tap < taps.count; ++tap) {
      const Tile run = reaching_real_frames(tile, taps.offset(tap), length);
      if (run.count == 0) continue;
      const Tile source{run.video, run.first + taps.offset(tap), run.count};
      for (Index channel = 0; channel < channels; channel += kBlockChannels) {
        const Index count = min(kBlockChannels, channels - channel);
        Lookahead lookahead;
        const Index next = channel + count < channels ? channel + count : 0;
        const Tile frames = next > 0 ? source : following(source, length);
        lookahead.add(frames_of(view_, frames, next), frames.count,
                      min(kBlockChannels, channels - next));
        visit(read(source, channel, count), run, tap * channels + channel, count, lookahead);
      }
    }
  }

 private:
  View view_;
  DropoutMask mask_;
  float* memory_;
};

// Serves the forward pass and, with mirrored taps and weights, the input's gradient.
struct Convolution {
  View from, to;
  Index from_channels, to_channels;
  Taps taps;
  Panels weight;
  const float* bias;  // may be null
  Dropout from_dropout, to_dropout;

  void run(const Batch& batch) const {
    const FrameParts parts(batch);
    const Index row = padded_row(to_channels);
    const Buffers blocks(parts.count(), InputBlock::kSize), sums(parts.count(), kTileFrames * row);
    const DropoutMask from_mask(from_dropout, 0), to_mask(to_dropout, 0);
    const Block channel_keys(row * sizeof(std::uint32_t));
    to_mask.channel_keys(0, to_channels, channel_keys.as<std::uint32_t>());

    parts.for_each_tile(kTileFrames, [&](Index part, const Tile& tile) {
      float* sum = sums[part];
      for (Index frame = 0; frame < tile.count; ++frame)
        for (Index column = 0; column < to_channels; column += kLanes)
          store(sum + frame * row + column, bias ? load(bias + column) : Vec{});
      InputBlock(from, from_mask, blocks[part])
          .for_each(tile, taps, batch.length(tile.video), from_channels,
                    [&](const Matrix& block, const Tile& run, Index weight_row, Index channels,
                        Lookahead& lookahead) {
                      accumulate(
                          {block, weight.from_row(weight_row), run.count, channels, to_channels},
                          lookahead, Panels::row_major(sum + (run.first - tile.first) * row, row));
                    });
      if (to_mask.active()) {
        std::uint32_t frame_keys[kTileFrames];
        to_mask.frame_keys(tile.video, tile.first, tile.count, frame_keys);
        drop_rows(to_mask, sum, row, sum, row, tile.count, to_channels, frame_keys,
                  channel_keys.as<std::uint32_t>());
      }
      copy({sum, row, 1}, frames_of(to, tile), tile.count, to_channels);
    });
    zero_padding(to, batch, to_channels);
  }
};

WeightShape shape_of(const Conv& call) {
  return {call.out_channels, call.in_channels, call.taps.count};
}

void forward(const ConvForward& call) {
  const WeightShape shape = shape_of(call);
  const Buffers memory(1, shape.size());
  pack(shape, call.parameters, memory[0]);
  const PackedParameters packed(shape, memory[0]);
  Convolution{call.x,        call.y,      shape.in,           shape.out, call.taps,
              packed.weight, packed.bias, call.input_dropout, Dropout{}}
      .run(call.batch);
}

void input_grad(const ConvBackward& call) {
  const WeightShape shape = shape_of(call);
  const Buffers memory(1, shape.mirrored_size());
  pack_mirrored(shape, call.parameters.weight, memory[0]);
  Convolution{call.grad_y,
              call.grad_x,
              shape.out,
              shape.in,
              call.taps.mirrored(),
              mirrored_panels(shape, memory[0]),
              nullptr,
              Dropout{},
              call.input_dropout}
      .run(call.batch);
}

void parameter_grads(const ConvBackward& call) {
  const WeightShape shape = shape_of(call);
  const FrameParts parts(call.batch);
  const Index row = padded_row(shape.out);
  const Buffers blocks(parts.count(), InputBlock::kSize), grads(parts.count(), kTileFrames * row);
  const Buffers sums(parts.count(), shape.size());
  const DropoutMask mask(call.input_dropout, 0);

  parallel(call.batch.threads, parts.count(),
           [&](Index part) { fill_zero(sums[part], sums.stride()); });
  parts.for_each_tile(kTileFrames, [&](Index part, const Tile& tile) {
    const PackedParameters sum(shape, sums[part]);
    float* grad = grads[part];
    copy_padded(frames_of(call.grad_y, tile), grad, row, tile.count, shape.out);
    accumulate_rows(grad, row, tile.count, shape.out, sum.bias);
    InputBlock(call.x, mask, blocks[part])
        .for_each(tile, call.taps, call.batch.length(tile.video), shape.in,
                  [&](const Matrix& block, const Tile& run, Index weight_row, Index channels,
                      Lookahead& lookahead) {
                    accumulate({block.transposed(),
                                Panels::row_major(grad + (run.first - tile.first) * row, row),
                                channels, run.count, shape.out},
                               lookahead, sum.weight.from_row(weight_row));
                  });
  });
  sum_parts(sums, parts.count(), call.batch.threads);
  unpack(shape, sums[0], call.grads);
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const ConvForward& call) {
  DASS_ISA::forward(call);
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const ConvBackward& call) {
  if (call.grad_x.data) DASS_ISA::input_grad(call);
  if (call.grads.weight) DASS_ISA::parameter_grads(call);
}
