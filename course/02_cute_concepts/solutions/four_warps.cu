#include <cute/tensor.hpp>
using namespace cute;

__global__ void four_warps(const half_t* Q, const half_t* K, float* S) {
  Tensor gQ = make_tensor(make_gmem_ptr(Q), Shape<_64, _32>{}, LayoutRight{});  // (query, d)
  Tensor gK = make_tensor(make_gmem_ptr(K), Shape<_32, _32>{}, LayoutRight{});  // (key, d)
  Tensor gS = make_tensor(make_gmem_ptr(S), Shape<_64, _32>{}, LayoutRight{});  // (query, key)

  auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_4, _1>>{});
  auto thr_mma = mma.get_slice(threadIdx.x);
  Tensor tSrQ = thr_mma.partition_fragment_A(gQ);  // (8, 1, 2)
  Tensor tSrK = thr_mma.partition_fragment_B(gK);  // (4, 4, 2)
  Tensor tSrS = thr_mma.partition_fragment_C(gS);  // (4, 1, 4)
  copy(thr_mma.partition_A(gQ), tSrQ);
  copy(thr_mma.partition_B(gK), tSrK);
  clear(tSrS);
  gemm(mma, tSrQ, tSrK, tSrS);
  copy(tSrS, thr_mma.partition_C(gS));
}
