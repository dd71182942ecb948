// A stage's residual layers. Each computes
//
//   hidden = relu(dilated_conv(x) + b1)        y = (x + dropout(w2 · hidden + b2)) · mask
//
// in one pass over tiles of frames, with channels last from the first layer to the last.
// Backward reads each layer's x and hidden from `saved`, and recomputes the dropout mask.

#include "dropout.h"
#include "taps.h"
#include "weights.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kTileFrames = 96;

// Channels-last frames of a whole batch.
struct Frames {
  float* data;
  Index stride, frames;

  float* at(Index video, Index frame) const { return data + (video * frames + frame) * stride; }
  Matrix rows(const Tile& tile, Index offset = 0) const {
    return {at(tile.video, tile.first + offset), stride, 1};
  }
};

Product tap_product(const Frames& source, const Panels& weight, Index channels, const Taps& taps,
                    const Tile& run, Index first_tap, Index tap_count) {
  return {source.rows(run, taps.offset(first_tap)),
          weight.from_row(first_tap * channels),
          run.count,
          channels,
          channels,
          tap_count,
          taps.step * source.stride};
}

// What the two directions share.
class StackPass {
 protected:
  explicit StackPass(const Stack& stack)
      : stack_(stack),
        channels_(stack.channels),
        row_(padded_row(channels_)),
        all_frames_(stack.batch.videos * stack.batch.frames),
        dilated_{channels_, channels_, stack.taps[0].count},
        pointwise_{channels_, channels_, 1},
        parts_(stack.batch),
        tiles_(parts_.count(), kTileFrames * row_),
        channel_keys_(row_ * sizeof(std::uint32_t)) {}

  Frames dense(float* data) const { return {data, channels_, stack_.batch.frames}; }
  Frames saved_input(Index layer) const {
    return dense(stack_.saved + 2 * layer * all_frames_ * channels_);
  }
  Frames saved_hidden(Index layer) const {
    return dense(stack_.saved + (2 * layer + 1) * all_frames_ * channels_);
  }

  DropoutMask start_dropout(Index layer) const {
    const DropoutMask mask(stack_.dropout, layer);
    mask.channel_keys(0, channels_, channel_keys_.as<std::uint32_t>());
    return mask;
  }

  // The frames that the last tap reads are new to the cache; the other taps come to them later.
  void look_at_last_tap(Lookahead& lookahead, const Frames& source, const Taps& taps,
                        const Tile& tile) const {
    const Index offset = taps.offset(taps.count - 1);
    const Tile run = reaching_real_frames(tile, offset, stack_.batch.length(tile.video));
    lookahead.add(source.rows(run, offset), run.count, channels_);
  }
  // Most masks are one on most frames.
  void apply_mask(const Tile& tile, const Matrix& rows) const {
    if (!stack_.mask) return;
    const float* factors = stack_.mask + tile.video * stack_.batch.frames + tile.first;
    for (Index row = 0; row < tile.count; ++row) {
      if (factors[row] == 1) continue;
      for (Index column = 0; column < channels_; column += kLanes) {
        float* at = rows.at(row, column);
        store(at, load(at, channels_ - column) * factors[row], channels_ - column);
      }
    }
  }
  Tile next(const Tile& tile) const { return following(tile, stack_.batch.length(tile.video)); }

  const Stack& stack_;
  const Index channels_, row_, all_frames_;
  const WeightShape dilated_, pointwise_;
  const FrameParts parts_;
  const Buffers tiles_;
  const Block channel_keys_;
};

class Forward : StackPass {
 public:
  explicit Forward(const StackForward& call)
      : StackPass(call),
        call_(call),
        weights_(call.depth, dilated_.size() + pointwise_.size()),
        hidden_tiles_(call.saved ? 0 : parts_.count(), kTileFrames * row_),
        unsaved_inputs_(call.saved ? 0 : min(2, call.depth), all_frames_ * channels_) {}

  void run() const {
    parallel(call_.batch.threads, call_.depth, [&](Index layer) {
      pack(dilated_, call_.layers[layer].dilated, weights_[layer]);
      pack(pointwise_, call_.layers[layer].pointwise, weights_[layer] + dilated_.size());
    });
    parts_.for_each_tile(4 * kTileFrames, [&](Index, const Tile& tile) {
      copy(frames_of(call_.x, tile), input(0).rows(tile), tile.count, channels_);
    });
    for (Index layer = 0; layer < call_.depth; ++layer) {
      const DropoutMask mask = start_dropout(layer);
      parts_.for_each_tile(
          kTileFrames, [&](Index part, const Tile& tile) { run_tile(layer, mask, part, tile); });
    }
    zero_padding(call_.y, call_.batch, channels_);
  }

 private:
  Frames input(Index layer) const {
    return call_.saved ? saved_input(layer) : dense(unsaved_inputs_[layer % 2]);
  }

