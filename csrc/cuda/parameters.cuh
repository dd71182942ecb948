// Parameters as the general kernels read them, and their gradients.
#pragma once

#include "tile.cuh"

namespace dass::gpu {

struct Shape {
  int outs, ins, taps;

  Index weight_size() const { return Index(outs) * ins * taps; }
  Index size() const { return weight_size() + outs; }
};

// A weight and a bias for each shape. A shorter list has one flat run in it, which starts with the
// convolution `first`, or with the first of all if it is alone.
inline Parameters unflatten(const Parameters& parameters, const std::vector<Shape>& shapes,
                            int first = 0) {
  if (parameters.size() == 2 * shapes.size()) return parameters;
  const auto run = parameters.begin() + (parameters.size() == 1 ? 0 : 2 * first);
  Parameters apart(parameters.begin(), run);
  for (float* next = *run; apart.size() + (parameters.end() - run - 1) < 2 * shapes.size();) {
    const Shape& shape = shapes[apart.size() / 2];
    apart.insert(apart.end(), {next, next + shape.weight_size()});
    next += shape.size();
  }
  apart.insert(apart.end(), run + 1, parameters.end());
  return apart;
}

__host__ __device__ inline int padded(int channels) { return ceil_div(channels, kTile) * kTile; }

// Each convolution's (taps, from, to) in the products' dtype, and its bias, in whole tiles.
struct PackedParameters {
  std::vector<const void*> weights;
  const float* biases;  // end to end
};
// All the shapes have the same widths. With `transposed`, weights take outputs to inputs.
PackedParameters pack(const Parameters& parameters, const std::vector<Shape>& shapes,
                      Precision precision, bool transposed, const Queue& queue);

// With `dilations`, x and grad each hold two planes a layer, and taps.first and taps.step are in
// units of that layer's dilation.
struct WeightGrads {
  Batch batch;
  Precision precision;
  View x, grad;
  Taps taps;
  const int* dilations;
  int layers;
  Dropout dropout;
  int splits = 0;
  float* partials = nullptr;  // (splits, layers, parameters)
};
// Fills `grads` as nn.Conv1d orders weight and bias.
void sum_weight_grads(WeightGrads call, float* grads, const Queue& queue);

// The elements from one saved activation of a stack to the next, as in dass_kernels/gpu.
__host__ __device__ inline Index plane_size(const Batch& batch, int channels) {
  return ceil_div<Index>(Index(batch.videos) * batch.frames * channels, 8) * 8;
}

}  // namespace dass::gpu
