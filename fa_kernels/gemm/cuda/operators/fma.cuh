// The operator for CUDA cores: any element type, and any rule in place of multiply-and-add.
#pragma once

#include "fa_kernels/gemm/cuda/operators/operator.cuh"

namespace fa::gemm {

template <class Scalar>
struct MultiplyAdd {
  static FA_INLINE Scalar start() { return 0; }
  static FA_INLINE Scalar update(Scalar sum, Scalar a, Scalar b) { return fma(a, b, sum); }
};

template <class P, class Numbers, class Scalar, class Rule = MultiplyAdd<Scalar>>
struct Fma : Operator<P, Numbers, Scalar> {
  template <class T, int Rows, int Columns, bool RowMajor>
  using Shared = Padded<T, Rows, Columns, RowMajor>;
  using Accumulator = Sums<P, Scalar, Numbers::kParts>;
  static constexpr int kRun = 16 / sizeof(Scalar);  // Values of k that a thread loads at once.

  FA_INLINE void start(Accumulator& sums, int, Tile) const { sums.fill(Rule::start()); }

  // Elements k, k + 1, ... of a row of A or of a column of B.
  template <bool IsA, class S>
  static FA_INLINE Vector<Scalar> load(S tile, int part, int index, int k) {
    using Run = Vector<typename S::Element, kRun>;
    const auto at = [&](int q) -> auto& {
      return IsA ? tile.at(part, index, k + q) : tile.at(part, k + q, index);
    };
    Run run;
    if constexpr (S::kRowMajor == IsA) copy(run, &at(0));
    Vector<Scalar> wide;
#pragma unroll
    for (int q = 0; q < kRun; ++q) wide.x[q] = Scalar(S::kRowMajor == IsA ? run.x[q] : at(q));
    return wide;
  }

  template <class A, class B>
  FA_INLINE void multiply(Accumulator& sums, int warp, A a, B b, int depth) const {
    constexpr bool kZeroIsHarmless = std::is_same_v<Rule, MultiplyAdd<Scalar>>;
#pragma unroll 1
    for (int k = 0; k < depth; k += kRun) {
      Numbers::multiply([&](int part, int part_a, int part_b, int sign) {
        Vector<Scalar> rows[P::kRows][2];
#pragma unroll
        for (int r = 0; r < 2 * P::kRows; ++r) {
          rows[r / 2][r % 2] = load<true>(a, part_a, Accumulator::row(warp, r / 2, r % 2 * 2), k);
        }
#pragma unroll
        for (int c = 0; c < 2 * P::kColumns; ++c) {
          const auto column = load<false>(b, part_b, Accumulator::column(warp, c / 2, c % 2), k);
#pragma unroll
          for (int n = 0; n < kRun * 2 * P::kRows; ++n) {
            const int q = n / (2 * P::kRows), r = n % (2 * P::kRows);
            const Scalar x = rows[r / 2][r % 2].x[q];
            Scalar& sum = sums.x[part][r / 2][c / 2][r % 2 * 2 + c % 2];
            if (kZeroIsHarmless || k + q < depth) {
              sum = Rule::update(sum, sign < 0 ? -x : x, column.x[q]);
            }
          }
        }
      });
    }
  }
};

}  // namespace fa::gemm
