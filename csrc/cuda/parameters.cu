// Packs parameters for the general kernels, and adds up partial sums.

#include "parameters.cuh"

namespace dass::gpu {
namespace {

constexpr int kConvolutionsPerLaunch = 64;

struct Pack {
  int outs, ins;
  bool transposed;
  float* biases;
  struct {
    const float *weight, *bias;
    void* packed;
    int taps;
  } convolutions[kConvolutionsPerLaunch];
};

// A thread takes one input and output, with all their taps.
template <class Operand>
__global__ void __launch_bounds__(kThreads) pack_kernel(const Pack call) {
  const auto own = call.convolutions[blockIdx.y];
  const int columns = padded(call.transposed ? call.ins : call.outs);
  const Index size = Index(padded(call.ins)) * padded(call.outs);
  const Index index = Index(blockIdx.x) * kThreads + threadIdx.x;
  const int row = index / columns, column = index % columns;
  const int out = call.transposed ? row : column, in = call.transposed ? column : row;
  const bool real = out < call.outs && in < call.ins;
  for (int tap = 0; tap < own.taps; ++tap)
    static_cast<Operand*>(own.packed)[tap * size + index] =
        from_float<Operand>(real ? own.weight[(Index(out) * call.ins + in) * own.taps + tap] : 0);
  if (in == 0)
    call.biases[blockIdx.y * padded(call.outs) + out] = real && own.bias ? own.bias[out] : 0;
}

struct SumMemory {
  float values[kThreads];
};

// `width` threads take consecutive elements, and those a multiple of it apart share one.
struct SharedSum : SplitSum {
  int width;
};

template <class T>
__global__ void __launch_bounds__(kThreads) split_sum_kernel(const SharedSum call) {
  const Index index = Index(blockIdx.x) * call.width + threadIdx.x % call.width;
  float sum = 0;
  if (index < call.size) {
    _Pragma("unroll 4") for (Index split = threadIdx.x / call.width; split < call.splits;
                             split += kThreads / call.width) {
      sum += call.partials[split * call.size + index];
    }
  }
  sum = reduce(shared_memory<SumMemory>().values, sum, call.width,
               [](float a, float b) { return a + b; });
  if (index < call.size && int(threadIdx.x) < call.width)
    static_cast<T*>(call.total)[index] = from_float<T>(call.factor ? sum * *call.factor : sum);
}

}  // namespace

PackedParameters pack(const Parameters& parameters, const std::vector<Shape>& shapes,
                      Precision precision, bool transposed, const Queue& queue) {
  const Parameters apart = unflatten(parameters, shapes);
  const int count = shapes.size(), outs = shapes[0].outs, ins = shapes[0].ins;
  const Index size = Index(padded(ins)) * padded(outs), bytes = bytes_of(operand_dtype(precision));
  Index taps = 0;
  for (const Shape& shape : shapes) taps += shape.taps;
  char* next = queue.allocate<char>(taps * size * bytes + count * padded(outs) * sizeof(float));
  float* biases = reinterpret_cast<float*>(next + taps * size * bytes);

  PackedParameters packed{{}, biases};
  for (int first = 0; first < count; first += kConvolutionsPerLaunch) {
    Pack call{outs, ins, transposed, biases + first * padded(outs)};
    const int own = std::min(count - first, kConvolutionsPerLaunch);
    for (int index = first; index < first + own; ++index) {
      call.convolutions[index - first] = {apart[2 * index], apart[2 * index + 1], next,
                                          shapes[index].taps};
      packed.weights.push_back(next);
      next += shapes[index].taps * size * bytes;
    }
    with_dtype(operand_dtype(precision), [&](auto operand) {
      launch_kernel(pack_kernel<decltype(operand)>, {size / kThreads, own, kThreads}, call, queue);
    });
  }
  return packed;
}

void run(const SplitSum& call, const Queue& queue) {
  // Threads share an element while each still has some splits, and a warp reads whole lines.
  int width = kThreads;
  while (width > std::min<Index>(call.size, 32) && call.splits * width >= 8 * kThreads) width /= 2;
  with_dtype(call.dtype, [&](auto stored) {
    launch_kernel(split_sum_kernel<decltype(stored)>,
                  {ceil_div<Index>(call.size, width), 1, kThreads, sizeof(SumMemory)},
                  SharedSum{call, width}, queue);
  });
}

}  // namespace dass::gpu
