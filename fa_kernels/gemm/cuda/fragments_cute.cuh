// foreach_ij and map (see fragments.cuh) for the fragments of any CuTe TiledMMA.
//
// A CuTe fragment is plain registers and does not know its place. An identity tensor, partitioned
// in the same way, does:
//
//   auto places = thr_mma.partition_A(make_identity_tensor(Shape<_16, _16>{}));
//   foreach_ij(places, [&](int slot, int i, int j) { tCrA(slot) = ...; });
//
// As everywhere in CuTe, B is (N, K).
#pragma once

#include <cute/tensor.hpp>

namespace fa::gemm {

// region: foreach_ij
template <class Engine, class Layout, class F>
__device__ __forceinline__ void foreach_ij(const cute::Tensor<Engine, Layout>& places, F f) {
#pragma unroll
  for (int slot = 0; slot < cute::size(places); ++slot) {
    f(slot, int(cute::get<0>(places(slot))), int(cute::get<1>(places(slot))));
  }
}
// endregion

// With several warps, more than one thread may hold the element; f runs in each.
template <class Engine, class Layout, class F>
__device__ __forceinline__ void map(const cute::Tensor<Engine, Layout>& places, int i, int j, F f) {
  foreach_ij(places, [&](int slot, int row, int column) {
    if (row == i && column == j) f(slot);
  });
}

}  // namespace fa::gemm
