// The operator for Tensor Cores through the WMMA interface: 16 × 16 × 16 at a time.
#pragma once

#include <mma.h>

#include "fa_kernels/gemm/cuda/operators/operator.cuh"

namespace fa::gemm {

template <class P, class Numbers>
struct Wmma : Operator<P, Numbers> {
  template <class T, int Rows, int Columns, bool RowMajor>
  using Shared = Padded<T, Rows, Columns, RowMajor>;

  template <class Use, class S>
  static FA_INLINE auto load(S tile, int part, int i, int j) {
    namespace wmma = nvcuda::wmma;
    using Major = std::conditional_t<S::kRowMajor, wmma::row_major, wmma::col_major>;
    wmma::fragment<Use, 16, 16, 16, typename S::Element, Major> fragment;
    wmma::load_matrix_sync(fragment, &tile.at(part, i, j), S::kStride);
    return fragment;
  }

  template <class Accumulator, class A, class B>
  FA_INLINE void multiply(Accumulator& sums, int warp, A a, B b, int) const {
    namespace wmma = nvcuda::wmma;
#pragma unroll
    for (int k = 0; k < P::kK; k += 16) {
      Numbers::multiply([&](int part, int part_a, int part_b, int sign) {
        decltype(load<wmma::matrix_a>(a, 0, 0, 0)) rows[P::kRows];
#pragma unroll
        for (int r = 0; r < P::kRows; ++r) {
          rows[r] = load<wmma::matrix_a>(a, part_a, P::row(warp, r), k);
#pragma unroll
          for (auto& x : rows[r].x) x = sign < 0 ? __hneg(x) : x;
        }
#pragma unroll
        for (int c = 0; c < P::kColumns; c += 2) {
          const auto columns = load<wmma::matrix_b>(b, part_b, k, P::column(warp, c));
#pragma unroll
          for (int r = 0; r < P::kRows; ++r) {
            // A 16 × 16 accumulator is two pieces side by side (see fragments.cuh), so these
            // copies only rename registers.
            wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
#pragma unroll
            for (int e = 0; e < 8; ++e) sum.x[e] = sums.x[part][r][c + e / 4][e % 4];
            wmma::mma_sync(sum, rows[r], columns, sum);
#pragma unroll
            for (int e = 0; e < 8; ++e) sums.x[part][r][c + e / 4][e % 4] = sum.x[e];
          }
        }
      });
    }
  }
};

}  // namespace fa::gemm
