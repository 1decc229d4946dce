// The registers of a Tensor Core accumulator, seen as rows and columns.
//
// An accumulator is made of 16x8 atoms. Lane l holds rows l / 4 and l / 4 + 8 of each, and columns
// 2 (l % 4) and the next: four values, a row's two first. That is so for mma.sync and for WGMMA,
// which differ only in the order of the atoms.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "mask.cuh"

namespace fa {

// region: row_view
// A thread's values as a small matrix. The strides lead from one atom to the next.
template <int Rows, int Cols, int AtomRowStride, int AtomColStride>
struct RowView {
  static constexpr int kRows = Rows, kCols = Cols;
  float* values;

  FA_DEVICE float& operator()(int r, int c) const {
    return values[c % 2 + r % 2 * 2 + r / 2 * AtomRowStride + c / 2 * AtomColStride];
  }
};
// endregion

// Backward computes the transposed scores. This turns them back into (query, key).
template <class View>
struct Transposed {
  static constexpr int kRows = View::kCols, kCols = View::kRows;
  View view;

  FA_DEVICE float& operator()(int r, int c) const { return view(c, r); }
};

// region: coordinates
// Where in the tile the rows and columns of a RowView lie. The thread's first value is at
// (first_row, first_column), and its warp's 16x16 patches are RowStep and ColStep apart.
template <int Rows, int Cols, int RowStep, int ColStep = 16>
struct Coordinates {
  static constexpr int kRows = Rows, kCols = Cols;
  int first_row, first_column;

  FA_DEVICE int row(int r) const { return first_row + r % 2 * 8 + r / 2 * RowStep; }
  FA_DEVICE int column(int c) const {
    return first_column + c % 2 + c / 2 % 2 * 8 + c / 4 * ColStep;
  }
};

// The positions of a thread's scores in the tile that starts at (query, key). With Transpose, the
// accumulator's rows are keys.
template <bool Transpose = false, class Where>
FA_DEVICE auto positions_of(Where const& where, int batch, int head, int query, int key) {
  constexpr int kRows = Transpose ? Where::kCols : Where::kRows;
  constexpr int kCols = Transpose ? Where::kRows : Where::kCols;
  Positions<kRows, kCols> at{batch};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    at.head[r] = head;
    at.query[r] = query + (Transpose ? where.column(r) : where.row(r));
  }
#pragma unroll
  for (int c = 0; c < kCols; ++c) at.key[c] = key + (Transpose ? where.row(c) : where.column(c));
  return at;
}
// endregion

// Rounds two floats to a pair of 16-bit values; `low` comes first in memory.
template <class Element>
FA_DEVICE uint32_t pack(float low, float high);

template <>
FA_DEVICE uint32_t pack<__half>(float low, float high) {
  __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<uint32_t&>(pair);
}

template <>
FA_DEVICE uint32_t pack<__nv_bfloat16>(float low, float high) {
  __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<uint32_t&>(pair);
}

// region: round_patch
// Rounds the 16x16 patch (down, across) of an accumulator to 16 bits. Two atoms side by side are
// exactly an A operand, lane for lane, so nothing moves between threads. That is what lets the
// probabilities stay in registers between the two multiplies.
template <class Element, class View>
FA_DEVICE void round_patch(View const& values, int down, int across, uint32_t* operand) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    int r = 2 * down + i % 2, c = 4 * across + i / 2 * 2;
    operand[i] = pack<Element>(values(r, c), values(r, c + 1));
  }
}
// endregion

}  // namespace fa
