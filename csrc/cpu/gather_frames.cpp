// Picks frames and standardises them, in one pass. Both tensors have the same axis contiguous.

#include "parallel.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kChannelsAPart = 64, kFramesAPart = 256;

// x holds one channel's frames.
inline DASS_INLINE Vec pick(const float* x, Index stride, const Index* frames, Index lanes) {
  Vec value{};
  if (lanes < kLanes) {
    for (int i = 0; i < lanes; ++i) value[i] = x[frames[i] * stride];
    return value;
  }
  DASS_UNROLL
  for (int i = 0; i < kLanes; ++i) value[i] = x[frames[i] * stride];
  return value;
}

void by_channels(const GatherFrames& call, Index part) {
  const Index count = call.count, stride = call.x.frame_stride;
  for (Index c = part * kChannelsAPart; c < min(call.channels, (part + 1) * kChannelsAPart); ++c) {
    const float* x = call.x.data + c * call.x.channel_stride;
    float* y = call.y.data + c * call.y.channel_stride;
    const float mean = call.mean ? call.mean[c] : 0, deviation = call.mean ? call.deviation[c] : 1;
    // A span's rows are too short for the hardware to fetch ahead.
    const Index ahead = 2 * call.x.channel_stride;
    for (Index t = 0; t < count; t += kLanes) {
      __builtin_prefetch(x + ahead + call.frames[t] * stride);
      __builtin_prefetch(y + 2 * call.y.channel_stride + t, 1);
      store(y + t, (pick(x, stride, call.frames + t, count - t) - mean) / deviation, count - t);
    }
  }
}

void by_frames(const GatherFrames& call, Index part) {
  for (Index t = part * kFramesAPart; t < min(call.count, (part + 1) * kFramesAPart); ++t) {
    const float* x = call.x.data + call.frames[t] * call.x.frame_stride;
    float* y = call.y.data + t * call.y.frame_stride;
    for (Index c = 0, left = call.channels; left > 0; c += kLanes, left -= kLanes) {
      Vec value = load(x + c, left);
      if (call.mean) value = (value - load(call.mean + c, left)) / load(call.deviation + c, left);
      store(y + c, value, left);
    }
  }
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const GatherFrames& call) {
  using namespace DASS_ISA;
  if (call.y.frame_stride == 1)
    parallel(call.threads, ceil_div(call.channels, kChannelsAPart),
             [&](Index part) { by_channels(call, part); });
  else
    parallel(call.threads, ceil_div(call.count, kFramesAPart),
             [&](Index part) { by_frames(call, part); });
}
