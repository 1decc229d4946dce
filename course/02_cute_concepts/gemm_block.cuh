// One block's share of C = A Bᵀ, for lesson 9. A is (M, K), B is (N, K) and C is (M, N), all
// row-major halves. M and N are free; K must be a multiple of 8, so that rows start 16 bytes apart.
// Launch it with a grid of (⌈M / 128⌉, ⌈N / 128⌉) blocks of 128 threads.
//
// Config gives kStages, SmemAtom (the layout of 8 rows of a tile in shared memory) and Fetch (the
// copy atom from there to registers). schedule(tiles, load, multiply) is the main loop.
#pragma once

#include <cute/tensor.hpp>

using namespace cute;

template <class Config, class Schedule>
__device__ void gemm_block(const half_t* A, const half_t* B, half_t* C, int M, int N, int K,
                           Schedule schedule) {
  // region: tiles
  Tensor mA = make_tensor(make_gmem_ptr(A), make_shape(M, K), make_stride(int64_t(K), _1{}));
  Tensor mB = make_tensor(make_gmem_ptr(B), make_shape(N, K), make_stride(int64_t(K), _1{}));
  Tensor mC = make_tensor(make_gmem_ptr(C), make_shape(M, N), make_stride(int64_t(N), _1{}));
  int bm = blockIdx.x, bn = blockIdx.y;
  Tensor gA = local_tile(mA, Shape<_128, _32>{}, make_coord(bm, _));    // (128, 32, tiles)
  Tensor gB = local_tile(mB, Shape<_128, _32>{}, make_coord(bn, _));    // (128, 32, tiles)
  Tensor gC = local_tile(mC, Shape<_128, _128>{}, make_coord(bm, bn));  // (128, 128)
  int m_left = M - 128 * bm, n_left = N - 128 * bn;  // Less than 128 at a ragged edge.

  using Stages = decltype(tile_to_shape(typename Config::SmemAtom{},
                                        Shape<_128, _32, Int<Config::kStages>>{}));
  __shared__ alignas(128) half_t a_stages[cosize_v<Stages>];
  __shared__ alignas(128) half_t b_stages[cosize_v<Stages>];
  Tensor sA = make_tensor(make_smem_ptr(a_stages), Stages{});  // (128, 32, stage)
  Tensor sB = make_tensor(make_smem_ptr(b_stages), Stages{});  // (128, 32, stage)
  // endregion

  // region: load
  using Async = Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>, half_t>;
  auto loader =
      make_tiled_copy(Async{}, Layout<Shape<_32, _4>, Stride<_4, _1>>{}, Layout<Shape<_1, _8>>{})
          .get_slice(threadIdx.x);
  Tensor tLgA = loader.partition_S(gA);  // (8, 4, 1, tiles)
  Tensor tLgB = loader.partition_S(gB);
  Tensor tLsA = loader.partition_D(sA);  // (8, 4, 1, stage)
  Tensor tLsB = loader.partition_D(sB);
  Tensor tLc = loader.partition_S(make_identity_tensor(Shape<_128, _32>{}));

  // Starts this thread's share of the copies. Whatever lies outside A or B becomes zero.
  auto load = [&](int tile, int stage) {
    CUTE_UNROLL
    for (int i = 0; i < size<1>(tLc); ++i) {
      int row = get<0>(tLc(0, i, 0)), k = 32 * tile + get<1>(tLc(0, i, 0));
      copy(Async{}.with(row < m_left && k < K), tLgA(_, i, 0, tile), tLsA(_, i, 0, stage));
      copy(Async{}.with(row < n_left && k < K), tLgB(_, i, 0, tile), tLsB(_, i, 0, stage));
    }
  };
  // endregion

  // region: multiply
  auto mma = make_tiled_mma(SM80_16x8x16_F32F16F16F32_TN{}, Layout<Shape<_2, _2>>{},
                            Tile<_32, _32, _16>{});
  auto thr_mma = mma.get_slice(threadIdx.x);
  Tensor tCgC = thr_mma.partition_C(gC);                    // (4, 4, 8)
  Tensor tCrC = thr_mma.make_fragment_C(tCgC);              // (4, 4, 8)
  Tensor tCrA = thr_mma.partition_fragment_A(sA(_, _, 0));  // (8, 4, 2)
  Tensor tCrB = thr_mma.partition_fragment_B(sB(_, _, 0));  // (4, 8, 2)
  clear(tCrC);

  typename Config::Fetch fetch;
  auto fetch_A = make_tiled_copy_A(fetch, mma).get_slice(threadIdx.x);
  auto fetch_B = make_tiled_copy_B(fetch, mma).get_slice(threadIdx.x);
  Tensor tXsA = fetch_A.partition_S(sA);  // (8, 4, 2, stage)
  Tensor tXsB = fetch_B.partition_S(sB);
  Tensor tXrA = fetch_A.retile_D(tCrA);  // (8, 4, 2)
  Tensor tXrB = fetch_B.retile_D(tCrB);

  // Adds the product of one stage's tiles to the accumulators, 16 columns of K at a time.
  auto multiply = [&](int stage) {
    CUTE_UNROLL
    for (int k = 0; k < size<2>(tCrA); ++k) {
      copy(fetch, tXsA(_, _, k, stage), tXrA(_, _, k));
      copy(fetch, tXsB(_, _, k, stage), tXrB(_, _, k));
      gemm(mma, tCrA(_, _, k), tCrB(_, _, k), tCrC);
    }
  };
  // endregion

  // region: finish
  schedule(int(size<2>(gA)), load, multiply);

  Tensor tCc = thr_mma.partition_C(make_identity_tensor(Shape<_128, _128>{}));
  CUTE_UNROLL
  for (int i = 0; i < size(tCrC); ++i) {
    if (get<0>(tCc(i)) < m_left && get<1>(tCc(i)) < n_left) tCgC(i) = half_t(tCrC(i));
  }
  // endregion
}
