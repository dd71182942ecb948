// y[t] = Σ_j softmax_j(scale · q[t]·k[j]) · v[j], over a window of keys j for each frame t.
//
// A tile of queries lies along the vector lanes and meets its keys a few rows at a time, so the
// online softmax needs no sum across lanes. Scores are in powers of two. Backward needs q, k, v,
// y and each frame's log-sum, and computes the weights again.

#include <cmath>

#include "exp.h"
#include "matmul.h"

namespace dass::DASS_ISA {
namespace {

typedef std::int32_t Frames __attribute__((vector_size(4 * kLanes)));

constexpr Index kForwardKeys = 96, kBackwardKeys = 48;
// The unit of work for a thread. Tiles never cross one.
constexpr Index kSegment = 192;
constexpr float kSoftLog2 = -19.93157001f;  // of 1e-6 / (1 + 1e-6)

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  Range within(const Range& other) const { return {max(begin, other.begin), min(end, other.end)}; }
};

Range candidates(const Window& window, Index frame) {
  const Index start = frame / window.block * window.block;
  return {start - window.before, start + window.after};
}

Range allowed(const Window& window, Index frame) {
  if (window.mask == Mask::corrected) return {frame - window.before, frame + window.before};
  const Range all = candidates(window, frame);
  return {all.begin, all.end - (window.mask == Mask::released)};
}

// The keys that any of a tile's queries meets.
Range keys_of(const Window& window, const Tile& tile, Index length) {
  return Range{candidates(window, tile.first).begin,
               candidates(window, tile.first + tile.count - 1).end}
      .within({0, length});
}

// Which keys each query of a tile may see.
class TileMask {
 public:
  TileMask(const Window& window, const Tile& tile, Index length)
      : open_{allowed(window, tile.first + tile.count - 1).begin, allowed(window, tile.first).end} {
    for (Index query = 0; query < round_up(tile.count, kLanes); ++query) {
      const Index frame = tile.first + min(query, tile.count - 1);
      const Range some = allowed(window, frame).within({0, length});
      const Range all = candidates(window, frame).within({0, length});
      Lanes& lanes = lanes_[query / kLanes];
      lanes.begin[query % kLanes] = all.begin, lanes.end[query % kLanes] = all.end;
      lanes.allowed_begin[query % kLanes] = some.begin;
      lanes.allowed_end[query % kLanes] = some.end;
    }
  }

  bool is_open(const Range& keys) const {
    return open_.begin <= keys.begin && keys.end <= open_.end;
  }

  DASS_INLINE Vec score(Vec value, std::int32_t key, Index query) const {
    const Lanes& lanes = lanes_[query / kLanes];
    const Vec other =
        (lanes.begin <= key) & (key < lanes.end) ? value + kSoftLog2 : splat(-INFINITY);
    return if_allowed(value, key, query, other);
  }
  DASS_INLINE Vec if_allowed(Vec value, std::int32_t key, Index query, Vec other = Vec{}) const {
    const Lanes& lanes = lanes_[query / kLanes];
    return (lanes.allowed_begin <= key) & (key < lanes.allowed_end) ? value : other;
  }

 private:
  struct Lanes {
    Frames begin, end, allowed_begin, allowed_end;
  };
  Range open_;
  Lanes lanes_[kPanelVectors];
};

// Stands in for the mask where every query may see every key.
struct OpenMask {
  DASS_INLINE Vec score(Vec value, std::int32_t, Index) const { return value; }
  DASS_INLINE Vec if_allowed(Vec value, std::int32_t, Index) const { return value; }
};

template <class Visit>
void for_each_chunk(const Range& keys, Index size, const TileMask& mask, Visit visit) {
  for (Index begin = keys.begin; begin < keys.end; begin += size) {
    const Range chunk{begin, min(begin + size, keys.end)};
    if (mask.is_open(chunk))
      visit(chunk, OpenMask{});
    else
      visit(chunk, mask);
  }
}

// A whole batch, channels last, in rows of whole vectors.
class Rows {
 public:
  Rows(const Batch& batch, Index channels)
      : channels(channels),
        stride(padded_row(channels)),
        frames_(batch.frames),
        memory_(1, batch.videos * batch.frames * stride) {}

