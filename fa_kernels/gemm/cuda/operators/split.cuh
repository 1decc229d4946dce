// An FP32 value as the sum of two numbers that a Tensor Core takes: x ≈ high + low / kLowScale.
#pragma once

#include "fa_kernels/gemm/cuda/operators/mma.cuh"

namespace fa::gemm {

struct HalfSplit {
  using Pair = uint32_t;                    // Two neighbours along K.
  static constexpr float kLowScale = 2048;  // Without it, `low` would underflow long before `high`.

  static FA_INLINE void split(float2 x, Pair& high, Pair& low) {
    const half2 rounded = __float22half2_rn(x);
    const float2 kept = __half22float2(rounded);
    const half2 rest = __floats2half2_rn((x.x - kept.x) * kLowScale, (x.y - kept.y) * kLowScale);
    high = reinterpret_cast<const Pair&>(rounded);
    low = reinterpret_cast<const Pair&>(rest);
  }

  static FA_INLINE void mma(float (&d)[4], const Pair (&a)[4], const Pair (&b)[2]) {
    mma_m16n8k16<half>(d, a, b[0], b[1]);
  }
};

struct Tf32Split {
  using Pair = uint2;
  static constexpr float kLowScale = 1;

  // As cvt.rna.tf32, without its tests for infinities and NaNs, which ranges.cu deals with.
  static FA_INLINE uint32_t round(float x) { return (__float_as_uint(x) + 0x1000) & ~0x1fff; }

  static FA_INLINE void split(float2 x, Pair& high, Pair& low) {
    high = {round(x.x), round(x.y)};
    low = {round(x.x - __uint_as_float(high.x)), round(x.y - __uint_as_float(high.y))};
  }

  // The instruction gives lane t the depths t and t + 4, and gets 2t and 2t + 1 instead. A sum
  // does not care, as long as A and B agree.
  static FA_INLINE void mma(float (&d)[4], const Pair (&a)[4], const Pair (&b)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Pair upper = a[2 * h], lower = a[2 * h + 1];
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, "
          "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b[h].x), "r"(b[h].y));
    }
  }
};

// 2 to the power of an exponent from -126 to 127.
FA_INLINE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// The magnitudes in one row of A or one column of B, as the bits of floats, which sort like
// integers. Both fields start at zero and only grow, so one atomicMax updates each.
struct Range {
  uint32_t largest;
  uint32_t smallest_negated;  // Of the values that are not zero.

  FA_INLINE bool finite() const { return largest < 0x7f800000; }

  // Multiplied by 2 to this power, the largest lies just under 2^15, at the top of half's range.
  FA_INLINE int exponent() const { return min(127 + 14 - int(largest >> 23), 127); }

  // Whether any value, once scaled, lies under `floor` or is not finite.
  FA_INLINE bool exceeds(float floor) const {
    const float smallest = __uint_as_float(0u - smallest_negated);
    return !finite() || (largest && smallest * power_of_two(exponent()) < floor);
  }
};

}  // namespace fa::gemm
