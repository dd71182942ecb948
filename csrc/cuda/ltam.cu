// LTAM in three launches per pass: correlate, turn the sums into filter taps, and filter.
// csrc/cpu/ltam.cpp gives the formulas, and why scores are summed as squared differences.
//
// A block holds 32 channels by 96 frames and their halo in shared memory, and a thread keeps a
// window of one channel in registers. All arithmetic is float32, and the softmax float64.
// Backward needs x and the attention weights.

#include "launch.cuh"

namespace dass::gpu {
namespace {

constexpr int kChannels = 32, kWarps = 8, kThreads = kChannels * kWarps;
constexpr int kFrames = 96, kLags = 160;  // a wider window is taken kLags at a time
constexpr int kRow = kChannels + 1;       // odd, so that columns too meet every bank

struct LtamCorrelate {
  Batch batch;
  View x, grad_y;  // without grad_y: the squared gaps of lags 0 to radius
  int radius;
  float* partials;  // (videos, rows, lags)
};

struct LtamTaps {
  Batch batch;
  int radius, rows;
  double scale;
  bool per_frame, backward;
  const float* partials;
  double *sums, *attention;  // (videos, lags) of scratch, and (videos, radius + 1)
  float* taps;               // (videos, 2, radius + 1): for the signal, and in backward for x
};

struct LtamFilter {
  Batch batch;
  View signal, x, y;  // x is none in the forward pass
  int radius;
  const float* taps;
};

struct StripMemory {
  float window[(kFrames + kLags) * kRow];
  float frames[kFrames * kRow];
  alignas(16) float taps[kLags];
  float centre[kChannels];
};

struct Strip {
  int video, first, channel, length;
};

// `lead` tiles come before frame 0.
DASS_DEVICE Strip find_strip(const Batch& batch, int channels, int lead) {
  const int strips = ceil_div(channels, kChannels);
  const int rows = strips * (lead + ceil_div(batch.frames, kFrames));
  const int video = blockIdx.x / rows, row = blockIdx.x % rows;
  return {video, (row / strips - lead) * kFrames, row % strips * kChannels,
          video_length(batch, video)};
}

// Calls visit(frame, channel) over a piece of a strip, with warps along the contiguous axis.
template <int kCount, class Visit>
DASS_DEVICE void for_each_element(const View& view, Visit visit) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const bool along_channels = view.channel_stride == 1;
  static_assert(kCount % 32 == 0);
  _Pragma("unroll 4") for (int i = 0; i < kCount / kWarps; ++i) {
    visit(along_channels ? warp + i * kWarps : i / 4 * 32 + lane,
          along_channels ? lane : i % 4 * kWarps + warp);
  }
}

// Zero outside the video, and then less `centre` if there is one.
template <class T, int kCount>
DASS_DEVICE void load(float* to, const View& view, const Strip& strip, int offset,
                      const float* centre = nullptr) {
  for_each_element<kCount>(view, [&](int row, int column) {
    const int frame = strip.first + offset + row, channel = strip.channel + column;
    const bool real = unsigned(frame) < unsigned(strip.length) && channel < view.channels;
    const float value = real ? to_float(*address<T>(view, strip.video, frame, channel)) : 0.f;
    to[row * kRow + column] = centre ? value - centre[column] : value;
  });
}

// Backward is unchanged by a shift of x, and a large mean would swamp its differences.
template <class T>
DASS_DEVICE void load_centre(float* centre, const View& x, const Strip& strip) {
  const int channel = strip.channel + threadIdx.x;
  if (threadIdx.x < kChannels)
    centre[threadIdx.x] =
        channel < x.channels ? to_float(*address<T>(x, strip.video, strip.first, channel)) : 0.f;
  __syncthreads();
}

// sums[i] += Σ_j term(weights[j · weight_stride], window[(i + j) · kRow]), j < kCount
template <int kCount, int kStep, int kSums, class Term>
DASS_DEVICE void slide(float (&sums)[kSums], const float* weights, int weight_stride,
                       const float* window, Term term) {
  _Pragma("unroll 1") for (int start = 0; start < kCount; start += kStep) {
    float values[kSums + kStep - 1];
    DASS_UNROLL
    for (int i = 0; i < kSums + kStep - 1; ++i) values[i] = window[(start + i) * kRow];
    DASS_UNROLL
    for (int j = 0; j < kStep; ++j) {
      const float weight = weights[(start + j) * weight_stride];
      DASS_UNROLL
      for (int i = 0; i < kSums; ++i) sums[i] += term(weight, values[i + j]);
    }
  }
}

// The zeros before the video differ from its first frames, so the gaps start there.
__host__ __device__ int lead_tiles(int radius, bool backward) {
  return backward ? 0 : ceil_div(radius, kFrames);
}
__host__ __device__ int count_lags(int radius, bool backward) {
  return backward ? 2 * radius + 1 : radius + 1;
}
template <bool kBackward>
constexpr int kLagsPerBlock = kBackward ? kLags : kLags / 2;

// Forward: Σ (x[t+l] − x[t])² for l from 0. Backward: Σ grad_y[t] · x[t+l] for l from −radius.
template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads) correlate_kernel(const LtamCorrelate call) {
  constexpr int kBlockLags = kLagsPerBlock<kBackward>, kWarpLags = kBlockLags / kWarps;
  StripMemory& memory = shared_memory<StripMemory>();
  const Strip strip = find_strip(call.batch, call.x.channels, lead_tiles(call.radius, kBackward));
  const int lags = count_lags(call.radius, kBackward), first_lag = blockIdx.y * kBlockLags;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  float sums[kWarpLags] = {};
  if (strip.first < strip.length) {
    if (kBackward) load_centre<T>(memory.centre, call.x, strip);
    load<T, kFrames>(memory.frames, kBackward ? call.grad_y : call.x, strip, 0);
    load<T, ceil_div(kFrames + kBlockLags, 32) * 32>(memory.window, call.x, strip,
                                                     first_lag - (kBackward ? call.radius : 0),
                                                     kBackward ? memory.centre : nullptr);
    __syncthreads();
    slide<kFrames, 24>(sums, memory.frames + lane, kRow,
                       memory.window + warp * kWarpLags * kRow + lane, [](float own, float other) {
                         return kBackward ? own * other : (other - own) * (other - own);
                       });
    __syncthreads();
  }
  DASS_UNROLL
  for (int i = 0; i < kWarpLags; ++i) memory.window[(warp * kWarpLags + i) * kRow + lane] = sums[i];
  __syncthreads();
  if (threadIdx.x < kBlockLags && first_lag + int(threadIdx.x) < lags) {
    float total = 0;
    for (int channel = 0; channel < kChannels; ++channel)
      total += memory.window[threadIdx.x * kRow + channel];
    call.partials[Index(blockIdx.x) * lags + first_lag + threadIdx.x] = total;
  }
}

