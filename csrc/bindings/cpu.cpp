// dass_kernels._cpu. It takes addresses and strides and does not link torch, so one binary
// serves every torch version. dass_kernels/cpu holds its only callers.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "../cpu/calls.h"
#include "../cpu/pool.h"

namespace py = pybind11;

namespace dass {
namespace {

using Address = std::uintptr_t;
using ViewArg = std::tuple<Address, Index, Index, Index>;
using BatchArg = std::tuple<Index, Index, Address, int>;
using TapsArg = std::tuple<Index, Index, Index, Index>;
using WindowArg = std::tuple<Index, Index, Index, int>;
using DropoutArg = std::tuple<double, std::uint64_t>;
using ActivationArg = std::tuple<int, float>;

template <class T = float>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

View view(const ViewArg& arg) {
  const auto [data, video_stride, channel_stride, frame_stride] = arg;
  return {pointer(data), video_stride, channel_stride, frame_stride};
}

Batch batch(const BatchArg& arg) {
  const auto [videos, frames, lengths, threads] = arg;
  return {videos, frames, pointer<const Index>(lengths), threads};
}

Taps taps(const TapsArg& arg) {
  const auto [count, first, step, spread] = arg;
  return {count, first, step, spread};
}

Window window(const WindowArg& arg) {
  const auto [block, before, after, mask] = arg;
  return {block, before, after, Mask(mask)};
}

Dropout dropout(const DropoutArg& arg) { return {std::get<0>(arg), std::get<1>(arg)}; }

Activation activation(const ActivationArg& arg) {
  return {Activation::Kind(std::get<0>(arg)), std::get<1>(arg)};
}

std::vector<Taps> taps(const std::vector<TapsArg>& args) {
  std::vector<Taps> result;
  for (const TapsArg& arg : args) result.push_back(taps(arg));
  return result;
}

// Two addresses each: the weight and the bias.
std::vector<Parameters> convolutions(const std::vector<Address>& addresses) {
  std::vector<Parameters> result;
  for (std::size_t i = 0; i + 2 <= addresses.size(); i += 2)
    result.push_back({pointer(addresses[i]), pointer(addresses[i + 1])});
  return result;
}

// Four addresses a layer: w1, b1, w2, b2.
std::vector<Layer> layers(const std::vector<Address>& addresses) {
  std::vector<Layer> result;
  for (std::size_t i = 0; i + 4 <= addresses.size(); i += 4)
    result.push_back({{pointer(addresses[i]), pointer(addresses[i + 1])},
                      {pointer(addresses[i + 2]), pointer(addresses[i + 3])}});
  return result;
}

const char* name(Isa isa) {
  return isa == Isa::avx512 ? "avx512" : isa == Isa::avx2 ? "avx2" : "portable";
}

// Fastest first.
std::vector<Isa> runnable_isas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
      isas.push_back(Isa::avx512);
    isas.push_back(Isa::avx2);
  }
#endif
  isas.push_back(Isa::portable);
  return isas;
}

// Intel's CPUs have the instruction too, but at no higher a rate than that of float32.
bool has_bfloat16() {
#if defined(DASS_HAS_BFLOAT16)
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

std::atomic<Isa> current_isa{runnable_isas().front()};

template <class Call>
void launch(const Call& call) {
  const py::gil_scoped_release release;
#if defined(__x86_64__)
  const Isa isa = current_isa;
  if (isa == Isa::avx512) return run<Isa::avx512>(call);
  if (isa == Isa::avx2) return run<Isa::avx2>(call);
#endif
  run<Isa::portable>(call);
}

void bind_machine(py::module_& module) {
#if defined(_OPENMP)
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (Isa isa : runnable_isas()) names.push_back(name(isa));
    return names;
  });
  module.def("instruction_set", [] { return name(current_isa); });
  module.def("set_instruction_set", [](const std::string& wanted) {
    for (Isa isa : runnable_isas())
      if (wanted == name(isa)) return current_isa.store(isa);
    throw std::invalid_argument("this CPU cannot run the instruction set '" + wanted + "'");
  });
  module.attr("has_bfloat16") = has_bfloat16();
  module.def("round_products",
             [](bool wanted) { return std::exchange(rounds_products, wanted && has_bfloat16()); });
  module.def("fma_loop", [](Index rounds, int threads) {
    double flops = 0;
    launch(FmaLoop{rounds, threads, &flops});
    return flops;
  });
}

