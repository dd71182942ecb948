// Instance norm, per channel over each video's own frames, or pooled over the batch as batch norm:
//
//   n = (x − mean) · factor        factor = 1/√(variance + ε)
//
// Sums are taken in fixed tiles and added in order, so a video's result does not depend on the
// batch or the threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "layout.h"

namespace dass::DASS_ISA {

// Every video cut from its first frame, and the tiles shared out in runs.
class FixedTiles {
 public:
  FixedTiles(const FrameParts& parts, Index size) : parts_(parts) {
    const Batch& batch = parts.batch();
    for (Index video = 0; video < batch.videos; ++video)
      for (Index first = 0; first < batch.length(video); first += size)
        tiles_.push_back({video, first, min(size, batch.length(video) - first)});
  }

  Index count() const { return tiles_.size(); }
  // Past the end, an empty one.
  Tile operator[](Index index) const { return index < count() ? tiles_[index] : Tile{}; }

  // Calls visit(part, index).
  template <class Visit>
  void for_each(Visit visit) const {
    const Index parts = parts_.count();
    parallel(parts_.batch().threads, parts, [&](Index part) {
      for (Index i = count() * part / parts; i < count() * (part + 1) / parts; ++i) visit(part, i);
    });
  }

 private:
  const FrameParts& parts_;
  std::vector<Tile> tiles_;
};

// Calls visit(row, column, lanes) for each vector of a tile.
template <class Visit>
inline DASS_INLINE void for_each_vector(Index rows, Index columns, Visit visit) {
  for (Index row = 0; row < rows; ++row) {
    Index column = 0;
    for (; column + kLanes <= columns; column += kLanes) visit(row, column, kLanes);
    if (column < columns) visit(row, column, columns - column);
  }
}

class InstanceNorm {
 public:
  // `statistics` is (groups, 2, channels): the means and the factors. A group is a video, or the
  // whole batch if `pooled`.
  InstanceNorm(const Batch& batch, const FixedTiles& tiles, Index channels, float* statistics,
               bool pooled = false)
      : tiles_(tiles),
        channels_(channels),
        groups_(pooled ? 1 : batch.videos),
        statistics_(statistics),
        counts_(groups_),
        partials_(2 * tiles.count(), channels),
        grad_means_(2 * groups_, channels) {
    for (Index video = 0; video < batch.videos; ++video)
      counts_[group(video)] += batch.length(video);
  }

  void measure(const View& x, float epsilon) const {
    tiles_.for_each([&](Index, Index index) { add_moments(index, frames_of(x, tiles_[index])); });
    finish_moments(epsilon, nullptr);
  }

  void add_moments(Index index, const Matrix rows) const {
    const Index count = tiles_[index].count;
    for (Index column = 0; column < channels_; column += kLanes) {
      const Index lanes = channels_ - column;
      Vec mean{}, squares{};
      for (Index row = 0; row < count; ++row) mean += load(rows[row] + column, lanes);
      mean /= float(count);
      for (Index row = 0; row < count; ++row) {
        const Vec gap = load(rows[row] + column, lanes) - mean;
        squares += gap * gap;
      }
      store(partials_[2 * index] + column, mean);
      store(partials_[2 * index + 1] + column, squares);
    }
  }

  // `moments` may be null. It is (3, groups, channels): means, variances and unbiased variances.
  void finish_moments(float epsilon, float* moments) const {
    average(
        [&](Index i, Index channel) { return double(partials_[2 * i][channel]) * tiles_[i].count; },
        [&](Index group, Index channel, double mean) { means(group)[channel] = mean; });
    average(
        [&](Index i, Index channel) {
          const double gap = double(partials_[2 * i][channel]) - means(tiles_[i].video)[channel];
          return partials_[2 * i + 1][channel] + gap * gap * tiles_[i].count;
        },
        [&](Index group, Index channel, double variance) {
          factors(group)[channel] = 1 / std::sqrt(variance + epsilon);
          if (!moments) return;
          const Index at = group * channels_ + channel, plane = groups_ * channels_;
          moments[at] = means(group)[channel], moments[plane + at] = variance;
          moments[2 * plane + at] = variance * counts_[group] / max(1, counts_[group] - 1);
        });
  }

