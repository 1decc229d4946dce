// Operators: how a warp multiplies a tile of A by a tile of B, both in shared memory.
//
// An operator has
//   Shared<T, Rows, Columns, RowMajor>   the layout in which it wants its tiles,
//   Accumulator                          a `Sums`, with whatever else it keeps in registers,
//   start(sums, warp, tile)              called before the first step along K,
//   multiply(sums, warp, a, b, depth)    one step; A and B are zero from k = depth on,
//   finish(sums, warp, tile)             called after the last step,
//   kAsynchronous                        whether a step reads its tiles until the next returns.
#pragma once

#include "fa_kernels/gemm/cuda/operators/numbers.cuh"

namespace fa::gemm {

// What most operators have in common.
template <class P, class Numbers, class Scalar = float>
struct Operator {
  template <class T, int Rows, int Columns, bool RowMajor>
  using Shared = Swizzled<T, Rows, Columns, RowMajor>;
  using Accumulator = Sums<P, Scalar, Numbers::kParts>;
  static constexpr bool kAsynchronous = false;

  FA_INLINE void start(Accumulator& sums, int, Tile) const { sums.fill(0); }
  FA_INLINE void finish(Accumulator&, int, Tile) const {}
};

}  // namespace fa::gemm
