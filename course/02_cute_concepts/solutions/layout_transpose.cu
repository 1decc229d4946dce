#include <cute/layout.hpp>
using namespace cute;

__global__ void layout_transpose(const float* src, float* dst, int rows, int columns, int pitch) {
  auto shape = make_shape(rows, columns);
  auto from = make_layout(shape, make_stride(pitch, _1{}));
  auto to = make_layout(shape, make_stride(_1{}, rows));  // (r, c) goes to row c, column r.
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < size(shape)) dst[to(i)] = src[from(i)];
}
