__global__ void matmul_registers(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float a_tile[64][16], b_tile[16][64];
  int x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * 64 + y, col = blockIdx.x * 64 + x;

  float sum[4][4] = {};
  for (int start = 0; start < k; start += 16) {
    for (int r = 0; r < 4; ++r) {
      a_tile[y + 16 * r][x] = a[(row + 16 * r) * k + start + x];
      b_tile[y][x + 16 * r] = b[(start + y) * n + col + 16 * r];
    }
    __syncthreads();
    for (int i = 0; i < 16; ++i) {
      float from_a[4], from_b[4];
      for (int r = 0; r < 4; ++r) from_a[r] = a_tile[y + 16 * r][i];
      for (int s = 0; s < 4; ++s) from_b[s] = b_tile[i][x + 16 * s];
      for (int r = 0; r < 4; ++r) {
        for (int s = 0; s < 4; ++s) sum[r][s] += from_a[r] * from_b[s];
      }
    }
    __syncthreads();
  }
  for (int r = 0; r < 4; ++r) {
    for (int s = 0; s < 4; ++s) c[(row + 16 * r) * n + col + 16 * s] = sum[r][s];
  }
}