  float* at(Index video, Index frame) const {
    return memory_[0] + (video * frames_ + frame) * stride;
  }
  Matrix matrix(Index video, Index frame) const { return {at(video, frame), stride, 1}; }
  Panels panels(Index video, Index frame) const {
    return Panels::row_major(at(video, frame), stride);
  }
  void read(const View& from, const Tile& tile) const {
    copy_padded(frames_of(from, tile), at(tile.video, tile.first), stride, tile.count, channels);
  }
  void write(const View& to, const Tile& tile) const {
    copy(matrix(tile.video, tile.first), frames_of(to, tile), tile.count, channels);
  }
  void clear(const Tile& tile) const { fill_zero(at(tile.video, tile.first), tile.count * stride); }

  const Index channels, stride;

 private:
  Index frames_;
  Buffers memory_;
};

// What the two directions share.
class AttentionPass {
 protected:
  explicit AttentionPass(const Attention& call)
      : attention_(call),
        width_(tile_width(call.window)),
        segments_(ceil_div(call.batch.frames, kSegment)),
        parts_(clamp(call.batch.videos * segments_, 1, call.batch.threads)),
        keys_(call.batch, call.key_channels),
        values_(call.batch, call.value_channels) {}

  // A tile meets the keys of all its queries, so a narrow window wants a narrow tile.
  static Index tile_width(const Window& window) {
    Index width = kPanel;
    while (width > kLanes && 2 * width > window.before + window.after) width /= 2;
    return width;
  }

  // Calls visit(part, segment) for each, dealt out in turn because their work differs.
  template <class Visit>
  void for_each_segment(Visit visit) const {
    const Batch& batch = attention_.batch;
    parallel(batch.threads, parts_, [&](Index part) {
      for (Index index = part; index < batch.videos * segments_; index += parts_) {
        const Index video = index / segments_, first = index % segments_ * kSegment;
        const Index count = min(kSegment, batch.length(video) - first);
        if (count > 0) visit(part, Tile{video, first, count});
      }
    });
  }

  template <class Visit>
  void for_each_tile(const Tile& segment, Visit visit) const {
    for (Index done = 0; done < segment.count; done += width_)
      visit(Tile{segment.video, segment.first + done, min(width_, segment.count - done)});
  }

  // A tile with one row per channel.
  Panels read_columns(const View& from, const Tile& tile, Index channels, float* to) const {
    copy_padded(frames_of(from, tile).transposed(), to, width_, channels, tile.count);
    return Panels::row_major(to, width_);
  }
  float* log_sums(const Tile& tile) const {
    return attention_.log_sums + tile.video * attention_.batch.frames + tile.first;
  }
  float log2_scale() const { return attention_.scale * kLog2E; }

  const Attention& attention_;
  const Index width_, segments_, parts_;
  const Rows keys_, values_;
};

class Forward : AttentionPass {
 public:
  explicit Forward(const AttentionForward& call)
      : AttentionPass(call),
        call_(call),
        queries_(parts_, call.key_channels * width_),
        weights_(parts_, kForwardKeys * width_),
        outputs_(parts_, call.value_channels * width_) {}

  void run() const {
    for_each_segment([&](Index, const Tile& segment) {
      keys_.read(call_.k, segment);
      values_.read(call_.v, segment);
    });
    for_each_segment([&](Index part, const Tile& segment) {
      for_each_tile(segment, [&](const Tile& tile) { run_tile(part, tile); });
    });
    zero_padding(call_.y, call_.batch, call_.value_channels);
  }

 private:
  struct Softmax {
    Vec largest[kPanelVectors], total[kPanelVectors], shrink[kPanelVectors];
  };

  // Under a soft mask, each candidate outside the video is a zero key that still counts.
  Softmax start_softmax(const Tile& tile, Index length) const {
    Softmax softmax{};
    for (Vec& largest : softmax.largest) largest = splat(-3e38f);
    for (Index query = 0; query < tile.count && call_.window.mask != Mask::hard; ++query) {
      const Range all = candidates(call_.window, tile.first + query);
      if (const Index outside = all.size() - all.within({0, length}).size()) {
        softmax.largest[query / kLanes][query % kLanes] = kSoftLog2;
        softmax.total[query / kLanes][query % kLanes] = outside;
      }
    }
    return softmax;
  }

