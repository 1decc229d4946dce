#include "work.cuh"

__global__ void even_odd(const float* x, float* out, int steps) {
  int thread = blockIdx.x * blockDim.x + threadIdx.x;
  // Two warps share 64 elements: the first takes the even ones, the second the odd ones.
  int warp = thread / 32, lane = thread % 32;
  int i = warp / 2 * 64 + 2 * lane + warp % 2;
  if (i % 2 == 0) {
    out[i] = grow(x[i], steps);
  } else {
    out[i] = shrink(x[i], steps);
  }
}
