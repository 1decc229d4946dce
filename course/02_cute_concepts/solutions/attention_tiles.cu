#include <cute/tensor.hpp>
using namespace cute;

__global__ void attention_tiles(const float* q, const float* k, const float* v, float* o,
                                int queries, int keys) {
  Tensor mQ = make_tensor(make_gmem_ptr(q), make_shape(queries, _8{}), LayoutRight{});
  Tensor mK = make_tensor(make_gmem_ptr(k), make_shape(keys, _8{}), LayoutRight{});
  Tensor mV = make_tensor(make_gmem_ptr(v), make_shape(keys, _8{}), LayoutRight{});
  Tensor mO = make_tensor(make_gmem_ptr(o), make_shape(queries, _8{}), LayoutRight{});

  Tensor gQ = local_tile(mQ, Shape<_4, _8>{}, make_coord(blockIdx.x, 0));  // (4, 8)
  Tensor gK = local_tile(mK, Shape<_16, _8>{}, make_coord(_, 0));          // (16, 8, tiles)
  Tensor gV = local_tile(mV, Shape<_16, _8>{}, make_coord(_, 0));          // (16, 8, tiles)
  Tensor gO = local_tile(mO, Shape<_4, _8>{}, make_coord(blockIdx.x, 0));  // (4, 8)

  int row = threadIdx.x / 8, column = threadIdx.x % 8;
  float sum = 0;
  for (int n = 0; n < size<2>(gK); ++n) {
    for (int key = 0; key < size<0>(gK); ++key) {
      float score = 0;
      for (int d = 0; d < 8; ++d) score += gQ(row, d) * gK(key, d, n);
      sum += score * gV(key, column, n);
    }
  }
  gO(row, column) = sum;
}
