// Three views of the registers of a Tensor Core accumulator: as CuTe partitions them, as rows and
// columns for the softmax, and as the A operand of the next multiply.
//
// An accumulator is made of 16x8 atoms. Lane l holds rows l / 4 and l / 4 + 8 of each, and columns
// 2 (l % 4) and the next. Its shape is ((2, 2), atoms down, atoms across) for mma.sync, and
// ((2, 2, atoms across), atoms down, 1) for WGMMA: (column, row) within the atom come first.
#pragma once

#include <cute/tensor.hpp>

#include "mask.cuh"

namespace fa {

using namespace cute;

// region: row_view
// A thread's values as a small matrix. The strides lead from one atom to the next.
template <int Rows, int Cols, int AtomRowStride, int AtomColStride>
struct RowView {
  static constexpr int kRows = Rows, kCols = Cols;
  float* values;

  static FA_DEVICE int index(int r, int c) {
    return c % 2 + r % 2 * 2 + r / 2 * AtomRowStride + c / 2 * AtomColStride;
  }
  FA_DEVICE float& operator()(int r, int c) const { return values[index(r, c)]; }
};

template <class Engine, class Layout>
FA_DEVICE auto rows_of(Tensor<Engine, Layout>& accumulator) {
  constexpr int kRows = 2 * size<1>(Layout{}), kCols = size(Layout{}) / kRows;
  constexpr bool kWgmma = rank<0>(Layout{}) == 3;
  return RowView<kRows, kCols, stride<1>(Layout{}), kWgmma ? 4 : 2 * kRows>{accumulator.data()};
}
// endregion

// Backward computes the transposed scores. This turns them back into (query, key).
template <class View>
struct Transposed {
  static constexpr int kRows = View::kCols, kCols = View::kRows;
  View view;

  FA_DEVICE float& operator()(int r, int c) const { return view(c, r); }
};

template <class Engine, class Layout>
FA_DEVICE auto columns_of(Tensor<Engine, Layout>& accumulator) {
  return Transposed<decltype(rows_of(accumulator))>{rows_of(accumulator)};
}

// region: positions
// `coordinates` is an identity tensor, partitioned as the accumulator is: where the accumulator
// has a value, it has that value's (row, column) in the tile.
template <class Coordinates>
FA_DEVICE int row_in_tile(Coordinates const& coordinates, int r) {
  return get<0>(coordinates(_0{}, r / 2, _0{})) + r % 2 * 8;
}

template <class Coordinates>
FA_DEVICE int column_in_tile(Coordinates const& coordinates, int c) {
  constexpr int kAtoms = decltype(size<0>(coordinates))::value / 4;  // 1, except for WGMMA
  return get<1>(coordinates(_0{}, _0{}, c / 2 / kAtoms)) + c / 2 % kAtoms * 8 + c % 2;
}

// The positions of the view rows_of() or, with Transpose, columns_of(), in the tile that starts at
// (query, key).
template <bool Transpose = false, class Engine, class Layout>
FA_DEVICE auto positions_of(Tensor<Engine, Layout> const& coordinates, int batch, int head,
                            int query, int key) {
  constexpr int kDown = 2 * size<1>(Layout{}), kAcross = size(Layout{}) / kDown;
  constexpr int kRows = Transpose ? kAcross : kDown, kCols = Transpose ? kDown : kAcross;
  Positions<kRows, kCols> at{batch};
  CUTE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    at.head[r] = head;
    at.query[r] =
        query + (Transpose ? column_in_tile(coordinates, r) : row_in_tile(coordinates, r));
  }
  CUTE_UNROLL
  for (int c = 0; c < kCols; ++c) {
    at.key[c] = key + (Transpose ? row_in_tile(coordinates, c) : column_in_tile(coordinates, c));
  }
  return at;
}
// endregion

// Rounds two floats to a pair of 16-bit values; `low` comes first in memory.
template <class Element>
FA_DEVICE uint32_t pack(float low, float high) {
  if constexpr (is_same_v<Element, half_t>) {
    __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<uint32_t&>(pair);
  } else {
    __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<uint32_t&>(pair);
  }
}

// region: as_operand
// Rounds an accumulator to 16 bits and regroups it as an A operand: ((2, 2, 2), atoms down, k).
// Two atoms side by side are exactly a 16x16 operand, lane for lane, so nothing moves between
// threads. That is what lets the probabilities stay in registers between the two multiplies.
template <class Element, class Engine, class Layout>
FA_DEVICE auto as_operand(Tensor<Engine, Layout>& accumulator) {
  auto values = rows_of(accumulator);
  constexpr int kDown = values.kRows / 2, kSteps = values.kCols / 4;
  Tensor operand = make_tensor<Element>(Shape<Shape<_2, _2, _2>, Int<kDown>, Int<kSteps>>{});
  auto* pairs = reinterpret_cast<uint32_t*>(operand.data());
  CUTE_UNROLL
  for (int i = 0; i < 4 * kDown * kSteps; ++i) {
    int r = i % 2 + i / 4 % kDown * 2, c = i / 2 % 2 * 2 + i / 4 / kDown * 4;
    pairs[i] = pack<Element>(values(r, c), values(r, c + 1));
  }
  return operand;
}
// endregion

}  // namespace fa
