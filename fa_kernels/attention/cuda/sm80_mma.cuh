// Matrix products on Tensor Cores with mma.sync, from operands in shared memory or registers.
//
// The unit is a patch of 16x16: what one ldmatrix.x4 loads, and four registers a lane. A patch of
// A is one atom's operand; a patch of B, or of the accumulator, serves two atoms side by side.
#pragma once

#include "sm80_copy.cuh"

namespace fa {

// Turing multiplies 16x8x8. Two of those take the same registers as Ampere's 16x8x16.
struct Turing16x8x16 : SM80_16x8x16_F32F16F16F32_TN {
  static FA_DEVICE void fma(float& d0, float& d1, float& d2, float& d3, uint32_t a0, uint32_t a1,
                            uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1, float c0, float c1,
                            float c2, float c3) {
    SM75_16x8x8_F32F16F16F32_TN::fma(d0, d1, d2, d3, a0, a1, b0, c0, c1, c2, c3);
    SM75_16x8x8_F32F16F16F32_TN::fma(d0, d1, d2, d3, a2, a3, b1, d0, d1, d2, d3);
  }
};

}  // namespace fa

template <>
struct cute::MMA_Traits<fa::Turing16x8x16> : MMA_Traits<SM80_16x8x16_F32F16F16F32_TN> {};

namespace fa {

// region: tiled_mma
using HalfMma = conditional_t<(__CUDA_ARCH__ >= 800), SM80_16x8x16_F32F16F16F32_TN, Turing16x8x16>;

template <class Element>
using MmaAtom =
    MMA_Atom<conditional_t<is_same_v<Element, __half>, HalfMma, SM80_16x8x16_F32BF16BF16F32_TN>>;

// Down x Across warps, each with one patch of the product. The pattern repeats over a larger tile.
template <class T, int Down, int Across = 1>
struct WarpGrid {
  using Element = T;
  static constexpr int kRowStep = 16 * Down, kColStep = 16 * Across;
  using Tiled =
      TiledMMA<MmaAtom<Element>, Layout<Shape<Int<Down>, Int<Across>, _1>>,
               Tile<Int<kRowStep>, Layout<Shape<_8, Int<Across>, _2>, Stride<_1, _16, _8>>, _16>>;

  // The corner of this warp's first patch.
  static FA_DEVICE unsigned row() { return threadIdx.x / 32 % Down * 16; }
  static FA_DEVICE unsigned column() { return threadIdx.x / 32 / Down % Across * 16; }
};
// endregion

// region: accumulator
// This thread's part of a Rows x Cols product in fp32, zero at first.
template <class Warps, int Rows, int Cols>
struct Accumulator {
  static_assert(Rows % Warps::kRowStep == 0 && Cols % Warps::kColStep == 0,
                "the warps' patches must cover the tile evenly");
  using Grid = Warps;
  using Element = typename Warps::Element;
  static constexpr int kDown = Rows / Warps::kRowStep, kAcross = Cols / Warps::kColStep;  // patches
  static constexpr int kRows = 2 * kDown, kCols = 4 * kAcross;                            // values

  float values[2 * kAcross][kDown][4] = {};  // CuTe's fragment (4, atoms down, atoms across)

  FA_DEVICE auto atom(int down, int across) {
    return make_tensor(&values[across][down][0], Layout<_4>{});
  }
  FA_DEVICE auto rows() { return RowView<kRows, kCols, 4, 4 * kDown>{values[0][0]}; }
  FA_DEVICE auto columns() { return Transposed<decltype(rows())>{rows()}; }

  static FA_DEVICE auto coordinates() {
    unsigned lane = threadIdx.x % 32;
    return Coordinates<kRows, kCols, Warps::kRowStep, Warps::kColStep>{
        int(Warps::row() + lane / 4), int(Warps::column() + lane % 4 * 2)};
  }
  // endregion

  FA_DEVICE void scale(float factor) {
    CUTE_UNROLL
    for (int i = 0; i < kRows * kCols; ++i) rows()(i / kCols, i % kCols) *= factor;
  }

  // Rounds the values to 16 bits and writes them to a tile in shared memory.
  FA_DEVICE void write(SharedTile<Element, Rows, Cols>& sTile) {
    auto where = coordinates();
    CUTE_UNROLL
    for (int i = 0; i < kRows * kCols; i += 2) {
      int r = i / kCols, c = i % kCols;
      Element* to = sTile.at(where.row(0), where.column(0), where.row(r) - where.row(0),
                             where.column(c) - where.column(0));
      *reinterpret_cast<uint32_t*>(to) = pack<Element>(rows()(r, c), rows()(r, c + 1));
    }
  }
};

struct Patch {
  uint32_t registers[4];
};

// region: operands
// An operand is (M, K) or (N, K), and patch(i, k) gives this warp's i-th patch at the k-th step.
// This one is in shared memory. With Transpose the tile is stored as (K, M) or (K, N).
template <class Tile, int Step, bool IsB, bool Transpose>
struct SharedOperand {
  static constexpr int kSteps = (Transpose ? Tile::kRows : Tile::kCols) / 16;
  Tile& tile;
  unsigned first;  // the warp's first row of M or N

