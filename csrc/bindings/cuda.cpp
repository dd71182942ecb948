// dass_kernels._cuda. It takes addresses, strides and a stream, and links neither torch nor the
// driver, so it builds and imports without a GPU. dass_kernels/cuda holds its only callers.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "../cuda/calls.h"

namespace py = pybind11;

namespace dass::gpu {
namespace {

using Address = std::uintptr_t;
// The device, the stream, and a function from a number of bytes to a new tensor of that size.
using QueueArg = std::tuple<int, Address, py::object>;
using BatchArg = std::tuple<int, int, Address>;
using ViewArg = std::tuple<Address, int, int, Index, Index, Index>;
using TapsArg = std::tuple<int, int, int, int>;
using DropoutArg = std::tuple<Address, int, std::uint32_t, float>;
using LtamArg = std::tuple<int, double, bool, Address>;
using Addresses = std::vector<Address>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

template <class From, class Convert>
auto each(const std::vector<From>& args, Convert convert) {
  std::vector<decltype(convert(args[0]))> converted;
  for (const From& arg : args) converted.push_back(convert(arg));
  return converted;
}

Batch batch(const BatchArg& arg) {
  const auto [videos, frames, lengths] = arg;
  return {videos, frames, pointer<const Index>(lengths)};
}

View view(const ViewArg& arg) {
  const auto [data, dtype, channels, video_stride, channel_stride, frame_stride] = arg;
  const Address quad_bytes = Dtype(dtype) == Dtype::float32 ? 16 : 8;
  const bool vectors = channel_stride == 1 && data % quad_bytes == 0 && channels % 4 == 0 &&
                       video_stride % 4 == 0 && frame_stride % 4 == 0;
  return {pointer(data),  Dtype(dtype), channels, video_stride,
          channel_stride, frame_stride, vectors};
}

Taps taps(const TapsArg& arg) {
  const auto [count, first, step, spread] = arg;
  return {count, first, step, spread};
}

Dropout dropout(const DropoutArg& arg) {
  const auto [seed, offset, threshold, scale] = arg;
  return {pointer<const Index>(seed), offset, threshold, scale};
}

Ltam ltam(const LtamArg& arg) {
  const auto [radius, scale, per_frame, attention] = arg;
  return {radius, scale, per_frame, pointer<double>(attention)};
}

// Scratch tensors live until the launches are queued. torch then reuses them in stream order.
template <class Work>
void submit(const QueueArg& arg, Work work) {
  py::list scratch;
  const Queue queue{std::get<0>(arg), pointer(std::get<1>(arg)), [&](Index bytes) {
                      const py::gil_scoped_acquire acquire;
                      const py::object tensor = std::get<2>(arg)(bytes);
                      scratch.append(tensor);
                      return pointer(tensor.attr("data_ptr")().cast<Address>());
                    }};
  const py::gil_scoped_release release;
  use_card(queue.device);
  work(queue);
}

// For the ops whose backward pass is their forward call with somewhere to put the gradients.
template <class Call>
void submit_pass(const QueueArg& arg, const Call& call, Address grads) {
  submit(arg, [&](const Queue& queue) {
    grads ? backward(call, pointer<float>(grads), queue) : forward(call, queue);
  });
}

template <class Call>
void submit_run(const QueueArg& arg, const Call& call) {
  submit(arg, [&](const Queue& queue) { run(call, queue); });
}

void bind_convolutions(py::module_& module) {
  // Given `input`, this is the backward pass.
  module.def("convolution", [](QueueArg arg, BatchArg videos, int precision, ViewArg x, ViewArg y,
                               Addresses parameters, TapsArg reach, DropoutArg drop, ViewArg input,
                               Address grads) {
    const Convolution call{
        batch(videos), Precision(precision), view(x), view(y), each(parameters, pointer<float>),
        taps(reach),   dropout(drop)};
    submit(arg, [&](const Queue& queue) {
      if (view(input).data) return backward(call, view(input), pointer<float>(grads), queue);
      forward(call, queue);
    });
  });
  module.def("stack", [](QueueArg arg, BatchArg videos, int precision, ViewArg x, ViewArg y,
                         Addresses parameters, std::vector<int> dilations, TapsArg reach,
                         DropoutArg drop, Address mask, Address saved, Address grads) {
    submit_pass(arg,
                Stack{batch(videos), Precision(precision), view(x), view(y),
                      each(parameters, pointer<float>), dilations, taps(reach), dropout(drop),
                      pointer<float>(mask), pointer(saved)},
                grads);
  });
  module.def("stage",
             [](QueueArg arg, BatchArg videos, int precision, ViewArg x, ViewArg y,
                Addresses parameters, int channels, bool has_softmax, bool has_entry, bool is_dual,
                bool has_classifier, std::vector<int> dilations, TapsArg reach, DropoutArg drop,
                Address mask, bool attends, ViewArg positions, DropoutArg position_drop,
                LtamArg attention, Address planes, Address packed, Address grads) {
               submit_pass(arg,
                           Stage{batch(videos),
                                 Precision(precision),
                                 view(x),
                                 view(y),
                                 each(parameters, pointer<float>),
                                 channels,
                                 has_softmax,
                                 has_entry,
                                 is_dual,
                                 has_classifier,
                                 dilations,
                                 taps(reach),
                                 dropout(drop),
                                 pointer<float>(mask),
                                 attends,
                                 view(positions),
                                 dropout(position_drop),
                                 ltam(attention),
                                 pointer(planes),
                                 pointer(packed)},
                           grads);
             });
}

void bind_others(py::module_& module) {
  module.def("ltam", [](QueueArg arg, BatchArg videos, LtamArg attention, ViewArg x, ViewArg grad_y,
                        ViewArg result) {
    submit(arg, [&](const Queue& queue) {
      run(ltam(attention), batch(videos), view(x), view(grad_y), view(result), queue);
    });
  });
  module.def("dropout_add", [](QueueArg arg, BatchArg videos, ViewArg x, ViewArg gate,
                               ViewArg residual, ViewArg y, DropoutArg drop) {
    submit_run(arg, DropoutAdd{batch(videos), view(x), View{}, view(gate), view(residual), view(y),
                               dropout(drop)});
  });
  module.def("loss", [](QueueArg arg, BatchArg videos, std::vector<ViewArg> stages, Address labels,
                        Address weights, float smoothing, float cap, Address loss, Address grad) {
    submit_run(arg, Loss{batch(videos), each(stages, view), pointer<Index>(labels),
                         pointer<float>(weights), smoothing, cap, pointer<float>(loss),
                         pointer<float>(grad)});
  });
  module.def("scale",
             [](QueueArg arg, Address values, Index size, Address to, int dtype, Address factor) {
               submit_run(arg, SplitSum{pointer<float>(values), 1, size, pointer(to), Dtype(dtype),
                                        pointer<float>(factor)});
             });
  module.def(
      "adam", [](QueueArg arg, Index size, Addresses state, double rate, double beta1, double beta2,
                 double epsilon, double weight_decay, Address mean, double mean_power) {
        const std::vector<float*> at = each(state, pointer<float>);
        submit_run(arg, Adam{size, at.at(0), at.at(1), at.at(2), at.at(3), at.at(4), rate, beta1,
                             beta2, epsilon, weight_decay, pointer<float>(mean), mean_power});
      });
}

}  // namespace
}  // namespace dass::gpu

PYBIND11_MODULE(_cuda, module) {
  module.attr("MAX_SLOTS") = dass::gpu::kMaxSlots;
  module.def("card", [](int device) {
    const dass::gpu::Card& card = dass::gpu::use_card(device);
    return std::tuple(card.architecture, card.shared_bytes);
  });
  dass::gpu::bind_convolutions(module);
  dass::gpu::bind_others(module);
}
