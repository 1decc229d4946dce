#include "fragments.h"

__global__ void reflect(const half* a, const float* vectors, float* out) {
  const float* v = vectors + 16 * blockIdx.x;

  FragmentB h;
  foreach_ij(h, [&](int slot, int i, int j) { h.x[slot] = (i == j) - 2 * v[i] * v[j]; });

  FragmentA x;
  FragmentC sum;
  load_matrix_sync(x, a + 256 * blockIdx.x, 16);
  fill_fragment(sum, 0.0f);
  mma_sync(sum, x, h, sum);
  store_matrix_sync(out + 256 * blockIdx.x, sum, 16, mem_row_major);
}