  FA_DEVICE Patch patch(int i, int k) const {
    // ldmatrix loads four 8x8 quarters. Lanes 8q to 8q + 7 point at the rows of quarter q, which
    // arrives in register q. A wants its quarters in column-major order, B in row-major order.
    unsigned lane = threadIdx.x % 32, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
    unsigned mn = first + (IsB ? high : low), kk = IsB ? low : high;
    auto* row = Transpose ? tile.at(kk + lane % 8, mn, 16 * k, Step * i)
                          : tile.at(mn + lane % 8, kk, Step * i, 16 * k);
    using Ldmatrix = conditional_t<Transpose, SM75_U16x8_LDSM_T, SM75_U32x4_LDSM_N>;
    Patch loaded;
    auto& [r0, r1, r2, r3] = loaded.registers;
    Ldmatrix::copy(*reinterpret_cast<uint128_t*>(row), r0, r1, r2, r3);
    return loaded;
  }
};
// endregion

template <class Tile>
struct TransposedTile {
  Tile& tile;
};

template <class Tile>
FA_DEVICE auto transposed(Tile& tile) {
  return TransposedTile<Tile>{tile};
}

// An A operand in registers.
template <int Patches, int Steps>
struct RegisterOperand {
  Patch patches[Patches][Steps];

  FA_DEVICE Patch patch(int i, int k) const { return patches[i][k]; }
};

// operand<Step, IsB>(x, first) is x as an operand, whichever of the three kinds it is.
template <int Step, bool IsB, class T, int Rows, int Cols>
FA_DEVICE auto operand(SharedTile<T, Rows, Cols>& tile, unsigned first) {
  return SharedOperand<SharedTile<T, Rows, Cols>, Step, IsB, false>{tile, first};
}
template <int Step, bool IsB, class Tile>
FA_DEVICE auto operand(TransposedTile<Tile> view, unsigned first) {
  return SharedOperand<Tile, Step, IsB, true>{view.tile, first};
}
template <int Step, bool IsB, int Patches, int Steps>
FA_DEVICE auto const& operand(RegisterOperand<Patches, Steps> const& registers, unsigned) {
  return registers;
}

// Loads this warp's rows of an A operand once, for many multiplies.
template <class Warps, class Tile>
FA_DEVICE auto to_registers(Tile& tile) {
  constexpr int kPatches = Tile::kRows / Warps::kRowStep, kSteps = Tile::kCols / 16;
  auto shared = operand<Warps::kRowStep, false>(tile, Warps::row());
  RegisterOperand<kPatches, kSteps> result;
  CUTE_UNROLL
  for (int i = 0; i < kPatches * kSteps; ++i) {
    result.patches[i / kSteps][i % kSteps] = shared.patch(i / kSteps, i % kSteps);
  }
  return result;
}

// region: as_operand
// One product, rounded to 16 bits, as the A operand of the next. Each warp must own whole rows.
template <class Product>
FA_DEVICE auto as_operand(Product& product) {
  RegisterOperand<Product::kDown, Product::kAcross> result;
  CUTE_UNROLL
  for (int i = 0; i < Product::kDown * Product::kAcross; ++i) {
    int down = i / Product::kAcross, k = i % Product::kAcross;
    round_patch<typename Product::Element>(product.rows(), down, k,
                                           result.patches[down][k].registers);
  }
  return result;
}
// endregion

// region: multiply
// C (M, N) += A (M, K) times the transpose of B (N, K).
template <class A, class B, class C>
FA_DEVICE void multiply(A&& a_source, B&& b_source, C& c) {
  using Warps = typename C::Grid;
  typename Warps::Tiled mma;
  auto const& a = operand<Warps::kRowStep, false>(a_source, Warps::row());
  auto const& b = operand<Warps::kColStep, true>(b_source, Warps::column());
  CUTE_UNROLL
  for (int k = 0; k < b.kSteps; ++k) {
    Patch rA[C::kDown];
    CUTE_UNROLL
    for (int m = 0; m < C::kDown; ++m) rA[m] = a.patch(m, k);
    CUTE_UNROLL
    for (int n = 0; n < C::kAcross; ++n) {
      Patch rB = b.patch(n, k);  // loaded once, used for every patch of A
      CUTE_UNROLL
      for (int i = 0; i < 2 * C::kDown; ++i) {
        int m = i / 2, half = i % 2;
        gemm(mma, make_tensor(&rA[m].registers[0], Layout<_4>{}),
             make_tensor(&rB.registers[2 * half], Layout<_2>{}), c.atom(m, 2 * n + half));
      }
    }
  }
}
// endregion

}  // namespace fa
