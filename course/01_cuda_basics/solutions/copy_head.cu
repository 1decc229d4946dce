__global__ void copy_head(const float* x, float* out, int rows, int cols, int row_stride) {
  int col = blockIdx.x * blockDim.x + threadIdx.x;  // Lanes run along the contiguous dimension.
  int row = blockIdx.y * blockDim.y + threadIdx.y;
  if (row < rows && col < cols) out[row * cols + col] = x[row * row_stride + col];
}
