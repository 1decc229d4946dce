#include "warp.cuh"

__global__ void softmax(const float* x, float* out, int rows, int cols) {
  int row = blockIdx.x * blockDim.y + threadIdx.y, lane = threadIdx.x;
  if (row >= rows) return;
  x += row * cols;
  out += row * cols;

  float top = -INFINITY;
  for (int c = lane; c < cols; c += 32) top = fmaxf(top, x[c]);
  top = warp_max(top);

  float sum = 0.0f;
  for (int c = lane; c < cols; c += 32) sum += expf(x[c] - top);
  sum = warp_sum(sum);
  for (int c = lane; c < cols; c += 32) out[c] = expf(x[c] - top) / sum;
}
