// The order of a narrow stage's launches, and its buffers.
//
// Forward has one launch that packs the weights, one for the softmax and the first 1×1, and one per
// layer. The last layer's launch also runs the classifier.
//
// In backward, a layer's input gradient needs other warps' frames, so it is finished in the next
// launch. That makes one launch more than there are layers. The classifier's backward is part of
// the first launch, and the first 1×1's is part of the last. Two more launches compute all the
// weights' gradients.
//
// With LTAM, which comes between the last layer and the classifier, the classifier has its own
// launch.

#include "narrow.cuh"
#include "parameters.cuh"

namespace dass::gpu {
namespace {

// What both passes derive from the call.
class Plan {
 public:
  Plan(const Stage& call, const Queue& queue)
      : call(call),
        queue(queue),
        depth(call.dilations.size() / (call.is_dual ? 2 : 1)),
        tap_count(call.taps.count),
        layer_slots(tap_count + !call.is_dual),
        slots(call.has_entry + depth * layer_slots + call.has_classifier),
        row(ceil_div(std::max({call.channels, call.x.channels, call.y.channels}), 4) * 4),
        slot_vectors(call.precision == Precision::tf32 ? kSlotVectors<float>
                                                       : kSlotVectors<__half>),
        plane_bytes(Index(call.batch.videos) * call.batch.frames * row * bytes_of(call.x.dtype)) {
    if (slots > kMaxSlots || row > kTile) throw std::runtime_error("the stage is too large");
    const int width = call.channels;
    if (call.has_entry) shapes.push_back({width, call.x.channels, 1});
    for (int layer = 0; layer < depth; ++layer)
      if (call.is_dual)
        shapes.insert(shapes.end(), {{width, width, 3}, {width, width, 3}, {width, 2 * width, 1}});
      else
        shapes.insert(shapes.end(), {{width, width, tap_count}, {width, width, 1}});
    if (call.has_classifier) shapes.push_back({call.y.channels, width, 1});
  }

  // The saved planes: the entry's input, each layer's input and hidden activation, the
  // classifier's input, and local attention's input.
  int input_of(int layer) const { return call.has_entry + 2 * layer; }
  int attention_input() const { return input_of(depth) + call.has_classifier; }
  // The planes of gradients, one for the output of each convolution that has slots.
  int grad_of(int layer) const { return call.has_entry + layer * (call.is_dual ? 1 : 2); }

  void* plane(void* planes, int index) const {
    return static_cast<char*>(planes) + index * plane_bytes;
  }
  void* new_planes(int count = 1) const { return queue.allocate_bytes(count * plane_bytes); }
  View view_of(void* plane, int channels) const {
    return {plane, call.x.dtype, channels,         Index(call.batch.frames) * row,
            1,     row,          channels % 4 == 0};
  }

  Taps taps_of(int layer) const {
    const int step = call.dilations[call.is_dual ? 2 * layer + 1 : layer];
    const int spread = call.is_dual ? call.dilations[2 * layer] - 2 * step : 0;
    return {tap_count, call.taps.first * step, step, spread};
  }

  Dropout dropout_of(int layer) const {
    // Each dual layer has its own seed, as it does when it runs alone.
    Dropout dropout = call.dropout;
    if (call.is_dual && dropout.seed) dropout.seed += layer;
    if (!call.is_dual) dropout.offset = layer;
    return dropout;
  }

  Pass pass() const {
    Pass pass{call.batch, row, call.channels};
    pass.is_dual = call.is_dual;
    return pass;
  }

  DualLayers dual_layers(const Parameters& parameters) const {
    DualLayers layers{depth, call.channels};
    layers.folded = queue.allocate<float>(depth * folded_shape().size());
    for (int index = 0; index < depth * kDualParameters; ++index)
      layers.parameters[index / kDualParameters][index % kDualParameters] =
          parameters[2 * call.has_entry + index];
    return layers;
  }

  // Each slot's place in `parameters`, or for dual layers in `folded`. The first tap has the bias.
  std::vector<Slot> slots_in(const Parameters& parameters, float* folded) const {
    std::vector<Slot> found;
    found.reserve(slots);
    const auto add = [&](float* weight, float* bias, const Shape& shape) {
      for (int tap = 0; tap < shape.taps; ++tap)
        found.push_back({weight + tap, tap ? nullptr : bias, std::uint8_t(shape.outs),
                         std::uint8_t(shape.ins), std::uint8_t(shape.taps)});
    };
    const auto add_own = [&](int n) { add(parameters[2 * n], parameters[2 * n + 1], shapes[n]); };
    if (call.has_entry) add_own(0);
    for (int layer = 0; layer < depth; ++layer) {
      if (call.is_dual) {
        float* weight = folded + layer * folded_shape().size();
        add(weight, weight + folded_shape().weight_size(), folded_shape());
      } else {
        add_own(call.has_entry + 2 * layer), add_own(call.has_entry + 2 * layer + 1);
      }
    }
    if (call.has_classifier) add_own(shapes.size() - 1);
    return found;
  }

