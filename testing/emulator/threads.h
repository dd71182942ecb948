// A launch's threads on the CPU.
//
// A block's threads are fibres that barriers switch between. Under ThreadSanitizer they are real
// threads, and two blocks run at once, so that races within and between blocks show.
#pragma once

#include <pthread.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

struct dim3 {
  unsigned x, y;
  constexpr dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline void require(bool condition, const char* rule) {
  if (condition) return;
  std::fprintf(stderr, "CUDA emulator: %s\n", rule);
  std::abort();
}

struct Launch {
  std::function<void()> kernel;
  dim3 grid;
  unsigned threads;
  std::size_t shared_bytes;
  bool overlaps;

  std::uint64_t blocks() const { return std::uint64_t(grid.x) * grid.y; }
  unsigned warps() const { return (threads + 31) / 32; }
  // Last first, since a GPU promises no order.
  dim3 block(std::uint64_t index) const {
    index = blocks() - 1 - index;
    return {unsigned(index % grid.x), unsigned(index / grid.x)};
  }
};

struct Thread {
  std::vector<std::pair<uint4*, const uint4*>> copies;
  bool must_wait;
  unsigned exchanges;
};

// What one block has while it runs.
class Block {
 public:
  explicit Block(const Launch& launch)
      : launch(launch), threads(launch.threads), exchanged(launch.warps()) {
    require(posix_memalign(&memory, 128, launch.shared_bytes) == 0, "out of memory");
  }
  ~Block() { std::free(memory); }

  // All ones is NaN in every floating-point format.
  void poison() { std::memset(memory, 0xff, launch.shared_bytes); }

  void run_thread() {
    Thread& own = threads[threadIdx.x];
    own.copies.clear(), own.must_wait = launch.overlaps;
    launch.kernel();
    require(!own.must_wait, "a launch overlaps, but a thread never waited for the previous one");
  }

  // Two buffers in turn, so that an exchange needs only one barrier.
  struct Exchange {
    alignas(16) char buffers[2][32 * 48];
  };
  const Launch& launch;
  void* memory = nullptr;
  std::vector<Thread> threads;
  std::vector<Exchange> exchanged;
};

inline thread_local Block* block;
inline void* shared_memory() { return block->memory; }
inline Thread& thread() { return block->threads[threadIdx.x]; }

enum class Barrier { warp, block, end };

#ifdef __SANITIZE_THREAD__

// The block's, and then each warp's.
inline thread_local pthread_barrier_t* barriers;
inline void wait_at(Barrier barrier) {
  pthread_barrier_wait(barriers + (barrier == Barrier::warp ? 1 + threadIdx.x / 32 : 0));
}

inline void run(const Launch& launch) {
  constexpr unsigned kAtOnce = 2;
  Block blocks[kAtOnce] = {Block(launch), Block(launch)};
  std::vector<pthread_barrier_t> all(kAtOnce * (1 + launch.warps()));
  for (unsigned i = 0; i < all.size(); ++i)
    pthread_barrier_init(&all[i], nullptr, i % (1 + launch.warps()) ? 32 : launch.threads);
  std::vector<std::thread> threads;
  for (unsigned slot = 0; slot < kAtOnce && slot < launch.blocks(); ++slot)
    for (unsigned thread = 0; thread < launch.threads; ++thread)
      threads.emplace_back([&, slot, thread] {
        threadIdx = {thread, 0}, blockDim = launch.threads, gridDim = launch.grid;
        block = &blocks[slot], barriers = &all[slot * (1 + launch.warps())];
        for (std::uint64_t index = slot; index < launch.blocks(); index += kAtOnce) {
          // Only shared memory ties a block to the one before it.
          if (launch.shared_bytes) {
            wait_at(Barrier::block);
            if (thread == 0) block->poison();
            wait_at(Barrier::block);
          }
          blockIdx = launch.block(index);
          block->run_thread();
        }
      });
  for (std::thread& thread : threads) thread.join();
  for (pthread_barrier_t& each : all) pthread_barrier_destroy(&each);
}

#else

// Each fibre is started once, and then runs one thread after another. They switch with the
// compiler's own longjmp: swapcontext makes a system call, and at the C library's longjmp
// AddressSanitizer forgets the bounds of the arrays on the stack.
#define DASS_SWITCHES_STACKS __attribute__((noinline, no_sanitize("address", "undefined")))
class Fibres {
 public:
  DASS_SWITCHES_STACKS void yield(Barrier barrier) {
    reached_ = barrier;
    if (!__builtin_setjmp(fibres_[threadIdx.x]->place)) jump(scheduler_);
  }

  // Runs the thread up to its next barrier.
  DASS_SWITCHES_STACKS Barrier resume(unsigned thread) {
    threadIdx = {thread, 0};
    if (__builtin_setjmp(scheduler_)) return reached_;
    if (fibres_[thread]) jump(fibres_[thread]->place);
    fibres_[thread].reset(new Fibre);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fibres_[thread]->stack;
    context.uc_stack.ss_size = sizeof(Fibre::stack);
    makecontext(&context, main, 0);
    setcontext(&context);
    std::abort();
  }

 private:
  using Place = void* [5];
  struct Fibre {
    Place place;
    char stack[256 << 10];
  };
  // It must not be in the function that calls __builtin_setjmp.
  DASS_SWITCHES_STACKS static void jump(Place place) { __builtin_longjmp(place, 1); }
  static void main();

  std::unique_ptr<Fibre> fibres_[1024];
  Place scheduler_;
  Barrier reached_;
};
inline thread_local Fibres fibres;

inline void wait_at(Barrier barrier) { fibres.yield(barrier); }

inline void Fibres::main() {
  for (;;) block->run_thread(), wait_at(Barrier::end);
}

// Runs a warp up to a barrier of the whole block, or its end.
inline Barrier run_warp(unsigned first, unsigned lanes, bool ascending) {
  for (;;) {
    const Barrier reached = fibres.resume(first + (ascending ? 0 : lanes - 1));
    for (unsigned i = 1; i < lanes; ++i)
      require(fibres.resume(first + (ascending ? i : lanes - 1 - i)) == reached,
              "only some lanes of a warp reached a barrier or an exchange");
    if (reached != Barrier::warp) return reached;
  }
}

inline void run(const Launch& launch) {
  Block own(launch);
  block = &own, blockDim = launch.threads, gridDim = launch.grid;
  for (std::uint64_t index = 0; index < launch.blocks(); ++index) {
    blockIdx = launch.block(index);
    own.poison();
    // The order flips at each barrier, so that a missing one gives a wrong result.
    unsigned finished = 0;
    for (bool ascending = index % 2; finished == 0; ascending = !ascending) {
      for (unsigned i = 0; i < launch.warps(); ++i) {
        const unsigned first = 32 * (ascending ? i : launch.warps() - 1 - i);
        finished +=
            run_warp(first, std::min(32u, launch.threads - first), ascending) == Barrier::end;
      }
    }
    require(finished == launch.warps(), "only some warps reached a barrier");
  }
}

#endif

// Every lane of the warp must call this. The result has each lane's value until the next call.
template <class T>
const T* share_with_warp(const T& value) {
  static_assert(32 * sizeof(T) <= sizeof(Block::Exchange::buffers[0]));
  auto& buffers = block->exchanged[threadIdx.x / 32].buffers;
  T* values = reinterpret_cast<T*>(buffers[thread().exchanges++ % 2]);
  values[threadIdx.x % 32] = value;
  wait_at(Barrier::warp);
  return values;
}

}  // namespace emulator
