// One panel of a product with AVX-512 BF16, which takes two steps along the depth at a time.
//
// The operands stay float32 in memory. They are rounded on their way in, and the sums are float32.
#pragma once

#include "product.h"

#if defined(__AVX512F__) && defined(DASS_HAS_BFLOAT16)
#define DASS_BFLOAT16 __attribute__((target("avx512bf16,avx512bw")))

namespace dass::DASS_ISA {

class RoundedPanel {
 public:
  static constexpr Index kTileRows = 6, kMostRows = 12;

  // With few rows or steps, the rounding would cost more than it saves.
  static bool takes(const Product& product) {
    return product.rows >= 12 && product.depth >= 16 && rounds_products && product.may_round &&
           round_up(product.depth, 2) * product.tap_count <= 2 * kMostPairs &&
           (product.left.row_stride == 1 || product.left.column_stride == 1);
  }

  DASS_BFLOAT16 __attribute__((noinline)) RoundedPanel(const Product& product, Index column,
                                                       int vectors)
      : product_(product), pairs_(ceil_div(product.depth, 2)) {
    const Index stride = product.right.row_stride, depth = product.depth;
    __m512i* to = right_;
    for (Index tap = 0; tap < product.tap_count; ++tap) {
      const float* from = product.right.at(tap * depth, column);
      for (Index k = 0; k < depth; k += 2, from += 2 * stride)
        for (Index v = 0; v < vectors * kLanes; v += kLanes)
          *to++ = paired(load(from + v), k + 1 < depth ? load(from + stride + v) : Vec{});
    }
  }

  // Fills `sums` with the next rows, from `row` on, and returns their number.
  template <int kVectors>
  DASS_BFLOAT16 __attribute__((noinline)) Index multiply(Index row, Lookahead& lookahead) {
    const Index rows = min(kMostRows, product_.rows - row);
    if (product_.left.column_stride == 1) {
      round_rows(row, rows);
      tiles<kVectors, kLeftRow, 1>(rows, lookahead);
    } else {
      round_columns(row, rows);
      tiles<kVectors, 1, kLanes>(rows, lookahead);
    }
    return rows;
  }

  Vec sums[kMostRows][kPanelVectors];

 private:
  static constexpr Index kMostPairs = 256, kLeftRow = kMostPairs + kLanes;

  // Each lane gets `even` in its lower half, and `odd` in its upper half.
  DASS_BFLOAT16 static DASS_INLINE __m512i paired(Vec even, Vec odd) {
    const Bits order = Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001;
    return _mm512_permutexvar_epi16((__m512i)(order + (16 << 16)),
                                    (__m512i)_mm512_cvtne2ps_pbh((__m512)odd, (__m512)even));
  }

  const float* left_at(Index row, Index tap) const {
    return product_.left.at(row + product_.taps.offset(product_.first_tap + tap), 0);
  }

  DASS_BFLOAT16 DASS_INLINE void round_rows(Index row, Index rows) {
    const Index depth = product_.depth, stride = product_.left.row_stride;
    for (Index tap = 0; tap < product_.tap_count; ++tap) {
      const float* from = left_at(row, tap);
      std::uint32_t* to = left_ + tap * pairs_;
      for (Index k = 0; k < depth; k += 2 * kLanes, from += 2 * kLanes, to += kLanes) {
        const std::uint32_t mask = ~0u >> max(0, 2 * kLanes - (depth - k));
        // A tile's spare rows repeat the last one.
        for (Index r = 0; r < round_up(rows, kTileRows); ++r) {
          const float* own = from + min(r, rows - 1) * stride;
          const auto both = _mm512_cvtne2ps_pbh(_mm512_maskz_loadu_ps(mask >> 16, own + kLanes),
                                                _mm512_maskz_loadu_ps(mask, own));
          _mm512_storeu_si512(to + r * kLeftRow, (__m512i)both);
        }
      }
    }
  }

  DASS_BFLOAT16 DASS_INLINE void round_columns(Index row, Index rows) {
    const Index depth = product_.depth, stride = product_.left.column_stride;
    std::uint32_t* to = left_;
    for (Index tap = 0; tap < product_.tap_count; ++tap) {
      const float* from = left_at(row, tap);
      for (Index k = 0; k < depth; k += 2, from += 2 * stride, to += kLanes)
        _mm512_store_si512(
            to, paired(load(from, rows), k + 1 < depth ? load(from + stride, rows) : Vec{}));
    }
  }

  template <int kVectors, Index kRowStride, Index kPairStride>
  DASS_BFLOAT16 DASS_INLINE void tiles(Index rows, Lookahead& lookahead) {
    const Index steps = pairs_ * product_.tap_count;
    for (Index first = 0; first < rows; first += kTileRows) {
      Trail ahead = lookahead.take(steps);
      __m512 totals[kTileRows][kVectors] = {};
      const std::uint32_t* left = left_ + first * kRowStride;
      const __m512i* right = right_;
      for (Index step = steps; step > 0; --step, left += kPairStride, right += kVectors) {
        ahead.fetch();
        DASS_UNROLL
        for (int r = 0; r < kTileRows; ++r) {
          const __m512i value = _mm512_set1_epi32(left[r * kRowStride]);
          DASS_UNROLL
          for (int v = 0; v < kVectors; ++v)
            totals[r][v] = _mm512_dpbf16_ps(totals[r][v], (__m512bh)value, (__m512bh)right[v]);
        }
      }
      DASS_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        DASS_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[first + r][v] = (Vec)totals[r][v];
      }
    }
  }

  const Product& product_;
  const Index pairs_;
  alignas(64) std::uint32_t left_[kLanes * kLeftRow];
  __m512i right_[kMostPairs * kPanelVectors];
};

}  // namespace dass::DASS_ISA
#endif