  const Stage& call;
  const Queue& queue;
  const int depth, tap_count, layer_slots, slots, row, slot_vectors;
  const Index plane_bytes;
  std::vector<Shape> shapes;

 private:
  Shape folded_shape() const { return {call.channels, call.channels, kDualTaps}; }
};

void set_taps(Pass& pass, const Taps& taps) {
  pass.taps = taps;
  pass.own_tap = -taps.first / taps.step;
}

// The taps that carry a gradient back, in the order of backward's slots.
Taps mirrored(const Taps& taps) {
  return {taps.count, -taps.first - (taps.count - 1) * taps.step, taps.step, taps.spread};
}

void leave(Pass& pass, const View& to, int channels, bool projects) {
  pass.to = to, pass.to_channels = channels, pass.projects = projects;
  pass.slots += projects;
}

}  // namespace

void forward(const Stage& call, const Queue& queue) {
  const Plan plan(call, queue);
  const Parameters parameters = unflatten(call.parameters, plan.shapes, call.has_entry);
  const bool attends = call.attends, saves = call.planes;

  float* folded = nullptr;
  if (call.is_dual) {
    const DualLayers layers = plan.dual_layers(parameters);
    fold(layers, queue);
    folded = layers.folded;
  }
  constexpr int kBiasVectors = kTile * sizeof(float) / sizeof(uint4);
  uint4* packed = queue.allocate<uint4>(plan.slots * (plan.slot_vectors + kBiasVectors));
  float* biases = reinterpret_cast<float*>(packed + plan.slots * plan.slot_vectors);
  PackSlots pack{plan.slots, packed, static_cast<uint4*>(call.packed), biases};
  const std::vector<Slot> slots = plan.slots_in(parameters, folded);
  std::copy(slots.begin(), slots.end(), pack.slots);
  launch(pack, call.precision, queue);

  int next_slot = 0;
  const auto run_pass = [&](NarrowForward& pass, bool overlaps) {
    pass.weights = packed + next_slot * plan.slot_vectors;
    // Even a launch without slots reads a bias, and so it needs one that is there.
    pass.biases = biases + std::min(next_slot, plan.slots - 1) * kTile;
    next_slot += pass.slots;
    launch(pass, call.precision, call.x.dtype, overlaps, queue);
  };
  const auto saved = [&](int index) { return saves ? plan.plane(call.planes, index) : nullptr; };
  // Without saving, the layers take turns with two planes, and attention keeps the first input.
  void* spare = saves ? nullptr : plan.new_planes(2 + attends);
  const auto input_of = [&](int layer) {
    if (saves) return saved(plan.input_of(layer));
    return plan.plane(spare, attends && layer == 0 ? 2 : layer % 2);
  };
  void* features = call.has_classifier ? saved(plan.input_of(plan.depth)) : nullptr;
  void* last_output = !attends ? features : saves ? plan.new_planes() : input_of(plan.depth);

  NarrowForward entry{plan.pass()};
  entry.from = call.x, entry.channels = call.x.channels, entry.has_softmax = call.has_softmax;
  entry.y = call.has_entry ? saved(0) : input_of(0);
  if (call.has_entry) leave(entry, plan.view_of(input_of(0), plan.row), call.channels, true);
  run_pass(entry, false);

  for (int layer = 0; layer < plan.depth; ++layer) {
    const bool is_last = layer == plan.depth - 1;
    NarrowForward pass{plan.pass()};
    set_taps(pass, plan.taps_of(layer));
    pass.slots = plan.layer_slots, pass.dropout = plan.dropout_of(layer), pass.mask = call.mask;
    pass.x = input_of(layer), pass.hidden = saved(plan.input_of(layer) + 1);
    pass.y = is_last ? last_output : input_of(layer + 1);
    if (is_last && !attends) leave(pass, call.y, call.y.channels, call.has_classifier);
    run_pass(pass, true);
  }
  if (!attends) return;

  const auto view_of = [&](void* plane) { return plan.view_of(plane, call.channels); };
  const View positioned = view_of(saves ? saved(plan.attention_input()) : plan.new_planes());
  const View attended = view_of(plan.new_planes());
  run(DropoutAdd{call.batch, view_of(input_of(0)), call.positions, View{}, view_of(last_output),
                 positioned, call.position_dropout},
      queue);
  run(call.ltam, call.batch, positioned, View{}, attended, queue);
  NarrowForward classifier{plan.pass()};
  classifier.from = attended, classifier.x = last_output, classifier.y = features;
  leave(classifier, call.y, call.y.channels, call.has_classifier);
  run_pass(classifier, false);
}

void backward(const Stage& call, float* grads, const Queue& queue) {
  const Plan plan(call, queue);
  const int depth = plan.depth;
  const int grad_count = plan.grad_of(depth) + call.has_classifier;
  void* grad_planes = plan.new_planes(grad_count + (call.attends ? 3 : 2));
  void* spare = plan.plane(grad_planes, grad_count);
  const auto saved = [&](int index) { return plan.plane(call.planes, index); };
  const auto grad = [&](int index) { return plan.plane(grad_planes, index); };

  int next_slot = 0;
  const auto run_pass = [&](NarrowBackward& pass) {
    pass.weights = static_cast<const uint4*>(call.packed) + next_slot * plan.slot_vectors;
    next_slot += pass.slots;
    launch(pass, call.precision, call.x.dtype, /*overlaps=*/!pass.from.data, queue);
  };

  NarrowBackward pass{plan.pass()};
  pass.from = call.y, pass.from_projects = call.has_classifier, pass.slots = call.has_classifier;
  pass.from_copy = call.has_classifier ? grad(plan.grad_of(depth)) : nullptr;
  void* bypass = nullptr;
  if (call.attends) {
    const auto view_of = [&](void* plane) { return plan.view_of(plane, call.channels); };
    void* features_grad = pass.grad = plan.plane(spare, depth % 2);
    run_pass(pass);
    bypass = plan.plane(spare, 2);
    run(call.ltam, call.batch, view_of(saved(plan.attention_input())), view_of(features_grad),
        view_of(bypass), queue);
    pass = {plan.pass()};
    pass.from = view_of(bypass), pass.upstream = features_grad;
  }

  for (int layer = depth - 1; layer >= 0; --layer) {
    pass.dropout = plan.dropout_of(layer), pass.mask = call.mask;
    pass.hidden = saved(plan.input_of(layer) + 1), pass.grad = plan.plane(spare, layer % 2);
    pass.hidden_grad = grad(plan.grad_of(layer));
    pass.branch_grad = call.is_dual ? nullptr : grad(plan.grad_of(layer) + 1);
    leave(pass, View{}, call.channels, !call.is_dual);
    run_pass(pass);

    NarrowBackward next{plan.pass()};
    set_taps(next, mirrored(plan.taps_of(layer)));
    next.slots = plan.tap_count, next.upstream = pass.grad;
    next.hidden_grad_above = pass.hidden_grad;
    pass = next;
  }
  if (bypass) pass.bypass = bypass, pass.dropout = call.position_dropout;
  pass.grad = call.has_entry ? grad(0) : nullptr;
  pass.probabilities = call.has_softmax ? saved(0) : nullptr;
  leave(pass, call.x, call.x.channels, call.has_entry);
  run_pass(pass);

  SlotGrads weights{call.batch, plan.row, call.planes, grad_planes};
  const auto add = [&](int plane, int grad_plane, int offset = 0) {
    weights.sources.push_back({std::int16_t(plane), std::int16_t(grad_plane), offset});
  };
  if (call.has_entry) add(0, 0);
  for (int layer = 0; layer < depth; ++layer) {
    for (int tap = 0; tap < plan.tap_count; ++tap)
      add(plan.input_of(layer), plan.grad_of(layer), tap_offset(plan.taps_of(layer), tap));
    if (!call.is_dual) add(plan.input_of(layer) + 1, plan.grad_of(layer) + 1);
  }
  if (call.has_classifier) add(plan.input_of(depth), plan.grad_of(depth));

  const Parameters results = unflatten({grads}, plan.shapes);
  DualLayers layers{};
  if (call.is_dual)
    layers = plan.dual_layers(unflatten(call.parameters, plan.shapes, call.has_entry));
  layers.grads = results[2 * call.has_entry];
  weights.results = plan.slots_in(results, layers.folded);
  launch(weights, call.x.dtype, queue);
  if (call.is_dual) unfold_grads(layers, queue);
}

}  // namespace dass::gpu