constexpr int kTapsThreads = 1024;
struct TapsMemory {
  double values[kTapsThreads];
};

// One block a video.
__global__ void __launch_bounds__(kTapsThreads) taps_kernel(const LtamTaps call) {
  constexpr int kWidth = 128;
  auto& shared = shared_memory<TapsMemory>().values;
  const auto add = [](double a, double b) { return a + b; };
  const int video = blockIdx.x, radius = call.radius, lags = count_lags(radius, call.backward);
  const float* partials = call.partials + Index(video) * call.rows * lags;
  double* sums = call.sums + Index(video) * lags;
  for (int first = 0; first < lags; first += kWidth) {
    const int lag = first + threadIdx.x % kWidth;
    double sum = 0;
    if (lag < lags) {
      _Pragma("unroll 8") for (int row = threadIdx.x / kWidth; row < call.rows;
                               row += kTapsThreads / kWidth) {
        sum += partials[Index(row) * lags + lag];
      }
    }
    sum = reduce(shared, sum, kWidth, add);
    if (threadIdx.x < kWidth && lag < lags) sums[lag] = sum;
  }
  __syncthreads();

  const double scale = call.scale / (call.per_frame ? max(1, video_length(call.batch, video)) : 1);
  double* attention = call.attention + Index(video) * (radius + 1);
  float* taps = call.taps + Index(video) * 2 * (radius + 1);
  const auto for_each_lag = [radius](auto visit) {
    for (int lag = threadIdx.x; lag <= radius; lag += kTapsThreads) visit(lag);
  };
  if (call.backward) {
    // The mean of da[l] and da[−l], less da[0].
    const auto rise = [&](int lag) {
      return 0.25 * (sums[radius + lag] + sums[radius - lag]) - 0.5 * sums[radius];
    };
    double expected = 0;
    for_each_lag([&](int lag) { expected += 2 * attention[lag] * rise(lag); });
    expected = reduce(shared, expected, 1, add);
    for_each_lag([&](int lag) {
      taps[radius + 1 + lag] = 2 * scale * attention[lag] * (rise(lag) - expected);
    });
  } else {
    const auto score = [&](int lag) { return -0.5 * scale * sums[lag]; };
    double largest = 0, total = 0;
    for_each_lag([&](int lag) { largest = fmax(largest, score(lag)); });
    largest = reduce(shared, largest, 1, [](double a, double b) { return fmax(a, b); });
    for_each_lag([&](int lag) { total += (lag == 0 ? 1 : 2) * exp(score(lag) - largest); });
    total = reduce(shared, total, 1, add);
    for_each_lag([&](int lag) { attention[lag] = exp(score(lag) - largest) / total; });
  }
  for_each_lag([&](int lag) { taps[lag] = 0.5 * (attention[lag] + (lag == 0)); });
}

