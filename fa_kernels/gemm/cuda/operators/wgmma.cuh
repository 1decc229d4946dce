// The operator for Hopper's Tensor Cores: four warps multiply 64 × N × 16 at a time, asynchronously
// and straight from shared memory.
#pragma once

#include "fa_kernels/gemm/cuda/operators/operator.cuh"

namespace fa::gemm {

// Where a WGMMA finds the block at (i, j) of a `Swizzled` tile with panels of 128 bytes.
template <class S>
struct Descriptor {
  static_assert(S::kPitch == 128);
  uint32_t start;  // In units of 16 bytes, like the two strides.

  FA_INLINE Descriptor(S tile, int i, int j)
      : start((shared_address(&tile.at(0, i, j)) & 0x3ffff) >> 4) {}

  // The block (di, dj) further on. With constant arguments, this is one addition.
  FA_INLINE uint64_t at(int part, int di, int dj) const {
    const int line = S::kRowMajor ? di : dj, x = S::kRowMajor ? dj : di;
    const int bytes = part * S::kBytes + x / 64 * S::kPanelBytes + line * 128 + x % 64 * 2;
    constexpr uint32_t kNextPanel = S::kPanelBytes >> 4, kNextEightLines = 1024 >> 4;
    constexpr uint64_t kSwizzle128 = 1ull << 62;
    return kSwizzle128 | uint64_t(kNextEightLines) << 32 |
           (start + (bytes >> 4 | kNextPanel << 16));
  }
};

// An instruction names each of its N / 2 accumulator registers. Its other operands follow them.
// clang-format off
#define FA_TEN(T) "%" #T "0,%" #T "1,%" #T "2,%" #T "3,%" #T "4,%" #T "5,%" #T "6,%" #T "7,%" #T "8,%" #T "9,"
#define FA_NAMES_64 FA_TEN() FA_TEN(1) FA_TEN(2) "%30,%31"
#define FA_NAMES_128 FA_TEN() FA_TEN(1) FA_TEN(2) FA_TEN(3) FA_TEN(4) FA_TEN(5) "%60,%61,%62,%63"
#define FA_NAMES_256 FA_TEN() FA_TEN(1) FA_TEN(2) FA_TEN(3) FA_TEN(4) FA_TEN(5) FA_TEN(6) FA_TEN(7) \
  FA_TEN(8) FA_TEN(9) FA_TEN(10) FA_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define FA_SUMS_8(C) "+f"(d[C][0]), "+f"(d[C][1]), "+f"(d[C][2]), "+f"(d[C][3])
#define FA_SUMS_32(C) FA_SUMS_8(C), FA_SUMS_8(C + 1), FA_SUMS_8(C + 2), FA_SUMS_8(C + 3)
#define FA_SUMS_64(C) FA_SUMS_32(C), FA_SUMS_32(C + 4)
#define FA_SUMS_128(C) FA_SUMS_64(C), FA_SUMS_64(C + 8)
#define FA_SUMS_256(C) FA_SUMS_128(C), FA_SUMS_128(C + 16)
#define FA_WGMMA(N, TYPE, OPERANDS, ...)                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE     \
               " {" FA_NAMES_##N "}, " OPERANDS ";" : FA_SUMS_##N(0) : __VA_ARGS__)
// clang-format on

// d += Sign · a · b. An operand whose lines do not run along K is marked as transposed.
template <class T, int Sign, bool TransposeA, bool TransposeB, int Pieces>
FA_INLINE void wgmma(float (&d)[Pieces][4], uint64_t a, uint64_t b) {
#define FA_CASE(N, OPERANDS)                                                                      \
  if constexpr (8 * Pieces == N && std::is_same_v<T, half>) {                                     \
    FA_WGMMA(N, "f16", OPERANDS, "l"(a), "l"(b), "n"(Sign), "n"(+TransposeA), "n"(+TransposeB));  \
  } else if constexpr (8 * Pieces == N) {                                                         \
    FA_WGMMA(N, "bf16", OPERANDS, "l"(a), "l"(b), "n"(Sign), "n"(+TransposeA), "n"(+TransposeB)); \
  }
  static_assert(Pieces == 8 || Pieces == 16 || Pieces == 32);
  FA_CASE(64, "%32, %33, 1, %34, 1, %35, %36")
  FA_CASE(128, "%64, %65, 1, %66, 1, %67, %68")
  FA_CASE(256, "%128, %129, 1, %130, 1, %131, %132")
#undef FA_CASE
}

// d = a · b + (Add ? d : 0) in half precision, with a fragment of A from registers.
template <bool Add, bool TransposeB, int Pieces>
FA_INLINE void wgmma(float (&d)[Pieces][4], const uint32_t (&a)[4], uint64_t b) {
#define FA_CASE(N, OPERANDS)                                                                    \
  if constexpr (8 * Pieces == N) {                                                              \
    FA_WGMMA(N, "f16", OPERANDS, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+Add), \
             "n"(+TransposeB));                                                                 \
  }
  static_assert(Pieces == 8 || Pieces == 16);
  FA_CASE(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38")
  FA_CASE(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70")
#undef FA_CASE
}

// The compiler does not know that a WGMMA writes its registers late. This stops it from moving
// their uses across a fence or a wait.
template <int Pieces>
FA_INLINE void pin(float (&d)[Pieces][4]) {
#pragma unroll
  for (int n = 0; n < 4 * Pieces; ++n) asm volatile("" : "+f"(d[n / 4][n % 4]));
}

template <class P, class Numbers>
struct Wgmma : Operator<P, Numbers> {
  using Accumulator = Sums<P, float, Numbers::kParts>;
  static constexpr bool kAsynchronous = true;

  static FA_INLINE void pin_all(Accumulator& sums) {
    Accumulator::template for_each<4 * P::kColumns>(
        [&](int part, int r, int, int) { pin(sums.x[part][r]); });
  }

  FA_INLINE void start(Accumulator& sums, int, Tile) const {
    sums.fill(0);
    pin_all(sums);
  }

  template <class A, class B>
  FA_INLINE void multiply(Accumulator& sums, int warp, A a, B b, int) const {
    using T = typename A::Element;
    const Descriptor<A> rows(a, P::row(warp - warp % 4, 0), 0);
    const Descriptor<B> columns(b, 0, P::column(warp, 0));
    hopper::wgmma_fence();
#pragma unroll
    for (int k = 0; k < P::kK; k += 16) {
      Numbers::multiply([&](int part, int part_a, int part_b, int sign) {
#pragma unroll
        for (int r = 0; r < P::kRows; ++r) {
          const uint64_t x = rows.at(part_a, P::row(0, r), k), y = columns.at(part_b, k, 0);
          if (sign < 0) {
            wgmma<T, -1, !A::kRowMajor, B::kRowMajor>(sums.x[part][r], x, y);
          } else {
            wgmma<T, +1, !A::kRowMajor, B::kRowMajor>(sums.x[part][r], x, y);
          }
        }
      });
    }
    hopper::wgmma_commit();
    hopper::wgmma_wait<1>();  // For the step before, so that the Tensor Cores never run dry.
  }

  FA_INLINE void finish(Accumulator& sums, int, Tile) const {
    hopper::wgmma_wait<0>();
    pin_all(sums);
  }
};

}  // namespace fa::gemm
