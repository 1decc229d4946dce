// Operators that get FP32's accuracy from Tensor Cores, with three products of split values:
//
//   A·B ≈ high(A)·high(B) + (low(A)·high(B) + high(A)·low(B)) / kLowScale
//
// Tensor Cores round their sums toward zero, an error that grows in step with K. So the first
// product starts from zero at every step, and an ordinary addition adds it to the main sum.
#pragma once

#include "fa_kernels/gemm/cuda/operators/split.cuh"

namespace fa::gemm {

// Scales each row of A and each column of B into half's range, and the result back.
template <class P, class Split>
struct Corrected {
  template <class T, int Rows, int Columns, bool RowMajor>
  using Shared = Swizzled<T, Rows, Columns, RowMajor>;
  using Pair = typename Split::Pair;
  static constexpr bool kAsynchronous = false;

  struct Accumulator : Sums<P, float, 1> {
    float correction[P::kRows][P::kColumns][4];
    float row_scales[P::kRows][2], column_scales[P::kColumns];
  };

  const int* ranges;  // (batches, m + n) of Range: A's rows, then B's columns.
  long long m, n;

  FA_INLINE int exponent(Tile tile, int line) const {
    return reinterpret_cast<const Range*>(ranges)[tile.batch * (m + n) + line].exponent();
  }
  FA_INLINE int row_exponent(Tile tile, int di) const {
    return exponent(tile, min(tile.i + di, int(m) - 1));
  }
  FA_INLINE int column_exponent(Tile tile, int dj) const {
    return exponent(tile, int(m) + min(tile.j + dj, int(n) - 1));
  }

  FA_INLINE void start(Accumulator& sums, int warp, Tile tile) const {
    sums.for_each([&](int, int r, int c, int e) {
      sums.x[0][r][c][e] = sums.correction[r][c][e] = 0;
      if (c == 0 && e % 2 == 0) {
        sums.row_scales[r][e / 2] = power_of_two(row_exponent(tile, sums.row(warp, r, e)));
      }
      if (r == 0 && e == 0) {
        const int dj = P::column(warp, c) + lane_index() / 4;
        sums.column_scales[c] = power_of_two(column_exponent(tile, dj));
      }
    });
  }

  // Splits this lane's two elements of the 8 × 8 block that starts at depth k and at row or column
  // `first + more`, as they arrive in registers. The compiler knows `more` and k.
  template <bool IsA, class S>
  static FA_INLINE void load(S tile, int first, int more, int k, float scale, Pair& high,
                             Pair& low) {
    constexpr bool kAlongK = S::kRowMajor == IsA;
    const int index = first + (kAlongK ? 0 : more) + lane_index() / 4, pair = lane_index() % 4 * 2;
    const int step = kAlongK ? more : 0;
    const auto at = [&](int dk) -> float& {
      return IsA ? tile.at(0, index, pair, step, dk) : tile.at(0, pair, index, dk, step);
    };
    const float2 x = kAlongK ? reinterpret_cast<float2&>(at(k)) : float2{at(k), at(k + 1)};
    Split::split({x.x * scale, x.y * scale}, high, low);
  }

  template <class A>
  static FA_INLINE void load_rows(const Accumulator& sums, int warp, A a, int r, int k,
                                  Pair (&high)[4], Pair (&low)[4]) {
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      load<true>(a, P::row(warp, 0), P::row(0, r) + q % 2 * 8, k + q / 2 * 8,
                 sums.row_scales[r][q % 2], high[q], low[q]);
    }
  }

  FA_INLINE void finish(Accumulator& sums, int warp, Tile tile) const {
    sums.for_each([&](int, int r, int c, int e) {
      const int exponent = -row_exponent(tile, sums.row(warp, r, e)) -
                           column_exponent(tile, sums.column(warp, c, e));
      const float sum = fmaf(sums.correction[r][c][e], 1 / Split::kLowScale, sums.x[0][r][c][e]);
      // In two halves, since the exponent may lie beyond float's.
      const int first = max(exponent / 2, -126), second = max(exponent - first, -126);
      sums.x[0][r][c][e] = sum * power_of_two(first) * power_of_two(second);
    });
  }
};

// On mma.sync. Both tiles stay FP32 in shared memory.
template <class P, class Split>
struct CorrectedMma : Corrected<P, Split> {
  using Base = Corrected<P, Split>;
  using Pair = typename Split::Pair;

  template <class A, class B>
  FA_INLINE void multiply(typename Base::Accumulator& sums, int warp, A a, B b, int) const {
#pragma unroll
    for (int k = 0; k < P::kK; k += 16) {
      Pair b_high[P::kColumns][2], b_low[P::kColumns][2];
#pragma unroll
      for (int n = 0; n < 2 * P::kColumns; ++n) {
        const int c = n / 2, q = n % 2;
        Base::template load<false>(b, P::column(warp, 0), 8 * c, k + 8 * q, sums.column_scales[c],
                                   b_high[c][q], b_low[c][q]);
      }
#pragma unroll
      for (int r = 0; r < P::kRows; ++r) {
        Pair a_high[4], a_low[4];
        Base::load_rows(sums, warp, a, r, k, a_high, a_low);
#pragma unroll
        for (int c = 0; c < P::kColumns; ++c) {
          Split::mma(sums.correction[r][c], a_low, b_high[c]);
          float product[4] = {};
          Split::mma(product, a_high, b_high[c]);
          Split::mma(sums.correction[r][c], a_high, b_low[c]);
          for (int e = 0; e < 4; ++e) sums.x[0][r][c][e] += product[e];
        }
      }
    }
  }
};

}  // namespace fa::gemm
