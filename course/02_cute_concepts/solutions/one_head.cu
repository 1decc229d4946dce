#include <cute/tensor.hpp>
using namespace cute;

__global__ void one_head(const float* q, float* out, int B, int S, int H, int D, int b, int h) {
  // The strides are (S * H * D, H * D, D, _1), as in PyTorch.
  Tensor mQ = make_tensor(make_gmem_ptr(q), make_shape(B, S, H, D), LayoutRight{});
  Tensor head = mQ(b, _, h, _);
  Tensor mOut = make_tensor(make_gmem_ptr(out), make_shape(S, D), LayoutRight{});
  for (int i = threadIdx.x; i < size(mOut); i += blockDim.x) mOut(i) = head(i);
}
