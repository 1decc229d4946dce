__global__ void relu(const float* x, float* out, int n) {
  int threads = gridDim.x * blockDim.x;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += threads) {
    out[i] = fmaxf(x[i], 0.0f);
  }
}
