// ASFormer's layer, on channels-last frames:
//
//   gated = act(dilated_conv(x))                  n = instance_norm(gated)
//   attended = attention(query(n), key(n), value(memory or n))
//   mixed = gated + alpha · out(act(attended))    y = x + dropout(pointwise(mixed))
//
// A frame mask multiplies the values, the result of `out`, and y.
//
// The norm and the attention each need other tiles' results. Between those two points, a tile stays
// in the cache. Backward reads x, memory and `saved`, and recomputes n and the dropout mask.

#include "activation.h"
#include "convolver.h"
#include "dropout.h"
#include "instance_norm.h"

namespace dass::DASS_ISA {
namespace {

// The convolutions, in the order of their parameters.
enum Part { kDilated, kQuery, kKey, kValue, kOut, kPointwise, kParts };

// Hands out consecutive channels-last batches.
struct Planes {
  float* next;
  const Batch& batch;

  View take(Index row) {
    const View view{next, batch.frames * row, 1, row};
    next += batch.videos * view.video_stride;
    return view;
  }
};

// What the two directions share.
class LayerPass {
 protected:
  explicit LayerPass(const AttentionResidual& call)
      : layer_(call),
        batch_(call.batch),
        channels_(call.channels),
        row_(padded_row(max(channels_, call.value_channels))),
        shapes_{{channels_, channels_, 3, true},     {call.key_channels, channels_, 1},
                {call.key_channels, channels_, 1},   {call.value_channels, channels_, 1},
                {channels_, call.value_channels, 1}, {channels_, channels_, 1}},
        saved_{call.saved, batch_},
        gated_(saved_.take(channels_)),
        convolved_(is_relu() ? gated_ : saved_.take(channels_)),
        mixed_(saved_.take(channels_)),
        qkv_{saved_.take(call.key_channels), saved_.take(call.key_channels),
             saved_.take(call.value_channels)},
        attended_(saved_.take(call.value_channels)),
        log_sums_(saved_.take(1).data),
        parts_(batch_),
        tiles_(parts_, kTileSlots),
        norm_(batch_, tiles_, channels_, saved_.next),
        convolver_(shapes_[kDilated], parts_.count()),
        weights_(1, offset(kParts)),
        scratch_(2 * parts_.count(), kTileSlots * row_),
        zeros_(1, padded_row(max(row_, call.key_channels))),
        mask_(call.dropout, 0),
        channel_keys_(row_ * sizeof(std::uint32_t)) {
    fill_zero(zeros_[0], zeros_.stride());
    mask_.channel_keys(0, channels_, channel_keys_.as<std::uint32_t>());
  }

  // Of a convolution's weights in either form, or of their gradients.
  Index offset(Index part) const {
    Index floats = 0;
    for (const WeightShape* shape = shapes_; shape < shapes_ + part; ++shape)
      floats += round_up(max(shape->size(), shape->mirrored().size()), 16);
    return floats;
  }
  float* weights(Index part) const { return weights_[0] + offset(part); }
  Matrix scratch(Index part, Index which) const { return {scratch_[2 * part + which], row_, 1}; }
  Matrix zeros() const { return {zeros_[0], 0, 1}; }
  bool is_relu() const { return layer_.activation.kind == Activation::relu; }
  bool values_are_own() const { return !layer_.memory.data; }

  // Calls visit(part, square) for each square of each convolution's weight.
  template <class Visit>
  void for_each_square(Visit visit) const {
    parallel(batch_.threads, parts_.count(), [&](Index thread) {
      for (Index part = 0; part < kParts; ++part)
        share_of(squares(shapes_[part]), thread, parts_.count()).for_each([&](Index square) {
          visit(part, square);
        });
    });
  }

  // to = addend + scale · (from · weight + bias)
  static void project(const Matrix& from, const PackedParameters& packed, Index rows,
                      const Matrix addend, const Matrix to, Lookahead& lookahead, float scale = 1) {
    multiply({from, packed.weight, rows, packed.shape.in, packed.shape.out}, lookahead,
             [=, bias = packed.bias](Index row, Index column, Vec sum, Index lanes) DASS_INLINE {
               const Vec value = scale * (sum + load(bias + column));
               store(to[row] + column, load(addend[row] + column, lanes) + value, lanes);
             });
  }

  void activate_attended(const Tile& tile, const Matrix to) const {
    with_activation(layer_.activation, [&](auto activation) {
      for_each_vector(
          tile.count, layer_.value_channels,
          [=, from = frames_of(attended_, tile)](Index row, Index column, Index lanes) DASS_INLINE {
            store(to[row] + column, activate(activation, load(from[row] + column, lanes)).value);
          });
    });
  }

