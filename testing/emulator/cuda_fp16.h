#pragma once

#include "cuda_runtime.h"

struct __half {
  std::uint16_t bits;
};

inline __half __ushort_as_half(std::uint16_t bits) { return {bits}; }
inline float __half2float(__half value) { return emulator::bit_cast<_Float16>(value); }
inline __half __float2half_rn(float value) {
  return std::isnan(value) ? __half{0x7fff} : emulator::bit_cast<__half>(_Float16(value));
}
