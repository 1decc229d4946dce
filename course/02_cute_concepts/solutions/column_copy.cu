#include <cute/tensor.hpp>
using namespace cute;

__global__ void column_copy(const float* x, float* y) {
  // 128 bits are 4 floats. Values and neighbouring threads both run down the contiguous mode.
  auto tiled_copy =
      make_tiled_copy(Copy_Atom<UniversalCopy<uint128_t>, float>{},
                      Layout<Shape<_16, _8>, Stride<_1, _16>>{}, Layout<Shape<_4, _1>>{});
  Layout<Shape<_64, _16>, Stride<_1, _64>> tile;
  auto thr_copy = tiled_copy.get_slice(threadIdx.x);
  copy(tiled_copy, thr_copy.partition_S(make_tensor(make_gmem_ptr(x), tile)),
       thr_copy.partition_D(make_tensor(make_gmem_ptr(y), tile)));
}
