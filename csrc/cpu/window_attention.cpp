// y[t] = Σ_j softmax_j(scale · q[t]·k[j]) · v[j], over a window of keys j for each frame t.
//
// Each vector lane holds one query of a tile, and the keys are visited a few at a time. So the
// online softmax needs no sum across lanes, and k and v are read in place. Scores are in base 2.
// Backward needs q, k, v, y and each frame's log-sum, and recomputes the weights.
// A dilated window runs on a copy that is sorted by class, and a few taps need no matrix product.

#include "exp.h"
#include "window_classes.h"
#include "window_mask.h"
#include "window_taps.h"

namespace dass::DASS_ISA {
namespace {

constexpr Index kForwardKeys = 96, kBackwardKeys = 48;
// The unit of work for a thread. Tiles never cross one.
constexpr Index kSegment = 192;

// What the two directions share.
class AttentionPass {
 protected:
  AttentionPass(const Attention& call, const DropoutKeys& keys)
      : attention_(call),
        dropout_keys_(keys),
        key_channels_(call.key_channels),
        value_channels_(call.value_channels),
        width_(tile_width(call.window)),
        segments_(ceil_div(call.batch.frames, kSegment)),
        parts_(clamp(call.batch.videos * segments_, 1, call.batch.threads)) {}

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

  // Asks for the next segment of each tensor, since a tile's many short rows defeat the hardware.
  Lookahead look_ahead(const Tile& segment, std::initializer_list<View> like_q,
                       std::initializer_list<View> like_v) const {
    const Index first = segment.first + parts_ * kSegment;
    const Tile next{segment.video, first,
                    min(kSegment, attention_.batch.length(segment.video) - first)};
    Lookahead lookahead;
    for (const View& view : like_q) lookahead.add(frames_of(view, next), next.count, key_channels_);
    for (const View& view : like_v)
      lookahead.add(frames_of(view, next), next.count, value_channels_);
    return lookahead;
  }
  // A tile's share of one tensor. A narrow window's products are too short to fetch it all.
  void fetch_share(Lookahead& lookahead) const { lookahead.advance(key_channels_ * width_ / 16); }

  // A tile with one row per channel, times `factor`.
  Panels read_columns(const View& from, const Tile& tile, Index channels, float* to,
                      float factor = 1) const {
    copy_padded(frames_of(from, tile).transposed(), to, width_, channels, tile.count);
    for (Index row = 0; row < channels && factor != 1; ++row)
      for (Index query = 0; query < tile.count; query += kLanes)
        store(to + row * width_ + query, load(to + row * width_ + query) * factor);
    return Panels::row_major(to, width_);
  }
  void write_columns(float* from, const Tile& tile, Index channels, const View& to) const {
    copy({from, width_, 1}, frames_of(to, tile).transposed(), channels, tile.count);
  }
  Panels read_queries(const Tile& tile, float* to) const {
    return read_columns(attention_.q, tile, key_channels_, to, attention_.scale * kLog2E);
  }
  static Matrix rows_of(const View& view, Index video, const Range& keys) {
    return frames_of(view, {video, keys.begin, keys.size()});
  }
  // Calls visit(offset, key, query) for each vector of a tile's weights.
  template <class Visit>
  void for_each_vector(const Range keys, const Tile tile, const Visit visit) const {
    for (Index key = keys.begin, row = 0, width = width_; key < keys.end; ++key, row += width)
      for (Index query = 0; query < tile.count; query += kLanes) visit(row + query, key, query);
  }
  float* log_sums(const Tile& tile) const {
    return attention_.log_sums + tile.video * attention_.batch.frames + tile.first;
  }

  const Attention& attention_;
  const DropoutKeys dropout_keys_;
  const Index key_channels_, value_channels_, width_, segments_, parts_;
};

class Forward : AttentionPass {
 public:
  Forward(const AttentionForward& call, const DropoutKeys& keys)
      : AttentionPass(call, keys),
        call_(call),
        queries_(parts_, key_channels_ * width_),
        weights_(parts_, kForwardKeys * width_),
        outputs_(parts_, value_channels_ * width_) {}

