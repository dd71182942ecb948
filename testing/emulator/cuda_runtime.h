// Runs CUDA source on the CPU, for tests. It shows that indexing, barriers and arithmetic are
// right, and nothing about speed.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>

#include "threads.h"

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

using std::abs, std::exp, std::fmax, std::max, std::min;

// testing/emulation.py reads and writes this.
extern "C" {
struct EmulatorState {
  int launches, overlapped_launches, skips_kernels;
};
__attribute__((visibility("default"))) inline EmulatorState emulator_state;
}

namespace emulator {

template <class To, class From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof(To));
  return result;
}

struct Device {
  int architecture, shared_bytes;
};
// An H100, an RTX 3090 and a T4, each with so few multiprocessors that a warp takes several tiles.
constexpr Device kDevices[] = {{90, 227 << 10}, {80, 99 << 10}, {75, 64 << 10}};
constexpr int kMultiprocessors = 2;
inline thread_local int device;
inline std::map<std::pair<const void*, int>, std::size_t> allowed_shared_bytes;

}  // namespace emulator

inline void __syncthreads() { emulator::wait_at(emulator::Barrier::block); }
inline float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  return emulator::share_with_warp(value)[threadIdx.x % 32 ^ distance];
}

// The planes of the narrow kernels go through these two.
template <class T>
T& checked_vector(T* address) {
  emulator::require(!emulator::thread().must_wait,
                    "a plane is used before the previous kernel ends");
  emulator::require(reinterpret_cast<std::uintptr_t>(address) % sizeof(T) == 0,
                    "a vector is misaligned");
  return *address;
}
template <class T>
T __ldcg(const T* from) {
  return checked_vector(from);
}
template <class T>
void __stwb(T* to, T value) {
  checked_vector(to) = value;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidDevice, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };
using cudaStream_t = void*;

struct cudaFuncAttributes {
  int ptxVersion;
};
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidDevice ? "invalid device" : "invalid configuration";
}

inline cudaError_t cudaSetDevice(int device) {
  if (device >= int(std::size(emulator::kDevices))) return cudaErrorInvalidDevice;
  emulator::device = device;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  *value = name == cudaDevAttrMultiProcessorCount ? emulator::kMultiprocessors
                                                  : emulator::kDevices[device].shared_bytes;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  attributes->ptxVersion = emulator::kDevices[emulator::device].architecture;
  return cudaSuccess;
}

inline cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute, int bytes) {
  emulator::allowed_shared_bytes[{kernel, emulator::device}] = bytes;
  return cudaSuccess;
}

template <class Call>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Call),
                               const Call& call) {
  const dim3 grid = config->gridDim;
  const std::size_t bytes = config->dynamicSmemBytes;
  const std::pair key{reinterpret_cast<const void*>(kernel), emulator::device};
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535 || config->blockDim.x > 1024 ||
      (bytes > 48 << 10 && bytes > emulator::allowed_shared_bytes[key]))
    return cudaErrorInvalidConfiguration;
  const bool overlaps = config->numAttrs > 0;
  emulator::require(!overlaps || emulator::kDevices[emulator::device].architecture >= 90,
                    "a launch overlaps, but this card's code cannot wait for the previous one");
  ++emulator_state.launches, emulator_state.overlapped_launches += overlaps;
  if (!emulator_state.skips_kernels)
    emulator::run({[&] { kernel(call); }, grid, config->blockDim.x, bytes, overlaps});
  return cudaSuccess;
}
