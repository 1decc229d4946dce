// CuTe's algebra on run-time values, so that one compile serves any number of test cases.
#include <cute/layout.hpp>
#include <cute/swizzle_layout.hpp>

using namespace cute;

template <class L>
__device__ void tabulate(L const& layout, int* out) {
  for (int i = threadIdx.x; i < size(layout); i += blockDim.x) out[i] = layout(i);
}

// p holds three extents and then three strides.
__device__ auto nested(const int* p) {
  return make_layout(make_shape(make_shape(p[0], p[1]), p[2]),
                     make_stride(make_stride(p[3], p[4]), p[5]));
}

__global__ void evaluate(const int* p, int* out, int* sizes) {
  tabulate(nested(p), out);
  if (threadIdx.x == 0) sizes[0] = size(nested(p)), sizes[1] = cosize(nested(p));
}

__global__ void swizzle(const int* p, int* out) {
  tabulate(make_composed_layout(Swizzle<2, 1, 3>{}, p[6], nested(p)), out);
}

__global__ void compose(const int* p, int* out, int extent, int stride) {
  tabulate(composition(nested(p), make_layout(extent, stride)), out);
}

__global__ void divide(const int* p, int* out, int rows, int columns) {
  auto matrix = make_layout(make_shape(p[0], p[1]), make_stride(p[3], p[4]));
  tabulate(zipped_divide(matrix, make_shape(rows, columns)), out);
}
