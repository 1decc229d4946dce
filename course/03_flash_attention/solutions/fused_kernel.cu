#include "kernels/plain.cuh"

__global__ void flash_kernel(const Element* q, const Element* k, const Element* v, Element* o,
                             int queries, int keys, float scale) {
  __shared__ alignas(16) float k_tile[kN][kD], v_tile[kN][kD];
  int i = blockIdx.x * kM + threadIdx.x;
  q = my_head(q, queries), k = my_head(k, keys), v = my_head(v, keys), o = my_head(o, queries);

  float q_row[kD] = {}, o_row[kD] = {}, top = -INFINITY, sum = 0.0f;
  if (i < queries) load_row(q_row, q + i * kD);
  for (int first = 0; first < keys; first += kN) {
    load_tile(k_tile, k, first, keys);
    load_tile(v_tile, v, first, keys);
    __syncthreads();

    float s[kN], old_top = top;
    for (int j = 0; j < kN; ++j) {
      s[j] = first + j < keys ? scale * dot(q_row, k_tile[j]) : -INFINITY;
      top = fmaxf(top, s[j]);
    }
    float correction = expf(old_top - top);
    sum *= correction;
    scale_row(o_row, correction);
    for (int j = 0; j < kN; ++j) {
      float weight = expf(s[j] - top);
      sum += weight;
      add_scaled(o_row, weight, v_tile[j]);
    }

    __syncthreads();
  }
  scale_row(o_row, 1.0f / sum);
  if (i < queries) store_row(o + i * kD, o_row);
}