  void run_tile(Index layer, const DropoutMask& mask, Index part, const Tile& tile) const {
    const Matrix hidden =
        call_.saved ? saved_hidden(layer).rows(tile) : Matrix{hidden_tiles_[part], row_, 1};
    const Matrix y =
        layer + 1 < call_.depth ? input(layer + 1).rows(tile) : frames_of(call_.y, tile);
    Lookahead lookahead;
    lookahead.add(y, tile.count, channels_);
    look_at_last_tap(lookahead, input(layer), call_.taps[layer], next(tile));
    if (call_.saved)
      lookahead.add(saved_hidden(layer).rows(next(tile)), next(tile).count, channels_);

    convolve(layer, tile, hidden, lookahead);
    const Matrix rows = y.column_stride == 1 ? y : Matrix{tiles_[part], row_, 1};
    add_branch(layer, mask, tile, hidden, rows, lookahead);
    apply_mask(tile, rows);
    if (rows.data != y.data) copy(rows, y, tile.count, channels_);
  }

  void convolve(Index layer, const Tile& tile, const Matrix& hidden, Lookahead& lookahead) const {
    const PackedParameters packed(dilated_, weights_[layer]);
    const Taps& taps = call_.taps[layer];
    for_each_run(
        tile, taps, call_.batch.length(tile.video),
        [&](const Tile& run, Index first_tap, Index tap_count) {
          multiply(
              tap_product(input(layer), packed.weight, channels_, taps, run, first_tap, tap_count),
              lookahead,
              [to = hidden.at(run.first - tile.first, 0), stride = hidden.row_stride,
               bias = packed.bias](Index row, Index column, Vec sum, Index lanes) DASS_INLINE {
                store(to + row * stride + column, relu(sum + load(bias + column)), lanes);
              });
        });
  }

  void add_branch(Index layer, const DropoutMask& mask, const Tile& tile, const Matrix& hidden,
                  const Matrix& y, Lookahead& lookahead) const {
    const PackedParameters packed(pointwise_, weights_[layer] + dilated_.size());
    const Product product{hidden, packed.weight, tile.count, channels_, channels_};
    const auto with_dropout = [&](auto drop) {
      multiply(product, lookahead,
               [drop, x = input(layer).at(tile.video, tile.first), x_stride = channels_, y = y.data,
                y_stride = y.row_stride,
                bias = packed.bias](Index row, Index column, Vec sum, Index lanes) DASS_INLINE {
                 const Vec branch = drop(row, column, sum + load(bias + column));
                 store(y + row * y_stride + column,
                       load(x + row * x_stride + column, lanes) + branch, lanes);
               });
    };
    if (!mask.active())
      return with_dropout([](Index, Index, Vec value) DASS_INLINE { return value; });
    std::uint32_t frame_keys[kTileFrames];
    mask.frame_keys(tile.video, tile.first, tile.count, frame_keys);
    with_dropout([mask, frame_keys = +frame_keys, channel_keys = channel_keys_.as<std::uint32_t>()](
                     Index row, Index column, Vec value) DASS_INLINE {
      return mask.apply(value, load(channel_keys + column), frame_keys[row]);
    });
  }

  const StackForward& call_;
  const Buffers weights_, hidden_tiles_, unsaved_inputs_;
};

// A layer's input gradient needs the hidden gradient of frames in other tiles. So each sweep
// finishes the input gradient of the layer above, then starts its own layer on the same tile.
class Backward : StackPass {
 public:
  explicit Backward(const StackBackward& call)
      : StackPass(call),
        call_(call),
        weights_(call.depth, dilated_.mirrored_size() + pointwise_.mirrored_size()),
        grad_frames_(1 + min(2, call.depth), all_frames_ * row_),
        sums_(parts_.count(), dilated_.size() + pointwise_.size()) {}

  void run() const {
    const int threads = call_.batch.threads;
    parallel(threads, call_.depth, [&](Index layer) {
      pack_mirrored(dilated_, call_.layers[layer].dilated.weight, weights_[layer]);
      pack_mirrored(pointwise_, call_.layers[layer].pointwise.weight, pointwise_weight(layer));
    });
    for (Index layer = call_.depth - 1; layer >= 0; --layer) {
      const DropoutMask mask = start_dropout(layer);
      parallel(threads, parts_.count(),
               [&](Index part) { fill_zero(sums_[part], sums_.stride()); });
      parts_.for_each_tile(kTileFrames, [&](Index part, const Tile& tile) {
        Lookahead lookahead = look_ahead(layer, next(tile));
        if (layer + 1 < call_.depth)
          add_input_grad(layer + 1, tile, lookahead);
        else
          copy(frames_of(call_.grad_y, tile), grad().rows(tile), tile.count, channels_);
        apply_mask(tile, grad().rows(tile));
        through_pointwise(layer, mask, part, tile, lookahead);
        sum_dilated_grads(layer, part, tile, lookahead);
      });
      sum_parts(sums_, parts_.count(), threads);
      unpack(dilated_, sums_[0], call_.grads[layer].dilated);
      unpack(pointwise_, sums_[0] + dilated_.size(), call_.grads[layer].pointwise);
    }
    parts_.for_each_tile(kTileFrames, [&](Index, const Tile& tile) {
      Lookahead lookahead;
      lookahead.add(frames_of(call_.grad_x, tile), tile.count, channels_);
      look_at_last_tap(lookahead, hidden_grad(0), call_.taps[0].mirrored(), next(tile));
      add_input_grad(0, tile, lookahead);
      copy(grad().rows(tile), frames_of(call_.grad_x, tile), tile.count, channels_);
    });
    zero_padding(call_.grad_x, call_.batch, channels_);
  }

