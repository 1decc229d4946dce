#include "gemm_block.cuh"

struct Config {
  using SmemAtom =
      decltype(composition(Swizzle<2, 3, 3>{}, Layout<Shape<_8, _32>, Stride<_32, _1>>{}));
  using Fetch = Copy_Atom<SM75_U32x4_LDSM_N, half_t>;
  static constexpr int kStages = 3;
};

__global__ void __launch_bounds__(128)
    my_gemm(const half_t* A, const half_t* B, half_t* C, int M, int N, int K) {
  gemm_block<Config>(A, B, C, M, N, K, [](int tiles, auto load, auto multiply) {
    constexpr int kStages = Config::kStages;
    auto start = [&](int tile) {
      if (tile < tiles) load(tile, tile % kStages);
      cp_async_fence();
    };
    for (int tile = 0; tile < kStages - 1; ++tile) start(tile);
    for (int tile = 0; tile < tiles; ++tile) {
      cp_async_wait<kStages - 2>();
      __syncthreads();
      start(tile + kStages - 1);
      multiply(tile % kStages);
    }
  });
}
