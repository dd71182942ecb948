// y[span] = the maximum of x over the span's clips, for each of 2D-TAN's candidate spans.
//
// Spans with the same start are prefixes of each other, so one running maximum serves them all.
// Forward saves only each maximum's position in its span, as a byte. Backward walks the same
// prefixes from the longest, and sums their gradients until it reaches the clip that holds their
// maximum. Vectors run along the channels, and each unit of work is a range of one video's
// channels.

#include "layout.h"

namespace dass::DASS_ISA {
namespace {

typedef std::uint8_t Bytes __attribute__((vector_size(kLanes)));

constexpr Index kMostChannels = 512;

// Spans come by length, then by start.
class Candidates {
 public:
  explicit Candidates(const SpanPool& call)
      : call_(call), stride_(call.batch.frames + 1), first_(call.batch.frames + 1) {
    const Index clips = call.batch.frames;
    for (Index size = 1, stride = 1; size <= clips; ++size) {
      if (size > call.dense * stride) stride *= 2;
      stride_[size] = stride, first_[size] = count_;
      if (size % stride == 0) count_ += (clips - size) / stride + 1;
    }
  }

  // Whether no longer span has this start either.
  bool ended(Index start, Index size) const {
    return start + size > call_.batch.frames || (start & (stride_[size] - 1)) != 0;
  }
  bool has(Index size) const { return (size & (stride_[size] - 1)) == 0; }
  // Of the span's first channel, in y or in the winners.
  Index offset(Index video, Index start, Index size) const {
    return (video * count_ + first_[size] + start / stride_[size]) * call_.channels;
  }

 private:
  const SpanPool& call_;
  std::vector<Index> stride_, first_;
  Index count_ = 0;
};

// Calls work(video, first channel, channels).
template <class Work>
void for_each_part(const SpanPool& call, Work work) {
  const Index wanted = ceil_div(call.batch.threads, max(call.batch.videos, 1));
  const Index width = min(kMostChannels, round_up(ceil_div(call.channels, wanted), 64));
  const Index runs = ceil_div(call.channels, width);
  // Not through parallel(): a maximum must keep a denormal as it is.
#pragma omp parallel for schedule(static) num_threads(call.batch.threads)
  for (Index part = 0; part < call.batch.videos * runs; ++part)
    work(part / runs, part % runs * width, min(width, call.channels - part % runs * width));
}

inline DASS_INLINE void copy_bytes(void* to, const void* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1))
    std::memcpy(to, from, kLanes);
  else
    std::memcpy(to, from, count);
}

void forward(const SpanPoolForward& call) {
  const Candidates spans(call);
  for_each_part(call, [&](Index video, Index first, Index width) {
    const Index length = call.batch.length(video);
    Vec best[kMostChannels / kLanes];
    Integers winner[kMostChannels / kLanes];
    for (Index start = 0; start < call.batch.frames; ++start) {
      for (Index size = 1; !spans.ended(start, size); ++size) {
        const Index at = spans.offset(video, start, size) + first;
        float* y = spans.has(size) ? call.y + at : nullptr;
        std::uint8_t* winners = y && call.winners ? call.winners + at : nullptr;
        if (start + size > length) {
          if (y) fill_zero(y, width);
          if (winners) std::memset(winners, 0, width);
          continue;
        }
        const float* x =
            call.x + (video * call.batch.frames + start + size - 1) * call.channels + first;
        const Integers place = Integers{} + std::int32_t(size - 1);
        for (Index c = 0, i = 0; c < width; c += kLanes, ++i) {
          const Vec value = load(x + c, width - c);
          if (size == 1) {
            best[i] = value, winner[i] = place;
          } else {
            // The first of equal values wins, and so does the first NaN.
            const Integers wins = ~(value <= best[i]) & (best[i] == best[i]);
            best[i] = wins ? value : best[i], winner[i] = wins ? place : winner[i];
          }
          if (y) store(y + c, best[i], width - c);
          if (winners) {
            const Bytes bytes = __builtin_convertvector(winner[i], Bytes);
            copy_bytes(winners + c, &bytes, width - c);
          }
        }
      }
    }
  });
}

void backward(const SpanPoolBackward& call) {
  const Candidates spans(call);
  for_each_part(call, [&](Index video, Index first, Index width) {
    const Index length = call.batch.length(video);
    float* grad_x = call.grad_x + video * call.batch.frames * call.channels + first;
    for (Index clip = 0; clip < call.batch.frames; ++clip)
      fill_zero(grad_x + clip * call.channels, width);
    Vec owed[kMostChannels / kLanes];
    Integers winner[kMostChannels / kLanes];
    for (Index start = 0; start < length; ++start) {
      Index size = 1;
      while (start + size < length && !spans.ended(start, size + 1)) ++size;
      while (!spans.has(size)) --size;
      for (Index i = 0; i * kLanes < width; ++i) owed[i] = Vec{};
      for (; size > 0; --size) {
        const Index at = spans.offset(video, start, size) + first;
        const bool is_candidate = spans.has(size);
        float* grad = grad_x + (start + size - 1) * call.channels;
        for (Index c = 0, i = 0; c < width; c += kLanes, ++i) {
          if (is_candidate) {
            Bytes bytes{};
            copy_bytes(&bytes, call.winners + at + c, width - c);
            winner[i] = __builtin_convertvector(bytes, Integers);
            owed[i] += load(call.grad_y + at + c, width - c);
          }
          const Integers won = winner[i] == std::int32_t(size - 1);
          store(grad + c, load(grad + c, width - c) + (won ? owed[i] : Vec{}), width - c);
          owed[i] = won ? Vec{} : owed[i];
        }
      }
    }
  });
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const SpanPoolForward& call) {
  DASS_ISA::forward(call);
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const SpanPoolBackward& call) {
  DASS_ISA::backward(call);
}
