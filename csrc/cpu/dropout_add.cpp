// A layer's tail, with each part optional:
//
//   v = norm(x) · weight + bias      s = residual + dropout(activation(v))      y = post(s) · mask
//
// A gate multiplies the activation of v's first half by the sigmoid of its second half.
//
// A tile of frames goes through all the steps while it is in the cache. Batch and instance norm
// add one pass over the batch each way, for their sums. Backward computes v, s and the dropout mask
// again. Vectors run along channels, and tiles in another layout are turned on the way. Only s
// alone, among channels-first tensors, runs along frames.

#include <algorithm>

#include "activation.h"
#include "dropout.h"
#include "frame_norm.h"
#include "instance_norm.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kRowFrames = 1024;

// Calls visit(value, grad) with an activation's two functions, or with those of the identity.
template <class Visit>
void with_functions(const std::optional<Activation>& given, Visit visit) {
  if (!given)
    return visit([](Vec x) DASS_INLINE { return x; }, [](Vec, Vec g) DASS_INLINE { return g; });
  with_activation(*given, [&](auto own) {
    visit([own](Vec x) DASS_INLINE { return activate(own, x).value; },
          [own](Vec x, Vec g) DASS_INLINE { return activation_grad(own, x, g); });
  });
}

// What all tiles of a call share.
struct Plan {
  Plan(const Tail& call, std::initializer_list<View> results)
      : call(call),
        width(call.gated ? call.channels / 2 : call.channels),
        row(padded_row(call.channels)),
        tile_frames(FrameNorm::kMostFrames / (call.channels > 128 ? 2 : 1)),
        along_frames(runs_along_frames(call, results)),
        parts(call.batch),
        tiles(parts, tile_frames),
        dropout(call.dropout, 0),
        channel_keys(row * sizeof(std::uint32_t)),
        scratch(parts.count() * kSlots, along_frames ? 0 : tile_frames * row),
        factors(1, call.norm == Tail::none ? 0 : 2 * max(call.batch.videos, 1) * call.channels) {
    dropout.channel_keys(0, width, channel_keys.as<std::uint32_t>());
    const bool pooled = call.norm != Tail::instance || !call.measures;
    if (call.norm != Tail::none) sums.emplace(call.batch, tiles, call.channels, factors[0], pooled);
  }

  static bool runs_along_frames(const Tail& call, std::initializer_list<View> results) {
    const auto suits = [](const View& view) { return !view.data || view.frame_stride == 1; };
    return call.norm == Tail::none && !call.gated && !call.post && !call.mask && suits(call.x) &&
           suits(call.residual) && std::all_of(results.begin(), results.end(), suits);
  }

  bool by_channel() const { return call.norm == Tail::batch_norm || call.norm == Tail::instance; }

  // The tiles that a thread may hold at once.
  enum Slot { kX, kN, kV, kResidual, kY, kGradY, kGradS, kGradV, kGradX, kSlots };

  const Tail& call;
  const Index width, row, tile_frames;  // `width` is that of y
  const bool along_frames;
  const FrameParts parts;
  const FixedTiles tiles;
  const DropoutMask dropout;
  const Block channel_keys;
  const Buffers scratch, factors;
  std::optional<InstanceNorm> sums;  // a frame norm has its parameters' gradients summed here
};

// The steps on one tile.
class Steps {
 public:
  Steps(const Plan& plan, Index part, const Tile& tile)
      : plan_(plan),
        call_(plan.call),
        part_(part),
        tile_(tile),
        frame_norm_(call_.norm == Tail::max_norm, call_.channels, call_.epsilon) {
    if (!plan.dropout.active()) return;
    // Whole channels are dropped by giving every frame the first frame's key.
    const bool whole = call_.channel_dropout;
    plan.dropout.frame_keys(tile.video, whole ? 0 : tile.first, whole ? 1 : tile.count,
                            frame_keys_);
    if (whole) std::fill_n(frame_keys_ + 1, round_up(tile.count, kLanes) - 1, frame_keys_[0]);
  }

  Matrix read_x() const { return read(call_.x, call_.channels, Plan::kX); }

  void forward(const View& y) {
    const Matrix v = normalise(read_x()), s = room_for(y, Plan::kY);
    add_branch(v, s);
    if (call_.post || call_.mask)
      with_functions(call_.post, [&](auto value, auto) {
        each_masked(s, [=](Index row, Index column, Index lanes, float mask)
                           DASS_INLINE { return value(load(s[row] + column, lanes)) * mask; });
      });
    write(s, y, plan_.width);
  }

