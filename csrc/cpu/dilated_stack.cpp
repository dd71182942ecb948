// A stage's residual layers. Each computes
//
//   hidden = act(dilated_conv(x) + b1)         y = (x + dropout(w2 · hidden + b2)) · mask
//
// in one pass over tiles of slots (see bundles.h), with channels last from the first layer to the
// last. `saved` holds each layer's x in frame order and its hidden in slot order. Backward reads
// those, and recomputes the dropout mask. For an activation other than ReLU, its input is saved in
// the place of hidden.

#include "activation.h"
#include "convolver.h"
#include "dropout.h"

namespace dass::DASS_ISA {
namespace {

// What the two directions share.
class StackPass {
 protected:
  explicit StackPass(const Stack& stack)
      : stack_(stack),
        batch_(stack.batch),
        channels_(stack.channels),
        row_(padded_row(channels_)),
        plane_(batch_.videos * batch_.frames * channels_),
        dilated_{channels_, channels_, stack.taps[0].count,
                 takes_pairs(stack.taps[0], batch_.frames)},
        pointwise_{channels_, channels_, 1},
        parts_(batch_),
        convolver_(dilated_, parts_.count()),
        weights_(min(2, batch_.threads), dilated_.size() + pointwise_.size()),
        tiles_(2 * parts_.count(), kTileSlots * row_),
        activated_(is_relu() ? 0 : parts_.count(), kTileSlots * row_),
        channel_keys_(row_ * sizeof(std::uint32_t)) {}

  bool is_relu() const { return stack_.activation.kind == Activation::relu; }

  // A tile's hidden values from what is saved of them. `derivatives` may be null.
  Matrix hidden_of(Index part, const Matrix saved, Index rows, float* derivatives) const {
    if (is_relu()) return saved;
    const Matrix hidden{activated_[part], row_, 1};
    const Activation activation = stack_.activation;
    const auto sweep = [=, channels = channels_](auto finish) {
      for (Index row = 0; row < rows; ++row)
        for (Index column = 0; column < channels; column += kLanes) {
          const Activated own = activate(activation, load(saved[row] + column, channels - column));
          store(hidden[row] + column, own.value);
          finish(row * hidden.row_stride + column, own.derivative);
        }
    };
    if (derivatives)
      sweep([=](Index at, Vec derivative) DASS_INLINE { store(derivatives + at, derivative); });
    else
      sweep([](Index, Vec) DASS_INLINE {});
    return hidden;
  }

  Frames dense(float* data) const { return {data, batch_.frames * channels_, channels_}; }
  Frames saved_input(Index layer) const { return dense(stack_.saved + 2 * layer * plane_); }
  Matrix saved_hidden(Index layer, const Tile& slots) const {
    return frames_of(dense(stack_.saved + (2 * layer + 1) * plane_).view(), slots);
  }
  // One layer's at a time, which then stay in the cache. One thread may pack the next layer's
  // while another still reads these.
  float* weights(Index layer) const { return weights_[layer % min(2, batch_.threads)]; }
  float* pointwise_weights(Index layer) const { return weights(layer) + dilated_.size(); }

  // Calls visit(range) for each thread's squares, of which a layer's two weights have as many.
  template <class Visit>
  void share_squares(Visit visit) const {
    const Index count = squares(dilated_), team = min(count, batch_.threads);
    parallel(batch_.threads, team, [&](Index part) { visit(share_of(count, part, team)); });
  }

  DropoutMask start_dropout(Index layer) const {
    const DropoutMask mask(stack_.dropout, layer);
    mask.channel_keys(0, channels_, channel_keys_.as<std::uint32_t>());
    return mask;
  }

  // On a short video, waiting for each layer's weights would be a tenth of the time.
  void look_at_weights(Lookahead& lookahead, const SlotTile& tile, const Layer* layers,
                       Index layer) const {
    const Index left = tile.length - tile.first - tile.count;
    if (layer < 0 || layer >= stack_.depth || left == 0 || left > kTileSlots) return;
    lookahead.add({layers[layer].dilated.weight, 0, 1}, 1, dilated_.taps * channels_ * channels_);
    lookahead.add({layers[layer].pointwise.weight, 0, 1}, 1, channels_ * channels_);
  }

  // Most masks are one on most frames.
  void apply_mask(const SlotTile& tile, const Frames& frames) const {
    if (!stack_.mask) return;
    for (Index row = 0; row < tile.count; ++row) {
      const float factor = stack_.mask[tile.video * batch_.frames + tile.frames[row]];
      if (factor == 1) continue;
      for (Index column = 0; column < channels_; column += kLanes) {
        float* at = frames.at(tile.video, tile.frames[row]) + column;
        store(at, load(at, channels_ - column) * factor, channels_ - column);
      }
    }
  }

