// Moves tiles between tensors of any strides and the kernels' channels-last rows.
#pragma once

#include <cstring>

#include "parallel.h"

namespace dass::DASS_ISA {

inline float* address(const View& view, Index video, Index channel, Index frame) {
  return view.data + video * view.video_stride + channel * view.channel_stride +
         frame * view.frame_stride;
}

inline void fill_zero(float* to, Index count) { std::memset(to, 0, count * sizeof(float)); }

// Each on the thread that will use it.
inline void clear(const Buffers& buffers, Index parts, int threads) {
  parallel(threads, parts, [&](Index part) { fill_zero(buffers[part], buffers.stride()); });
}

struct Matrix {
  float* data;
  Index row_stride, column_stride;

  float* at(Index row, Index column) const {
    return data + row * row_stride + column * column_stride;
  }
  DASS_INLINE float* operator[](Index row) const { return data + row * row_stride; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// A tile as a matrix with one row per frame, starting at `channel`.
inline Matrix frames_of(const View& view, const Tile& tile, Index channel = 0) {
  return {address(view, tile.video, channel, tile.first), view.frame_stride, view.channel_stride};
}

// to[column][row] = from[row][column], where both have contiguous rows.
inline void transpose(const float* from, Index from_stride, float* to, Index to_stride, Index rows,
                      Index columns) {
  const auto square = [=](Index row, Index column, Index height, Index width) DASS_INLINE {
    Vec block[kLanes];
    DASS_UNROLL
    for (int i = 0; i < kLanes; ++i)
      block[i] = i < height ? load(from + (row + i) * from_stride + column, width) : Vec{};
    transpose_square(block);
    DASS_UNROLL
    for (int i = 0; i < kLanes; ++i)
      if (i < width) store(to + (column + i) * to_stride + row, block[i], height);
  };
  const auto visit = [=](Index row, Index column) DASS_INLINE {
    if (row + kLanes <= rows && column + kLanes <= columns)
      square(row, column, kLanes, kLanes);
    else
      square(row, column, rows - row, columns - column);
  };
  // Walk along the rows that lie far apart, so that their memory is streamed.
  if (from_stride >= to_stride) {
    for (Index row = 0; row < rows; row += kLanes)
      for (Index column = 0; column < columns; column += kLanes) visit(row, column);
  } else {
    for (Index column = 0; column < columns; column += kLanes)
      for (Index row = 0; row < rows; row += kLanes) visit(row, column);
  }
}

inline void copy(const Matrix from, const Matrix to, Index rows, Index columns) {
  if (from.column_stride == 1 && to.column_stride == 1) {
    for (Index row = 0; row < rows; ++row)
      for (Index column = 0; column < columns; column += kLanes)
        store(to.data + row * to.row_stride + column,
              load(from.data + row * from.row_stride + column, columns - column), columns - column);
  } else if (from.column_stride == 1 && to.row_stride == 1) {
    transpose(from.data, from.row_stride, to.data, to.column_stride, rows, columns);
  } else if (from.row_stride == 1 && to.column_stride == 1) {
    transpose(from.data, from.column_stride, to.data, to.row_stride, columns, rows);
  } else {
    for (Index row = 0; row < rows; ++row)
      for (Index column = 0; column < columns; ++column)
        *to.at(row, column) = *from.at(row, column);
  }
}

// Also zeroes each row up to a whole vector, so that `to` can be read a vector at a time.
inline void copy_padded(const Matrix from, float* to, Index stride, Index rows, Index columns) {
  if (columns % kLanes != 0)
    for (Index row = 0; row < rows; ++row)
      store(to + row * stride + columns / kLanes * kLanes, Vec{});
  copy(from, {to, stride, 1}, rows, columns);
}

// The real frames of a batch. A tensor is not copied onto itself.
inline void copy_frames(const FrameParts& parts, const View& from, const View& to, Index channels) {
  if (from.data == to.data) return;
  parts.for_each_tile(384, [&](Index, const Tile& tile) {
    copy(frames_of(from, tile), frames_of(to, tile), tile.count, channels);
  });
}

// Whole vectors, and never a large power of two, whose rows would share a few cache sets.
inline Index padded_row(Index channels) {
  const Index row = round_up(channels, kLanes);
  return row % 128 == 0 ? row + 16 : row;
}

inline void zero_padding(const View& view, const Batch& batch, Index channels) {
  for (Index video = 0; video < batch.videos; ++video) {
    const Index length = batch.length(video), padding = batch.frames - length;
    if (padding == 0) continue;
    Matrix target = frames_of(view, {video, length, padding});
    Index rows = padding, columns = channels;
    if (target.column_stride != 1) {
      target = target.transposed();
      std::swap(rows, columns);
    }
    for (Index row = 0; row < rows; ++row)
      for (Index column = 0; column < columns; ++column) *target.at(row, column) = 0;
  }
}

}  // namespace dass::DASS_ISA