  // With a measured batch or instance norm, this leaves v's gradient in grad_x for `through_sums`.
  void backward(const TailBackward& call, Index index) {
    const Matrix x = read_x(), v = normalise(x), grad_s = sum_grad(call, v);
    const Matrix grad_x = room_for(call.grad_x, Plan::kGradX);
    const bool ends_at_v = call_.norm == Tail::none || (plan_.by_channel() && call_.measures);
    const Matrix grad_v = ends_at_v ? grad_x : slot(Plan::kGradV), n = slot(Plan::kN);
    branch_grad(v, grad_s, grad_v);
    if (call_.norm != Tail::none && (ends_at_v || call.grads.weight))
      plan_.sums->add_grad_sums(index, n, grad_v);
    if (!ends_at_v) {
      if (call_.affine.weight) scale(grad_v, grad_v, call_.affine.weight, nullptr);
      if (plan_.by_channel())
        scale(grad_v, grad_x, plan_.sums->factors(tile_.video), nullptr);
      else
        frame_norm_.input_grad(tile_.count, x, n, grad_v, grad_x);
    }
    write(grad_x, call.grad_x, call_.channels);
  }

  void through_sums(const View& grad) const {
    const Matrix x = read_x(), own = read(grad, call_.channels, Plan::kGradX);
    const auto input_grad = plan_.sums->input_grad(tile_.video);
    const float* weight = call_.affine.weight;
    for_each_vector(tile_.count, call_.channels, [=](Index row, Index at, Index lanes) DASS_INLINE {
      const Vec value = input_grad(load(x[row] + at, lanes), load(own[row] + at, lanes), at, lanes);
      store(own[row] + at, weight ? value * load(weight + at, lanes) : value, lanes);
    });
    write(own, grad, call_.channels);
  }

 private:
  Matrix slot(Plan::Slot which) const {
    return {plan_.scratch[part_ * Plan::kSlots + which], plan_.row, 1};
  }
  bool is_in_place(const View& view) const {
    return plan_.along_frames || view.channel_stride == 1;
  }

  // The tensor's own tile if its rows are contiguous, or else a slot.
  Matrix room_for(const View& view, Plan::Slot spare) const {
    if (!view.data || !is_in_place(view)) return slot(spare);
    return plan_.along_frames ? frames_of(view, tile_).transposed() : frames_of(view, tile_);
  }
  Matrix read(const View& view, Index channels, Plan::Slot spare) const {
    if (!view.data) return {};
    if (!is_in_place(view)) copy(frames_of(view, tile_), slot(spare), tile_.count, channels);
    return room_for(view, spare);
  }
  void write(const Matrix from, const View& view, Index channels) const {
    if (view.data && !is_in_place(view)) copy(from, frames_of(view, tile_), tile_.count, channels);
  }

  // Returns v, and leaves the norm before its weight in the slot kN.
  Matrix normalise(const Matrix x) {
    if (call_.norm == Tail::none) return x;
    const Matrix n = slot(Plan::kN), v = slot(Plan::kV);
    plan_.by_channel() ? plan_.sums->apply(tile_, x, n) : frame_norm_.apply(tile_.count, x, n);
    if (!call_.affine.weight && !call_.affine.bias) return n;
    scale(n, v, call_.affine.weight, call_.affine.bias);
    return v;
  }

  void scale(const Matrix from, const Matrix to, const float* weight, const float* bias) const {
    for_each_vector(tile_.count, call_.channels, [=](Index row, Index at, Index lanes) DASS_INLINE {
      Vec value = load(from[row] + at, lanes);
      if (weight) value *= load(weight + at, lanes);
      store(to[row] + at, bias ? value + load(bias + at, lanes) : value, lanes);
    });
  }

  // Calls visit(row, column, lanes, drop) for each vector of the branch.
  template <class Visit>
  DASS_INLINE void each_dropped(Visit visit) const {
    const std::uint32_t *row_keys = frame_keys_, *keys = plan_.channel_keys.as<std::uint32_t>();
    Index rows = tile_.count, columns = plan_.width;
    if (plan_.along_frames) std::swap(rows, columns), std::swap(row_keys, keys);
    const DropoutMask mask = plan_.dropout;
    for_each_vector(rows, columns, [=](Index row, Index column, Index lanes) DASS_INLINE {
      visit(row, column, lanes, [=](Vec value) DASS_INLINE {
        return mask.active() ? mask.apply(value, load(keys + column), row_keys[row]) : value;
      });
    });
  }

  // to = value(row, column, lanes, the frame's mask).
  template <class Value>
  DASS_INLINE void each_masked(const Matrix to, Value value) const {
    const float* mask = call_.mask;
    if (mask) mask += tile_.video * call_.batch.frames + tile_.first;
    for_each_vector(
        tile_.count, plan_.width, [=](Index row, Index column, Index lanes) DASS_INLINE {
          store(to[row] + column, value(row, column, lanes, mask ? mask[row] : 1.f), lanes);
        });
  }