  const Stack& stack_;
  const Batch& batch_;
  const Index channels_, row_, plane_;
  const WeightShape dilated_, pointwise_;
  const FrameParts parts_;
  const Convolver convolver_;
  const Buffers weights_, tiles_, activated_;
  const Block channel_keys_;
};

class Forward : StackPass {
 public:
  explicit Forward(const StackForward& call)
      : StackPass(call), call_(call), spare_(spare_planes(call), plane_) {}

  void run() const {
    copy_frames(parts_, call_.x, input(0).view(), channels_);
    share_squares([&](Range own) { pack_layer(0, own); });
    for (Index layer = 0; layer < call_.depth; ++layer) {
      const DropoutMask mask = start_dropout(layer);
      share_slot_tiles(
          parts_, call_.taps[layer],
          [&](Index part, const SlotTile& tile) { run_tile(layer, mask, part, tile); },
          layer + 1 < call_.depth ? squares(dilated_) : 0,
          [&](Range own) { pack_layer(layer + 1, own); });
    }
    copy_frames(parts_, input(call_.depth).view(), call_.y, channels_);
    zero_padding(call_.y, batch_, channels_);
  }

 private:
  static Index spare_planes(const StackForward& call) {
    return call.saved ? call.y.channel_stride != 1 : 2;
  }

  void pack_layer(Index layer, Range own) const {
    own.for_each(
        [&](Index square) { pack(dilated_, call_.layers[layer].dilated, weights(layer), square); });
    own.for_each([&](Index square) {
      pack(pointwise_, call_.layers[layer].pointwise, pointwise_weights(layer), square);
    });
  }

  // That of layer `depth` is the result.
  Frames input(Index layer) const {
    if (layer == call_.depth && call_.y.channel_stride == 1) return Frames::of(call_.y);
    if (call_.saved) return layer < call_.depth ? saved_input(layer) : dense(spare_[0]);
    if (layer == 0 && call_.x.channel_stride == 1) return Frames::of(call_.x);
    return dense(spare_[layer % 2]);
  }

  void run_tile(Index layer, const DropoutMask& mask, Index part, const SlotTile& tile) const {
    const Matrix hidden =
        call_.saved ? saved_hidden(layer, tile) : Matrix{tiles_[2 * part], row_, 1};
    const Frames x = input(layer), y = input(layer + 1);
    Lookahead lookahead;
    tile.pairing.look_at(lookahead, y, channels_, tile);
    tile.look_at_next_sources(lookahead, x, channels_);
    if (call_.saved) lookahead.add(saved_hidden(layer, tile.next()), tile.next().count, channels_);
    look_at_weights(lookahead, tile, call_.layers, layer + 1);

    convolver_.convolve(
        part, tile, x, weights(layer), lookahead,
        [to = hidden.data, stride = hidden.row_stride, finish = ReluOrNothing(call_.activation)](
            Index row, Index column, Vec value, Index lanes)
            DASS_INLINE { store(to + row * stride + column, finish(value), lanes); });
    add_branch(layer, mask, tile, hidden_of(part, hidden, tile.count, nullptr), lookahead);
    apply_mask(tile, y);
  }

  void add_branch(Index layer, const DropoutMask& mask, const SlotTile& tile, const Matrix& hidden,
                  Lookahead& lookahead) const {
    const PackedParameters packed(pointwise_, pointwise_weights(layer));
    const auto with_dropout = [&](auto drop) {
      multiply({hidden, packed.weight, tile.count, channels_, channels_}, lookahead,
               [drop, x = tile.rows_of(input(layer)), y = tile.rows_of(input(layer + 1)),
                bias = packed.bias](Index row, Index column, Vec sum, Index lanes) DASS_INLINE {
                 const Vec branch = drop(row, column, sum + load(bias + column));
                 store(y[row] + column, load(x[row] + column, lanes) + branch, lanes);
               });
    };
    if (!mask.active())
      return with_dropout([](Index, Index, Vec value) DASS_INLINE { return value; });
    std::uint32_t frame_keys[kTileSlots];
    mask.frame_keys(tile.video, tile.frames, tile.count, frame_keys);
    with_dropout([mask, frame_keys = +frame_keys, channel_keys = channel_keys_.as<std::uint32_t>()](
                     Index row, Index column, Vec value) DASS_INLINE {
      return mask.apply(value, load(channel_keys + column), frame_keys[row]);
    });
  }

  const StackForward& call_;
  const Buffers spare_;
};

// A layer's input gradient needs the hidden gradient of frames in other tiles, so it has a sweep
// of its own.
class Backward : StackPass {
 public:
  explicit Backward(const StackBackward& call)
      : StackPass(call),
        call_(call),
        planes_(1 + (call.grad_x.channel_stride != 1), plane_),
        sums_(parts_.count(), dilated_.size() + pointwise_.size()) {}

