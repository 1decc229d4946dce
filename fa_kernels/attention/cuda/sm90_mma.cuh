// What a warpgroup multiplies: tiles in shared memory, and 64-row matrices in its registers.
#pragma once

#include "fa_kernels/cuda/wgmma.cuh"
#include "fragments.cuh"

namespace fa {

using namespace hopper;

constexpr int kSlab = 64;  // columns: 128 bytes, the span of the swizzle

// Where a thread is in its warpgroup. Both come out of shuffles: the compiler then knows that a
// warp agrees on `warp`, and keeps `lane` in a register rather than reading it again, which is
// slow.
struct Thread {
  int warp = __shfl_sync(~0u, threadIdx.x / 32 % 4, 0);
  int lane = __shfl_sync(~0u, threadIdx.x % 32, threadIdx.x % 32);
};

// region: operand
// A tile as one side of a product. Its columns are summed over or, if it is transposed, its rows.
template <int kSlabBytes, bool Transposed>
struct SharedOperand {
  static constexpr bool kTransposed = Transposed;
  uint32_t start;  // in units of 16 bytes

  // The descriptor for terms k to k + 15 of the sum.
  FA_DEVICE uint64_t at(int k) const {
    int bytes = kTransposed ? k * 128 : k / kSlab * kSlabBytes + k % kSlab * 2;
    return descriptor<kSlabBytes>(start + bytes / 16);
  }
};
// endregion

// region: tile
// 16-bit values in the one layout that TMA writes and WGMMA reads without bank conflicts. It is
// made of whole slabs: where a tensor has fewer columns, TMA fills the rest with zeros.
template <int Rows, int Cols>
struct alignas(1024) Tile {
  static constexpr int kSlabs = (Cols + kSlab - 1) / kSlab;
  static constexpr int kSlabBytes = Rows * 128, kBytes = kSlabs * kSlabBytes;
  uint16_t slabs[kSlabs][Rows][kSlab];

  // The shared address of the eight values from (row, column) on: the row permutes its chunks.
  FA_DEVICE uint32_t chunk(unsigned row, unsigned column) const {
    return shared_address(slabs[column / kSlab][row]) + 16 * ((column % kSlab / 8) ^ (row % 8));
  }
  FA_DEVICE auto operand(int first_row = 0) const {
    return SharedOperand<kSlabBytes, false>{units(slabs[0][first_row])};
  }
  FA_DEVICE auto transposed(int first_slab = 0) const {
    return SharedOperand<kSlabBytes, true>{units(slabs[first_slab])};
  }
  static FA_DEVICE uint32_t units(const void* start) { return shared_address(start) / 16; }
};
// endregion

// region: accumulator
// A 64 × N matrix of floats. Warp w has rows 16 w to 16 w + 15, and lane l has two of them, l / 4
// and l / 4 + 8; of every eight columns it has 2 (l % 4) and the next.
template <int N>
struct Accumulator {
  static constexpr int kRows = 2, kCols = N / 4;
  float values[N / 2];

  FA_DEVICE float& operator()(int r, int c) { return values[c / 2 * 4 + r * 2 + c % 2]; }
  static FA_DEVICE Coordinates<kRows, kCols, 64> where(Thread thread) {
    return {16 * thread.warp + (thread.lane >> 2), 2 * (thread.lane & 3)};
  }

  FA_DEVICE void pin() { hopper::pin<N / 2>(values); }
  template <class Visit>
  static FA_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) visit(i / 2 % 2, i / 4 * 2 + i % 2);
  }
  FA_DEVICE void clear() {
    for_each([&](int r, int c) { (*this)(r, c) = 0; });
  }
};
// endregion

// A row's mask is a word, with a bit for each of a lane's columns. This one keeps a band: the
// columns from `first` to `last`.
template <int N>
FA_DEVICE unsigned columns_between(Thread thread, int first, int last) {
  static_assert(N <= 128, "a lane's columns must fit the bits of a word");
  auto before = [&](int column) {
    unsigned x = clamp(column - Accumulator<N>::where(thread).first_column, 0, N);
    return __funnelshift_lc(~0u, 0, x / 8 * 2 + min(x % 8, 2u));
  };
  return before(last + 1) & ~before(first);
}

// Calls hide(r, c) for each score that is not kept. It takes one instruction, and no comparison.
template <int N, class Hide>
FA_DEVICE void for_each_hidden(const unsigned (&kept)[2], Hide hide) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int c = 0; c < Accumulator<N>::kCols; ++c) {
      if (!(kept[r] & 1u << c)) hide(r, c);
    }
  }
}

// A 64 × K matrix of 16-bit values, spread over the lanes as an accumulator is: an A operand.
template <class Element, int K>
struct Fragment {
  // How large a softmax weight may grow. In bf16 the limit leaves fp32 room to sum weights times V.
  static constexpr float kLargestWeight = std::is_same_v<Element, __half> ? 0x1p15f : 0x1p32f;
  uint32_t pairs[K / 16][4];

