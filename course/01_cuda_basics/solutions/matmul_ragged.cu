constexpr int T = 16;

__global__ void matmul_ragged(const float* a, const float* b, float* c, int m, int n, int k) {
  __shared__ float a_tile[T][T], b_tile[T][T];
  int x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * T + y, col = blockIdx.x * T + x;

  float sum = 0.0f;
  for (int start = 0; start < k; start += T) {
    a_tile[y][x] = row < m && start + x < k ? a[row * k + start + x] : 0.0f;
    b_tile[y][x] = start + y < k && col < n ? b[(start + y) * n + col] : 0.0f;
    __syncthreads();
    for (int i = 0; i < T; ++i) sum += a_tile[y][i] * b_tile[i][x];
    __syncthreads();
  }
  if (row < m && col < n) c[row * n + col] = sum;
}
