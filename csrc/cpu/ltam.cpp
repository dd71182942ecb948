// LTAM: an autocorrelation, a softmax over its lags, and a filter.
//
//   s[l] = scale · Σ_c Σ_t x[c,t] · x[c,t+l]     a = softmax(s)     y = ½ (x + Σ_l a[l] · x[t+l])
//
// s and a are symmetric, so every loop runs over lags 0 to radius and adds the frames on both
// sides before it multiplies. The scores are large and nearly equal, so the softmax takes
// s[l] − s[0] = −½ scale · Σ (x[t+l] − x[t])², a sum in which nothing cancels.
//
// A strip is one vector of channels by a tile of frames plus its halo. The loops slide a window
// of registers along it, and so load one or two vectors for every kGroup multiply-adds.
// Backward needs x and a.

#include <cmath>
#include <vector>

#include "layout.h"

namespace dass::DASS_ISA {
namespace {

constexpr int kGroup = kRegisters / 4;
constexpr Index kTileFrames = 1024;
// Sums restart this often, which bounds their rounding and keeps their frames in the L1 cache.
constexpr Index kBlockFrames = 128;

// sums[i] += Σ_j weights[j] · (ahead[j + i] + behind[kDirection · (j − i)]), j < steps
template <int kDirection, class Weight>
inline DASS_INLINE void add_folded(Vec (&sums)[kGroup], const Weight* weights, const Vec* ahead,
                                   const Vec* behind, Index steps) {
  Vec front[kGroup], back[kGroup];
  DASS_UNROLL
  for (int i = 0; i < kGroup - 1; ++i) {
    front[i] = ahead[i];
    back[kGroup - 1 - i] = behind[-kDirection * (i + 1)];
  }
  for (; steps > 0;
       steps -= kGroup, weights += kGroup, ahead += kGroup, behind += kDirection * kGroup) {
    DASS_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      front[(j + kGroup - 1) % kGroup] = ahead[j + kGroup - 1];
      back[j] = behind[kDirection * j];
      DASS_UNROLL
      for (int i = 0; i < kGroup; ++i)
        sums[i] += weights[j] * (front[(j + i) % kGroup] + back[(j + kGroup - i) % kGroup]);
    }
  }
}

// sums[i] += Σ_j (ahead[j + i] − base[j])², j < steps
inline DASS_INLINE void add_squared_gaps(Vec (&sums)[kGroup], const Vec* base, const Vec* ahead,
                                         Index steps) {
  Vec front[kGroup];
  DASS_UNROLL
  for (int i = 0; i < kGroup - 1; ++i) front[i] = ahead[i];
  for (; steps > 0; steps -= kGroup, base += kGroup, ahead += kGroup) {
    DASS_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      front[(j + kGroup - 1) % kGroup] = ahead[j + kGroup - 1];
      DASS_UNROLL
      for (int i = 0; i < kGroup; ++i) {
        const Vec gap = front[(j + i) % kGroup] - base[j];
        sums[i] += gap * gap;
      }
    }
  }
}

struct Strip {
  Tile tile;
  Index channel, channels;

  Index padded_frames() const { return round_up(tile.count, kGroup); }
};

class LtamPass {
 public:
  explicit LtamPass(const Ltam& call)
      : call_(call),
        lags_(round_up(call.radius + 1, kGroup)),
        strips_(list_strips(call)),
        parts_(clamp(strips_.size(), 1, call.batch.threads)),
        scratch_(parts_ * kSlots, (kTileFrames + 2 * lags_) * kLanes) {}

  void forward(const View& y) const {
    const std::vector<double> gaps =
        sum_over_strips([&](Index part, const Strip& strip, Vec* totals) {
          const Vec* x = read(call_.x, strip, lags_, slot(part, 0));
          // The zeros before the video differ from its first frames, so they count too.
          const Index begin = strip.tile.first == 0 ? -lags_ : 0;
          sum_lags(begin, strip.padded_frames(), totals,
                   [x](Vec(&sums)[kGroup], Index frame, Index lag, Index steps)
                       DASS_INLINE { add_squared_gaps(sums, x + frame, x + frame + lag, steps); });
        });
    for (Index video = 0; video < call_.batch.videos; ++video)
      softmax(&gaps[video * lags_], -0.5 * scale(video), attention(video));

    const std::vector<float> taps = output_taps();
    for_each_strip([&](Index part, Index, const Strip& strip) {
      Vec* result = slot(part, 1);
      filter<false>(read(call_.x, strip, lags_, slot(part, 0)), taps, strip, result);
      write(result, strip, y);
    });
    zero_padding(y, call_.batch, call_.channels);
  }

