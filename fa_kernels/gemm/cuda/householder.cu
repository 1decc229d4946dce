// Batched Householder reflections, H = I - 2·v·vᵀ, built with foreach_ij.
#include "fa_kernels/gemm/cuda/orthogonal.cuh"

// a, out: (count, N, N). vectors: (count, steps, N).
template <int N, bool Staged>
__global__ void __launch_bounds__(32 * kWarps)
    householder(const half* a, const half* vectors, half* out, int count, int steps) {
  const size_t index = matrix_index();
  if (index >= count) return;
  multiply<N, 1>(a + index * N * N, out + index * N * N, steps, [&](int step, auto& factor) {
    const half* v = vectors + (index * steps + step) * N;
    const auto element = [&](int i, int j) { return (i == j) - 2 * float(v[i]) * float(v[j]); };
    if constexpr (Staged) {
      __shared__ Staging<N> stagings[kWarps];
      stagings[threadIdx.x / 32].fill(element);
      stagings[threadIdx.x / 32].load(factor);
    } else {
      foreach_ij(factor[0][0], [&](int slot, int i, int j) {
        for (int row = 0; row < N / 16; ++row) {
          for (int column = 0; column < N / 16; ++column) {
            factor[row][column].x[slot] = element(16 * row + i, 16 * column + j);
          }
        }
      });
    }
  });
}

template __global__ void householder<16, false>(const half*, const half*, half*, int, int);
template __global__ void householder<16, true>(const half*, const half*, half*, int, int);
template __global__ void householder<32, false>(const half*, const half*, half*, int, int);
template __global__ void householder<32, true>(const half*, const half*, half*, int, int);
