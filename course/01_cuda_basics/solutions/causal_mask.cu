__global__ void causal_mask(const float* scores, float* out, int rows, int cols) {
  int col = blockIdx.x * blockDim.x + threadIdx.x;
  int row = blockIdx.y * blockDim.y + threadIdx.y;
  if (row < rows && col < cols) {
    out[row * cols + col] = col <= row ? scores[row * cols + col] : -INFINITY;
  }
}
