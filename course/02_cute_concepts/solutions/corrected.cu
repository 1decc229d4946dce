#include "split.h"

__global__ void corrected(const float* a, const float* b, float* c, int k) {
  FragmentC sum, correction;
  fill_fragment(sum, 0.0f);
  fill_fragment(correction, 0.0f);
  for (int start = 0; start < k; start += 16) {
    FragmentA a_high, a_low;
    FragmentB b_high, b_low;
    load_and_split(a_high, a_low, a + start, k);
    load_and_split(b_high, b_low, b + 16 * start, 16);
    FragmentC product;
    fill_fragment(product, 0.0f);
    mma_sync(product, a_high, b_high, product);
    for (int e = 0; e < sum.num_elements; ++e) sum.x[e] += product.x[e];
    mma_sync(correction, a_low, b_high, correction);
    mma_sync(correction, a_high, b_low, correction);
  }
  for (int e = 0; e < sum.num_elements; ++e) sum.x[e] += correction.x[e] / 2048;
  store_matrix_sync(c, sum, 16, mem_row_major);
}
