// Small types that every part of the GEMM uses.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "fa_kernels/cuda/hopper.cuh"

#define FA_INLINE __device__ __forceinline__

namespace fa::gemm {

using bfloat16 = __nv_bfloat16;

// The type in which arithmetic on a T is done.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

// N elements that move with one instruction.
template <class T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T)) Vector {
  static constexpr int kSize = N;
  T x[N];
};

// The plain integer type as wide as a vector. A half is a class, and is copied one by one.
template <class V>
using Bits =
    std::conditional_t<sizeof(V) == 16, uint4, std::conditional_t<sizeof(V) == 8, uint2, uint32_t>>;

template <class T, int N>
FA_INLINE void copy(Vector<T, N>& to, const T* from) {
  using B = Bits<Vector<T, N>>;
  reinterpret_cast<B&>(to) = *reinterpret_cast<const B*>(from);
}

template <class T, int N>
FA_INLINE void copy(T* to, const Vector<T, N>& from) {
  using B = Bits<Vector<T, N>>;
  *reinterpret_cast<B*>(to) = reinterpret_cast<const B&>(from);
}

// Two neighbouring results, rounded to T by one instruction where there is one.
template <class T, class Scalar>
FA_INLINE Vector<T, 2> round_pair(Scalar x, Scalar y) {
  Vector<T, 2> pair;
  if constexpr (std::is_same_v<T, half>) {
    reinterpret_cast<half2&>(pair) = __floats2half2_rn(x, y);
  } else if constexpr (std::is_same_v<T, bfloat16>) {
    reinterpret_cast<__nv_bfloat162&>(pair) = __floats2bfloat162_rn(x, y);
  } else {
    pair = {T(x), T(y)};
  }
  return pair;
}

// A 16-bit tensor as a user's expression sees it. `x + bias[j]` is ambiguous for a raw half.
template <class T>
struct Widened {
  const T* data;
  FA_INLINE float operator[](long long index) const { return float(data[index]); }
};

// The indices from `begin` up to, but not including, `end`.
struct Span {
  int begin, end;
};

FA_INLINE Span intersect(Span x, Span y) { return {max(x.begin, y.begin), min(x.end, y.end)}; }

__host__ __device__ constexpr int ceil_div(int x, int y) { return (x + y - 1) / y; }
__host__ __device__ constexpr int smaller(int x, int y) { return x < y ? x : y; }

FA_INLINE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the result is the same in all lanes.
FA_INLINE int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

using hopper::shared_address;

// The transform, or the epilogue, that changes nothing.
struct Identity {
  template <class Scalar, class... Position>
  FA_INLINE Scalar operator()(Scalar x, Position...) const {
    return x;
  }
};

template <class F>
constexpr bool kIsIdentity = std::is_same_v<F, Identity>;

}  // namespace fa::gemm