  // to = addend + frame_mask · from
  void apply_mask(const Tile& tile, Index columns, const Matrix from, const Matrix addend,
                  const Matrix to) const {
    for_each_vector(tile.count, columns,
                    [=, factors = layer_.frame_mask + tile.video * batch_.frames + tile.first](
                        Index row, Index column, Index lanes) DASS_INLINE {
                      const Vec value = factors[row] * load(from[row] + column, lanes);
                      store(to[row] + column, load(addend[row] + column, lanes) + value, lanes);
                    });
  }
  void mask_in_place(const Tile& tile, Index columns, const View& view) const {
    if (layer_.frame_mask)
      apply_mask(tile, columns, frames_of(view, tile), zeros(), frames_of(view, tile));
  }

  Attention attention() const {
    return {batch_,
            layer_.key_channels,
            layer_.value_channels,
            layer_.window,
            layer_.scale,
            layer_.key_biases,
            log_sums_,
            qkv_[0],
            qkv_[1],
            qkv_[2],
            attended_};
  }

  // The whole of each row, for the tile after this one.
  Lookahead look_ahead(Index index, std::initializer_list<View> views) const {
    const Tile next = tiles_[index + 1];
    Lookahead lookahead;
    for (const View& view : views)
      if (view.data) lookahead.add(frames_of(view, next), next.count, view.frame_stride);
    return lookahead;
  }

  const AttentionResidual& layer_;
  const Batch& batch_;
  const Index channels_, row_;
  const WeightShape shapes_[kParts];
  Planes saved_;
  // ReLU's result also gives its derivative, so it stands in for its input, `convolved_`.
  const View gated_, convolved_, mixed_, qkv_[3], attended_;
  float* const log_sums_;
  const FrameParts parts_;
  const FixedTiles tiles_;
  const InstanceNorm norm_;
  const Convolver convolver_;
  const Buffers weights_, scratch_, zeros_;
  const DropoutMask mask_;
  const Block channel_keys_;
};

class Forward : LayerPass {
 public:
  explicit Forward(const AttentionResidualForward& call) : LayerPass(call), call_(call) {}

  void run() const {
    for_each_square([&](Index part, Index square) {
      pack(shapes_[part], call_.parameters[part], weights(part), square);
    });
    share_slot_tiles(parts_, call_.taps,
                     [&](Index part, const SlotTile& tile) { gate(part, tile); });
    norm_.measure(gated_, call_.epsilon);
    tiles_.for_each([&](Index part, Index index) { before_attention(part, index); });
    dass::run<kIsa>(AttentionForward{attention()});
    tiles_.for_each([&](Index part, Index index) { after_attention(part, index); });
    zero_padding(call_.y, batch_, channels_);
  }

 private:
  PackedParameters packed(Index part) const { return {shapes_[part], weights(part)}; }

  void gate(Index part, const SlotTile& tile) const {
    const Frames x = Frames::of(call_.x), convolved = Frames::of(convolved_);
    Lookahead lookahead;
    tile.look_at_next_sources(lookahead, x, channels_);
    tile.pairing.look_at(lookahead, convolved, channels_, tile.next());
    convolver_.convolve(part, tile, x, weights(kDilated), lookahead,
                        [to = tile.rows_of(convolved), finish = ReluOrNothing(call_.activation)](
                            Index row, Index column, Vec value, Index lanes)
                            DASS_INLINE { store(to[row] + column, finish(value), lanes); });
    if (is_relu()) return;
    for_each_vector(tile.count, channels_,
                    [activation = call_.activation, from = tile.rows_of(convolved),
                     to = tile.rows_of(Frames::of(gated_))](Index row, Index column, Index lanes)
                        DASS_INLINE {
                          store(to[row] + column,
                                activate(activation, load(from[row] + column, lanes)).value, lanes);
                        });
  }

  void before_attention(Index part, Index index) const {
    const Tile tile = tiles_[index];
    Lookahead lookahead = look_ahead(index, {qkv_[0], qkv_[1], qkv_[2], gated_, call_.memory});
    const Matrix n = scratch(part, 0);
    norm_.apply(tile, frames_of(gated_, tile), n);
    for (const Index which : {kQuery, kKey, kValue})
      project(which != kValue || values_are_own() ? n : frames_of(call_.memory, tile),
              packed(which), tile.count, zeros(), frames_of(qkv_[which - kQuery], tile), lookahead);
    mask_in_place(tile, call_.value_channels, qkv_[2]);
  }

