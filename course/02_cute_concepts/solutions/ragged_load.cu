#include <cute/tensor.hpp>
using namespace cute;

__global__ void ragged_load(const half_t* x, half_t* y, int rows) {
  using Tile = Layout<Shape<_32, _64>, Stride<_64, _1>>;
  using Async = Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>, half_t>;
  __shared__ alignas(16) half_t buffer[cosize_v<Tile>];
  Tensor gX = make_tensor(make_gmem_ptr(x), Tile{});
  Tensor sX = make_tensor(make_smem_ptr(buffer), Tile{});

  auto tiled_copy =
      make_tiled_copy(Async{}, Layout<Shape<_16, _8>, Stride<_8, _1>>{}, Layout<Shape<_1, _8>>{});
  auto thr_copy = tiled_copy.get_slice(threadIdx.x);
  Tensor tXgX = thr_copy.partition_S(gX);  // (8, 2, 1)
  Tensor tXsX = thr_copy.partition_D(sX);
  Tensor tXcX = thr_copy.partition_S(make_identity_tensor(shape(Tile{})));
  for (int m = 0; m < size<1>(tXgX); ++m) {
    bool inside = get<0>(tXcX(0, m, 0)) < rows;
    copy(Async{}.with(inside), tXgX(_, m, 0), tXsX(_, m, 0));
  }
  cp_async_fence();
  cp_async_wait<0>();
  __syncthreads();

  for (int i = threadIdx.x; i < size(sX); i += blockDim.x) y[i] = buffer[i];
}
