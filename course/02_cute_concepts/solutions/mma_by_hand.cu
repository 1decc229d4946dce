#include <cuda_fp16.h>

__device__ unsigned pair(const __half* matrix, int row, int k) {
  return *reinterpret_cast<const unsigned*>(&matrix[row * 16 + k]);
}

__global__ void mma_by_hand(const __half* A, const __half* B, float* C) {
  int g = threadIdx.x / 4, t = 2 * (threadIdx.x % 4);
  unsigned a[4] = {pair(A, g, t), pair(A, g + 8, t), pair(A, g, t + 8), pair(A, g + 8, t + 8)};
  unsigned b[2] = {pair(B, g, t), pair(B, g, t + 8)};
  float c[4] = {0, 0, 0, 0};
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  C[g * 8 + t] = c[0];
  C[g * 8 + t + 1] = c[1];
  C[(g + 8) * 8 + t] = c[2];
  C[(g + 8) * 8 + t + 1] = c[3];
}