  void after_attention(Index part, Index index) const {
    const Tile tile = tiles_[index];
    Lookahead lookahead = look_ahead(index, {mixed_, call_.y, call_.x, gated_, attended_});
    const Matrix mixed = frames_of(mixed_, tile), branch = scratch(part, 1);
    activate_attended(tile, scratch(part, 0));
    const Matrix gated = frames_of(gated_, tile);
    project(scratch(part, 0), packed(kOut), tile.count, call_.frame_mask ? zeros() : gated, mixed,
            lookahead, call_.alpha);
    if (call_.frame_mask) apply_mask(tile, channels_, mixed, gated, mixed);
    project(mixed, packed(kPointwise), tile.count, zeros(), branch, lookahead);
    std::uint32_t frame_keys[kTileSlots];
    mask_.frame_keys(tile.video, tile.first, tile.count, frame_keys);
    for_each_vector(tile.count, channels_,
                    [=, mask = mask_, x = frames_of(call_.x, tile), y = frames_of(call_.y, tile),
                     frame_keys = +frame_keys, keys = channel_keys_.as<std::uint32_t>()](
                        Index row, Index column, Index lanes) DASS_INLINE {
                      Vec value = load(branch[row] + column, lanes);
                      if (mask.active())
                        value = mask.apply(value, load(keys + column), frame_keys[row]);
                      store(y[row] + column, load(x[row] + column, lanes) + value, lanes);
                    });
    mask_in_place(tile, channels_, call_.y);
  }

  const AttentionResidualForward& call_;
};

class Backward : LayerPass {
 public:
  explicit Backward(const AttentionResidualBackward& call)
      : LayerPass(call),
        call_(call),
        key_row_(padded_row(call.key_channels)),
        value_row_(padded_row(call.value_channels)),
        memory_(1, batch_.videos * batch_.frames *
                       (2 * (row_ + key_row_ + value_row_) + (call.frame_mask ? row_ : 0))),
        planes_{memory_[0], batch_},
        grad_gated_(planes_.take(row_)),
        grad_n_(planes_.take(row_)),
        grad_qkv_{planes_.take(key_row_), planes_.take(key_row_), planes_.take(value_row_)},
        grad_attended_(planes_.take(value_row_)),
        upstream_(call.frame_mask ? planes_.take(row_) : call.grad_y),
        sums_(parts_.count(), offset(kParts)) {}

  void run() const {
    for_each_square([&](Index part, Index square) {
      pack_mirrored(shapes_[part], call_.parameters[part].weight, weights(part), square);
    });
    clear(sums_, parts_.count(), batch_.threads);
    tiles_.for_each([&](Index part, Index index) { after_attention(part, index); });
    dass::run<kIsa>(
        AttentionBackward{attention(), grad_attended_, grad_qkv_[0], grad_qkv_[1], grad_qkv_[2]});
    tiles_.for_each([&](Index part, Index index) { before_attention(part, index); });
    norm_.finish_grad_sums();
    for_each_slot_tile(parts_, call_.taps,
                       [&](Index part, const SlotTile& tile) { through_gate(part, tile); });
    share_slot_tiles(parts_, call_.taps.mirrored(), [&](Index part, const SlotTile& tile) {
      convolver_.add_to(part, tile, Frames::of(grad_gated_), weights(kDilated),
                        Frames::of(upstream_), Frames::of(call_.grad_x));
    });
    for_each_square([&](Index part, Index square) {
      take_grads(shapes_[part], sums_[0] + offset(part), parts_.count(), sums_.stride(),
                 call_.grads[part], square);
    });
    const Parameters& out = call_.grads[kOut];
    for (Index i = 0; i < channels_ * call_.value_channels; ++i) out.weight[i] *= call_.alpha;
    for (Index i = 0; i < channels_; ++i) out.bias[i] *= call_.alpha;
    zero_padding(call_.grad_x, batch_, channels_);
    if (!values_are_own()) zero_padding(call_.grad_memory, batch_, channels_);
  }

 private:
  // Sums the weights' gradient, and sets to = addend + the input's. `grad` holds whole vectors.
  void through(Index which, Index part, const Matrix& input, const Matrix& grad, Index rows,
               const Matrix& addend, const Matrix& to, Lookahead& lookahead) const {
    const WeightShape& shape = shapes_[which];
    const PackedParameters sums(shape, sums_[part] + offset(which));
    accumulate_rows(grad.data, grad.row_stride, rows, shape.out, sums.bias);
    accumulate({input.transposed(), Panels::row_major(grad.data, grad.row_stride), shape.in, rows,
                shape.out},
               lookahead, sums.weight);
    project(grad, {shape.mirrored(), weights(which)}, rows, addend, to, lookahead,
            which == kOut ? call_.alpha : 1);
  }