// y = taps[0] ∗ signal, plus taps[1] ∗ x in backward.
template <class T>
__global__ void __launch_bounds__(kThreads) filter_kernel(const LtamFilter call) {
  constexpr int kWarpFrames = kFrames / kWarps;
  StripMemory& memory = shared_memory<StripMemory>();
  const Strip strip = find_strip(call.batch, call.y.channels, 0);
  const int own = threadIdx.x / 32 * kWarpFrames * kRow + threadIdx.x % 32;
  const int passes = strip.first >= strip.length ? 0 : call.x.data ? 2 : 1;
  if (passes == 2) load_centre<T>(memory.centre, call.x, strip);

  float sums[kWarpFrames] = {};
  for (int pass = 0; pass < passes; ++pass) {
    const View source = pass == 0 ? call.signal : call.x;
    const float* taps = call.taps + Index(2 * strip.video + pass) * (call.radius + 1);
    for (int first_lag = -call.radius; first_lag <= call.radius; first_lag += kLags) {
      load<T, kFrames + kLags>(memory.window, source, strip, first_lag,
                               pass == 0 ? nullptr : memory.centre);
      const int lag = first_lag + threadIdx.x;
      if (threadIdx.x < kLags) memory.taps[threadIdx.x] = lag <= call.radius ? taps[abs(lag)] : 0.f;
      __syncthreads();
      slide<kLags, 32>(sums, memory.taps, 1, memory.window + own,
                       [](float tap, float value) { return tap * value; });
      __syncthreads();
    }
  }
  DASS_UNROLL
  for (int i = 0; i < kWarpFrames; ++i) memory.frames[own + i * kRow] = sums[i];
  __syncthreads();
  for_each_element<kFrames>(call.y, [&](int row, int column) {
    const int frame = strip.first + row, channel = strip.channel + column;
    if (frame < call.batch.frames && channel < call.y.channels)
      *address<T>(call.y, strip.video, frame, channel) =
          from_float<T>(frame < strip.length ? memory.frames[row * kRow + column] : 0.f);
  });
}

}  // namespace

void run(const Ltam& call, const Batch& batch, const View& x, const View& grad_y,
         const View& result, const Queue& queue) {
  const bool backward = grad_y.data != nullptr;
  const Index videos = batch.videos;
  const int radius = call.radius, lags = count_lags(radius, backward);
  const int strips = ceil_div(x.channels, kChannels), tiles = ceil_div(batch.frames, kFrames);
  const int rows = strips * (lead_tiles(radius, backward) + tiles);
  const int lag_blocks = ceil_div(lags, backward ? kLagsPerBlock<true> : kLagsPerBlock<false>);
  float* partials = queue.allocate<float>(videos * rows * lags);
  double* sums = queue.allocate<double>(videos * lags);
  float* taps = queue.allocate<float>(videos * 2 * (radius + 1));
  with_dtype(x.dtype, [&](auto stored) {
    using T = decltype(stored);
    launch_kernel(backward ? correlate_kernel<T, true> : correlate_kernel<T, false>,
                  {videos * rows, lag_blocks, kThreads, sizeof(StripMemory)},
                  LtamCorrelate{batch, x, grad_y, radius, partials}, queue);
    launch_kernel(taps_kernel, {videos, 1, kTapsThreads, sizeof(TapsMemory)},
                  LtamTaps{batch, radius, rows, call.scale, call.per_frame, backward, partials,
                           sums, call.attention, taps},
                  queue);
    launch_kernel(
        filter_kernel<T>, {videos * strips * tiles, 1, kThreads, sizeof(StripMemory)},
        LtamFilter{batch, backward ? grad_y : x, backward ? x : View{}, result, radius, taps},
        queue);
  });
}

}  // namespace dass::gpu
