__global__ void transpose_padded(const float* x, float* out, int rows, int cols) {
  __shared__ float tile[32][33];
  int top = blockIdx.y * 32, left = blockIdx.x * 32, lane = threadIdx.x;
  for (int r = threadIdx.y; r < 32; r += 8) {
    if (top + r < rows && left + lane < cols) tile[r][lane] = x[(top + r) * cols + left + lane];
  }
  __syncthreads();
  for (int r = threadIdx.y; r < 32; r += 8) {
    if (left + r < cols && top + lane < rows) out[(left + r) * rows + top + lane] = tile[lane][r];
  }
}
