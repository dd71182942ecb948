// Instance norm, per channel over each video's own frames:
//
//   n = (x − mean) · factor        factor = 1/√(variance + ε)
//
// Sums are taken in fixed tiles and added in order, so a video's result does not depend on the
// batch or the threads.
#pragma once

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
  // `statistics` is (videos, 2, channels): the means and the factors.
  InstanceNorm(const Batch& batch, const FixedTiles& tiles, Index channels, float* statistics)
      : batch_(batch),
        tiles_(tiles),
        channels_(channels),
        statistics_(statistics),
        partials_(2 * tiles.count(), channels),
        grad_means_(2 * batch.videos, channels) {}

  void measure(const View& x, float epsilon) const {
    tiles_.for_each([&](Index, Index index) {
      const Tile tile = tiles_[index];
      const Matrix rows = frames_of(x, tile);
      for (Index column = 0; column < channels_; column += kLanes) {
        const Index lanes = channels_ - column;
        Vec mean{}, squares{};
        for (Index row = 0; row < tile.count; ++row) mean += load(rows[row] + column, lanes);
        mean /= float(tile.count);
        for (Index row = 0; row < tile.count; ++row) {
          const Vec gap = load(rows[row] + column, lanes) - mean;
          squares += gap * gap;
        }
        store(partials_[2 * index] + column, mean);
        store(partials_[2 * index + 1] + column, squares);
      }
    });
    average(
        [&](Index i, Index channel) { return double(partials_[2 * i][channel]) * tiles_[i].count; },
        [&](Index video, Index channel, double mean) { means(video)[channel] = mean; });
    average(
        [&](Index i, Index channel) {
          const double gap = double(partials_[2 * i][channel]) - means(tiles_[i].video)[channel];
          return partials_[2 * i + 1][channel] + gap * gap * tiles_[i].count;
        },
        [&](Index video, Index channel, double variance) {
          factors(video)[channel] = 1 / std::sqrt(variance + epsilon);
        });
  }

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
        const Vec grad = load(grad_n[row] + column);
        sum += grad, products += grad * load(n[row] + column);
      }
      store(partials_[2 * index] + column, sum);
      store(partials_[2 * index + 1] + column, products);
    }
  }
  void finish_grad_sums() const {
    for (Index which = 0; which < 2; ++which)
      average([&](Index i, Index channel) { return partials_[2 * i + which][channel]; },
              [&](Index video, Index channel, double mean) {
                grad_means_[2 * video + which][channel] = mean;
              });
  }
  // A function of (x, grad_n, column, lanes).
  auto input_grad(Index video) const {
    return [mean = means(video), factors = factors(video), grad_mean = grad_means_[2 * video],
            product_mean = grad_means_[2 * video + 1]](Vec x, Vec grad_n, Index column,
                                                       Index lanes) DASS_INLINE {
      const Vec factor = load(factors + column, lanes);
      const Vec n = (x - load(mean + column, lanes)) * factor;
      return factor *
             (grad_n - load(grad_mean + column, lanes) - n * load(product_mean + column, lanes));
    };
  }

 private:
  float* means(Index video) const { return statistics_ + 2 * video * channels_; }
  float* factors(Index video) const { return means(video) + channels_; }

  // Calls finish(video, channel, Σ term(tile, channel) / frames).
  template <class Term, class Finish>
  void average(Term term, Finish finish) const {
    std::vector<double> sums(batch_.videos * channels_);
    for (Index i = 0; i < tiles_.count(); ++i)
      for (Index channel = 0; channel < channels_; ++channel)
        sums[tiles_[i].video * channels_ + channel] += term(i, channel);
    for (Index video = 0; video < batch_.videos; ++video)
      for (Index channel = 0; channel < channels_; ++channel)
        finish(video, channel, sums[video * channels_ + channel] / max(1, batch_.length(video)));
  }

  const Batch& batch_;
  const FixedTiles& tiles_;
  const Index channels_;
  float* statistics_;
  const Buffers partials_, grad_means_;
};

}  // namespace dass::DASS_ISA
