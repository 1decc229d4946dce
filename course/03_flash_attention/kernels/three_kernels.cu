// Attention as the formula is written: three kernels, which pass the score matrix to each other
// through global memory. plain.cuh gives the layouts and the launch shape.
//
// `s` is (heads, keys, queries). Stored so, neighbouring threads touch neighbouring elements.

#include "plain.cuh"

// region: scores
// S = scale * Q K^T
__global__ void scores(const Element* q, const Element* k, Element* s, int queries, int keys,
                       float scale) {
  __shared__ alignas(16) float k_tile[kN][kD];
  int i = blockIdx.x * kM + threadIdx.x;
  q = my_head(q, queries), k = my_head(k, keys), s = my_head(s, keys, queries);

  float q_row[kD] = {};
  if (i < queries) load_row(q_row, q + i * kD);
  for (int first = 0; first < keys; first += kN) {
    load_tile(k_tile, k, first, keys);
    __syncthreads();
#pragma unroll 4
    for (int j = 0; j < kN; ++j) {
      float score = scale * dot(q_row, k_tile[j]);
      if (i < queries && first + j < keys) s[size_t(first + j) * queries + i] = Element(score);
    }
    __syncthreads();
  }
}
// endregion

// region: softmax
// P = softmax(S), in place
__global__ void softmax(Element* s, int queries, int keys) {
  int i = blockIdx.x * kM + threadIdx.x;
  if (i >= queries) return;
  s = my_head(s, keys, queries) + i;

  float top = -INFINITY, sum = 0.0f;
  for (size_t j = 0; j < keys; ++j) top = fmaxf(top, float(s[j * queries]));
  for (size_t j = 0; j < keys; ++j) sum += expf(float(s[j * queries]) - top);
  for (size_t j = 0; j < keys; ++j) s[j * queries] = expf(float(s[j * queries]) - top) / sum;
}
// endregion

// region: output
// O = P V
__global__ void output(const Element* p, const Element* v, Element* o, int queries, int keys) {
  __shared__ alignas(16) float v_tile[kN][kD];
  int i = blockIdx.x * kM + threadIdx.x;
  p = my_head(p, keys, queries), v = my_head(v, keys), o = my_head(o, queries);

  float o_row[kD] = {};
  for (int first = 0; first < keys; first += kN) {
    load_tile(v_tile, v, first, keys);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kN; ++j) {
      bool inside = i < queries && first + j < keys;
      add_scaled(o_row, inside ? float(p[size_t(first + j) * queries + i]) : 0.0f, v_tile[j]);
    }
    __syncthreads();
  }
  if (i < queries) store_row(o + i * kD, o_row);
}
// endregion