  void run() const {
    clear(sums_, parts_.count(), batch_.threads);
    const Frames grad =
        call_.grad_x.channel_stride == 1 ? Frames::of(call_.grad_x) : dense(planes_[1]);
    const bool readable = call_.grad_y.channel_stride == 1 && !call_.mask;
    Frames upstream = readable ? Frames::of(call_.grad_y) : grad;
    copy_frames(parts_, call_.grad_y, upstream.view(), channels_);

    share_squares([&](Range own) { pack_layer(call_.depth - 1, own); });
    for (Index layer = call_.depth - 1; layer >= 0; --layer, upstream = grad) {
      const DropoutMask mask = start_dropout(layer);
      for_each_slot_tile(parts_, call_.taps[layer], [&](Index part, const SlotTile& tile) {
        through_layer(layer, mask, part, tile, upstream);
      });
      share_slot_tiles(
          parts_, call_.taps[layer].mirrored(),
          [&](Index part, const SlotTile& tile) {
            convolver_.add_to(part, tile, hidden_grad(), weights(layer), upstream, grad);
          },
          squares(dilated_),
          [&](Range own) {
            take_layer_grads(layer, own);
            if (layer > 0) pack_layer(layer - 1, own);
          });
    }
    copy_frames(parts_, grad.view(), call_.grad_x, channels_);
    zero_padding(call_.grad_x, batch_, channels_);
  }

 private:
  Frames hidden_grad() const { return dense(planes_[0]); }

  void pack_layer(Index layer, Range own) const {
    own.for_each([&](Index square) {
      pack_mirrored(dilated_, call_.layers[layer].dilated.weight, weights(layer), square);
    });
    own.for_each([&](Index square) {
      pack_mirrored(pointwise_, call_.layers[layer].pointwise.weight, pointwise_weights(layer),
                    square);
    });
  }

  void take_layer_grads(Index layer, Range own) const {
    const Layer& grads = call_.grads[layer];
    own.for_each([&](Index square) {
      take_grads(dilated_, sums_[0], parts_.count(), sums_.stride(), grads.dilated, square);
    });
    own.for_each([&](Index square) {
      take_grads(pointwise_, sums_[0] + dilated_.size(), parts_.count(), sums_.stride(),
                 grads.pointwise, square);
    });
  }

  void through_layer(Index layer, const DropoutMask& mask, Index part, const SlotTile& tile,
                     const Frames& upstream) const {
    Lookahead lookahead;
    tile.pairing.look_at(lookahead, hidden_grad(), channels_, tile);
    lookahead.add(saved_hidden(layer, tile.next()), tile.next().count, channels_);
    tile.look_at_next_sources(lookahead, saved_input(layer), channels_);
    tile.pairing.look_at(lookahead, upstream, channels_, tile.next());
    look_at_weights(lookahead, tile, call_.grads, layer);
    look_at_weights(lookahead, tile, call_.layers, layer - 1);

    apply_mask(tile, upstream);
    float *branch_grad = tiles_[2 * part], *own_hidden_grad = tiles_[2 * part + 1];
    std::uint32_t frame_keys[kTileSlots];
    mask.frame_keys(tile.video, tile.frames, tile.count, frame_keys);
    drop_rows(mask, tile.rows_of(upstream), branch_grad, row_, tile.count, channels_, frame_keys,
              channel_keys_.as<std::uint32_t>());

    const Matrix hidden = hidden_of(part, saved_hidden(layer, tile), tile.count, own_hidden_grad);
    const PackedParameters sums(pointwise_, sums_[part] + dilated_.size());
    accumulate_rows(branch_grad, row_, tile.count, channels_, sums.bias);
    accumulate({hidden.transposed(), Panels::row_major(branch_grad, row_), channels_, tile.count,
                channels_},
               lookahead, sums.weight);
    const auto through_activation = [&](auto input_grad) {
      multiply({{branch_grad, row_, 1},
                PackedParameters(pointwise_, pointwise_weights(layer)).weight,
                tile.count,
                channels_,
                channels_},
               lookahead,
               [input_grad, own = own_hidden_grad, own_stride = row_,
                shared = tile.rows_of(hidden_grad())](Index row, Index column, Vec sum, Index lanes)
                   DASS_INLINE {
                     const Vec grad = input_grad(row, column, sum, lanes);
                     store(own + row * own_stride + column, grad);
                     store(shared[row] + column, grad, lanes);
                   });
    };
    if (is_relu())
      through_activation([hidden](Index row, Index column, Vec grad, Index lanes) DASS_INLINE {
        return relu_grad(load(hidden[row] + column, lanes), grad);
      });
    else
      through_activation(
          [derivatives = Matrix{own_hidden_grad, row_, 1}](Index row, Index column, Vec grad, Index)
              DASS_INLINE { return grad * load(derivatives[row] + column); });
    convolver_.add_weight_grads(part, tile, saved_input(layer), own_hidden_grad, sums_[part],
                                lookahead);
  }

  const StackBackward& call_;
  const Buffers planes_, sums_;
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
