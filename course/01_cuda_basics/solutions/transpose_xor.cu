__global__ void transpose_xor(const float* x, float* out, int n) {
  __shared__ float tile[32][32];  // Element (row, col) is kept at tile[row][col ^ row].
  int top = blockIdx.y * 32, left = blockIdx.x * 32, lane = threadIdx.x;
  for (int r = threadIdx.y; r < 32; r += 8) {
    tile[r][lane ^ r] = x[(top + r) * n + left + lane];
  }
  __syncthreads();
  for (int r = threadIdx.y; r < 32; r += 8) {
    out[(left + r) * n + top + lane] = tile[lane][r ^ lane];
  }
}
