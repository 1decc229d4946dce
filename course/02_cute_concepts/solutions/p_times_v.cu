#include "one_warp.cuh"

__global__ void p_times_v(const half_t* P, const half_t* V, float* O) {
  __shared__ alignas(128) half_t p_buffer[16 * 64], v_buffer[64 * 64];
  Tensor gO = make_tensor(make_gmem_ptr(O), Shape<_16, _64>{}, LayoutRight{});  // (query, d)
  Tensor sP = stage<16>(P, p_buffer);                                           // (query, key)
  Tensor sV = stage<64>(V, v_buffer);                                           // (key, d)
  Tensor sVt = composition(sV, Layout<Shape<_64, _64>, Stride<_64, _1>>{});     // (d, key)

  auto thr_mma = Mma{}.get_slice(threadIdx.x);
  Tensor tOrP = thr_mma.partition_fragment_A(sP);
  Tensor tOrVt = thr_mma.partition_fragment_B(sVt);
  Tensor tOrO = thr_mma.partition_fragment_C(gO);

  auto fetch_P = make_tiled_copy_A(Copy_Atom<SM75_U32x4_LDSM_N, half_t>{}, Mma{});
  auto fetch_V = make_tiled_copy_B(Copy_Atom<SM75_U16x8_LDSM_T, half_t>{}, Mma{});
  auto thr_P = fetch_P.get_slice(threadIdx.x);
  auto thr_V = fetch_V.get_slice(threadIdx.x);
  copy(fetch_P, thr_P.partition_S(sP), thr_P.retile_D(tOrP));
  copy(fetch_V, thr_V.partition_S(sVt), thr_V.retile_D(tOrVt));

  clear(tOrO);
  gemm(Mma{}, tOrP, tOrVt, tOrO);
  copy(tOrO, thr_mma.partition_C(gO));
}
