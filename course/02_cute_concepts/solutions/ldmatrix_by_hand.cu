#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>
using namespace cute;

__global__ void ldmatrix_by_hand(const __half* A, const __half* B, float* C) {
  __shared__ alignas(16) __half sA[16][24], sB[16][24];  // Padded against bank conflicts.
  int lane = threadIdx.x;
  for (int i = lane; i < 256; i += 32) sA[i / 16][i % 16] = A[i], sB[i / 16][i % 16] = B[i];
  __syncwarp();

  int square = lane / 8, r = lane % 8;  // This lane names row r of that square.
  // A's squares go down and then across. B's go across, to finish one atom, and then down.
  int a_row = r + square % 2 * 8, a_k = square / 2 * 8;
  int b_row = r + square / 2 * 8, b_k = square % 2 * 8;

  uint32_t a[4], b[4];
  SM75_U32x4_LDSM_N::copy(*(uint128_t*)&sA[a_row][a_k], a[0], a[1], a[2], a[3]);
  SM75_U32x4_LDSM_N::copy(*(uint128_t*)&sB[b_row][b_k], b[0], b[1], b[2], b[3]);
  for (int n = 0; n < 2; ++n) {
    float* c = &C[lane / 4 * 16 + 8 * n + lane % 4 * 2];
    SM80_16x8x16_F32F16F16F32_TN::fma(c[0], c[1], c[128], c[129], a[0], a[1], a[2], a[3], b[2 * n],
                                      b[2 * n + 1], 0, 0, 0, 0);
  }
}