  void run() const {
    for_each_segment([&](Index part, const Tile& segment) {
      Lookahead lookahead = look_ahead(segment, {call_.q, call_.k}, {call_.v, call_.y});
      for_each_tile(segment, [&](const Tile& tile) { run_tile(part, tile, lookahead); });
    });
    zero_padding(call_.y, call_.batch, value_channels_);
  }

 private:
  struct Softmax {
    Vec largest[kPanelVectors], total[kPanelVectors], shrink[kPanelVectors];
  };

  // Turns scores into weights, and says by how much the earlier ones shrink.
  template <class KeyMask>
  void update(Softmax& softmax, float* scores, const Range keys, Index queries,
              const KeyMask& mask) const {
    const Index width = width_, last = keys.size() - 1;
    for (Index query = 0, v = 0; query < queries; query += kLanes, ++v) {
      // Four maxima, since one would wait on itself.
      Vec largest[4];
      for (Vec& each : largest) each = softmax.largest[v];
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

  void run_tile(Index part, const Tile& tile, Lookahead& lookahead) const {
    const Index length = call_.batch.length(tile.video), width = width_;
    fetch_share(lookahead);
    const Panels queries = read_queries(tile, queries_[part]);
    float *weights = weights_[part], *output = outputs_[part];
    fill_zero(output, value_channels_ * width);
    const TileMask masks(call_, tile);
    Softmax softmax;
    for (Index query = 0, v = 0; query < tile.count; query += kLanes, ++v) {
      softmax.total[v] = masks.zero_keys(query);
      softmax.largest[v] = softmax.total[v] > 0 ? splat(kSoftLog2) : splat(-3e38f);
    }

    const auto meet = [&](const Range& keys, const auto& mask) {
      multiply(
          {rows_of(call_.k, tile.video, keys), queries, keys.size(), key_channels_, tile.count},
          lookahead,
          [=, mask = &mask, first = keys.begin](Index row, Index query, Vec sum, Index)
              DASS_INLINE {
                store(weights + row * width + query, mask->score(sum, first + row, query));
              });
      fetch_share(lookahead);
      update(softmax, weights, keys, tile.count, mask);
      if (dropout_keys_.keys) {
        const TileDropout dropout(call_, dropout_keys_, tile);
        for_each_vector(keys, tile, [=](Index at, Index key, Index query) DASS_INLINE {
          store(weights + at, dropout.apply(load(weights + at), key, query));
        });
      }
      multiply({rows_of(call_.v, tile.video, keys).transposed(), Panels::row_major(weights, width),
                value_channels_, keys.size(), tile.count},
               lookahead,
               [=, shrink = reinterpret_cast<float*>(softmax.shrink)](Index row, Index query,
                                                                      Vec sum, Index) DASS_INLINE {
                 float* to = output + row * width + query;
                 store(to, load(to) * load(shrink + query) + sum);
               });
    };
    for_each_chunk(keys_of(call_.window, tile, length), kForwardKeys, masks, meet);

    for (Index query = 0, v = 0; query < tile.count; query += kLanes, ++v) {
      const Vec total = or_one(softmax.total[v]), share = 1 / total;
      for (Index row = 0; row < value_channels_; ++row)
        store(output + row * width + query, load(output + row * width + query) * share);
      store(log_sums(tile) + query, softmax.largest[v] + log2(total), tile.count - query);
    }
    write_columns(output, tile, value_channels_, call_.y);
  }

  const AttentionForward& call_;
  const Buffers queries_, weights_, outputs_;
};

// The sums of a gradient for a whole batch, channels last, in rows of whole vectors.
class RowSums {
 public:
  RowSums(const Batch& batch, Index channels)
      : channels_(channels),
        stride_(padded_row(channels)),
        frames_(batch.frames),
        memory_(1, batch.videos * frames_ * stride_) {}

  Panels from(Index video, Index frame) const {
    return Panels::row_major(memory_[0] + (video * frames_ + frame) * stride_, stride_);
  }
  void clear(const Tile& tile) const {
    fill_zero(from(tile.video, tile.first).data, tile.count * stride_);
  }
  void write(const Tile& tile, const View& to) const {
    copy({from(tile.video, tile.first).data, stride_, 1}, frames_of(to, tile), tile.count,
         channels_);
  }

 private:
  Index channels_, stride_, frames_;
  Buffers memory_;
};

// In each round, every segment of queries meets the segment of keys at one distance from it. So
// no two threads add to the same rows, and the order of the sums is the same on any number.
class Backward : AttentionPass {
 public:
  Backward(const AttentionBackward& call, const DropoutKeys& keys)
      : AttentionPass(call, keys),
        call_(call),
        grad_k_(call.batch, key_channels_),
        grad_v_(call.batch, value_channels_),
        means_(1, call.batch.videos * call.batch.frames),
        key_tiles_(3 * parts_, padded_row(key_channels_) * width_),
        value_tiles_(2 * parts_, padded_row(value_channels_) * width_),
        scores_(2 * parts_, kBackwardKeys * width_) {}

  void run() const {
    const Window& window = call_.window;
    const Index behind = min(segments_ - 1, ceil_div(window.before + window.block - 1, kSegment));
    const Index ahead = min(segments_ - 1, ceil_div(window.after - 1, kSegment));
    run_round(0);
    for (Index distance = -behind; distance <= ahead; ++distance)
      if (distance != 0) run_round(distance);
    for_each_segment([&](Index, const Tile& segment) {
      grad_k_.write(segment, call_.grad_k);
      grad_v_.write(segment, call_.grad_v);
    });
    zero_padding(call_.grad_q, call_.batch, key_channels_);
    zero_padding(call_.grad_k, call_.batch, key_channels_);
    zero_padding(call_.grad_v, call_.batch, value_channels_);
  }

 private:
  // The round at distance 0 comes first, and starts every sum.
  void run_round(Index distance) const {
    for_each_segment([&](Index part, const Tile& segment) {
      const Index begin = segment.first + distance * kSegment;
      const Index length = call_.batch.length(segment.video);
      Lookahead lookahead;
      if (distance == 0) {
        lookahead =
            look_ahead(segment, {call_.q, call_.k, call_.grad_q}, {call_.v, call_.y, call_.grad_y});
        grad_k_.clear(segment);
        grad_v_.clear(segment);
      }
      for_each_tile(segment, [&](const Tile& tile) {
        const Range keys = keys_of(call_.window, tile, length).within({begin, begin + kSegment});
        if (keys.size() > 0) run_tile(part, tile, keys, distance == 0, lookahead);
      });
    });
  }

  float* means(const Tile& tile) const {
    return means_[0] + tile.video * call_.batch.frames + tile.first;
  }

  // The mean of the weights' gradients under those weights, which is grad_y · y.
  void find_means(const Tile& tile, const Panels& grad, float* spare) const {
    const Panels y = read_columns(call_.y, tile, value_channels_, spare);
    for (Index query = 0; query < tile.count; query += kLanes) {
      Vec sum{};
      for (Index row = 0; row < value_channels_; ++row)
        sum += load(y.at(row, query)) * load(grad.at(row, query));
      store(means(tile) + query, sum, tile.count - query);
    }
  }

  static Panels read_rows(const View& from, const Tile& tile, Index channels, float* to) {
    copy_padded(frames_of(from, tile), to, padded_row(channels), tile.count, channels);
    return Panels::row_major(to, padded_row(channels));
  }

  void run_tile(Index part, const Tile& tile, const Range& all_keys, bool starts,
                Lookahead& lookahead) const {
    const Index video = tile.video, width = width_, d = key_channels_, dv = value_channels_;
    fetch_share(lookahead);
    const Panels q_columns = read_queries(tile, key_tiles_[3 * part]);
    const Panels q_rows = read_rows(call_.q, tile, d, key_tiles_[3 * part + 1]);
    // With the scale in these, the scores' gradients have it too.
    const Panels grad_columns =
        read_columns(call_.grad_y, tile, dv, value_tiles_[2 * part], call_.scale);
    fetch_share(lookahead);
    if (starts) find_means(tile, grad_columns, value_tiles_[2 * part + 1]);
    const Panels grad_rows = read_rows(call_.grad_y, tile, dv, value_tiles_[2 * part + 1]);
    float* grad_q = key_tiles_[3 * part + 2];
    if (starts)
      fill_zero(grad_q, d * width);
    else
      read_columns(call_.grad_q, tile, d, grad_q);
    alignas(64) float log_sum[kPanel], mean[kPanel];
    for (Index query = 0; query < tile.count; query += kLanes) {
      store(log_sum + query, load(log_sums(tile) + query, tile.count - query));
      store(mean + query, load(means(tile) + query, tile.count - query));
    }

    float *weights = scores_[2 * part], *score_grads = scores_[2 * part + 1];
    const auto meet = [&](const Range& keys, const auto& mask) {
      constexpr bool kOpen = std::is_same_v<decltype(mask), const OpenMask&>;
      const Index first = keys.begin;
      const Matrix k = rows_of(call_.k, video, keys), v = rows_of(call_.v, video, keys);
      multiply({k, q_columns, keys.size(), d, tile.count}, lookahead,
               [=, mask = &mask, log_sum = +log_sum](Index row, Index query, Vec sum, Index)
                   DASS_INLINE {
                     store(weights + row * width + query,
                           exp2(mask->score(sum, first + row, query) - load(log_sum + query)));
                   });
      const Product weight_grads{v, grad_columns, keys.size(), dv, tile.count};
      if (dropout_keys_.keys) {
        multiply(weight_grads, lookahead, [=](Index row, Index query, Vec sum, Index) DASS_INLINE {
          store(score_grads + row * width + query, sum);
        });
        const TileDropout dropout(call_, dropout_keys_, tile);
        for_each_vector(
            keys, tile,
            [=, mask = &mask, mean = +mean](Index at, Index key, Index query) DASS_INLINE {
              const Vec weight = load(weights + at);
              const Vec kept = mask->if_allowed(dropout.apply(weight, key, query), key, query);
              store(score_grads + at, kept * load(score_grads + at) - weight * load(mean + query));
              store(weights + at, kept);
            });
      } else {
        multiply(
            weight_grads, lookahead,
            [=, mask = &mask, mean = +mean](Index row, Index query, Vec sum, Index) DASS_INLINE {
              const Index at = row * width + query;
              const Vec weight = load(weights + at);
              store(score_grads + at,
                    weight * (mask->if_allowed(sum, first + row, query) - load(mean + query)));
              if (!kOpen) store(weights + at, mask->if_allowed(weight, first + row, query));
            });
      }
      accumulate({{weights, width, 1}, grad_rows, keys.size(), tile.count, dv}, lookahead,
                 grad_v_.from(video, first));
      accumulate({{score_grads, width, 1}, q_rows, keys.size(), tile.count, d}, lookahead,
                 grad_k_.from(video, first));
      accumulate(
          {k.transposed(), Panels::row_major(score_grads, width), d, keys.size(), tile.count},
          lookahead, Panels::row_major(grad_q, width));
    };
    const TileMask masks(call_, tile);
    for_each_chunk(all_keys, kBackwardKeys, masks, meet);
    fetch_share(lookahead);
    write_columns(grad_q, tile, d, call_.grad_q);
  }

  const AttentionBackward& call_;
  const RowSums grad_k_, grad_v_;
  const Buffers means_, key_tiles_, value_tiles_, scores_;
};

template <class Tiles, class Call>
void attend(const Call& call) {
  const DrawnKeys drawn(call);
  if (has_few_taps(call.window)) {
    const Rearranged copies(call, drawn.keys(), Order::by_channel);
    TapAttention(copies.call(), copies.keys()).run(copies.call());
    copies.write_back();
  } else if (call.dilation > 1) {
    const Rearranged copies(call, drawn.keys(), Order::by_class);
    Tiles(copies.call(), copies.keys()).run();
    copies.write_back();
  } else {
    Tiles(call, drawn.keys()).run();
  }
}

}  // namespace
}  // namespace dass::DASS_ISA

template <>
void dass::run<dass::Isa::DASS_ISA>(const AttentionForward& call) {
  DASS_ISA::attend<DASS_ISA::Forward>(call);
}

template <>
void dass::run<dass::Isa::DASS_ISA>(const AttentionBackward& call) {
  DASS_ISA::attend<DASS_ISA::Backward>(call);
}
