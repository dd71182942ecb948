// Launching, and what every kernel starts from.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <type_traits>

#include "calls.h"

#define DASS_DEVICE __device__ __forceinline__
#define DASS_UNROLL _Pragma("unroll")

namespace dass::gpu {

template <class T>
__host__ __device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status));
}

template <class Shared, class Call>
void launch_kernel(void (*kernel)(Call), Index blocks, int blocks_y, int threads, Call call,
                   Stream stream) {
  static_assert(sizeof(Shared) <= 48 * 1024, "every card gives a block this much unasked");
  if (blocks > INT32_MAX) throw std::runtime_error("the batch has too many tiles for one launch");
  check(cudaSetDevice(stream.device), "select the device");
  void* arguments[] = {&call};
  check(cudaLaunchKernel(kernel, dim3(unsigned(blocks), blocks_y), dim3(threads), arguments,
                         sizeof(Shared), static_cast<cudaStream_t>(stream.handle)),
        "launch a kernel");
}

template <class Visit>
void with_dtype(Dtype dtype, Visit visit) {
  if (dtype == Dtype::float16) return visit(__half{});
  if (dtype == Dtype::bfloat16) return visit(__nv_bfloat16{});
  visit(float{});
}

template <class Shared>
DASS_DEVICE Shared& shared_memory() {
#if defined(__CUDACC__)
  extern __shared__ __align__(128) unsigned char memory[];
  return *reinterpret_cast<Shared*>(memory);
#else
  return *static_cast<Shared*>(emulator::shared_memory());
#endif
}

// Clamped, because nothing checks values that live on the device.
DASS_DEVICE int video_length(const Batch& batch, int video) {
  if (!batch.lengths) return batch.frames;
  const Index length = batch.lengths[video];
  return length < 0 ? 0 : length > batch.frames ? batch.frames : int(length);
}

DASS_DEVICE int tap_offset(const Taps& taps, int tap) {
  return taps.first + tap * taps.step + taps.spread * ((tap == taps.count - 1) - (tap == 0));
}

DASS_DEVICE float to_float(float value) { return value; }
DASS_DEVICE float to_float(__half value) { return __half2float(value); }
DASS_DEVICE float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class T>
DASS_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, __half>)
    return __float2half_rn(value);
  else if constexpr (std::is_same_v<T, __nv_bfloat16>)
    return __float2bfloat16_rn(value);
  else
    return value;
}

template <class T>
DASS_DEVICE T* address(const View& view, int video, int frame, int channel) {
  return static_cast<T*>(view.data) + video * view.video_stride + frame * view.frame_stride +
         channel * view.channel_stride;
}

}  // namespace dass::gpu