  // Turns scores into weights, and says by how much the earlier ones shrink.
  template <class KeyMask>
  void update(Softmax& softmax, float* scores, const Range& keys, Index queries,
              const KeyMask& mask) const {
    const Index width = width_;
    for (Index query = 0, v = 0; query < queries; query += kLanes, ++v) {
      // Four maxima, since one would wait on itself.
      Vec largest[4] = {softmax.largest[v], softmax.largest[v], softmax.largest[v],
                        softmax.largest[v]};
      const Index last = keys.size() - 1;
      for (Index row = 0; row <= last; row += 4) {
        DASS_UNROLL
        for (int i = 0; i < 4; ++i)
          largest[i] = larger(largest[i], load(scores + min(row + i, last) * width + query));
      }
      const Vec top = larger(larger(largest[0], largest[1]), larger(largest[2], largest[3]));
      Vec total{};
      for (Index row = 0; row <= last; ++row) {
        const Vec weight = exp2(load(scores + row * width + query) - top);
        total += weight;
        store(scores + row * width + query, mask.if_allowed(weight, keys.begin + row, query));
      }
      softmax.shrink[v] = exp2(softmax.largest[v] - top);
      softmax.total[v] = softmax.total[v] * softmax.shrink[v] + total;
      softmax.largest[v] = top;
    }
  }

  void run_tile(Index part, const Tile& tile) const {
    const Index length = call_.batch.length(tile.video), width = width_;
    const Panels queries = read_columns(call_.q, tile, keys_.channels, queries_[part]);
    float *weights = weights_[part], *output = outputs_[part];
    fill_zero(output, values_.channels * width);
    Softmax softmax = start_softmax(tile, length);
    Lookahead none;
    for_each_chunk(
        keys_of(call_.window, tile, length), kForwardKeys, TileMask(call_.window, tile, length),
        [&](const Range& keys, const auto& mask) {
          multiply({keys_.matrix(tile.video, keys.begin), queries, keys.size(), keys_.channels,
                    tile.count},
                   none,
                   [=, mask = &mask, scale = log2_scale(), first = keys.begin](
                       Index row, Index query, Vec sum, Index) DASS_INLINE {
                     store(weights + row * width + query,
                           mask->score(sum * scale, first + row, query));
                   });
          update(softmax, weights, keys, tile.count, mask);
          multiply({values_.matrix(tile.video, keys.begin).transposed(),
                    Panels::row_major(weights, width), values_.channels, keys.size(), tile.count},
                   none,
                   [=, shrink = +softmax.shrink](Index row, Index query, Vec sum, Index)
                       DASS_INLINE {
                         float* to = output + row * width + query;
                         store(to, load(to) * shrink[query / kLanes] + sum);
                       });
        });

    for (Index query = 0; query < tile.count; query += kLanes) {
      const Vec share = 1 / softmax.total[query / kLanes];
      for (Index row = 0; row < values_.channels; ++row)
        store(output + row * width + query, load(output + row * width + query) * share);
    }
    copy({output, width, 1}, frames_of(call_.y, tile).transposed(), values_.channels, tile.count);
    for (Index query = 0; query < tile.count; ++query)
      log_sums(tile)[query] = softmax.largest[query / kLanes][query % kLanes] +
                              std::log2(softmax.total[query / kLanes][query % kLanes]);
  }

  const AttentionForward& call_;
  const Buffers queries_, weights_, outputs_;
};

// In each round, every segment of queries meets the segment of keys at one distance from it. So
// no two threads add to the same rows, and the order of the sums is the same on any number.
class Backward : AttentionPass {
 public:
  explicit Backward(const AttentionBackward& call)
      : AttentionPass(call),
        call_(call),
        grad_q_(call.batch, call.key_channels),
        grad_k_(call.batch, call.key_channels),
        grad_v_(call.batch, call.value_channels),
        means_(1, call.batch.videos * call.batch.frames),
        query_tiles_(2 * parts_, keys_.stride * width_),
        grad_tiles_(2 * parts_, values_.stride * width_),
        scores_(2 * parts_, kBackwardKeys * width_) {}

  void run() const {
    for_each_segment([&](Index part, const Tile& segment) {
      keys_.read(call_.k, segment);
      values_.read(call_.v, segment);
      for (const Rows* grad : {&grad_q_, &grad_k_, &grad_v_}) grad->clear(segment);
      for_each_tile(segment, [&](const Tile& tile) { find_means(part, tile); });
    });
    const Window& window = call_.window;
    const Index behind = min(segments_ - 1, ceil_div(window.before + window.block - 1, kSegment));
    const Index ahead = min(segments_ - 1, ceil_div(window.after - 1, kSegment));
    for (Index distance = -behind; distance <= ahead; ++distance)
      for_each_segment([&](Index part, const Tile& segment) {
        const Index begin = segment.first + distance * kSegment;
        const Index length = call_.batch.length(segment.video);
        for_each_tile(segment, [&](const Tile& tile) {
          const Range keys = keys_of(window, tile, length).within({begin, begin + kSegment});
          if (keys.size() > 0) run_tile(part, tile, keys, TileMask(window, tile, length));
        });
      });
    for_each_segment([&](Index, const Tile& segment) {
      grad_q_.write(call_.grad_q, segment);
      grad_k_.write(call_.grad_k, segment);
      grad_v_.write(call_.grad_v, segment);
    });
    zero_padding(call_.grad_q, call_.batch, keys_.channels);
    zero_padding(call_.grad_k, call_.batch, keys_.channels);
    zero_padding(call_.grad_v, call_.batch, values_.channels);
  }