  void after_attention(Index part, Index index) const {
    const Tile tile = tiles_[index];
    Lookahead lookahead =
        look_ahead(index, {mixed_, attended_, call_.grad_y, grad_gated_, grad_attended_});
    const Matrix branch = scratch(part, 0), activated = scratch(part, 1);
    const Matrix grad_mixed = frames_of(grad_gated_, tile), grad = frames_of(grad_attended_, tile);
    std::uint32_t frame_keys[kTileSlots];
    mask_.frame_keys(tile.video, tile.first, tile.count, frame_keys);
    if (call_.frame_mask)
      apply_mask(tile, channels_, frames_of(call_.grad_y, tile), zeros(),
                 frames_of(upstream_, tile));
    drop_rows(mask_, frames_of(upstream_, tile), branch.data, row_, tile.count, channels_,
              frame_keys, channel_keys_.as<std::uint32_t>());
    through(kPointwise, part, frames_of(mixed_, tile), branch, tile.count, zeros(), grad_mixed,
            lookahead);
    activate_attended(tile, activated);
    if (call_.frame_mask) apply_mask(tile, channels_, grad_mixed, zeros(), branch);
    through(kOut, part, activated, call_.frame_mask ? branch : grad_mixed, tile.count, zeros(),
            grad, lookahead);
    with_activation(call_.activation, [&](auto activation) {
      for_each_vector(tile.count, call_.value_channels,
                      [=, attended = frames_of(attended_, tile)](Index row, Index column,
                                                                 Index lanes) DASS_INLINE {
                        const Vec input = load(attended[row] + column, lanes);
                        store(grad[row] + column,
                              activation_grad(activation, input, load(grad[row] + column)));
                      });
    });
  }

  void before_attention(Index part, Index index) const {
    const Tile tile = tiles_[index];
    Lookahead lookahead = look_ahead(index, {gated_, grad_qkv_[0], grad_qkv_[1], grad_qkv_[2],
                                             grad_n_, call_.memory, call_.grad_memory});
    const Matrix n = scratch(part, 0), grad_n = frames_of(grad_n_, tile);
    const auto grad = [&](Index which) { return frames_of(grad_qkv_[which - kQuery], tile); };
    norm_.apply(tile, frames_of(gated_, tile), n);
    mask_in_place(tile, call_.value_channels, grad_qkv_[2]);
    through(kQuery, part, n, grad(kQuery), tile.count, zeros(), grad_n, lookahead);
    through(kKey, part, n, grad(kKey), tile.count, grad_n, grad_n, lookahead);
    if (values_are_own())
      through(kValue, part, n, grad(kValue), tile.count, grad_n, grad_n, lookahead);
    else
      through(kValue, part, frames_of(call_.memory, tile), grad(kValue), tile.count, zeros(),
              frames_of(call_.grad_memory, tile), lookahead);
    norm_.add_grad_sums(index, n, grad_n);
  }

  // Leaves the convolution's own gradient in grad_gated_.
  void through_gate(Index part, const SlotTile& tile) const {
    const Frames x = Frames::of(call_.x);
    Lookahead lookahead;
    tile.look_at_next_sources(lookahead, x, channels_);
    for (const View& view : {gated_, grad_gated_, grad_n_})
      tile.pairing.look_at(lookahead, Frames::of(view), channels_, tile.next());
    const Matrix own{scratch(part, 0).data, padded_row(channels_), 1};
    with_activation(call_.activation, [&](auto activation) {
      for_each_vector(
          tile.count, channels_,
          [own, activation, convolved = tile.rows_of(Frames::of(convolved_)),
           through_norm = norm_.input_grad(tile.video), gated = tile.rows_of(Frames::of(gated_)),
           grad = tile.rows_of(Frames::of(grad_gated_)),
           grad_n = tile.rows_of(Frames::of(grad_n_))](Index row, Index column, Index lanes)
              DASS_INLINE {
                const Vec value = load(gated[row] + column, lanes);
                const Vec sum = load(grad[row] + column) +
                                through_norm(value, load(grad_n[row] + column), column, lanes);
                const Vec result =
                    activation_grad(activation, load(convolved[row] + column, lanes), sum);
                store(own[row] + column, result);
                store(grad[row] + column, result);
              });
    });
    convolver_.add_weight_grads(part, tile, x, own.data, sums_[part], lookahead);
  }

  const AttentionResidualBackward& call_;
  const Index key_row_, value_row_;
  const Buffers memory_;
  Planes planes_;
  const View grad_gated_, grad_n_, grad_qkv_[3], grad_attended_;
  const View upstream_;  // grad_y, times the frame mask if there is one
  const Buffers sums_;
};

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const AttentionResidualForward& call) {
  DASS_ISA::Forward(call).run();
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const AttentionResidualBackward& call) {
  DASS_ISA::Backward(call).run();
}
