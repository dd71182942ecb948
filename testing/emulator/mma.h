// nvcuda::wmma on the CPU. A lane owns eight columns of one row of the result, and loads just the
// operands that those need. The rules on alignment are the real ones.
#pragma once

#include <type_traits>

#include "cuda_bf16.h"
#include "cuda_fp16.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major };

template <class Use, int kRows, int kColumns, int kDepth, class T, class Order = void>
struct fragment {
  static_assert(kRows == 16 && kColumns == 16);
  float values[std::is_same_v<Use, matrix_a>   ? kDepth
               : std::is_same_v<Use, matrix_b> ? kDepth * 8
                                               : 8];
};

namespace detail {

inline int row() { return threadIdx.x % 32 / 2; }
inline int column() { return threadIdx.x % 2 * 8; }

// The tensor cores ignore a float's last 13 bits.
inline float operand(float value) {
  return __uint_as_float(emulator::bit_cast<unsigned>(value) & ~0x1fffu);
}
inline float operand(__half value) { return __half2float(value); }
inline float operand(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class T>
void check_alignment(const T* tile, unsigned stride) {
  emulator::require(reinterpret_cast<std::uintptr_t>(tile) % 32 == 0, "a tile is misaligned");
  emulator::require(stride * sizeof(T) % 16 == 0, "a tile's stride is misaligned");
}

}  // namespace detail

template <int kDepth, class T, class Order, class Stored>
void load_matrix_sync(fragment<matrix_a, 16, 16, kDepth, T, Order>& a, const Stored* from,
                      unsigned stride) {
  detail::check_alignment(from, stride);
  const int row = detail::row();
  for (int k = 0; k < kDepth; ++k)
    a.values[k] = detail::operand(
        from[std::is_same_v<Order, row_major> ? row * stride + k : k * stride + row]);
}

template <int kDepth, class T, class Stored>
void load_matrix_sync(fragment<matrix_b, 16, 16, kDepth, T, row_major>& b, const Stored* from,
                      unsigned stride) {
  detail::check_alignment(from, stride);
  from += detail::column();
  for (int k = 0; k < kDepth; ++k, from += stride)
    for (int i = 0; i < 8; ++i) b.values[k * 8 + i] = detail::operand(from[i]);
}

template <class Sums>
void fill_fragment(Sums& sums, float value) {
  std::fill_n(sums.values, 8, value);
}

template <class Sums, class A, class B>
void mma_sync(Sums& result, const A& a, const B& b, const Sums& start) {
  Sums sums = start;
  for (std::size_t k = 0; k < std::size(a.values); ++k)
    for (int i = 0; i < 8; ++i) sums.values[i] += a.values[k] * b.values[k * 8 + i];
  result = sums;
}

template <class Sums>
void store_matrix_sync(float* to, const Sums& sums, unsigned stride, layout_t) {
  detail::check_alignment(to, stride);
  std::copy_n(sums.values, 8, to + detail::row() * stride + detail::column());
}

}  // namespace nvcuda::wmma
