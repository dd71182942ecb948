// The product of two 64×64 tiles in shared memory, on the tensor cores or in strict float32.
#pragma once

#include <mma.h>

#include "dropout.cuh"
#include "instructions.cuh"

namespace dass::gpu {

namespace wmma = nvcuda::wmma;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
using Tf32Fragment = void;
#else
using Tf32Fragment = wmma::precision::tf32;
#endif

struct Float32 {
  using Operand = float;
};
struct Tf32 {
  using Operand = float;
  using Fragment = Tf32Fragment;
  static constexpr int kDepth = 8;
};
struct Float16 {
  using Operand = __half;
  using Fragment = __half;
  static constexpr int kDepth = 16;
};
struct Bfloat16 {
  using Operand = __nv_bfloat16;
  using Fragment = __nv_bfloat16;
  static constexpr int kDepth = 16;
};

// Calls visit(precision, stored), with values of the types that a kernel is compiled for.
// Tensors are stored in float32 or in the products' own dtype.
template <class Visit>
void with_types(Precision precision, Dtype stored, Visit visit) {
  const bool wide = stored == Dtype::float32;
  switch (precision) {
    case Precision::float32:
      return visit(Float32{}, float{});
    case Precision::tf32:
      return visit(Tf32{}, float{});
    case Precision::float16:
      return wide ? visit(Float16{}, float{}) : visit(Float16{}, __half{});
    case Precision::bfloat16:
      return wide ? visit(Bfloat16{}, float{}) : visit(Bfloat16{}, __nv_bfloat16{});
  }
}

template <class P>
constexpr bool kIsCompiled = kHasTensorCores || std::is_same_v<P, Float32>;

// Row lengths that spread a warp's reads over all banks: for float32 read along its rows, and
// for everything else.
constexpr int kNarrowRow = kTile + 4, kWideRow = kTile + 8;

struct TileMemory {
  alignas(128) float left[kTile * kWideRow];  // also holds the finished sums
  alignas(128) float right[kTile * kWideRow];
  DropoutKeys keys;
};

inline Grid tile_grid(Index blocks, int blocks_y = 1) {
  return {blocks, blocks_y, kThreads, sizeof(TileMemory)};
}

// sums += left · right. `right` is stored (depth, column), and `left` (row, depth) or, with
// kTransposed, (depth, row).
template <class P, bool kTransposed = false>
class Product {
 public:
  using Operand = typename P::Operand;
  static constexpr int kLeftRow = sizeof(Operand) == 4 && !kTransposed ? kNarrowRow : kWideRow;

  DASS_DEVICE explicit Product(TileMemory& memory) : memory_(memory) {}

  DASS_DEVICE void set_left(int row, int column, const Quad& quad) const {
    put(left() + row * kLeftRow + column, quad);
  }
  DASS_DEVICE void set_right(int row, int column, const Quad& quad) const {
    put(right() + row * kWideRow + column, quad);
  }
  DASS_DEVICE void set_right(int row, int column, const Packed<Operand>& packed) const {
    Operand* to = right() + row * kWideRow + column;
    if constexpr (std::is_same_v<P, Tf32>)
      put(to, {{packed.lane[0], packed.lane[1], packed.lane[2], packed.lane[3]}});
    else
      *reinterpret_cast<Packed<Operand>*>(to) = packed;
  }
  DASS_DEVICE float get_left(int row, int column) const {
    return to_float(left()[row * kLeftRow + column]);
  }

  // For each step, fetch(step) starts its loads and commit() puts them in shared memory.
  // A step's loads are in flight during the product of the step before.
  template <class Fetch, class Commit>
  DASS_DEVICE void run(int steps, Fetch fetch, Commit commit) {
    for (int step = -1; step < steps; ++step) {
      if (step + 1 < steps) fetch(step + 1);
      if (step >= 0) multiply();
      __syncthreads();
      if (step + 1 == steps) break;
      commit();
      __syncthreads();
    }
  }

  // After `run`. Makes `sum` valid until the first barrier of the next `run`.
  DASS_DEVICE void finish() const {
    sums_.write(memory_.left);
    __syncthreads();
  }
  DASS_DEVICE Quad sum(int row, int column) const {
    return quad_at(memory_.left + row * kNarrowRow + column);
  }

