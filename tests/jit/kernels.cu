// The kernels that the launch tests share, so that they compile once.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstdio>

using Real = float;

__global__ void scale(Real* x, float factor, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) x[i] *= factor;
}

extern "C" __global__ void copy(const float* __restrict__ from, float* to) {
  to[threadIdx.x] = from[threadIdx.x];
}

enum Colour { kRed, kGreen };

extern "C" __global__ void scalars(double* out, bool b, signed char c, uint16_t s, int i,
                                   unsigned u, int64_t l, float f, double d, __half h,
                                   __nv_bfloat16 bf, Colour colour) {
  double values[] = {double(b),        double(c),         double(s),     double(i),
                     double(u),        double(l),         double(f),     d,
                     double(float(h)), double(float(bf)), double(colour)};
  for (int k = 0; k < 11; ++k) out[k] = values[k];
}

struct View {
  const float* data;
  int stride;
};
struct Job {
  bool negate;
  View in;
  float* out;
  int n;
};

__global__ void gather(Job job) {
  float value = job.in.data ? job.in.data[threadIdx.x * job.in.stride] : 7.0f;
  if (threadIdx.x < job.n) job.out[threadIdx.x] = job.negate ? -value : value;
}

extern "C" __global__ void pointers(float4*, __half2*, void*, Job*, const size_t*, int (*)[2]) {}

namespace outer {
template <class T, int kValue>
__global__ void __launch_bounds__(64) fill(T* x) {
  x[threadIdx.x] = kValue;
}
template __global__ void fill<int, 3>(int*);
template __global__ void fill<double, 4>(double*);
}  // namespace outer

__global__ void position(int* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = 1000 * block + thread;
}

__global__ void staged(float* x, int last) {
  __shared__ float fixed[32];
  extern __shared__ float dynamic[];
  fixed[threadIdx.x] = x[threadIdx.x];
  dynamic[last - threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = fixed[31 - threadIdx.x] + dynamic[last - 31 + threadIdx.x];
}

__global__ void hello(int n) { printf("hello %d from %d\n", n, threadIdx.x); }