  // Takes the means and variances from `moments`, in place of measuring.
  void adopt(const float* moments, float epsilon) const {
    for (Index group = 0; group < groups_; ++group)
      for (Index channel = 0; channel < channels_; ++channel) {
        const double variance = moments[(groups_ + group) * channels_ + channel];
        means(group)[channel] = moments[group * channels_ + channel];
        factors(group)[channel] = 1 / std::sqrt(variance + epsilon);
      }
  }

  float* factors(Index video) const { return means(video) + channels_; }

  // The rows of `n` hold whole vectors.
  void apply(const Tile& tile, const Matrix x, const Matrix n) const {
    const float *mean = means(tile.video), *factor = factors(tile.video);
    for_each_vector(tile.count, channels_, [=](Index row, Index column, Index lanes) DASS_INLINE {
      store(n[row] + column, (load(x[row] + column, lanes) - load(mean + column, lanes)) *
                                 load(factor + column, lanes));
    });
  }

  // Backward: this for each tile, then `finish_grad_sums`, then `input_grad` for each frame.
  void add_grad_sums(Index index, const Matrix n, const Matrix grad_n) const {
    for (Index column = 0, rows = tiles_[index].count; column < channels_; column += kLanes) {
      Vec sum{}, products{};
      for (Index row = 0; row < rows; ++row) {
        const Vec grad = load(grad_n[row] + column, channels_ - column);
        sum += grad, products += grad * load(n[row] + column);
      }
      store(partials_[2 * index] + column, sum);
      store(partials_[2 * index + 1] + column, products);
    }
  }
  void finish_grad_sums() const {
    for (Index which = 0; which < 2; ++which)
      average([&](Index i, Index channel) { return partials_[2 * i + which][channel]; },
              [&](Index group, Index channel, double mean) {
                grad_means_[2 * group + which][channel] = mean;
              });
  }
  // After `add_grad_sums` with the gradient of n · weight + bias.
  void affine_grads(const Parameters& grads) const {
    for (Index which = 0; which < 2; ++which) {
      std::vector<double> sums(channels_);
      for (Index i = 0; i < tiles_.count(); ++i)
        for (Index channel = 0; channel < channels_; ++channel)
          sums[channel] += partials_[2 * i + which][channel];
      std::copy(sums.begin(), sums.end(), which == 0 ? grads.bias : grads.weight);
    }
  }
  // A function of (x, grad_n, column, lanes).
  auto input_grad(Index video) const {
    return [mean = means(video), factors = factors(video),
            grad_mean = grad_means_[2 * group(video)],
            product_mean = grad_means_[2 * group(video) + 1]](Vec x, Vec grad_n, Index column,
                                                              Index lanes) DASS_INLINE {
      const Vec factor = load(factors + column, lanes);
      const Vec n = (x - load(mean + column, lanes)) * factor;
      return factor *
             (grad_n - load(grad_mean + column, lanes) - n * load(product_mean + column, lanes));
    };
  }

 private:
  Index group(Index video) const { return groups_ == 1 ? 0 : video; }
  float* means(Index video) const { return statistics_ + 2 * group(video) * channels_; }

  // Calls finish(group, channel, Σ term(tile, channel) / frames).
  template <class Term, class Finish>
  void average(Term term, Finish finish) const {
    std::vector<double> sums(groups_ * channels_);
    for (Index i = 0; i < tiles_.count(); ++i) {
      double* own = sums.data() + group(tiles_[i].video) * channels_;
      for (Index channel = 0; channel < channels_; ++channel) own[channel] += term(i, channel);
    }
    for (Index group = 0; group < groups_; ++group)
      for (Index channel = 0; channel < channels_; ++channel)
        finish(group, channel, sums[group * channels_ + channel] / max(1, counts_[group]));
  }

  const FixedTiles& tiles_;
  const Index channels_, groups_;
  float* statistics_;
  std::vector<Index> counts_;  // of each group's frames
  const Buffers partials_, grad_means_;
};

}  // namespace dass::DASS_ISA
