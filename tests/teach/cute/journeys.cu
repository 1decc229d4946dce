// The kernels of test_traces.py. They write out the registers that they end with, as the truth.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>

using namespace cute;

// Copies 32 rows of 8 halves to padded shared memory, and loads them as four 8 × 8 matrices.
__global__ void to_registers(const void* from, void* registers, bool async, bool transpose) {
  __shared__ uint4 rows[32][3];
  auto x = static_cast<const uint4*>(from);
  int lane = threadIdx.x;
  if (async) {
    SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(x[lane], rows[lane][1]);
    cp_async_wait<0>();
  } else {
    rows[lane][1] = x[lane];
  }
  __syncthreads();
  auto& row = reinterpret_cast<uint128_t&>(rows[31 - lane][1]);
  uint4 r;
  if (transpose) {
    SM75_U16x8_LDSM_T::copy(row, r.x, r.y, r.z, r.w);
  } else {
    SM75_U32x4_LDSM_N::copy(row, r.x, r.y, r.z, r.w);
  }
  static_cast<uint4*>(registers)[lane] = r;
}

// Each block reverses 64 floats twice over, through one buffer that it reuses.
__global__ void reverse(const float* x, float* y) {
  __shared__ float buffer[64];
  for (int start = 128 * blockIdx.x; start < 128 * blockIdx.x + 128; start += 64) {
    buffer[threadIdx.x] = x[start + threadIdx.x];
    __syncthreads();
    y[start + threadIdx.x] = buffer[63 - threadIdx.x];
    __syncthreads();
  }
}

__global__ void three_stages(const float* x, float* y, int tiles) {
  __shared__ float stages[3][32];
  for (int tile = -2; tile < tiles; ++tile) {
    cp_async_wait<1>();
    __syncthreads();
    if (int next = tile + 2; next < tiles) {
      SM80_CP_ASYNC_CACHEALWAYS<float>::copy(x[32 * next + threadIdx.x],
                                             stages[next % 3][threadIdx.x]);
    }
    cp_async_fence();
    if (tile >= 0) y[32 * tile + threadIdx.x] = stages[tile % 3][31 - threadIdx.x];
  }
}
