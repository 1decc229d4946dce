// The operator for Tensor Cores through ldmatrix and mma.sync: 16 × 8 × 16 at a time.
#pragma once

#include "fa_kernels/gemm/cuda/operators/operator.cuh"

namespace fa::gemm {

// d += a · b, for T = half or bfloat16. Turing has only the instruction of half the depth.
template <class T>
FA_INLINE void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FA_MMA(TYPE)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, half>) {
    FA_MMA("f16");
  } else {
    FA_MMA("bf16");
  }
#else
  static_assert(std::is_same_v<T, half>, "Tensor Cores take bfloat16 from sm80 on");
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * h]), "r"(a[2 * h + 1]), "r"(h ? b1 : b0));
  }
#endif
#undef FA_MMA
}

template <class P, class Numbers>
struct Mma : Operator<P, Numbers> {
  // The 16 × 16 block at (i, j), as four 8 × 8 quarters: down first, then across. That is one
  // fragment of A, or two of B. ldmatrix transposes them if the lines do not run along K.
  template <bool IsA, class S>
  static FA_INLINE void load(uint32_t (&x)[4], S tile, int part, int i, int j) {
    const int quarter = lane_index() / 8, line = lane_index() % 8;
    i += quarter % 2 * 8 + (S::kRowMajor ? line : 0);
    j += quarter / 2 * 8 + (S::kRowMajor ? 0 : line);
#define FA_LDMATRIX(TRANS)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                            \
               : "r"(shared_address(&tile.at(part, i, j))))
    if constexpr (S::kRowMajor == IsA) {
      FA_LDMATRIX("");
    } else {
      FA_LDMATRIX(".trans");
    }
#undef FA_LDMATRIX
  }

  template <class Accumulator, class A, class B>
  FA_INLINE void multiply(Accumulator& sums, int warp, A a, B b, int) const {
    using T = typename A::Element;
    constexpr int kParts = Numbers::kParts;
#pragma unroll
    for (int k = 0; k < P::kK; k += 16) {
      uint32_t rows[P::kRows][kParts][4];
#pragma unroll
      for (int n = 0; n < P::kRows * kParts; ++n) {
        load<true>(rows[n / kParts][n % kParts], a, n % kParts, P::row(warp, n / kParts), k);
      }
#pragma unroll
      for (int c = 0; c < P::kColumns; c += 2) {
        uint32_t columns[kParts][4];
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          load<false>(columns[part], b, part, k, P::column(warp, c));
        }
        Numbers::multiply([&](int part, int part_a, int part_b, int sign) {
          const uint32_t flip = sign < 0 ? 0x80008000 : 0;  // The sign bits of two elements.
          const auto& y = columns[part_b];
#pragma unroll
          for (int r = 0; r < P::kRows; ++r) {
            mma_m16n8k16<T>(sums.x[part][r][c], rows[r][part_a], y[0] ^ flip, y[1] ^ flip);
            mma_m16n8k16<T>(sums.x[part][r][c + 1], rows[r][part_a], y[2] ^ flip, y[3] ^ flip);
          }
        });
      }
    }
  }
};

}  // namespace fa::gemm