 private:
  float* means(const Tile& tile) const {
    return means_[0] + tile.video * call_.batch.frames + tile.first;
  }

  // The mean of the weights' gradients under those weights, which is grad_y · y.
  void find_means(Index part, const Tile& tile) const {
    const Panels y = read_columns(call_.y, tile, values_.channels, grad_tiles_[2 * part]);
    const Panels grad =
        read_columns(call_.grad_y, tile, values_.channels, grad_tiles_[2 * part + 1]);
    for (Index query = 0; query < tile.count; query += kLanes) {
      Vec sum{};
      for (Index row = 0; row < values_.channels; ++row)
        sum += load(y.at(row, query)) * load(grad.at(row, query));
      store(means(tile) + query, sum, tile.count - query);
    }
  }

  static Panels read_rows(const View& from, const Tile& tile, const Rows& like, float* to) {
    copy_padded(frames_of(from, tile), to, like.stride, tile.count, like.channels);
    return Panels::row_major(to, like.stride);
  }

  void run_tile(Index part, const Tile& tile, const Range& all_keys, const TileMask& masks) const {
    const Index video = tile.video, width = width_, d = keys_.channels, dv = values_.channels;
    const Panels q_columns = read_columns(call_.q, tile, d, query_tiles_[2 * part]);
    const Panels q_rows = read_rows(call_.q, tile, keys_, query_tiles_[2 * part + 1]);
    const Panels grad_columns = read_columns(call_.grad_y, tile, dv, grad_tiles_[2 * part]);
    const Panels grad_rows = read_rows(call_.grad_y, tile, values_, grad_tiles_[2 * part + 1]);
    Vec log_sum[kPanelVectors], mean[kPanelVectors];
    for (Index query = 0; query < tile.count; query += kLanes) {
      log_sum[query / kLanes] = load(log_sums(tile) + query, tile.count - query);
      mean[query / kLanes] = load(means(tile) + query, tile.count - query);
    }
    float *weights = scores_[2 * part], *score_grads = scores_[2 * part + 1];
    Lookahead none;
    for_each_chunk(all_keys, kBackwardKeys, masks, [&](const Range& keys, const auto& mask) {
      const Index first = keys.begin;
      multiply({keys_.matrix(video, first), q_columns, keys.size(), d, tile.count}, none,
               [=, mask = &mask, scale = log2_scale(), log_sum = +log_sum](
                   Index row, Index query, Vec sum, Index) DASS_INLINE {
                 const Vec score = mask->score(sum * scale, first + row, query);
                 store(weights + row * width + query, exp2(score - log_sum[query / kLanes]));
               });
      multiply({values_.matrix(video, first), grad_columns, keys.size(), dv, tile.count}, none,
               [=, mask = &mask, scale = call_.scale, mean = +mean](Index row, Index query, Vec sum,
                                                                    Index) DASS_INLINE {
                 const Index at = row * width + query;
                 const Vec weight = load(weights + at);
                 const Vec rise = mask->if_allowed(sum, first + row, query) - mean[query / kLanes];
                 store(score_grads + at, weight * rise * scale);
                 store(weights + at, mask->if_allowed(weight, first + row, query));
               });
      accumulate({{weights, width, 1}, grad_rows, keys.size(), tile.count, dv}, none,
                 grad_v_.panels(video, first));
      accumulate({{score_grads, width, 1}, q_rows, keys.size(), tile.count, d}, none,
                 grad_k_.panels(video, first));
      accumulate({{score_grads, 1, width}, keys_.panels(video, first), tile.count, keys.size(), d},
                 none, grad_q_.panels(video, tile.first));
    });
  }

  const AttentionBackward& call_;
  const Rows grad_q_, grad_k_, grad_v_;
  const Buffers means_, query_tiles_, grad_tiles_, scores_;
};

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const AttentionForward& call) {
  DASS_ISA::Forward(call).run();
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const AttentionBackward& call) {
  DASS_ISA::Backward(call).run();
}