void bind_pool(py::module_& module) {
  struct Memory {
    explicit Memory(Index bytes) : bytes(bytes), block(bytes) {}
    Index bytes;
    Block block;
  };
  py::class_<Memory>(module, "Memory", py::buffer_protocol())
      .def(py::init<Index>())
      .def_buffer([](Memory& memory) {
        return py::buffer_info(memory.block.as<std::uint8_t>(), memory.bytes);
      });
  module.def("release_idle_blocks", release_idle_blocks);
}

void bind_ltam(py::module_& module) {
  module.def("ltam_forward", [](BatchArg videos, Index channels, Index radius, double scale,
                                bool per_frame, Address attention, ViewArg x, ViewArg y) {
    launch(LtamForward{
        {batch(videos), channels, radius, scale, per_frame, pointer<double>(attention), view(x)},
        view(y)});
  });
  module.def("ltam_backward", [](BatchArg videos, Index channels, Index radius, double scale,
                                 bool per_frame, Address attention, ViewArg x, ViewArg grad_y,
                                 ViewArg grad_x) {
    launch(LtamBackward{
        {batch(videos), channels, radius, scale, per_frame, pointer<double>(attention), view(x)},
        view(grad_y),
        view(grad_x)});
  });
}

void bind_dilated_conv1d(py::module_& module) {
  module.def("conv_forward",
             [](BatchArg videos, Index in, Index out, TapsArg reach, DropoutArg drop,
                Address weight, Address bias, ViewArg x, ViewArg y) {
               launch(ConvForward{{batch(videos),
                                   in,
                                   out,
                                   taps(reach),
                                   dropout(drop),
                                   {pointer(weight), pointer(bias)},
                                   view(x)},
                                  view(y)});
             });
  module.def("conv_backward", [](BatchArg videos, Index in, Index out, TapsArg reach,
                                 DropoutArg drop, Address weight, ViewArg x, ViewArg grad_y,
                                 ViewArg grad_x, Address grads) {
    float* grad_bias = grads ? pointer(grads) + out * in * taps(reach).count : nullptr;
    launch(ConvBackward{
        {batch(videos), in, out, taps(reach), dropout(drop), {pointer(weight), nullptr}, view(x)},
        view(grad_y),
        view(grad_x),
        {pointer(grads), grad_bias}});
  });
}

void bind_dilated_stack(py::module_& module) {
  module.def("stack_forward", [](BatchArg videos, Index channels, std::vector<Address> parameters,
                                 std::vector<TapsArg> reach, ActivationArg act, DropoutArg drop,
                                 Address mask, Address saved, ViewArg x, ViewArg y) {
    launch(StackForward{
        {batch(videos), channels, Index(reach.size()), layers(parameters).data(),
         taps(reach).data(), activation(act), dropout(drop), pointer(mask), pointer(saved)},
        view(x),
        view(y)});
  });
  module.def("stack_backward",
             [](BatchArg videos, Index channels, std::vector<Address> parameters,
                std::vector<TapsArg> reach, ActivationArg act, DropoutArg drop, Address mask,
                Address saved, ViewArg grad_y, ViewArg grad_x, std::vector<Address> grads) {
               launch(StackBackward{{batch(videos), channels, Index(reach.size()),
                                     layers(parameters).data(), taps(reach).data(), activation(act),
                                     dropout(drop), pointer(mask), pointer(saved)},
                                    view(grad_y),
                                    view(grad_x),
                                    layers(grads).data()});
             });
  module.def("causal_stream", [](Address plan, Address weights, Address rings, Address x, Address y,
                                 Index widest, Index position, Index frames) {
    launch(CausalStream{pointer<const Index>(plan), pointer(weights), pointer(rings), pointer(x),
                        pointer(y), widest, position, frames});
  });
}

