// Copies an attention's tensors into the order in which its kernel reads them, and its results
// back.
#pragma once

#include <deque>
#include <type_traits>
#include <vector>

#include "window_mask.h"

namespace dass::DASS_ISA {

class DrawnKeys {
 public:
  explicit DrawnKeys(const Attention& call)
      : size_(call.dropout.rate > 0 ? call.batch.videos * call.batch.frames + kLanes : 0),
        memory_(2 * size_) {
    const DropoutMask mask(call.dropout, 0);
    const Index frames = call.batch.frames;
    for (Index video = 0; video < call.batch.videos && size_ > 0; ++video) {
      mask.frame_keys(video, Index{0}, frames, keys().queries + video * frames);
      mask.channel_keys(0, frames, keys().keys + video * frames);
    }
  }

  DropoutKeys keys() const {
    return size_ > 0 ? DropoutKeys{memory_.data(), memory_.data() + size_} : DropoutKeys{};
  }

 private:
  Index size_;
  mutable std::vector<std::uint32_t> memory_;
};

// By channel, each channel's frames are contiguous. By class, the frames that are equal modulo the
// dilation form a channels-last video of their own, whose window is not dilated.
enum class Order { by_channel, by_class };

template <class Call>
class Rearranged {
  static constexpr bool kBackward = std::is_same_v<Call, AttentionBackward>;

 public:
  Rearranged(const Call& call, const DropoutKeys& keys, Order order)
      : original_(call),
        call_(call),
        keys_(keys),
        parts_(call.batch),
        by_class_(order == Order::by_class),
        classes_(by_class_ ? call.dilation : 1) {
    if (by_class_) sort_frames();
    const Index d = call.key_channels, dv = call.value_channels;
    add(call_.q, d, false), add(call_.k, d, false), add(call_.v, dv, false);
    // The taps' backward pass does not read y.
    if (by_class_ || !kBackward) add(call_.y, dv, !kBackward);
    if constexpr (kBackward) {
      add(call_.grad_y, dv, false);
      add(call_.grad_q, d, true), add(call_.grad_k, d, true), add(call_.grad_v, dv, true);
    }
  }

  const Call& call() const { return call_; }
  const DropoutKeys& keys() const { return keys_; }

  void write_back() const {
    for (const Copy& result : results_) {
      transfer(result, true);
      zero_padding(result.original, original_.batch, result.channels);
    }
    if (by_class_ && !kBackward)
      for_each_frame([&](Index at, Index sorted) { original_.log_sums[at] = log_sums_[sorted]; });
  }

 private:
  struct Copy {
    View original, own;
    Index channels;
  };

  void sort_frames() {
    const Batch& batch = original_.batch;
    for (Index video = 0; video < batch.videos; ++video)
      for (Index first = 0; first < classes_; ++first)
        lengths_.push_back(ceil_div(batch.length(video) - first, classes_));
    call_.batch = {batch.videos * classes_, ceil_div(batch.frames, classes_), lengths_.data(),
                   batch.threads};
    call_.dilation = 1;
    call_.key_biases = sorted(original_.key_biases, biases_);
    call_.log_sums = sorted(original_.log_sums, log_sums_);
    keys_ = {sorted(keys_.queries, query_keys_), sorted(keys_.keys, key_keys_)};
  }

  // Calls visit(at, sorted) with each real frame's position in both orders.
  template <class Visit>
  void for_each_frame(Visit visit) const {
    for (Index index = 0; index < call_.batch.videos; ++index) {
      const Index first = index / classes_ * original_.batch.frames + index % classes_;
      for (Index frame = 0; frame < lengths_[index]; ++frame)
        visit(first + frame * classes_, index * call_.batch.frames + frame);
    }
  }

  template <class T>
  T* sorted(const T* values, std::vector<T>& to) const {
    if (!values) return nullptr;
    to.resize(call_.batch.videos * call_.batch.frames + kLanes);
    for_each_frame([&](Index at, Index sorted) { to[sorted] = values[at]; });
    return to.data();
  }

  void add(View& view, Index channels, bool is_result) {
    if (!by_class_ && view.frame_stride == 1) return;
    // Odd multiples of a cache line, so that the rows do not share a few cache sets.
    const Index frames = call_.batch.frames, row = round_up(frames, 16) | 16;
    const Index size = by_class_ ? round_up(frames * channels, 16) | 16 : row * channels;
    float* data = memory_.emplace_back(1, call_.batch.videos * size)[0];
    const Copy both{view, by_class_ ? View{data, size, 1, channels} : View{data, size, row, 1},
                    channels};
    view = both.own;
    if (is_result)
      results_.push_back(both);
    else
      transfer(both, false);
  }

  void transfer(const Copy& both, bool back) const {
    const Index channels = both.channels;
    const auto move = [=](const Matrix& original, const Matrix& own, Index rows) {
      copy(back ? own : original, back ? original : own, rows, channels);
    };
    const Buffers spare(parts_.count(), kTile * channels);
    parts_.for_each_tile(kTile, [&](Index part, const Tile& tile) {
      const Matrix original = frames_of(both.original, tile), rows{spare[part], channels, 1};
      if (!by_class_) return move(original, frames_of(both.own, tile), tile.count);
      if (!back) move(original, rows, tile.count);
      for (Index row = 0; row < min(classes_, tile.count); ++row) {
        const Index frame = tile.first + row;
        const Tile own{tile.video * classes_ + frame % classes_, frame / classes_,
                       ceil_div(tile.count - row, classes_)};
        move({rows[row], classes_ * channels, 1}, frames_of(both.own, own), own.count);
      }
      if (back) move(original, rows, tile.count);
    });
  }

  static constexpr Index kTile = 192;
  const Call& original_;
  Call call_;
  DropoutKeys keys_;
  const FrameParts parts_;
  const bool by_class_;
  const Index classes_;
  std::vector<Index> lengths_;
  std::vector<float> biases_, log_sums_;
  std::vector<std::uint32_t> query_keys_, key_keys_;
  std::deque<Buffers> memory_;
  std::vector<Copy> results_;
};

}  // namespace dass::DASS_ISA
