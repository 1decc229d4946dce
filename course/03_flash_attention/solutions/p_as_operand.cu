#include "warp_scores.cuh"

__global__ void second_product(const __half* q, const __half* k, const __half* v, float* out) {
  float s[16] = {}, o[16] = {};
  scores<32>(s, q, k);
  auto value = [&](int key, int d) { return float(v[key * 32 + d]); };

  for (int step = 0; step < 2; ++step) {  // Keys 16 step to 16 step + 15.
    uint32_t a[4];
    for (int i = 0; i < 4; ++i) {
      int first = 8 * step + 2 * i;
      a[i] = fa::pack<__half>(s[first], s[first + 1]);
    }
    for (int j = 0; j < 4; ++j) {  // Output columns 8 j to 8 j + 7.
      uint32_t b[2];
      for (int i = 0; i < 2; ++i) {
        int key = 16 * step + 8 * i + t(), d = 8 * j + g();
        b[i] = fa::pack<__half>(value(key, d), value(key + 1, d));
      }
      mma(&o[4 * j], a, b);
    }
  }
  store<32>(out, Rows<32>{o});
}