 private:
  // Each of the eight warps holds 16 rows by 32 columns.
  struct TensorCoreSums {
    wmma::fragment<wmma::accumulator, 16, 16, P::kDepth, float> halves[2];

    DASS_DEVICE TensorCoreSums() {
      wmma::fill_fragment(halves[0], 0.f);
      wmma::fill_fragment(halves[1], 0.f);
    }
    static DASS_DEVICE int row() { return threadIdx.x / 64 * 16; }
    static DASS_DEVICE int column(int half) { return threadIdx.x / 32 % 2 * 32 + half * 16; }

    DASS_DEVICE void add(const Operand* left, const Operand* right) {
      using Order = std::conditional_t<kTransposed, wmma::col_major, wmma::row_major>;
      // Unrolled further, the fragments' loads take every register.
      _Pragma("unroll 2") for (int k = 0; k < kTile; k += P::kDepth) {
        wmma::fragment<wmma::matrix_a, 16, 16, P::kDepth, typename P::Fragment, Order> a;
        wmma::load_matrix_sync(a, left + left_index(row(), k), kLeftRow);
        DASS_UNROLL
        for (int half = 0; half < 2; ++half) {
          wmma::fragment<wmma::matrix_b, 16, 16, P::kDepth, typename P::Fragment, wmma::row_major>
              b;
          wmma::load_matrix_sync(b, right + k * kWideRow + column(half), kWideRow);
          wmma::mma_sync(halves[half], a, b, halves[half]);
        }
      }
    }

    DASS_DEVICE void write(float* to) const {
      DASS_UNROLL
      for (int half = 0; half < 2; ++half)
        wmma::store_matrix_sync(to + row() * kNarrowRow + column(half), halves[half], kNarrowRow,
                                wmma::mem_row_major);
    }
  };

  // Each thread holds four rows by four columns.
  struct ScalarSums {
    Quad rows[4] = {};

    static DASS_DEVICE int row() { return threadIdx.x / 16 * 4; }
    static DASS_DEVICE int column() { return threadIdx.x % 16 * 4; }

    DASS_DEVICE void add(const float* left, const float* right) {
      _Pragma("unroll 2") for (int k = 0; k < kTile; k += 4) {
        Quad a[4];
        DASS_UNROLL
        for (int i = 0; i < 4; ++i)
          a[i] =
              quad_at(left + (kTransposed ? left_index(row(), k + i) : left_index(row() + i, k)));
        DASS_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Quad b = quad_at(right + (k + j) * kWideRow + column());
          DASS_UNROLL
          for (int r = 0; r < 4; ++r) {
            DASS_UNROLL
            for (int c = 0; c < 4; ++c)
              rows[r].lane[c] += (kTransposed ? a[j].lane[r] : a[r].lane[j]) * b.lane[c];
          }
        }
      }
    }

    DASS_DEVICE void write(float* to) const {
      DASS_UNROLL
      for (int r = 0; r < 4; ++r)
        *reinterpret_cast<Quad*>(to + (row() + r) * kNarrowRow + column()) = rows[r];
    }
  };

  static DASS_DEVICE int left_index(int row, int depth) {
    return kTransposed ? depth * kLeftRow + row : row * kLeftRow + depth;
  }

  static DASS_DEVICE void put(Operand* to, const Quad& quad) {
    Packed<Operand> packed;
    DASS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<P, Tf32>)
        packed.lane[i] = __uint_as_float(round_to_tf32(quad.lane[i]));
      else
        packed.lane[i] = from_float<Operand>(quad.lane[i]);
    }
    *reinterpret_cast<Packed<Operand>*>(to) = packed;
  }

  DASS_DEVICE Operand* left() const { return reinterpret_cast<Operand*>(memory_.left); }
  DASS_DEVICE Operand* right() const { return reinterpret_cast<Operand*>(memory_.right); }
  DASS_DEVICE void multiply() {
    if constexpr (kIsCompiled<P>) sums_.add(left(), right());
  }

  TileMemory& memory_;
  std::conditional_t<std::is_same_v<P, Float32> || !kHasTensorCores, ScalarSums, TensorCoreSums>
      sums_;
};

}  // namespace dass::gpu