 private:
  Frames grad() const { return {grad_frames_[0], row_, call_.batch.frames}; }
  Frames hidden_grad(Index layer) const {
    return {grad_frames_[1 + layer % 2], row_, call_.batch.frames};
  }
  float* pointwise_weight(Index layer) const { return weights_[layer] + dilated_.mirrored_size(); }

  Lookahead look_ahead(Index layer, const Tile& tile) const {
    Lookahead lookahead;
    lookahead.add(saved_hidden(layer).rows(tile), tile.count, channels_);
    look_at_last_tap(lookahead, saved_input(layer), call_.taps[layer], tile);
    lookahead.add(grad().rows(tile), tile.count, channels_);
    if (layer + 1 < call_.depth)
      look_at_last_tap(lookahead, hidden_grad(layer + 1), call_.taps[layer + 1].mirrored(), tile);
    else
      lookahead.add(frames_of(call_.grad_y, tile), tile.count, channels_);
    return lookahead;
  }

  void add_input_grad(Index layer, const Tile& tile, Lookahead& lookahead) const {
    const Taps taps = call_.taps[layer].mirrored();
    const Panels weight = mirrored_panels(dilated_, weights_[layer]);
    for_each_run(tile, taps, call_.batch.length(tile.video),
                 [&](const Tile& run, Index first_tap, Index tap_count) {
                   accumulate(tap_product(hidden_grad(layer), weight, channels_, taps, run,
                                          first_tap, tap_count),
                              lookahead, Panels::row_major(grad().at(run.video, run.first), row_));
                 });
  }

  void through_pointwise(Index layer, const DropoutMask& mask, Index part, const Tile& tile,
                         Lookahead& lookahead) const {
    float* branch_grad = tiles_[part];
    std::uint32_t frame_keys[kTileFrames];
    mask.frame_keys(tile.video, tile.first, tile.count, frame_keys);
    drop_rows(mask, grad().at(tile.video, tile.first), row_, branch_grad, row_, tile.count,
              channels_, frame_keys, channel_keys_.as<std::uint32_t>());

    const Matrix hidden = saved_hidden(layer).rows(tile);
    multiply({{branch_grad, row_, 1},
              mirrored_panels(pointwise_, pointwise_weight(layer)),
              tile.count,
              channels_,
              channels_},
             lookahead,
             [hidden = hidden.data, stride = channels_, to_stride = row_,
              to = hidden_grad(layer).at(tile.video, tile.first)](Index row, Index column, Vec sum,
                                                                  Index lanes) DASS_INLINE {
               store(to + row * to_stride + column,
                     relu_grad(load(hidden + row * stride + column, lanes), sum));
             });

    const PackedParameters sums(pointwise_, sums_[part] + dilated_.size());
    accumulate({hidden.transposed(), Panels::row_major(branch_grad, row_), channels_, tile.count,
                channels_},
               lookahead, sums.weight);
    accumulate_rows(branch_grad, row_, tile.count, channels_, sums.bias);
  }

  void sum_dilated_grads(Index layer, Index part, const Tile& tile, Lookahead& lookahead) const {
    const PackedParameters sums(dilated_, sums_[part]);
    const Taps& taps = call_.taps[layer];
    const Frames grad = hidden_grad(layer);
    for (Index tap = 0; tap < taps.count; ++tap) {
      const Tile run = reaching_real_frames(tile, taps.offset(tap), call_.batch.length(tile.video));
      if (run.count == 0) continue;
      accumulate(
          {saved_input(layer).rows(run, taps.offset(tap)).transposed(),
           Panels::row_major(grad.at(run.video, run.first), row_), channels_, run.count, channels_},
          lookahead, sums.weight.from_row(tap * channels_));
    }
    accumulate_rows(grad.at(tile.video, tile.first), row_, tile.count, channels_, sums.bias);
  }

  const StackBackward& call_;
  const Buffers weights_, grad_frames_, sums_;
};

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const StackForward& call) {
  DASS_ISA::Forward(call).run();
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const StackBackward& call) {
  DASS_ISA::Backward(call).run();
}
