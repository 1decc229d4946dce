// Error-corrected FP32 on WGMMA. A is split in registers. WGMMA reads B from shared memory only,
// so B arrives already scaled and split, as two parts in half precision (see ranges.cu).
#pragma once

#include "fa_kernels/gemm/cuda/operators/corrected.cuh"
#include "fa_kernels/gemm/cuda/operators/wgmma.cuh"

namespace fa::gemm {

template <class P>
struct CorrectedWgmma : Corrected<P, HalfSplit> {
  using Base = Corrected<P, HalfSplit>;
  static_assert(P::kRows == 1);
  static constexpr int kSlices = 4;  // Of depth 16, summed inside the Tensor Core.

  // While one warpgroup splits and adds, the other has the Tensor Cores.
  template <class A, class B>
  FA_INLINE void multiply(typename Base::Accumulator& sums, int warp, A a, B b, int) const {
    const Descriptor<B> columns(b, 0, P::column(warp, 0));
    constexpr bool kTranspose = B::kRowMajor;
    constexpr int kN = 8 * P::kColumns;
    float* correction = sums.correction[0][0];
#pragma unroll
    for (int k = 0; k < P::kK; k += 16 * kSlices) {
      uint32_t high[kSlices][4], low[kSlices][4];
#pragma unroll
      for (int s = 0; s < kSlices; ++s)
        Base::load_rows(sums, warp, a, 0, k + 16 * s, high[s], low[s]);
      hopper::pin<4 * kSlices>(high[0]);
      hopper::pin<4 * kSlices>(low[0]);

      float product[P::kColumns][4];
      pin(sums.correction[0]);
      hopper::wgmma_fence();
      hopper::wgmma<half, kN, false, kTranspose>(product[0], high[0], columns.at(0, k, 0));
#pragma unroll
      for (int s = 1; s < kSlices; ++s) {
        hopper::wgmma<half, kN, true, kTranspose>(product[0], high[s],
                                                  columns.at(0, k + 16 * s, 0));
      }
      hopper::wgmma_commit();
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        hopper::wgmma<half, kN, true, kTranspose>(correction, low[s], columns.at(0, k + 16 * s, 0));
        hopper::wgmma<half, kN, true, kTranspose>(correction, high[s],
                                                  columns.at(1, k + 16 * s, 0));
      }
      hopper::wgmma_commit();

      hopper::wgmma_wait<1>();
      pin(product);
      sums.for_each([&](int, int, int c, int e) { sums.x[0][0][c][e] += product[c][e]; });
      pin(sums.x[0][0]);
      hopper::wgmma_wait<0>();
      pin(sums.correction[0]);
    }
  }
};

}  // namespace fa::gemm