using TailArg = std::tuple<int, bool, float, int, float, bool, double, bool, int, float>;
// The norm's weight and bias, its moments, and the mask.
using TailAddresses = std::tuple<Address, Address, Address, Address>;

Tail tail(const BatchArg& videos, Index channels, const TailArg& options, std::uint64_t seed,
          const TailAddresses& addresses, const ViewArg& x, const ViewArg& residual) {
  const auto [norm, measures, epsilon, code, slope, gated, rate, channel_dropout, post,
              post_slope] = options;
  const auto [weight, bias, moments, mask] = addresses;
  const auto optional = [](int kind, float own_slope) -> std::optional<Activation> {
    if (kind < 0) return std::nullopt;
    return Activation{Activation::Kind(kind), own_slope};
  };
  return {batch(videos),
          channels,
          Tail::Norm(norm),
          measures,
          epsilon,
          optional(code, slope),
          optional(post, post_slope),
          gated,
          channel_dropout,
          {rate, seed},
          {pointer(weight), pointer(bias)},
          pointer(moments),
          pointer(mask),
          view(x),
          view(residual)};
}

void bind_dropout_add(py::module_& module) {
  module.def("tail_forward",
             [](BatchArg videos, Index channels, TailArg options, std::uint64_t seed,
                TailAddresses addresses, ViewArg x, ViewArg residual, bool has_moments, ViewArg y) {
               launch(TailForward{tail(videos, channels, options, seed, addresses, x, residual),
                                  has_moments, view(y)});
             });
  module.def("tail_backward",
             [](BatchArg videos, Index channels, TailArg options, std::uint64_t seed,
                TailAddresses addresses, ViewArg x, ViewArg residual, ViewArg grad_y,
                ViewArg grad_x, ViewArg grad_residual, Address grads) {
               launch(TailBackward{tail(videos, channels, options, seed, addresses, x, residual),
                                   view(grad_y),
                                   view(grad_x),
                                   view(grad_residual),
                                   {pointer(grads), grads ? pointer(grads) + channels : nullptr}});
             });
}

template <class Call>
void span_max_pool(BatchArg videos, Index channels, Index dense, Address winners, Address from,
                   Address to) {
  launch(Call{{batch(videos), channels, dense, pointer<std::uint8_t>(winners)},
              pointer(from),
              pointer(to)});
}

void bind_span_max_pool(py::module_& module) {
  module.def("span_max_pool_forward", span_max_pool<SpanPoolForward>);
  module.def("span_max_pool_backward", span_max_pool<SpanPoolBackward>);
}

void bind_window_attention(py::module_& module) {
  py::class_<Attention>(module, "Attention")
      .def(py::init([](BatchArg videos, Index key_channels, Index value_channels, WindowArg reach,
                       float scale, Address key_biases, Address log_sums, ViewArg q, ViewArg k,
                       ViewArg v, ViewArg y, Index dilation, DropoutArg drop) {
        return Attention{batch(videos),     key_channels, value_channels,
                         window(reach),     scale,        pointer(key_biases),
                         pointer(log_sums), view(q),      view(k),
                         view(v),           view(y),      dilation,
                         dropout(drop)};
      }))
      .def("forward", [](const Attention& call) { launch(AttentionForward{call}); })
      .def("backward", [](const Attention& call, ViewArg grad_y, ViewArg grad_q, ViewArg grad_k,
                          ViewArg grad_v) {
        launch(AttentionBackward{call, view(grad_y), view(grad_q), view(grad_k), view(grad_v)});
      });
}

