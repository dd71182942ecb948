// One step of Adam, as torch computes it, and an update of the running mean of the weights.
//
// A first launch of one thread counts the step and works out its factors, so that a replayed
// graph needs nothing from the host.

#include "launch.cuh"

namespace dass::gpu {
namespace {

constexpr int kThreads = 256, kPerThread = 4;

struct Factors {
  float step_size, root_correction, mean_share;
};

struct AdamStep : Adam {
  Factors* factors;
};

__global__ void count_step_kernel(const AdamStep call) {
  const double step = ++*call.steps;
  *call.factors = {float(call.rate / (1 - pow(call.beta1, step))),
                   float(sqrt(1 - pow(call.beta2, step))),
                   float((call.mean_power + 1) / (call.mean_power + step))};
}

// Exact at both ends, as torch's is.
DASS_DEVICE float lerp(float start, float end, float share) {
  return share < 0.5f ? start + share * (end - start) : end - (end - start) * (1 - share);
}

__global__ void __launch_bounds__(kThreads) adam_kernel(const AdamStep call) {
  const Factors factors = *call.factors;
  const Index first = Index(blockIdx.x) * kThreads * kPerThread + threadIdx.x;
  // All the loads come first, since the compiler must assume that the stores alias them.
  float weight[kPerThread], grad[kPerThread], average[kPerThread], square[kPerThread];
  float mean[kPerThread];
  DASS_UNROLL
  for (int i = 0; i < kPerThread; ++i) {
    const Index at = first + i * kThreads;
    const bool own = at < call.size;
    weight[i] = own ? call.weights[at] : 0, grad[i] = own ? call.grad[at] : 0;
    average[i] = own ? call.exp_avg[at] : 0, square[i] = own ? call.exp_avg_sq[at] : 0;
    mean[i] = own && call.mean ? call.mean[at] : 0;
  }
  const float decay = call.weight_decay, epsilon = call.epsilon;
  const float share1 = 1 - call.beta1, share2 = 1 - call.beta2;
  DASS_UNROLL
  for (int i = 0; i < kPerThread; ++i) {
    const Index at = first + i * kThreads;
    if (at >= call.size) return;
    if (decay != 0) grad[i] += decay * weight[i];
    call.exp_avg[at] = average[i] = lerp(average[i], grad[i], share1);
    call.exp_avg_sq[at] = square[i] = lerp(square[i], grad[i] * grad[i], share2);
    const float spread = sqrtf(square[i]) / factors.root_correction + epsilon;
    call.weights[at] = weight[i] -= factors.step_size * average[i] / spread;
    if (call.mean) call.mean[at] = lerp(mean[i], weight[i], factors.mean_share);
  }
}

}  // namespace

void run(const Adam& call, const Queue& queue) {
  const AdamStep step{call, queue.allocate<Factors>(1)};
  launch_kernel(count_step_kernel, {1, 1, 1}, step, queue);
  launch_kernel(adam_kernel, {ceil_div<Index>(call.size, kThreads * kPerThread), 1, kThreads}, step,
                queue);
}

}  // namespace dass::gpu
