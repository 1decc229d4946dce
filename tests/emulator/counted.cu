// Kernels whose counters can be worked out by hand.
#include <cuda_pipeline.h>

__global__ void strided(const float* x, float* y, int stride, int offset) {
  float value = x[threadIdx.x * stride + offset];  // load
  y[threadIdx.x] = 2 * value + 1;                  // store
}

template <class T>
__global__ void gather(const int* index, T* y) {
  __shared__ T tile[1024];
  for (int i = threadIdx.x; i < 1024; i += 32) tile[i] = y[i % 32];
  __syncwarp();
  y[threadIdx.x] = tile[index[threadIdx.x]];  // gather
}
template __global__ void gather<char>(const int*, char*);
template __global__ void gather<short>(const int*, short*);
template __global__ void gather<float>(const int*, float*);
template __global__ void gather<double>(const int*, double*);
template __global__ void gather<float4>(const int*, float4*);

__global__ void matrix_rows(const float4* x, int* y, int stride) {
  __shared__ float4 tile[32 * 9];
  __pipeline_memcpy_async(&tile[threadIdx.x * stride], &x[threadIdx.x], 16);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  int4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(&tile[threadIdx.x * stride]));
  y[threadIdx.x] = r.x + r.y + r.z + r.w;
}

// nvcc moves the unlikely side behind the kernel's end.
__global__ void branch(int* y, int group) {
  if (__builtin_expect(threadIdx.x / group % 2, 0)) {
    for (int i = 0; i < y[128]; ++i) atomicAdd(y + 129, i);
  }
  y[threadIdx.x] = __activemask();  // together again
}
