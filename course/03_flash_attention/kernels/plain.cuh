// What the two plain CUDA versions of attention share, so that they differ only in fusion.
//
// Q and O are (heads, queries, kD), and K and V are (heads, keys, kD), all contiguous. A thread
// owns one query. Launch a grid of (⌈queries / kM⌉, heads) blocks of kM threads.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#ifndef ELEMENT
#define ELEMENT __half
#endif
#ifndef HEAD_DIM
#define HEAD_DIM \
  64  // Beyond this, a row of Q and a row of O no longer fit in a thread's registers.
#endif

// region: helpers
using Element = ELEMENT;      // __half or __nv_bfloat16; all arithmetic is in float
constexpr int kD = HEAD_DIM;  // the head dim
constexpr int kM = 128;       // queries of a block
constexpr int kN = 16;        // keys of a tile

// The whole block copies kN rows to shared memory, starting at `first`. Missing rows become zero.
__device__ void load_tile(float (*tile)[kD], const Element* matrix, int first, int rows) {
  for (int i = threadIdx.x; i < kN * kD; i += kM) {
    int row = i / kD, d = i % kD;
    tile[row][d] = first + row < rows ? float(matrix[(first + row) * kD + d]) : 0.0f;
  }
}

__device__ float dot(const float* a, const float* b) {
  float sum = 0.0f;
#pragma unroll
  for (int d = 0; d < kD; ++d) sum += a[d] * b[d];
  return sum;
}

// sum += weight * row
__device__ void add_scaled(float* sum, float weight, const float* row) {
#pragma unroll
  for (int d = 0; d < kD; ++d) sum[d] += weight * row[d];
}

// row *= factor
__device__ void scale_row(float* row, float factor) {
#pragma unroll
  for (int d = 0; d < kD; ++d) row[d] *= factor;
}
// endregion

// Neighbouring threads' rows lie far apart, so each thread moves 16 bytes at a time.
struct alignas(16) Chunk {
  Element values[8];
};

// One thread copies a row from global memory to its registers,
__device__ void load_row(float* row, const Element* from) {
#pragma unroll
  for (int d = 0; d < kD; d += 8) {
    uint4 bits = *reinterpret_cast<const uint4*>(from + d);
#pragma unroll
    for (int i = 0; i < 8; ++i) row[d + i] = float(reinterpret_cast<Chunk&>(bits).values[i]);
  }
}

// and back.
__device__ void store_row(Element* to, const float* row) {
#pragma unroll
  for (int d = 0; d < kD; d += 8) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 8; ++i) chunk.values[i] = Element(row[d + i]);
    *reinterpret_cast<uint4*>(to + d) = reinterpret_cast<uint4&>(chunk);
  }
}

// The matrix of this block's head, in a tensor of (heads, rows, columns).
template <class T>
__device__ T* my_head(T* tensor, int rows, int columns = kD) {
  return tensor + size_t(blockIdx.y) * rows * columns;
}
