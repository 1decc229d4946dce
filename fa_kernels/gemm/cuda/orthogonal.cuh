// What householder.cu and givens.cu share. A warp multiplies one small matrix by a chain of
// factors. The factors never exist in global memory. Each kernel builds them either in registers
// or, for comparison, as WMMA intends: in shared memory.
#pragma once

#include <cuda_fp16.h>

#include "fa_kernels/gemm/cuda/fragments.cuh"

using namespace nvcuda::wmma;
using fa::gemm::foreach_ij, fa::gemm::Fragment16, fa::gemm::map;

using Left = Fragment16<matrix_a, half, row_major>;
using Right = Fragment16<matrix_b, half, row_major>;
using Sum = Fragment16<accumulator, float, void>;

constexpr int kWarps = 8;

__device__ size_t matrix_index() { return size_t(blockIdx.x) * kWarps + threadIdx.x / 32; }

// out = a · F(0) · F(1) ···, where make(step, factor) fills the fragments of the N × N F(step).
template <int N, int Unroll, class Make>
__device__ void multiply(const half* a, half* out, int steps, Make make) {
  constexpr int T = N / 16;
  Left x[T][T];
#pragma unroll
  for (int t = 0; t < T * T; ++t)
    load_matrix_sync(x[t / T][t % T], a + t / T * 16 * N + t % T * 16, N);

#pragma unroll Unroll
  for (int step = 0; step < steps; ++step) {
    Right factor[T][T];
    make(step, factor);
#pragma unroll
    for (int row = 0; row < T; ++row) {
      Sum sums[T];
#pragma unroll
      for (int t = 0; t < T * T; ++t) {
        const int column = t / T, k = t % T;
        if (k == 0) fill_fragment(sums[column], 0);
        mma_sync(sums[column], x[row][k], factor[k][column], sums[column]);
      }
      // A sum has the same slots as a left operand, so the product stays in its registers.
#pragma unroll
      for (int column = 0; column < T; ++column) {
        Left& next = x[row][column];
        foreach_ij(next, [&](int slot, int, int) { next.x[slot] = sums[column].x[slot % 8]; });
      }
    }
  }

#pragma unroll
  for (int t = 0; t < T * T; ++t) {
    Fragment16<accumulator, half, void> result;
    foreach_ij(result, [&](int slot, int, int) { result.x[slot] = x[t / T][t % T].x[slot]; });
    store_matrix_sync(out + t / T * 16 * N + t % T * 16, result, N, mem_row_major);
  }
}

// A warp's matrix in shared memory, padded against bank conflicts.
template <int N>
struct alignas(32) Staging {
  half x[N][N + 8];

  template <class Element>
  __device__ void fill(Element element) {
    __syncwarp();  // The last factor has been read.
#pragma unroll
    for (int n = 0; n < N * N / 64; ++n) {
      const int lane = threadIdx.x % 32;
      const int i = n / (N / 8) * 8 + lane / 4, j = n % (N / 8) * 8 + lane % 4 * 2;
      reinterpret_cast<half2&>(x[i][j]) = __floats2half2_rn(element(i, j), element(i, j + 1));
    }
    __syncwarp();
  }

  __device__ void load(Right (&factor)[N / 16][N / 16]) const {
#pragma unroll
    for (int t = 0; t < N * N / 256; ++t) {
      const int row = t / (N / 16), column = t % (N / 16);
      load_matrix_sync(factor[row][column], &x[16 * row][16 * column], N + 8);
    }
  }
};
