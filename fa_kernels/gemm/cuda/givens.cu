// Batched Givens rotations, built with map.
#include "fa_kernels/gemm/cuda/orthogonal.cuh"

// The planes are constants, so that each map shrinks to one test of the lane. With planes known
// only at run time, it has to test every slot, and costs more than the trip through shared memory.
constexpr int kSteps = STEPS;
__device__ constexpr int kPlanes[kSteps][2] = {PLANES};

// a, out: (count, 16, 16). angles: (count, kSteps).
template <bool Staged>
__global__ void __launch_bounds__(32 * kWarps)
    givens(const half* a, const float* angles, half* out, int count) {
  const size_t index = matrix_index();
  if (index >= count) return;
  const int lane = threadIdx.x % 32;
  float2 exact{0, 1};  // Lane s works out the sine and cosine of step s.
  if (lane < kSteps) sincosf(angles[index * kSteps + lane], &exact.x, &exact.y);
  const half2 mine = __float22half2_rn(exact);

  multiply<16, kSteps>(a + index * 256, out + index * 256, kSteps, [&](int step, auto& factor) {
    const half2 both = __shfl_sync(~0u, mine, step);
    const half sine = both.x, cosine = both.y;
    // region: givens
    const int p = kPlanes[step][0], q = kPlanes[step][1];
    if constexpr (Staged) {
      __shared__ Staging<16> stagings[kWarps];
      Staging<16>& g = stagings[threadIdx.x / 32];
      g.fill([](int i, int j) { return float(i == j); });
      if (lane == 0) g.x[p][p] = g.x[q][q] = cosine, g.x[p][q] = -sine, g.x[q][p] = sine;
      __syncwarp();
      g.load(factor);
    } else {
      Right& g = factor[0][0];
      foreach_ij(g, [&](int slot, int i, int j) { g.x[slot] = float(i == j); });
      map(g, p, p, [&](int slot) { g.x[slot] = cosine; });
      map(g, q, q, [&](int slot) { g.x[slot] = cosine; });
      map(g, p, q, [&](int slot) { g.x[slot] = -sine; });
      map(g, q, p, [&](int slot) { g.x[slot] = sine; });
    }
    // endregion
  });
}

template __global__ void givens<false>(const half*, const float*, half*, int);
template __global__ void givens<true>(const half*, const float*, half*, int);
