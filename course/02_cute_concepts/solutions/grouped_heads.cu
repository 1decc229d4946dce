#include <cute/tensor.hpp>
using namespace cute;

__global__ void grouped_heads(const float* k, float* out, int S, int Hk, int G, int D) {
  // Head h splits into (h % G, h / G). The place within the group must not move the pointer.
  auto heads = make_shape(G, Hk);
  auto head_strides = make_stride(_0{}, D);
  Tensor mK = make_tensor(make_gmem_ptr(k), make_shape(S, heads, D),
                          make_stride(Hk * D, head_strides, _1{}));
  Tensor mOut = make_tensor(make_gmem_ptr(out), make_shape(S, G * Hk, D), LayoutRight{});
  for (int h = 0; h < size<1>(mK); ++h) {
    for (int s = threadIdx.x; s < S; s += blockDim.x) copy(mK(s, h, _), mOut(s, h, _));
  }
}