  void add_branch(const Matrix v, const Matrix s) const {
    const Matrix residual = read(call_.residual, plan_.width, Plan::kResidual);
    const Index gates = call_.gated ? plan_.width : 0;
    with_functions(call_.activation, [&](auto value, auto) {
      each_dropped([=](Index row, Index at, Index lanes, auto drop) DASS_INLINE {
        Vec branch = value(load(v[row] + at, lanes));
        if (gates) branch = branch * sigmoid(load(v[row] + gates + at, lanes)).value;
        branch = drop(branch);
        store(s[row] + at, residual.data ? load(residual[row] + at, lanes) + branch : branch,
              lanes);
      });
    });
  }

  // The gradient of s, which is also the residual's.
  Matrix sum_grad(const TailBackward& call, const Matrix v) const {
    const Matrix grad_y = read(call.grad_y, plan_.width, Plan::kGradY);
    if (!call_.post && !call_.mask) {
      if (call.grad_residual.data) {
        const Matrix to = frames_of(call.grad_residual, tile_);
        plan_.along_frames ? copy(grad_y, to.transposed(), plan_.width, tile_.count)
                           : copy(grad_y, to, tile_.count, plan_.width);
      }
      return grad_y;
    }
    const Matrix s = call_.post ? slot(Plan::kY) : grad_y;
    const Matrix grad_s = room_for(call.grad_residual, Plan::kGradS);
    if (call_.post) add_branch(v, s);
    with_functions(call_.post, [&](auto, auto grad) {
      each_masked(grad_s, [=](Index row, Index at, Index lanes, float mask) DASS_INLINE {
        return grad(load(s[row] + at, lanes), load(grad_y[row] + at, lanes) * mask);
      });
    });
    write(grad_s, call.grad_residual, plan_.width);
    return grad_s;
  }

  void branch_grad(const Matrix given, const Matrix grad_s, const Matrix grad_v) const {
    // Without an activation x is not saved, and the values of v do not matter.
    const Matrix v = given.data ? given : grad_s;
    const Index gates = call_.gated ? plan_.width : 0;
    with_functions(call_.activation, [&](auto value, auto grad) {
      each_dropped([=](Index row, Index at, Index lanes, auto drop) DASS_INLINE {
        const Vec own = load(v[row] + at, lanes);
        Vec incoming = drop(load(grad_s[row] + at, lanes));
        if (gates) {
          const Activated gate = sigmoid(load(v[row] + gates + at, lanes));
          store(grad_v[row] + gates + at, incoming * value(own) * gate.derivative, lanes);
          incoming *= gate.value;
        }
        store(grad_v[row] + at, grad(own, incoming), lanes);
      });
    });
  }

  const Plan& plan_;
  const Tail& call_;
  const Index part_;
  const Tile tile_;
  FrameNorm frame_norm_;
  std::uint32_t frame_keys_[kRowFrames];
};

// Calls visit(steps, the tile's index). Along frames, nothing is summed and tiles have no index.
template <class Visit>
void for_each_tile(const Plan& plan, Visit visit) {
  if (plan.along_frames)
    return plan.parts.for_each_tile(
        kRowFrames, [&](Index part, const Tile& tile) { visit(Steps(plan, part, tile), -1); });
  plan.tiles.for_each(
      [&](Index part, Index index) { visit(Steps(plan, part, plan.tiles[index]), index); });
}

void forward(const TailForward& call) {
  const Plan plan(call, {call.y});
  if (plan.by_channel() && !call.has_moments) {
    for_each_tile(
        plan, [&](Steps&& steps, Index index) { plan.sums->add_moments(index, steps.read_x()); });
    plan.sums->finish_moments(call.epsilon, call.moments);
  }
  // From the rounded moments, so that backward gets the same v.
  if (plan.by_channel()) plan.sums->adopt(call.moments, call.epsilon);
  for_each_tile(plan, [&](Steps&& steps, Index) { steps.forward(call.y); });
  zero_padding(call.y, call.batch, plan.width);
}

void backward(const TailBackward& call) {
  const Plan plan(call, {call.grad_y, call.grad_x, call.grad_residual});
  if (plan.by_channel()) plan.sums->adopt(call.moments, call.epsilon);
  for_each_tile(plan, [&](Steps&& steps, Index index) { steps.backward(call, index); });
  if (call.grads.weight) plan.sums->affine_grads(call.grads);
  if (plan.by_channel() && call.measures) {
    plan.sums->finish_grad_sums();
    for_each_tile(plan, [&](Steps&& steps, Index) { steps.through_sums(call.grad_x); });
  }
  zero_padding(call.grad_x, call.batch, call.channels);
  if (call.grad_residual.data) zero_padding(call.grad_residual, call.batch, plan.width);
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const TailForward& call) {
  DASS_ISA::forward(call);
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const TailBackward& call) {
  DASS_ISA::backward(call);
}
