// Kernel launching, and the basic definitions that every kernel uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cfloat>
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

// Code for sm_75 has only the strict float32 kernels; the others are empty there.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasTensorCores = false;
#else
constexpr bool kHasTensorCores = true;
#endif

struct Grid {
  Index blocks;
  int blocks_y, threads;
  std::size_t shared_bytes = 0;
  bool overlaps = false;  // with the end of the previous kernel; see await_previous_kernel
};

void allow_all_shared_memory(const void* kernel, int device);

template <class Call>
void launch_kernel(void (*kernel)(Call), const Grid& grid, const Call& call, const Queue& queue) {
  static_assert(sizeof(Call) <= 4096, "every card takes this many bytes of arguments");
  if (grid.blocks > INT32_MAX)
    throw std::runtime_error("the batch has too many tiles for one launch");
  if (grid.shared_bytes > 48 * 1024)
    allow_all_shared_memory(reinterpret_cast<const void*>(kernel), queue.device);
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(unsigned(grid.blocks), grid.blocks_y), dim3(grid.threads), grid.shared_bytes,
      static_cast<cudaStream_t>(queue.stream),    &overlap,           grid.overlaps ? 1u : 0u};
  check(cudaLaunchKernelEx(&config, kernel, call), "launch a kernel");
}

inline int bytes_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

inline Dtype operand_dtype(Precision precision) {
  if (precision == Precision::float16) return Dtype::float16;
  return precision == Precision::bfloat16 ? Dtype::bfloat16 : Dtype::float32;
}

template <class Visit>
void with_dtype(Dtype dtype, Visit visit) {
  if (dtype == Dtype::float16) return visit(__half{});
  if (dtype == Dtype::bfloat16) return visit(__nv_bfloat16{});
  visit(float{});
}

// Calls visit(operand, stored). Tensors are stored in float32 or in the products' own dtype.
template <class Visit>
void with_operands(Precision precision, Dtype stored, Visit visit) {
  with_dtype(operand_dtype(precision), [&](auto operand) {
    stored == Dtype::float32 ? visit(operand, float{}) : visit(operand, operand);
  });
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

// Combines, in a fixed order, the values of a block's threads that are a multiple of `width` apart.
template <class T, int kCount, class Combine>
DASS_DEVICE T reduce(T (&shared)[kCount], T value, int width, Combine combine) {
  __syncthreads();
  shared[threadIdx.x] = value;
  for (int half = kCount / 2; half >= width; half /= 2) {
    __syncthreads();
    if (int(threadIdx.x) < half)
      shared[threadIdx.x] = combine(shared[threadIdx.x], shared[threadIdx.x + half]);
  }
  __syncthreads();
  return shared[threadIdx.x % width];
}

// Clamped, because nothing checks values that live on the device.
DASS_DEVICE int video_length(const Batch& batch, int video) {
  if (!batch.lengths) return batch.frames;
  const Index length = batch.lengths[video];
  return length < 0 ? 0 : length > batch.frames ? batch.frames : int(length);
}

__host__ __device__ inline int tap_offset(const Taps& taps, int tap) {
  return taps.first + tap * taps.step + taps.spread * ((tap == taps.count - 1) - (tap == 0));
}

DASS_DEVICE float to_float(float value) { return value; }
DASS_DEVICE float to_float(__half value) { return __half2float(value); }
DASS_DEVICE float to_float(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class Half>
DASS_DEVICE float half_bits_to_float(std::uint16_t bits) {
  if constexpr (std::is_same_v<Half, __half>)
    return to_float(__ushort_as_half(bits));
  else
    return to_float(__ushort_as_bfloat16(bits));
}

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