  FA_DEVICE void pin() { hopper::pin<K / 4>(pairs[0]); }

  // The value that an accumulator calls (r, c), and a way to zero it.
  FA_DEVICE float operator()(int r, int c) const {
    uint32_t pair = pairs[c / 4][c / 2 % 2 * 2 + r];
    if (std::is_same_v<Element, __nv_bfloat16> && c % 2) return __uint_as_float(pair & 0xffff0000);
    uint16_t bits = pair >> 16 * (c % 2);
    return float(reinterpret_cast<Element&>(bits));
  }
  FA_DEVICE void clear(int r, int c) {
    pairs[c / 4][c / 2 % 2 * 2 + r] &= c % 2 ? 0x0000ffff : 0xffff0000;
  }

  FA_DEVICE void round(Accumulator<K> const& from, float factor = 1) {
#pragma unroll
    for (int i = 0; i < K / 2; i += 2) {
      pairs[i / 8][i / 2 % 4] = pack<Element>(from.values[i] * factor, from.values[i + 1] * factor);
    }
  }

  // Copies values that have no sign. Given a plain copy, ptxas would put both fragments in the same
  // registers, and make the one wait for the product that reads the other.
  FA_DEVICE void copy_unsigned(Fragment const& from) {
#pragma unroll
    for (int i = 0; i < K / 4; ++i) pairs[i / 4][i % 4] = from.pairs[i / 4][i % 4] & 0x7fff7fff;
  }

  // Each of these writes the warp's 16 × 16 block `k` at (row, column) of a tile.
  template <class Tile>
  FA_DEVICE void store(unsigned lane, int k, Tile& tile, int row, int column) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                     tile.chunk(row + lane % 16, column + lane / 16 * 8)),
                 "r"(pairs[k][0]), "r"(pairs[k][1]), "r"(pairs[k][2]), "r"(pairs[k][3])
                 : "memory");
  }
  template <class Tile>
  FA_DEVICE void store_transposed(unsigned lane, int k, Tile& tile, int row, int column) const {
    store_transposed(k, transposed_chunk(lane, tile, row, column));
  }

  // The same in two parts, for a caller that keeps the lane's address.
  template <class Tile>
  static FA_DEVICE uint32_t transposed_chunk(unsigned lane, Tile& tile, int row, int column) {
    return tile.chunk(row + lane / 16 * 8 + lane % 8, column + (lane & 8));
  }
  FA_DEVICE void store_transposed(int k, uint32_t chunk) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(chunk),
                 "r"(pairs[k][0]), "r"(pairs[k][1]), "r"(pairs[k][2]), "r"(pairs[k][3])
                 : "memory");
  }

  // Reads a block as `store` would write it.
  template <class Tile>
  FA_DEVICE void load(unsigned lane, int k, Tile& tile, int row, int column) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[k][0]), "=r"(pairs[k][1]), "=r"(pairs[k][2]), "=r"(pairs[k][3])
                 : "r"(tile.chunk(row + lane % 16, column + lane / 16 * 8))
                 : "memory");
  }

  // Reads back what store_transposed wrote.
  FA_DEVICE void load_transposed(int k, uint32_t chunk) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[k][0]), "=r"(pairs[k][1]), "=r"(pairs[k][2]), "=r"(pairs[k][3])
                 : "r"(chunk)
                 : "memory");
  }
};

// region: start_product
// Starts d = a · b, or with kAdd d += a · b, over K terms, as one group for wgmma_wait to count.
// Until that wait, no other instruction may touch `d`, nor `a` if it is in registers.
template <class Element, int K, bool kAdd, int N, class A, class B>
FA_DEVICE void start_product(Accumulator<N>& d, A&& a, B b) {
  constexpr bool kInRegisters = std::is_same_v<std::decay_t<A>, Fragment<Element, K>>;
  auto step = [&](int k, auto add) {
    if constexpr (kInRegisters) {
      wgmma<Element, N, add, B::kTransposed>(d.values, a.pairs[k / 16], b.at(k));
    } else {
      wgmma<Element, N, add, std::decay_t<A>::kTransposed, B::kTransposed>(d.values, a.at(k),
                                                                           b.at(k));
    }
  };
  if constexpr (kInRegisters) a.pin();
  if constexpr (kAdd) d.pin();
  wgmma_fence();
  step(0, std::bool_constant<kAdd>{});
#pragma unroll
  for (int k = 16; k < K; k += 16) step(k, std::true_type{});
  wgmma_commit();
}

// Waits until only the last kPending products still run; `results` are those that have ended.
template <int kPending, class... Accumulators>
FA_DEVICE void await_products(Accumulators&... results) {
  wgmma_wait<kPending>();
  (results.pin(), ...);
}
// endregion

}  // namespace fa
