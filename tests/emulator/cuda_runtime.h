// Runs CUDA source on the CPU, for tests. It shows that indexing, barriers and arithmetic are
// right, and nothing about speed.
//
// A block's threads are fibres that __syncthreads switches between. Under a sanitizer they are
// real threads, and two blocks run at once, so that races within and between blocks show.
#pragma once

#include <pthread.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

using std::abs, std::exp, std::fmax, std::max, std::min;

struct dim3 {
  unsigned x, y;
  constexpr dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
inline thread_local dim3 threadIdx, blockIdx;

namespace emulator {

inline void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "CUDA emulator: %s\n", rule);
  std::abort();
}

template <class To, class From>
To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof(To));
  return result;
}

inline thread_local void* block_memory;
inline void* shared_memory() { return block_memory; }

struct Launch {
  std::function<void()> kernel;
  dim3 grid;
  unsigned threads;
  std::size_t shared_bytes;

  std::uint64_t blocks() const { return std::uint64_t(grid.x) * grid.y; }
  // Last first, since a GPU promises no order.
  dim3 block(std::uint64_t index) const {
    index = blocks() - 1 - index;
    return {unsigned(index % grid.x), unsigned(index / grid.x)};
  }
  auto allocate_shared() const {
    void* memory = nullptr;
    require(posix_memalign(&memory, 128, shared_bytes) == 0, "out of memory");
    return std::unique_ptr<void, void (*)(void*)>(memory, std::free);
  }
  // All ones is NaN in every floating-point format.
  void poison(void* memory) const { std::memset(memory, 0xff, shared_bytes); }
};

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)

inline thread_local pthread_barrier_t* block_barrier;
inline void barrier() { pthread_barrier_wait(block_barrier); }

inline void run(const Launch& launch) {
  constexpr unsigned kAtOnce = 2;
  const decltype(launch.allocate_shared()) memory[] = {launch.allocate_shared(),
                                                       launch.allocate_shared()};
  pthread_barrier_t barriers[kAtOnce];
  std::vector<std::thread> threads;
  for (unsigned slot = 0; slot < kAtOnce; ++slot) {
    pthread_barrier_init(&barriers[slot], nullptr, launch.threads);
    for (unsigned thread = 0; thread < launch.threads && slot < launch.blocks(); ++thread)
      threads.emplace_back([&, slot, thread] {
        threadIdx = {thread, 0};
        block_memory = memory[slot].get();
        block_barrier = &barriers[slot];
        for (std::uint64_t index = slot; index < launch.blocks(); index += kAtOnce) {
          if (thread == 0) launch.poison(block_memory);
          barrier();
          blockIdx = launch.block(index);
          launch.kernel();
          barrier();
        }
      });
  }
  for (std::thread& thread : threads) thread.join();
  for (pthread_barrier_t& each : barriers) pthread_barrier_destroy(&each);
}

#else

struct Fibres {
  static constexpr std::size_t kStackBytes = 64 << 10, kMost = 1024;
  std::unique_ptr<char[]> stacks{new char[kMost * kStackBytes]};
  std::vector<ucontext_t> contexts{kMost};
  ucontext_t scheduler;
  const Launch* launch;
  unsigned finished;
};
inline thread_local Fibres fibres;

inline void barrier() { swapcontext(&fibres.contexts[threadIdx.x], &fibres.scheduler); }

inline void run(const Launch& launch) {
  const auto memory = launch.allocate_shared();
  block_memory = memory.get();
  fibres.launch = &launch;
  for (unsigned thread = 0; thread < launch.threads; ++thread) getcontext(&fibres.contexts[thread]);
  for (std::uint64_t index = 0; index < launch.blocks(); ++index) {
    blockIdx = launch.block(index);
    launch.poison(block_memory);
    for (unsigned thread = 0; thread < launch.threads; ++thread) {
      ucontext_t& context = fibres.contexts[thread];
      context.uc_stack.ss_sp = &fibres.stacks[thread * Fibres::kStackBytes];
      context.uc_stack.ss_size = Fibres::kStackBytes;
      context.uc_link = &fibres.scheduler;
      makecontext(&context, [] { fibres.launch->kernel(), ++fibres.finished; }, 0);
    }
    // The order flips at each barrier, so that a missing one gives a wrong result.
    fibres.finished = 0;
    for (bool ascending = index % 2; fibres.finished == 0; ascending = !ascending) {
      for (unsigned i = 0; i < launch.threads; ++i) {
        threadIdx = {ascending ? i : launch.threads - 1 - i, 0};
        swapcontext(&fibres.scheduler, &fibres.contexts[threadIdx.x]);
      }
    }
    require(fibres.finished == launch.threads, "only some threads reached a barrier");
  }
}

#endif

}  // namespace emulator

inline void __syncthreads() { emulator::barrier(); }
inline float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }

enum cudaError_t { cudaSuccess, cudaErrorInvalidDevice, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidDevice ? "invalid device" : "invalid configuration";
}
inline cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : cudaErrorInvalidDevice;
}
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Call>
cudaError_t cudaLaunchKernel(void (*kernel)(Call), dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t) {
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535 || block.x > 1024 || shared_bytes > 48 << 10)
    return cudaErrorInvalidConfiguration;
  emulator::run({[=] { kernel(*static_cast<Call*>(arguments[0])); }, grid, block.x, shared_bytes});
  return cudaSuccess;
}
