// Divides work among threads in the same way on every call, so that results repeat bit for bit.
#pragma once

#include <atomic>
#include <vector>

#include "pool.h"
#include "simd.h"

namespace dass::DASS_ISA {

// A saturated softmax yields denormals, which many x86 cores take a hundred cycles over.
class FlushDenormals {
#if defined(__x86_64__)
 public:
  FlushDenormals() : previous_(_mm_getcsr()) { _mm_setcsr(previous_ | kFlushInputsAndResults); }
  ~FlushDenormals() { _mm_setcsr(previous_); }

 private:
  static constexpr unsigned kFlushInputsAndResults = 0x8040;
  unsigned previous_;
#endif
};

// Calls work(part) for each part. `work` must not throw.
template <class Work>
void parallel(int threads, Index parts, Work work) {
  const bool rounds = rounds_products;
  // The team keeps torch's size even for fewer parts: resizing it would restart threads.
#pragma omp parallel for schedule(static) num_threads(threads) if (parts > 1)
  for (Index part = 0; part < parts; ++part) {
    [[maybe_unused]] const FlushDenormals flush;
    rounds_products = rounds;
    work(part);
  }
}

// `count` separate runs of `size` floats, each starting on its own cache line.
class Buffers {
 public:
  Buffers(Index count, Index size)
      : stride_(round_up(size, 16)), block_(count * stride_ * sizeof(float)) {}

  float* operator[](Index which) const { return block_.as<float>() + which * stride_; }
  Index stride() const { return stride_; }

 private:
  Index stride_;
  Block block_;
};

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  Range within(const Range& other) const { return {max(begin, other.begin), min(end, other.end)}; }
  template <class Visit>
  void for_each(Visit visit) const {
    for (Index index = begin; index < end; ++index) visit(index);
  }
};

// One part's share of `count` indices.
inline Range share_of(Index count, Index part, Index parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

struct NoChore {
  void operator()(Range) const {}
};

// Consecutive frames of one video.
struct Tile {
  Index video, first, count;
};

// Shares a batch's real frames equally among at most one part per thread.
class FrameParts {
 public:
  // Parts meet at multiples of `bundle` frames, so that no tile parts a bundle of slots.
  explicit FrameParts(const Batch& batch, Index bundle = 2) : batch_(batch), bundle_(bundle) {
    Index frames = 0;
    for (Index video = 0; video < batch.videos; ++video) frames += batch.length(video);
    count_ = clamp(frames / kFewestFrames, 1, batch.threads);
    share_ = ceil_div(frames, count_);
  }

  const Batch& batch() const { return batch_; }
  Index count() const { return count_; }

  // Calls visit(part, tile) for tiles of at most `size` frames that cover the batch.
  template <class Visit>
  void for_each_tile(Index size, Visit visit) const {
    parallel(batch_.threads, count_,
             [&](Index part) { walk(part, size, [&](const Tile& tile) { visit(part, tile); }); });
  }

  // The same for work that sums nothing by part, so that a faster core may take another's tiles.
  // Each thread then calls chore(its share of `chores`), which saves those a barrier of their own.
  template <class Visit, class Chore = NoChore>
  void share_tiles(Index size, Visit visit, Index chores = 0, Chore chore = {}) const {
    struct alignas(64) Counter {
      std::atomic<Index> next{0};
    };
    std::vector<Counter> counters(count_);
    const Index team = clamp(chores, count_, batch_.threads);
    parallel(batch_.threads, team, [&](Index part) {
      for (Index turn = 0; part < count_ && turn < min(count_, kMostHelped + 1); ++turn) {
        const Index owner = (part + turn) % count_;
        Index index = 0, claimed = counters[owner].next++;
        walk(owner, size, [&](const Tile& tile) {
          if (index++ == claimed) visit(part, tile), claimed = counters[owner].next++;
        });
      }
      chore(share_of(chores, part, team));
    });
  }

 private:
  template <class Visit>
  void walk(Index part, Index size, Visit visit) const {
    Index begin = part * share_, end = begin + share_;
    for (Index video = 0; video < batch_.videos && end > 0; ++video) {
      const Index length = batch_.length(video);
      const auto cut = [&](Index at) {
        return at < length ? max(at, 0) / bundle_ * bundle_ : length;
      };
      for (Index first = cut(begin), stop = cut(end); first < stop; first += size)
        visit(Tile{video, first, min(size, stop - first)});
      begin -= length;
      end -= length;
    }
  }

  static constexpr Index kMostHelped = 3;
  // With fewer, a thread would spend longer on its partial sums than on its frames.
  static constexpr Index kFewestFrames = 48;
  Batch batch_;
  Index bundle_, count_, share_;
};

}  // namespace dass::DASS_ISA