  void backward(const View& grad_y, const View& grad_x) const {
    const std::vector<double> products =
        sum_over_strips([&](Index part, const Strip& strip, Vec* totals) {
          const Vec* x = read_centred(strip, slot(part, 0));
          const Vec* grad = read(grad_y, strip, 0, slot(part, 1));
          sum_lags(0, strip.padded_frames(), totals,
                   [x, grad](Vec(&sums)[kGroup], Index frame, Index lag, Index steps) DASS_INLINE {
                     add_folded<1>(sums, grad + frame, x + frame + lag, x + frame - lag, steps);
                   });
        });

    const std::vector<float> grad_taps = output_taps(), input_taps = score_taps(products);
    for_each_strip([&](Index part, Index, const Strip& strip) {
      Vec* result = slot(part, 1);
      filter<false>(read(grad_y, strip, lags_, slot(part, 0)), grad_taps, strip, result);
      filter<true>(read_centred(strip, slot(part, 0)), input_taps, strip, result);
      write(result, strip, grad_x);
    });
    zero_padding(grad_x, call_.batch, call_.channels);
  }

 private:
  static constexpr Index kSlots = 3;

  static std::vector<Strip> list_strips(const Ltam& call) {
    std::vector<Strip> strips;
    for (Index video = 0; video < call.batch.videos; ++video) {
      const Index length = call.batch.length(video);
      for (Index first = 0; first < length; first += kTileFrames)
        for (Index channel = 0; channel < call.channels; channel += kLanes)
          strips.push_back({{video, first, min(kTileFrames, length - first)},
                            channel,
                            min(kLanes, call.channels - channel)});
    }
    return strips;
  }

  double* attention(Index video) const { return call_.attention + video * (call_.radius + 1); }
  double scale(Index video) const {
    return call_.per_frame ? call_.scale / max(1, call_.batch.length(video)) : call_.scale;
  }
  Vec* slot(Index part, Index which) const {
    return reinterpret_cast<Vec*>(scratch_[part * kSlots + which]);
  }

  template <class Visit>
  void for_each_strip(Visit visit) const {
    parallel(call_.batch.threads, parts_, [&](Index part) {
      share_of(strips_.size(), part, parts_).for_each([&](Index i) { visit(part, i, strips_[i]); });
    });
  }

  // One sum per video and lag. Strips are added in order, whatever the number of threads.
  template <class SumStrip>
  std::vector<double> sum_over_strips(SumStrip sum_strip) const {
    std::vector<double> by_strip(strips_.size() * lags_), by_video(call_.batch.videos * lags_);
    for_each_strip([&](Index part, Index i, const Strip& strip) {
      Vec* totals = slot(part, 2);
      for (Index lag = 0; lag < lags_; ++lag) totals[lag] = Vec{};
      sum_strip(part, strip, totals);
      for (Index lag = 0; lag < lags_; ++lag) by_strip[i * lags_ + lag] = sum_lanes(totals[lag]);
    });
    for (std::size_t i = 0; i < strips_.size(); ++i)
      for (Index lag = 0; lag < lags_; ++lag)
        by_video[strips_[i].tile.video * lags_ + lag] += by_strip[i * lags_ + lag];
    return by_video;
  }

  template <class Add>
  void sum_lags(Index begin, Index end, Vec* totals, Add add) const {
    for (Index frame = begin; frame < end; frame += kBlockFrames) {
      for (Index lag = 0; lag < lags_; lag += kGroup) {
        Vec sums[kGroup] = {};
        add(sums, frame, lag, min(kBlockFrames, end - frame));
        DASS_UNROLL
        for (int i = 0; i < kGroup; ++i) totals[lag + i] += sums[i];
      }
    }
  }

  template <bool kAdd>
  void filter(const Vec* frames, const std::vector<float>& taps, const Strip& strip,
              Vec* result) const {
    const float* video_taps = &taps[strip.tile.video * lags_];
    const Index lags = lags_, count = strip.tile.count;
    for (Index frame = 0; frame < count; frame += kGroup) {
      Vec sums[kGroup] = {};
      add_folded<-1>(sums, video_taps, frames + frame, frames + frame, lags);
      DASS_UNROLL
      for (int i = 0; i < kGroup; ++i)
        result[frame + i] = kAdd ? result[frame + i] + sums[i] : sums[i];
    }
  }

