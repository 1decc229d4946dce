constexpr int kThreads = 128;

__global__ void smooth(const float* x, float* out, int n) {
  __shared__ float tile[kThreads + 2];  // tile[t + 1] is thread t's own element.
  int t = threadIdx.x;
  int i = blockIdx.x * kThreads + t;

  tile[t + 1] = i < n ? x[i] : 0.0f;
  if (t == 0) tile[0] = i > 0 ? x[i - 1] : 0.0f;
  if (t == kThreads - 1) tile[kThreads + 1] = i + 1 < n ? x[i + 1] : 0.0f;
  __syncthreads();

  if (i < n) out[i] = (tile[t] + tile[t + 1] + tile[t + 2]) / 3.0f;
}
