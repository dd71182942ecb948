// Packs a narrow stage's weights for rows.cuh, and computes their gradients.
//
// For the gradients, a warp owns one slot's 64 × 64 sums over a range of frames. Its TF32 products
// sum over frames, are exact for both half types, and read both operands straight from the planes.
// A second launch adds the partial sums in order.

#include "narrow.cuh"

namespace dass::gpu {
namespace {

template <class Operand>
__global__ void __launch_bounds__(kThreads) pack_slots_kernel(const PackSlots call) {
  if (!kHasTensorCores) return;
  const bool backward = int(blockIdx.y) >= call.count;
  const int index = blockIdx.y % call.count, vector = blockIdx.x * kThreads + threadIdx.x;
  const Slot slot = call.slots[backward ? call.count - 1 - index : index];
  const int g = vector % 32 / 4, t = vector % 4, group = vector / 32;
  // For the n-th product of eight columns, the lane's k-th depth among channels 16j to 16j + 15.
  const auto at = [&](int n, int j, int k) {
    const int column = n / 2 * 16 + g / 2 * 4 + n % 2 * 2 + g % 2, depth = 16 * j + 4 * t + k;
    const int out = backward ? depth : column, in = backward ? column : depth;
    return out < slot.outs && in < slot.ins ? slot.weight[(out * slot.ins + in) * slot.taps] : 0.f;
  };
  uint4& to = (backward ? call.backward : call.forward)[index * kSlotVectors<Operand> + vector];
  if constexpr (sizeof(Operand) == 2) {
    const int j = group / 4, n = group % 4 * 2;
    const auto pair = [&](int n, int k) {
      return round_to_pair<Operand>(at(n, j, k), at(n, j, k + 1));
    };
    to = {pair(n, 0), pair(n, 2), pair(n + 1, 0), pair(n + 1, 2)};
  } else {
    const auto one = [&](int k) { return round_to_tf32(at(group % 8, group / 8, k)); };
    to = {one(0), one(1), one(2), one(3)};
  }
  if (!backward && vector < kTile)
    call.biases[index * kTile + vector] = slot.bias && vector < slot.outs ? slot.bias[vector] : 0;
}

// A lane's sums: 32 quads of the weight's gradient, and 2 of the bias's.
constexpr int kWeightQuads = 32, kSumQuads = 34, kSlotsPerBlock = 4, kStepFrames = 8;
// One block for each multiprocessor of an H100. A constant, so that the order of the sums is the
// same on every card.
constexpr int kWantedBlocks = 132, kMinStepsPerSplit = 8;

struct PartialGrads {
  Batch batch;
  int row, count;
  const void *planes, *grads;
  Quad* partials;  // (splits, slots, kSumQuads, lanes)
  SlotSources sources[kMaxSlots];
};

struct PartialMemory {
  Quad sums[kSlotsPerBlock][kSumQuads][32];
};

// Lane 4g + t holds frames t and t + 4, and of each the channels 32h + 4g + i as its value 4h + i.
template <class T>
struct Step {
  RawQuad<T> grad[2][2], x[2][2];
};

DASS_DEVICE int channel_in_step(int g, int value) { return value / 4 * 32 + 4 * g + value % 4; }

// Two warps share each slot of a block.
template <class T>
__global__ void __launch_bounds__(kThreads) partial_grads_kernel(const PartialGrads call) {
  if (!kHasTensorCores) return;
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4, frames = call.batch.frames;
  const int own = threadIdx.x / 32 % kSlotsPerBlock, half = threadIdx.x / 32 / kSlotsPerBlock;
  const int slot = blockIdx.y * kSlotsPerBlock + own;
  const SlotSources sources = call.sources[min(slot, call.count - 1)];

  const int per_video = ceil_div(frames, kStepFrames), part = 2 * blockIdx.x + half;
  const Index all = Index(call.batch.videos) * per_video, begin = all * part / (2 * gridDim.x);
  const int steps = slot < call.count ? int(all * (part + 1) / (2 * gridDim.x) - begin) : 0;
  int video = int(begin / per_video), frame = int(begin % per_video) * kStepFrames + t;
  int length = video_length(call.batch, video), left = steps;

  const Index plane = Index(call.batch.videos) * frames * call.row;
  Index at = (Index(video) * frames + frame) * call.row + 4 * g;
  const Index x_start = sources.plane * plane + Index(sources.offset) * call.row;
  const T* grads = static_cast<const T*>(call.grads) + sources.grad_plane * plane;
  const auto load = [&](Step<T>& step) {
    step = {};
    DASS_UNROLL
    for (int k = 0; k < 2; ++k) {
      // A padding frame must read no x: its gradient is zero, but zero times infinity is NaN.
      const bool real = left > 0 && frame + 4 * k < length;
      const bool reaches = real && unsigned(frame + 4 * k + sources.offset) < unsigned(length);
      DASS_UNROLL
      for (int h = 0; h < 2; ++h) {
        const Index element = at + 4 * k * call.row + 32 * h;
        if (32 * h + 4 * g >= call.row) continue;
        if (real) step.grad[k][h].load(grads + element);
        if (reaches) step.x[k][h].load(static_cast<const T*>(call.planes) + (x_start + element));
      }
    }
    --left, frame += kStepFrames, at += kStepFrames * call.row;
    if (frame - t >= frames && left > 0) {
      at -= (frame - t - frames) * call.row;
      frame = t, length = video_length(call.batch, ++video);
    }
  };

  Quad sums[kSumQuads] = {};
  const auto add = [&](const Step<T>& step) {
    const auto grad = [&](int k, int value) { return step.grad[k][value / 4].value(value % 4); };
    std::uint32_t b[8][2];
    DASS_UNROLL
    for (int n = 0; n < 8; ++n) {
      b[n][0] = round_to_tf32(step.x[0][n / 4].value(n % 4));
      b[n][1] = round_to_tf32(step.x[1][n / 4].value(n % 4));
      sums[kWeightQuads + n / 4].lane[n % 4] += grad(0, n) + grad(1, n);
    }
    DASS_UNROLL
    for (int m = 0; m < 4; ++m) {
      const std::uint32_t a[] = {round_to_tf32(grad(0, 2 * m)), round_to_tf32(grad(0, 2 * m + 1)),
                                 round_to_tf32(grad(1, 2 * m)), round_to_tf32(grad(1, 2 * m + 1))};
      DASS_UNROLL
      for (int n = 0; n < 8; ++n) {
        float (&c)[4] = sums[8 * m + n].lane;
        mma<float>(c[0], c[1], c[2], c[3], a, b[n][0], b[n][1]);
      }
    }
  };
  Step<T> even, odd;
  load(even), load(odd);
  for (int step = 0; step < steps; step += 2) add(even), load(even), add(odd), load(odd);

  auto& others = shared_memory<PartialMemory>().sums[own];
  if (half) {
    DASS_UNROLL
    for (int i = 0; i < kSumQuads; ++i) others[i][lane] = sums[i];
  }
  __syncthreads();
  if (half || slot >= call.count) return;
  Quad* partials = call.partials + (blockIdx.x * call.count + slot) * kSumQuads * 32;
  DASS_UNROLL
  for (int i = 0; i < kSumQuads; ++i) partials[i * 32 + lane] = sums[i] + others[i][lane];
}

struct FinishGrads {
  const float* partials;
  int splits;
  Slot results[kMaxSlots];
};

// A thread adds the splits of one sum, and puts it where nn.Conv1d has it.
__global__ void __launch_bounds__(128) finish_grads_kernel(const FinishGrads call) {
  const int quad = blockIdx.x, c = threadIdx.x % 4, t = threadIdx.x / 4 % 4, g = threadIdx.x / 16;
  const Slot slot = call.results[blockIdx.y];
  float sum = 0;
  _Pragma("unroll 12") for (int split = 0; split < call.splits; ++split) {
    sum += call.partials[((split * gridDim.y + blockIdx.y) * kSumQuads + quad) * 128 + threadIdx.x];
  }
  if (quad < kWeightQuads) {
    const int out = channel_in_step(g, quad / 8 * 2 + c / 2);
    const int in = channel_in_step(2 * t + c % 2, quad % 8);
    if (out < slot.outs && in < slot.ins) slot.weight[(out * slot.ins + in) * slot.taps] = sum;
  } else {
    sum += __shfl_xor_sync(~0u, sum, 4);
    sum += __shfl_xor_sync(~0u, sum, 8);
    const int out = channel_in_step(g, (quad - kWeightQuads) * 4 + c);
    if (slot.bias && t == 0 && out < slot.outs) slot.bias[out] = sum;
  }
}

}  // namespace

void launch(const PackSlots& call, Precision precision, const Queue& queue) {
  with_operands(precision, Dtype::float32, [&](auto operand, auto) {
    using Operand = decltype(operand);
    launch_kernel(
        pack_slots_kernel<Operand>,
        {kSlotVectors<Operand> / kThreads, call.count * (call.backward ? 2 : 1), kThreads}, call,
        queue);
  });
}

void launch(const SlotGrads& call, Dtype dtype, const Queue& queue) {
  const int count = call.sources.size(), groups = ceil_div(count, kSlotsPerBlock);
  const Index steps = Index(call.batch.videos) * ceil_div(call.batch.frames, kStepFrames);
  const int splits = std::clamp<Index>(steps / kMinStepsPerSplit, 1, kWantedBlocks / groups);
  Quad* partials = queue.allocate<Quad>(splits * count * kSumQuads * 32);

  PartialGrads first{call.batch, call.row, count, call.planes, call.grads, partials};
  std::copy(call.sources.begin(), call.sources.end(), first.sources);
  with_dtype(dtype, [&](auto stored) {
    launch_kernel(partial_grads_kernel<decltype(stored)>,
                  {splits, groups, kThreads, sizeof(PartialMemory)}, first, queue);
  });
  FinishGrads second{partials->lane, splits};
  std::copy(call.results.begin(), call.results.end(), second.results);
  launch_kernel(finish_grads_kernel, {kSumQuads, count, 128}, second, queue);
}

}  // namespace dass::gpu
