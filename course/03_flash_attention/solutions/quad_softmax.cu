#include "warp_scores.cuh"

__global__ void weights(const __half* q, const __half* k, float* p) {
  float s[16] = {};
  scores<32>(s, q, k);
  Rows<32> rows{s};  // rows(r, c), for r < 2 and c < 8.
  for (int r = 0; r < 2; ++r) {
    float top = -INFINITY, sum = 0.0f;
    for (int c = 0; c < 8; ++c) top = fmaxf(top, rows(r, c));
    for (int d = 1; d < 4; d *= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, d));
    for (int c = 0; c < 8; ++c) sum += rows(r, c) = expf(rows(r, c) - top);
    for (int d = 1; d < 4; d *= 2) sum += __shfl_xor_sync(0xffffffff, sum, d);
    for (int c = 0; c < 8; ++c) rows(r, c) /= sum;
  }
  store<32>(p, rows);
}
