// Semi-Markov Viterbi; dass/models/viterbi.py defines it.

#include <cmath>
#include <vector>

#include "simd.h"

namespace dass::DASS_ISA {
namespace {

typedef double Scores __attribute__((vector_size(4 * kLanes), aligned(8)));
typedef Index Places __attribute__((vector_size(4 * kLanes), aligned(8)));
constexpr Index kWidth = kLanes / 2;

struct Best {
  Scores score;
  Places place;
};

// For each lane, the first of the highest score(0) to score(count − 1).
template <class Score>
inline DASS_INLINE Best best_of(Index count, Score score) {
  Best best{score(0), {}};
  for (Index place = 1; place < count; ++place) {
    const Scores own = score(place);
    const auto is_better = own > best.score;
    best = {is_better ? own : best.score, is_better ? Places{} + place : best.place};
  }
  return best;
}

// The classes are the vector axis.
void find_path(const SegmentPath& call) {
  const Index classes = call.classes, ring = call.longest, row = round_up(classes, kWidth);
  const auto padded = [&](const double* from, Index rows) {
    std::vector<double> to(rows * row);
    for (Index i = 0; i < rows * classes; ++i) to[i / classes * row + i % classes] = from[i];
    return to;
  };
  const auto at = [](const double& first) { return *reinterpret_cast<const Scores*>(&first); };
  const auto between = padded(call.between, classes);
  const auto mean = padded(call.mean, 1), factor = padded(call.factor, 1);
  std::vector<double> entering = padded(call.first, 1), total(row), ending(row);
  std::vector<double> entries(ring * row), logs(ring);
  std::vector<Index> frames(ring);
  std::vector<std::int32_t> spans(call.pieces * classes), previous(spans.size());
  // Most lengths come up again and again.
  std::vector<double> log_of(min(call.cuts[call.pieces] - call.cuts[0], 1 << 16) + 1);
  for (std::size_t length = 1; length < log_of.size(); ++length) log_of[length] = std::log(length);

  for (Index piece = 0; piece < call.pieces; ++piece) {
    const Index known = min(piece + 1, ring), first = piece * classes;
    frames[piece % ring] = call.cuts[piece];
    for (Index c = 0; c < classes; ++c) {
      entries[piece % ring * row + c] = entering[c] - total[c];
      total[c] += call.evidence[first + c];
    }
    for (Index start = 0; start < known; ++start) {
      const std::size_t length = call.cuts[piece + 1] - frames[start];
      logs[start] = length < log_of.size() ? log_of[length] : std::log(length);
    }
    for (Index c = 0; c < classes; c += kWidth) {
      const Best best = best_of(known, [&](Index start) {
        const Scores distance = (logs[start] - at(mean[c])) * at(factor[c]);
        return at(entries[start * row + c]) - distance * distance;
      });
      for (Index i = 0; i < min(kWidth, classes - c); ++i) {
        ending[c + i] = best.score[i] + total[c + i];
        spans[first + c + i] = (piece - best.place[i]) % ring + 1;
      }
    }
    for (Index c = 0; c < classes; c += kWidth) {
      const Best best = best_of(
          classes, [&](Index before) { return ending[before] + at(between[before * row + c]); });
      for (Index i = 0; i < min(kWidth, classes - c); ++i)
        entering[c + i] = best.score[i], previous[first + c + i] = best.place[i];
    }
  }

  Index label =
      best_of(classes, [&](Index c) { return Scores{} + (ending[c] + call.last[c]); }).place[0];
  for (Index stop = call.pieces; stop > 0;) {
    const Index start = stop - spans[(stop - 1) * classes + label];
    while (stop > start) call.labels[--stop] = label;
    if (start > 0) label = previous[(start - 1) * classes + label];
  }
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const SegmentPath& call) {
  DASS_ISA::find_path(call);
}
