#include "toy.cuh"

__global__ void three_stages(const float4* x, float* sums, int tiles) {
  toy<3>(x, sums, [&](auto load, auto use) {
    auto start = [&](int tile) {
      if (tile < tiles) load(tile, tile % 3);
      cp_async_fence();  // Even if it is empty: tile t is always group t.
    };
    start(0);
    start(1);
    for (int tile = 0; tile < tiles; ++tile) {
      cp_async_wait<1>();  // The newest group is tile + 1, and only it may still be in flight.
      __syncthreads();
      start(tile + 2);
      use(tile % 3);
    }
  });
}
