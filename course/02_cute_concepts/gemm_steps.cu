// The GEMM of lesson 9, with the chapter's ideas added one at a time.
#include "gemm_block.cuh"

using Plain = Layout<Shape<_8, _32>, Stride<_32, _1>>;
using Swizzled = decltype(composition(Swizzle<2, 3, 3>{}, Plain{}));

template <class Rows, class Operation, int kCount>
struct Choices {
  using SmemAtom = Rows;
  using Fetch = Copy_Atom<Operation, half_t>;
  static constexpr int kStages = kCount;
};

template <class Config>
__device__ void step(const half_t* A, const half_t* B, half_t* C, int M, int N, int K) {
  gemm_block<Config>(A, B, C, M, N, K, [](int tiles, auto load, auto multiply) {
    constexpr int kStages = Config::kStages;
    auto start = [&](int tile) {
      if (tile < tiles) load(tile, tile % kStages);
      cp_async_fence();
    };
    for (int tile = 0; tile < kStages - 1; ++tile) start(tile);
    for (int tile = 0; tile < tiles; ++tile) {
      if constexpr (kStages == 1) {
        start(tile);
        cp_async_wait<0>();
        __syncthreads();
        multiply(0);
        __syncthreads();
      } else {
        cp_async_wait<kStages - 2>();
        __syncthreads();
        start(tile + kStages - 1);
        multiply(tile % kStages);
      }
    }
  });
}

#define STEP(name, ...)                                                        \
  __global__ void __launch_bounds__(128)                                       \
      name(const half_t* A, const half_t* B, half_t* C, int M, int N, int K) { \
    step<Choices<__VA_ARGS__>>(A, B, C, M, N, K);                              \
  }

STEP(plain, Plain, UniversalCopy<uint32_t>, 1)
STEP(swizzled, Swizzled, UniversalCopy<uint32_t>, 1)
STEP(with_ldmatrix, Swizzled, SM75_U32x4_LDSM_N, 1)
STEP(two_stages, Swizzled, SM75_U32x4_LDSM_N, 2)
STEP(three_stages, Swizzled, SM75_U32x4_LDSM_N, 3)
