// Reused memory for scratch space and saved activations.
//
// malloc hands large blocks back to the system, and faulting them in again would cost a
// third of a training step.
#pragma once

#include <cstddef>

namespace dass {

// Uninitialised memory, aligned to a cache line, that returns to the pool when destroyed.
class Block {
 public:
  explicit Block(std::size_t bytes);
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  template <class T>
  T* as() const {
    return static_cast<T*>(memory_);
  }

 private:
  void* memory_;
  std::size_t capacity_;
};

// Gives the pool's idle blocks back to the system, and returns their size in bytes.
std::size_t release_idle_blocks();

}  // namespace dass