  // Returns the strip's first frame, with `halo` frames on each side and zeros past the video.
  Vec* read(const View& view, const Strip& strip, Index halo, Vec* memory) const {
    const Tile& tile = strip.tile;
    Vec* frames = memory + halo;
    const Index stop = strip.padded_frames() + halo;
    const Index begin = max(-halo, -tile.first);
    const Index end = min(stop, call_.batch.length(tile.video) - tile.first);
    for (Index frame = -halo; frame < begin; ++frame) frames[frame] = Vec{};
    for (Index frame = end; frame < stop; ++frame) frames[frame] = Vec{};
    copy_padded(frames_of(view, {tile.video, tile.first + begin, end - begin}, strip.channel),
                reinterpret_cast<float*>(frames + begin), kLanes, end - begin, strip.channels);
    return frames;
  }

  // A shift of x adds one amount to every lag's product, which the softmax's gradient ignores,
  // and the score taps sum to zero. So take the mean out, before it can swamp the differences.
  Vec* read_centred(const Strip& strip, Vec* memory) const {
    Vec* frames = read(call_.x, strip, lags_, memory);
    const Index samples = ceil_div(strip.tile.count, kGroup);
    Vec mean{};
    for (Index i = 0; i < samples; ++i) mean += frames[i * kGroup];
    mean /= float(samples);
    const Index stop = strip.padded_frames() + lags_;
    for (Index frame = -lags_; frame < stop; ++frame) frames[frame] -= mean;
    return frames;
  }

  static void write(Vec* result, const Strip& strip, const View& view) {
    copy({reinterpret_cast<float*>(result), kLanes, 1}, frames_of(view, strip.tile, strip.channel),
         strip.tile.count, strip.channels);
  }

  // Over lags −radius to radius, of which only the upper half is stored.
  void softmax(const double* gaps, double factor, double* weights) const {
    double largest = 0, total = 0;
    for (Index lag = 0; lag <= call_.radius; ++lag)
      largest = std::fmax(largest, factor * gaps[lag]);
    for (Index lag = 0; lag <= call_.radius; ++lag) {
      weights[lag] = std::exp(factor * gaps[lag] - largest);
      total += lag == 0 ? weights[lag] : 2 * weights[lag];
    }
    for (Index lag = 0; lag <= call_.radius; ++lag) weights[lag] /= total;
  }

  // The filter ½ (identity + a). Folding reads lag 0 twice, so its tap is halved.
  std::vector<float> output_taps() const {
    std::vector<float> taps(call_.batch.videos * lags_);
    for (Index video = 0; video < call_.batch.videos; ++video) {
      const double* weights = attention(video);
      taps[video * lags_] = 0.25 * (1 + weights[0]);
      for (Index lag = 1; lag <= call_.radius; ++lag)
        taps[video * lags_ + lag] = 0.5 * weights[lag];
    }
    return taps;
  }

  // The filter scale · (ds[l] + ds[−l]), from products[l] = Σ grad_y[t] · (x[t+l] + x[t−l]).
  std::vector<float> score_taps(const std::vector<double>& products) const {
    std::vector<float> taps(call_.batch.videos * lags_);
    for (Index video = 0; video < call_.batch.videos; ++video) {
      const double *weights = attention(video), *product = &products[video * lags_];
      // The mean of da[l] and da[−l], less da[0].
      const auto rise = [product](Index lag) { return 0.25 * (product[lag] - product[0]); };
      double expected = 0;
      for (Index lag = 1; lag <= call_.radius; ++lag) expected += 2 * weights[lag] * rise(lag);
      for (Index lag = 0; lag <= call_.radius; ++lag)
        taps[video * lags_ + lag] =
            (lag == 0 ? 1 : 2) * scale(video) * weights[lag] * (rise(lag) - expected);
    }
    return taps;
  }

  const Ltam& call_;
  const Index lags_;
  const std::vector<Strip> strips_;
  const Index parts_;
  const Buffers scratch_;
};

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const LtamForward& call) {
  DASS_ISA::LtamPass(call).forward(call.y);
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const LtamBackward& call) {
  DASS_ISA::LtamPass(call).backward(call.grad_y, call.grad_x);
}
