__global__ void sum_my_keys(const float* k, const int* offsets, float* out, int heads,
                            int kv_heads) {
  int b = blockIdx.x, h = blockIdx.y, d = threadIdx.x;
  float sum = 0.0f;
  int kv_head = h / (heads / kv_heads);
  for (int token = offsets[b]; token < offsets[b + 1]; ++token) {
    sum += k[(token * kv_heads + kv_head) * 32 + d];
  }
  out[(b * heads + h) * 32 + d] = sum;
}
