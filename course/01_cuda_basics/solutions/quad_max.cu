__global__ void quad_max(const float* x, float* out) {
  float v = x[threadIdx.x];
  v = fmaxf(v, __shfl_xor_sync(0xffffffff, v, 2));
  v = fmaxf(v, __shfl_xor_sync(0xffffffff, v, 1));
  out[threadIdx.x] = v;
}
