#include "pool.h"

#include <limits>
#include <map>
#include <mutex>
#include <new>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace dass {
namespace {

constexpr std::size_t kHugePage = 2 << 20;
// malloc reuses smaller blocks well enough.
constexpr std::size_t kSmallestPooled = 128 << 10;

std::align_val_t alignment(std::size_t bytes) {
  return std::align_val_t{bytes < kHugePage ? 64 : kHugePage};
}

void* allocate(std::size_t bytes) {
  void* memory = ::operator new(bytes, alignment(bytes));
#if defined(MADV_HUGEPAGE)
  // With small pages, fetching ahead waits for the page tables. A refusal costs only speed.
  if (bytes >= kHugePage) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return memory;
}

struct Pool {
  std::mutex mutex;
  std::multimap<std::size_t, void*> idle;

  // Frees idle blocks, largest first, until `bytes` are freed or none is left.
  std::size_t release(std::size_t bytes) {
    std::size_t freed = 0;
    while (freed < bytes && !idle.empty()) {
      const auto largest = std::prev(idle.end());
      freed += largest->first;
      ::operator delete(largest->second, alignment(largest->first));
      idle.erase(largest);
    }
    return freed;
  }
};

// Never destroyed: tensors can outlive static destructors.
Pool& pool = *new Pool;

}  // namespace

Block::Block(std::size_t bytes) : capacity_(bytes) {
  if (bytes >= kSmallestPooled) {
    const std::lock_guard<std::mutex> lock(pool.mutex);
    const auto fit = pool.idle.lower_bound(bytes);
    if (fit != pool.idle.end()) {
      capacity_ = fit->first;
      memory_ = fit->second;
      pool.idle.erase(fit);
      return;
    }
    // The new block replaces ones that were too small, so growing lengths do not pile up.
    pool.release(bytes);
  }
  memory_ = allocate(bytes);
}

Block::~Block() {
  if (capacity_ < kSmallestPooled) {
    ::operator delete(memory_, alignment(capacity_));
    return;
  }
  const std::lock_guard<std::mutex> lock(pool.mutex);
  pool.idle.emplace(capacity_, memory_);
}

std::size_t release_idle_blocks() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  return pool.release(std::numeric_limits<std::size_t>::max());
}

}  // namespace dass
