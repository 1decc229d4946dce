#include <cute/tensor.hpp>
using namespace cute;

__global__ void ragged_double(const float* x, float* y, int rows, int columns) {
  auto extents = make_shape(rows, columns);
  auto where = make_coord(blockIdx.x, blockIdx.y);
  Shape<_16, _32> tiler;
  Tensor gX = local_tile(make_tensor(make_gmem_ptr(x), extents, LayoutRight{}), tiler, where);
  Tensor gY = local_tile(make_tensor(make_gmem_ptr(y), extents, LayoutRight{}), tiler, where);
  Tensor cX = local_tile(make_identity_tensor(extents), tiler, where);

  Layout<Shape<_4, _32>, Stride<_32, _1>> threads;          // Each warp lies along a row.
  Tensor tXgX = local_partition(gX, threads, threadIdx.x);  // (4, 1)
  Tensor tXgY = local_partition(gY, threads, threadIdx.x);
  Tensor tXcX = local_partition(cX, threads, threadIdx.x);
  for (int i = 0; i < size(tXgX); ++i) {
    if (elem_less(tXcX(i), extents)) tXgY(i) = 2 * tXgX(i);
  }
}
