// Kernels as a learner would write them.
#include <cuda_fp16.h>

__device__ int global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void saxpy(const float* x, float* y, float a, int n) {
  for (int i = global_index(); i < n; i += gridDim.x * blockDim.x) y[i] = a * x[i] + y[i];
}

__global__ void copy_vectors(const float4* x, float4* y) { y[global_index()] = x[global_index()]; }

__global__ void gather_halves(const __half* x, const int* index, __half* y) {
  y[global_index()] = x[index[global_index()]];
}

struct Particle {
  float x, y, z;
};
__global__ void norms(const Particle* p, float* y) {
  Particle own = p[global_index()];
  y[global_index()] = norm3df(own.x, own.y, own.z);
}

__global__ void transpose_naive(const float* x, float* y, int n) {
  int i = blockIdx.y * 32 + threadIdx.y, j = blockIdx.x * 32 + threadIdx.x;
  if (i < n && j < n) y[j * n + i] = x[i * n + j];
}

__global__ void transpose_tiled(const float* x, float* y, int n, int pitch, int swizzle) {
  __shared__ float tile[32 * 33];
  int tx = threadIdx.x, ty = threadIdx.y, bx = 32 * blockIdx.x, by = 32 * blockIdx.y;
  tile[ty * pitch + (tx ^ (ty & swizzle))] = x[(by + ty) * n + bx + tx];
  __syncthreads();
  y[(bx + ty) * n + by + tx] = tile[tx * pitch + (ty ^ (tx & swizzle))];
}

__global__ void sum_interleaved(const float* x, float* y) {
  extern __shared__ float s[];
  s[threadIdx.x] = x[global_index()];
  for (int step = 1; step < blockDim.x; step *= 2) {
    __syncthreads();
    int i = 2 * step * threadIdx.x;
    if (i < blockDim.x) s[i] += s[i + step];
  }
  if (threadIdx.x == 0) y[blockIdx.x] = s[0];
}

__global__ void sum_sequential(const float* x, float* y) {
  extern __shared__ float s[];
  s[threadIdx.x] = x[global_index()];
  for (int step = blockDim.x / 2; step; step /= 2) {
    __syncthreads();
    if (threadIdx.x < step) s[threadIdx.x] += s[threadIdx.x + step];
  }
  if (threadIdx.x == 0) y[blockIdx.x] = s[0];
}

__global__ void prefix_sum(int* x) {
  __shared__ int s[2][128];
  int t = threadIdx.x, in = 0;
  s[0][t] = x[t];
  for (int step = 1; step < 128; step *= 2, in ^= 1) {
    __syncthreads();
    s[in ^ 1][t] = s[in][t] + (t >= step ? s[in][t - step] : 0);
  }
  x[t] = s[in][t];
}

__global__ void bitonic_sort(int* x) {
  __shared__ int s[128];
  int t = threadIdx.x;
  s[t] = x[t];
  for (int size = 2; size <= 128; size *= 2) {
    for (int step = size / 2; step; step /= 2) {
      __syncthreads();
      int other = t ^ step;
      if (other > t && (s[t] > s[other]) == !(t & size)) {
        int held = s[t];
        s[t] = s[other], s[other] = held;
      }
    }
  }
  __syncthreads();
  x[t] = s[t];
}

__global__ void histogram(const unsigned char* x, int* bins) {
  __shared__ int own[64];
  if (threadIdx.x < 64) own[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&own[x[global_index()] % 64], 1);
  __syncthreads();
  if (threadIdx.x < 64) atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
}

__global__ void softmax(const float* x, float* y, int n) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  float top = -INFINITY, sum = 0;
  for (int j = threadIdx.x; j < n; j += 32) top = fmaxf(top, x[j]);
  for (int d = 16; d; d /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, d));
  for (int j = threadIdx.x; j < n; j += 32) sum += expf(x[j] - top);
  for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
  for (int j = threadIdx.x; j < n; j += 32) y[j] = expf(x[j] - top) / sum;
}

__global__ void stencil(const double* x, double* y, int n) {
  __shared__ double s[66];
  int i = global_index(), t = threadIdx.x + 1;
  s[t] = x[i];
  if (t == 1) s[0] = i ? x[i - 1] : 0;
  if (t == 64) s[65] = i + 1 < n ? x[i + 1] : 0;
  __syncthreads();
  y[i] = fma(-2.0, s[t], s[t - 1]) + s[t + 1];
}

__global__ void matmul_naive(const float* a, const float* b, float* c, int n) {
  int i = blockIdx.y * 16 + threadIdx.y, j = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[i * n + k] * b[k * n + j];
  c[i * n + j] = sum;
}

__global__ void matmul_tiled(const float* a, const float* b, float* c, int n) {
  __shared__ float sa[16][16], sb[16][16];
  int tx = threadIdx.x, ty = threadIdx.y, i = blockIdx.y * 16 + ty, j = blockIdx.x * 16 + tx;
  float sum = 0;
  for (int start = 0; start < n; start += 16) {
    sa[ty][tx] = a[i * n + start + tx], sb[ty][tx] = b[(start + ty) * n + j];
    __syncthreads();
    for (int k = 0; k < 16; ++k) sum += sa[ty][k] * sb[k][tx];
    __syncthreads();
  }
  c[i * n + j] = sum;
}

__global__ void mandelbrot(int* turns) {
  float cx = fmaf(threadIdx.x, 0.04f, -2), cy = blockIdx.x * 0.125f, x = 0, y = 0;
  int n = 0;
  for (; n < 40 && fmaf(x, x, y * y) < 4; ++n) {
    float next = fmaf(x, x, fmaf(-y, y, cx));
    y = fmaf(x + x, y, cy), x = next;
  }
  turns[global_index()] = n;
}

// One store and one load of shared memory, at the elements that `index` gives; -1 sits out.
template <class T>
__global__ void banks(const int* index, T* x) {
  __shared__ T tile[1056];
  int i = index[threadIdx.x];
  if (i >= 0) tile[i] = x[i];
  __syncthreads();
  if (i >= 0) x[1056 + threadIdx.x] = tile[index[32 + threadIdx.x]];
}
template __global__ void banks<char>(const int*, char*);
template __global__ void banks<short>(const int*, short*);
template __global__ void banks<int>(const int*, int*);
template __global__ void banks<long long>(const int*, long long*);
template __global__ void banks<int4>(const int*, int4*);

// For occupancy: about kLive registers.
template <int kLive>
__global__ void hungry(volatile float* x) {
  float held[kLive];
#pragma unroll
  for (int i = 0; i < kLive; ++i) held[i] = x[i];
#pragma unroll
  for (int i = 0; i < kLive; ++i) x[i] = held[kLive - 1 - i];
}
template __global__ void hungry<36>(volatile float*);
template __global__ void hungry<66>(volatile float*);
template __global__ void hungry<98>(volatile float*);
template __global__ void hungry<162>(volatile float*);
template __global__ void hungry<240>(volatile float*);
