// The elementwise activations; dass_kernels/reference/activation.py defines them.
//
// As in PyTorch, NaN passes through, and x · gate(x) is NaN at −∞.
#pragma once

#include "exp.h"

namespace dass::DASS_ISA {

// An activation's value and derivative. The compiler drops whichever the caller does not read.
struct Activated {
  Vec value, derivative;
};

inline DASS_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// e^x − 1 for x ≤ 0. Near zero, the subtraction would leave few digits.
inline DASS_INLINE Vec expm1(Vec x) {
  Vec series = splat(1 / 5040.f);
  DASS_UNROLL
  for (float term : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f})
    series = series * x + term;
  return x > -0.4f ? series * x : exp(x) - 1;
}

inline DASS_INLINE Activated sigmoid(Vec x) {
  const Vec small = exp(-magnitude(x)), upper = 1 / (1 + small), lower = small * upper;
  return {x < 0 ? lower : upper, lower * upper};
}

// The normal distribution, to 1e-7, and its density: formula 26.2.17 of Abramowitz and Stegun.
inline DASS_INLINE Activated normal_distribution(Vec x) {
  const Vec density = 0.39894228f * exp2(x * x * (-0.5f * kLog2E));
  const Vec t = 1 / (1 + 0.2316419f * magnitude(x));
  Vec series = splat(1.330274429f);
  DASS_UNROLL
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f})
    series = series * t + term;
  const Vec tail = density * t * series;
  return {x < 0 ? tail : 1 - tail, density};
}

// (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2.
inline DASS_INLINE Activated approximate_normal_distribution(Vec x) {
  constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
  // The gate is flat long before this bound, which keeps the square finite.
  const Vec square = x * x > 1e4f ? splat(1e4f) : x * x;
  const Activated gate = sigmoid(x * (kLinear + kCubic * square));
  return {gate.value, gate.derivative * (kLinear + 3 * kCubic * square)};
}

inline DASS_INLINE Activated times_gate(Vec x, const Activated& gate) {
  return {x * gate.value, gate.value + x * gate.derivative};
}

inline DASS_INLINE Activated activate(const Activation& activation, Vec x) {
  const Vec one = splat(1), slope = splat(activation.slope);
  switch (activation.kind) {
    case Activation::relu:
      break;
    case Activation::leaky_relu:
      return {x > 0 ? x : x * slope, x > 0 ? one : slope};
    case Activation::gelu:
      return times_gate(x, normal_distribution(x));
    case Activation::gelu_tanh:
      return times_gate(x, approximate_normal_distribution(x));
    case Activation::silu:
      return times_gate(x, sigmoid(x));
    case Activation::tanh: {
      const Vec less = expm1(-2 * magnitude(x)), size = -less / (2 + less);
      return {x < 0 ? -size : size, 1 - size * size};
    }
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::elu: {
      const Vec below = -magnitude(x);
      return {x > 0 ? x : slope * expm1(below), x > 0 ? one : slope * exp(below)};
    }
  }
  return {relu(x), relu_grad(x, one)};
}

// The gradient of the activation's input. ReLU selects, so that a closed unit stops a NaN.
inline DASS_INLINE Vec activation_grad(const Activation& activation, Vec input, Vec grad) {
  if (activation.kind == Activation::relu) return relu_grad(input, grad);
  return grad * activate(activation, input).derivative;
}

// Calls visit(activation), with a type of its own for ReLU, whose loops then hold no other code.
struct Relu {
  DASS_INLINE operator Activation() const { return {Activation::relu, 0}; }
};
template <class Visit>
void with_activation(const Activation& activation, Visit visit) {
  activation.kind == Activation::relu ? visit(Relu{}) : visit(activation);
}

// Ends a product with ReLU, or leaves its result as it is for a later sweep of another activation.
struct ReluOrNothing {
  explicit ReluOrNothing(const Activation& activation)
      : floor(activation.kind == Activation::relu ? 0 : -INFINITY) {}
  DASS_INLINE Vec operator()(Vec x) const { return x < splat(floor) ? splat(floor) : x; }

  float floor;
};

}  // namespace dass::DASS_ISA
