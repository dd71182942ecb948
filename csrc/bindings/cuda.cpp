// dass_kernels._cuda. It takes addresses, strides and a stream, and links neither torch nor the
// driver, so it builds and imports without a GPU. dass_kernels/cuda holds its only callers.

#include <pybind11/pybind11.h>

#include <tuple>

#include "../cuda/calls.h"

namespace py = pybind11;

namespace dass::gpu {
namespace {

using Address = std::uintptr_t;
using StreamArg = std::tuple<int, Address>;
using BatchArg = std::tuple<int, int, Address>;
using ViewArg = std::tuple<Address, int, int, Index, Index, Index>;
using TapsArg = std::tuple<int, int, int, int>;
using DropoutArg = std::tuple<Address, int, std::uint32_t, float>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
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

template <class Call>
void submit(const StreamArg& stream, const Call& call) {
  const py::gil_scoped_release release;
  launch(call, {std::get<0>(stream), pointer(std::get<1>(stream))});
}

void bind_convolutions(py::module_& module) {
  module.def("convolve", [](StreamArg stream, BatchArg videos, int precision, ViewArg from,
                            ViewArg to, TapsArg reach, Address weights, Address bias,
                            DropoutArg drop, bool drops_output) {
    submit(stream, Convolve{batch(videos), Precision(precision), view(from), view(to), taps(reach),
                            pointer(weights), pointer<float>(bias), dropout(drop), drops_output});
  });
  module.def("weight_grads", [](StreamArg stream, BatchArg videos, int precision, ViewArg x,
                                ViewArg grad, TapsArg reach, Address dilations, int layers,
                                int splits, DropoutArg drop, Address partials) {
    submit(stream, WeightGrads{batch(videos), Precision(precision), view(x), view(grad),
                               taps(reach), pointer<int>(dilations), layers, splits, dropout(drop),
                               pointer<float>(partials)});
  });
  module.def("layer_forward", [](StreamArg stream, BatchArg videos, int precision, ViewArg x,
                                 ViewArg y, ViewArg x_copy, ViewArg hidden, TapsArg reach,
                                 Address weights, Address biases, DropoutArg drop, Address mask) {
    submit(stream, LayerForward{batch(videos), Precision(precision), view(x), view(y), view(x_copy),
                                view(hidden), taps(reach), pointer(weights), pointer<float>(biases),
                                dropout(drop), pointer<float>(mask)});
  });
  module.def("layer_backward",
             [](StreamArg stream, BatchArg videos, int precision, ViewArg upstream, ViewArg grad,
                ViewArg hidden_grad_above, TapsArg taps_above, Address weights_above,
                ViewArg hidden, ViewArg branch_grad, ViewArg hidden_grad, Address pointwise,
                DropoutArg drop, Address mask, int dilation, Address dilation_slot) {
               submit(stream,
                      LayerBackward{batch(videos), Precision(precision), view(upstream), view(grad),
                                    view(hidden_grad_above), taps(taps_above),
                                    pointer(weights_above), view(hidden), view(branch_grad),
                                    view(hidden_grad), pointer(pointwise), dropout(drop),
                                    pointer<float>(mask), dilation, pointer<int>(dilation_slot)});
             });
}

void bind_ltam(py::module_& module) {
  module.def("ltam_rows", ltam_rows);
  module.def("ltam_correlate", [](StreamArg stream, BatchArg videos, ViewArg x, ViewArg grad_y,
                                  int radius, int rows, Address partials) {
    submit(stream, LtamCorrelate{batch(videos), view(x), view(grad_y), radius, rows,
                                 pointer<float>(partials)});
  });
  module.def("ltam_taps", [](StreamArg stream, BatchArg videos, int radius, int rows, double scale,
                             bool per_frame, bool backward, Address partials, Address sums,
                             Address attention, Address taps) {
    submit(stream, LtamTaps{batch(videos), radius, rows, scale, per_frame, backward,
                            pointer<float>(partials), pointer<double>(sums),
                            pointer<double>(attention), pointer<float>(taps)});
  });
  module.def("ltam_filter", [](StreamArg stream, BatchArg videos, ViewArg signal, ViewArg x,
                               ViewArg y, int radius, Address taps) {
    submit(stream,
           LtamFilter{batch(videos), view(signal), view(x), view(y), radius, pointer<float>(taps)});
  });
}

void bind_dropout_add(py::module_& module) {
  module.def("dropout_add", [](StreamArg stream, BatchArg videos, ViewArg x, ViewArg gate,
                               ViewArg residual, ViewArg y, DropoutArg drop) {
    submit(stream,
           DropoutAdd{batch(videos), view(x), view(gate), view(residual), view(y), dropout(drop)});
  });
}

void bind_segmentation_loss(py::module_& module) {
  module.def(
      "segmentation_loss", [](StreamArg stream, BatchArg videos, int stages, int classes, float cap,
                              Address logits, Address labels, Address entropy_weights,
                              Address jump_weights, Address losses, Address grad) {
        submit(stream,
               Loss{batch(videos), stages, classes, cap, pointer<float>(logits),
                    pointer<Index>(labels), pointer<float>(entropy_weights),
                    pointer<float>(jump_weights), pointer<float>(losses), pointer<float>(grad)});
      });
}

}  // namespace
}  // namespace dass::gpu

PYBIND11_MODULE(_cuda, module) {
  module.def("why_unusable", dass::gpu::why_unusable);
  dass::gpu::bind_convolutions(module);
  dass::gpu::bind_ltam(module);
  dass::gpu::bind_dropout_add(module);
  dass::gpu::bind_segmentation_loss(module);
}
