// Builds WMMA fragments in registers, without the round trip through shared memory.
//
//   foreach_ij(fragment, f)   calls f(slot, i, j) for each element that this lane holds
//   map(fragment, i, j, f)    calls f(slot) in the lane that holds element (i, j)
//
// The element is fragment.x[slot], and one call serves every fragment of the same type. B is
// (K, N). WMMA does not document who holds what; from sm75 on it is as mma.sync does, which the
// tests check against load_matrix_sync. fragments_cute.cuh has the same two calls for CuTe.
#pragma once

#include <mma.h>

#include <type_traits>

namespace fa::gemm {

template <class Use, class T, class Major>
using Fragment16 = nvcuda::wmma::fragment<Use, 16, 16, 16, T, Major>;

// region: foreach_ij
// A lane holds two neighbours in each 8 × 8 quarter: in a row of A or C, or in a column of B.
template <class Use, class T, class Major, class F>
__device__ __forceinline__ void foreach_ij(const Fragment16<Use, T, Major>& fragment, F f) {
  constexpr bool kIsB = std::is_same_v<Use, nvcuda::wmma::matrix_b>;
  const int lane = threadIdx.x % 32, line = lane / 4, pair = lane % 4 * 2;
#pragma unroll
  for (int slot = 0; slot < fragment.num_elements; ++slot) {  // Slots 8 to 15 repeat 0 to 7.
    const int down = slot / 2 % 2 * 8, across = slot / 4 % 2 * 8, along = pair + slot % 2;
    f(slot, down + (kIsB ? along : line), across + (kIsB ? line : along));
  }
}
// endregion

template <class Use, class T, class Major, class F>
__device__ __forceinline__ void map(const Fragment16<Use, T, Major>& fragment, int i, int j, F f) {
  constexpr bool kIsB = std::is_same_v<Use, nvcuda::wmma::matrix_b>;
  const unsigned line = (kIsB ? j : i) & 7, along = (kIsB ? i : j) & 7;
  const bool mine = threadIdx.x % 32 == line * 4 + along / 2 && unsigned(i | j) < 16;
  const unsigned wanted = (j & 8) / 2 + (i & 8) / 4 + along % 2;
  // Registers have no addresses, so each slot gets its own test instead of x[wanted].
#pragma unroll
  for (int slot = 0; slot < fragment.num_elements; ++slot) {
    if (mine && slot % 8 == wanted) f(slot);
  }
}

}  // namespace fa::gemm
