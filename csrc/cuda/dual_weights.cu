// MS-TCN++'s layer has two dilated convolutions w[0] and w[1], and a 1×1 with halves f[0] and f[1]
// on their results. With a[b] = f[b] · w[b], its five taps at −d₀, −d₁, 0, d₁ and d₀ are
//
//   a[0][0],  a[1][0],  a[0][1] + a[1][1],  a[1][2],  a[0][2]
//
// A block takes one channel of one layer, in float32.

#include "narrow.cuh"

namespace dass::gpu {
namespace {

constexpr int kBranchTaps = 3;

DASS_DEVICE int folded_tap(int branch, int tap) { return branch ? tap + 1 : 2 * tap; }

struct DualLayer {
  const DualLayers& layers;
  int width = layers.channels;
  float* folded = layers.folded + blockIdx.y * width * (width * kDualTaps + 1);
  float* folded_bias = folded + width * width * kDualTaps;

  DASS_DEVICE const float* parameter(int index) const {
    return layers.parameters[blockIdx.y][index];
  }
  // Branch 2 is the 1×1.
  DASS_DEVICE float bias(int branch, int channel) const {
    return parameter(2 * branch + 1) ? parameter(2 * branch + 1)[channel] : 0;
  }
  DASS_DEVICE float fusion(int out, int branch, int middle) const {
    return parameter(4)[(2 * out + branch) * width + middle];
  }
  // `column` counts inputs and taps together.
  DASS_DEVICE float weight(int branch, int middle, int column) const {
    return parameter(2 * branch)[middle * width * kBranchTaps + column];
  }
  DASS_DEVICE float folded_at(int out, int branch, int column) const {
    const int in = column / kBranchTaps, tap = folded_tap(branch, column % kBranchTaps);
    return folded[(out * width + in) * kDualTaps + tap];
  }
};

__global__ void __launch_bounds__(kThreads) fold_kernel(const __grid_constant__ DualLayers layers) {
  const DualLayer layer{layers};
  const int out = blockIdx.x, width = layer.width, column = threadIdx.x;
  const bool is_weight = column < width * kBranchTaps;
  if (column > width * kBranchTaps) return;
  float sums[2] = {};
  DASS_UNROLL
  for (int branch = 0; branch < 2; ++branch) {
    _Pragma("unroll 8") for (int middle = 0; middle < width; ++middle) {
      const float value =
          is_weight ? layer.weight(branch, middle, column) : layer.bias(branch, middle);
      sums[branch] += layer.fusion(out, branch, middle) * value;
    }
  }
  const int tap = column % kBranchTaps;
  float* taps = layer.folded + (out * width + column / kBranchTaps) * kDualTaps;
  if (!is_weight)
    layer.folded_bias[out] = sums[0] + sums[1] + layer.bias(2, out);
  else if (tap == 1)
    taps[2] = sums[0] + sums[1];
  else
    taps[folded_tap(0, tap)] = sums[0], taps[folded_tap(1, tap)] = sums[1];
}

// Here `folded` holds gradients.
__global__ void __launch_bounds__(kThreads)
    unfold_kernel(const __grid_constant__ DualLayers layers) {
  const DualLayer layer{layers};
  const int channel = blockIdx.x, width = layer.width, columns = width * kBranchTaps;
  const int branch_size = width * (columns + 1), lane = threadIdx.x % 32;
  float* grads = layers.grads + blockIdx.y * (2 * branch_size + width * (2 * width + 1));

  // This channel's row of each branch's weight, and its bias.
  const int column = threadIdx.x;
  for (int branch = 0; branch < 2 && column <= columns; ++branch) {
    float sum = 0;
    _Pragma("unroll 8") for (int out = 0; out < width; ++out) {
      sum += layer.fusion(out, branch, channel) *
             (column < columns ? layer.folded_at(out, branch, column) : layer.folded_bias[out]);
    }
    const int at = column < columns ? channel * columns + column : width * columns + channel;
    grads[branch * branch_size + at] = sum;
  }

  // Its row of the 1×1, a warp to each element.
  float* fusion = grads + 2 * branch_size;
  for (int index = threadIdx.x / 32; index < 2 * width; index += kThreads / 32) {
    const int branch = index / width, middle = index % width;
    float sum = lane == 0 ? layer.folded_bias[channel] * layer.bias(branch, middle) : 0;
    for (int other = lane; other < columns; other += 32)
      sum += layer.folded_at(channel, branch, other) * layer.weight(branch, middle, other);
    DASS_UNROLL
    for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (lane == 0) fusion[channel * 2 * width + index] = sum;
  }
  if (threadIdx.x == 0) fusion[2 * width * width + channel] = layer.folded_bias[channel];
}

}  // namespace

void fold(const DualLayers& layers, const Queue& queue) {
  static_assert(kTile * kBranchTaps < kThreads, "a thread for each column, and one for the bias");
  launch_kernel(fold_kernel, {layers.channels, layers.count, kThreads}, layers, queue);
}

void unfold_grads(const DualLayers& layers, const Queue& queue) {
  launch_kernel(unfold_kernel, {layers.channels, layers.count, kThreads}, layers, queue);
}

}  // namespace dass::gpu
