// The kernels of test_probe.py, in one compile.
#include <cute/tensor.hpp>

#include "fa_kernels/teach/cute/draw.cuh"

using namespace cute;

__global__ void objects(const float* x, int rows) {
  show("rows", rows, _8{});
  draw("dynamic", make_layout(make_shape(rows, _2{}), LayoutRight{}));
  draw("swizzled", composition(Swizzle<2, 0, 2>{}, Layout<Shape<_4, _4>, Stride<_4, _1>>{}));
  draw("swizzle", Swizzle<3, 3, 3>{});
  auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_1, _2>>{});
  draw("mma", mma);
  draw("ldmatrix", make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{}, mma));
  draw_owners("owners", Layout<Shape<_2, _3>, Stride<_3, _1>>{}, Shape<_3, _2>{});
  Tensor matrix = make_tensor(x, Shape<_4, _8>{}, LayoutRight{});
  draw_part("tile", matrix, local_tile(matrix, Shape<_3, _4>{}, make_coord(1, 1)));
}

__global__ void twice() {
  draw("same", Layout<_4>{});
  draw("same", Layout<_8>{});
}

__global__ void faulty(float* x) {
  show("about to write", 1000);
  x[1000] = 0;
}