void bind_attention_residual(py::module_& module) {
  py::class_<AttentionResidual>(module, "AttentionResidual")
      .def(py::init([](BatchArg videos, Index channels, Index key_channels, Index value_channels,
                       TapsArg reach, WindowArg blocks, float scale, float alpha, float epsilon,
                       ActivationArg act, DropoutArg drop, Address saved, ViewArg x, ViewArg memory,
                       Address frame_mask, Address key_biases) {
        return AttentionResidual{
            batch(videos),      channels,       key_channels, value_channels, taps(reach),
            window(blocks),     scale,          alpha,        epsilon,        activation(act),
            dropout(drop),      pointer(saved), view(x),      view(memory),   pointer(frame_mask),
            pointer(key_biases)};
      }))
      .def("forward",
           [](const AttentionResidual& call, std::vector<Address> parameters, ViewArg y) {
             launch(AttentionResidualForward{call, convolutions(parameters).data(), view(y)});
           })
      .def("backward",
           [](const AttentionResidual& call, std::vector<Address> parameters, ViewArg grad_y,
              ViewArg grad_x, ViewArg grad_memory, std::vector<Address> grads) {
             launch(AttentionResidualBackward{call, convolutions(parameters).data(),
                                              convolutions(grads).data(), view(grad_y),
                                              view(grad_x), view(grad_memory)});
           });
}

void bind_tap_layer(py::module_& module) {
  module.def("tap_layer", [](BatchArg videos, Index channels, TapsArg reach, float epsilon,
                             std::vector<Address> parameters, Address log_sums, ViewArg x,
                             ViewArg share, ViewArg y) {
    launch(TapLayer{batch(videos), channels, taps(reach), epsilon, convolutions(parameters).data(),
                    pointer(log_sums), view(x), view(share), view(y)});
  });
}

void bind_recordings(py::module_& module) {
  module.def("segment_path", [](Index pieces, Index classes, Index longest, Address cuts,
                                Address evidence, std::vector<Address> tables, Address labels) {
    const auto table = [&](int which) { return pointer<double>(tables.at(which)); };
    launch(SegmentPath{pieces, classes, longest, pointer<Index>(cuts), pointer(evidence), table(0),
                       table(1), table(2), table(3), table(4), pointer<Index>(labels)});
  });
  module.def("gather_frames", [](Index channels, Index count, int threads, Address frames,
                                 Address mean, Address deviation, ViewArg x, ViewArg y) {
    launch(GatherFrames{channels, count, threads, pointer<Index>(frames), pointer(mean),
                        pointer(deviation), view(x), view(y)});
  });
}

void bind_segmentation_loss(py::module_& module) {
  module.def("segmentation_loss", [](BatchArg videos, Index stages, Index classes, float cap,
                                     Address logits, Address labels, Address entropy_weights,
                                     Address jump_weights, Address losses, Address grad) {
    launch(Loss{batch(videos), stages, classes, cap, pointer(logits), pointer<Index>(labels),
                pointer(entropy_weights), pointer(jump_weights), pointer(losses), pointer(grad)});
  });
  module.def("frame_smoothing", [](BatchArg videos, Index stages, Index classes, Index channels,
                                   float smoothing, float cap, float sigma, ViewArg features,
                                   Address logits, Address losses, Address grad) {
    launch(FrameSmoothing{batch(videos), stages, classes, channels, smoothing, cap, sigma,
                          view(features), pointer(logits), pointer(losses), pointer(grad)});
  });
}

}  // namespace
}  // namespace dass

PYBIND11_MODULE(_cpu, module) {
  dass::bind_machine(module);
  dass::bind_pool(module);
  dass::bind_ltam(module);
  dass::bind_dilated_conv1d(module);
  dass::bind_dilated_stack(module);
  dass::bind_dropout_add(module);
  dass::bind_window_attention(module);
  dass::bind_attention_residual(module);
  dass::bind_tap_layer(module);
  dass::bind_segmentation_loss(module);
  dass::bind_span_max_pool(module);
  dass::bind_recordings(module);
}
