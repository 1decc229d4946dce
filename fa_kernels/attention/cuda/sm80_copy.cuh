// Tiles in shared memory, and how a block moves them from and to global memory.
//
// Here and in sm80_mma.cuh, a thread's share of a tile is written out as its first coordinate plus
// constant steps. CuTe's partition_S, partition_C and retile derive the same maps, but take the
// compiler about two seconds each, and these kernels are compiled while their caller waits.
#pragma once

#include <cute/tensor.hpp>

#include "fragments.cuh"

// Without the swizzle, the eight rows that ldmatrix reads at once all lie in the same banks.
#ifndef SWIZZLE
#define SWIZZLE 1
#endif

// Without cp.async, which Turing lacks, loads pass through registers and stall the thread.
#ifndef ASYNC_COPY
#define ASYNC_COPY (__CUDA_ARCH__ >= 800)
#endif

namespace fa {

using namespace cute;

// region: shared_tile
// A row-major tile, stored as panels that are 64 columns (all 32 banks) wide if that divides it.
// The swizzle XORs the index of each 16-byte chunk with its row's, which spreads any column of
// chunks over all banks.
template <class T, int Rows, int Cols>
struct alignas(128) SharedTile {
  using Element = T;
  static constexpr int kRows = Rows, kCols = Cols;
  static constexpr int kPanel = Cols % 64 == 0 ? 64 : Cols % 32 == 0 ? 32 : 16;
  using Panels = Layout<Shape<Int<Rows>, Shape<Int<kPanel>, Int<Cols / kPanel>>>,
                        Stride<Int<kPanel>, Stride<_1, Int<Rows * kPanel>>>>;
  using Swizzled =
      ComposedLayout<Swizzle<SWIZZLE ? log_2(unsigned(kPanel / 8)) : 0, 3, 3>, _0, Panels>;

  Element values[Rows * Cols];

  // The address of (row + down, column + across). The steps are constants: `down` a multiple of 8,
  // and `across` with no bit in common with `column`. The swizzle repeats every 8 rows and in every
  // panel, so a step is at most one XOR and a constant in the instruction, and a thread needs just
  // one register for all its addresses in a tile.
  FA_DEVICE Element* at(unsigned row, unsigned column, int down, int across) {
    unsigned first = 2 * Swizzled{}(row, column);  // in bytes
    char* address = reinterpret_cast<char*>(values) + (first ^ 2 * (across % kPanel));
    return reinterpret_cast<Element*>(address) + Panels{}(down, across / kPanel * kPanel);
  }
};
// endregion

// region: head_matrix
// One head of one sequence in global memory: (rows, Cols). Columns past the head dim do not exist.
template <class Element, int Cols>
FA_DEVICE auto head_matrix(View const& view, int batch, Span rows, int head) {
  return make_tensor(view.row<Element>(batch, rows.start, head),
                     make_shape(rows.length, Int<Cols>{}), make_stride(view.row_stride, _1{}));
}
// endregion

// region: tile_copy
// A block's copies of tiles that are Cols wide. Each thread moves 16 bytes at a time, and
// neighbouring threads take neighbouring chunks of a row, so every request is coalesced.
template <class Element, int Cols, int Threads>
class TileCopy {
  static constexpr int kPanel = SharedTile<Element, 8, Cols>::kPanel;
  static constexpr int kAcross = kPanel / 8, kDown = Threads / kAcross;  // threads

 public:
  // One pass of the block covers (kDown, kPanel). The layout maps (thread, value) into that.
  using Pass = Layout<Shape<Shape<Int<kAcross>, Int<kDown>>, _8>,
                      Stride<Stride<Int<8 * kDown>, _1>, Int<kDown>>>;
  using Tiled = TiledCopy<Copy_Atom<SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint128_t>, Element>, Pass,
                          Shape<Int<kDown>, Int<kPanel>>>;

  FA_DEVICE explicit TileCopy(int head_dim)
      : row_(Pass{}(threadIdx.x % Threads, 0u) % kDown),
        column_(Pass{}(threadIdx.x % Threads, 0u) / kDown),
        head_dim_(head_dim) {}

  // Starts loading the first `rows` rows of a tile. Everything else becomes zero: what lies in
  // memory there might be NaN, and even a probability of 0 would not cancel that.
  template <class Global, class Shared>
  FA_DEVICE void load(Global const& gTile, Shared& sTile, int rows) const {
    load(gTile.data(), stride<0>(gTile), sTile, rows);
  }

  template <class Shared>
  FA_DEVICE void load(const Element* corner, int64_t row_stride, Shared& sTile, int rows) const {
    const Element* row = corner + row_ * row_stride + column_;
    auto next_row = [&](int) {
      asm("" : "+l"(row));  // or the compiler trades each addition for a 64-bit multiplication
      const Element* current = row;
      row += kDown * row_stride;
      return current;
    };
    for_each_chunk(next_row, sTile, rows, load_chunk);
  }

  // As load(), for rows that no stride describes: address(row) is where a row starts.
  template <class Address, class Shared>
  FA_DEVICE void gather(Address address, Shared& sTile, int rows) const {
    for_each_chunk([&](int down) { return address(row_ + down) + column_; }, sTile, rows,
                   load_chunk);
  }

  template <class Shared, class Global>
  FA_DEVICE void store(Shared& sTile, Global const& gTile, int rows) const {
    for_each_chunk([&](int down) { return &gTile(row_ + down, column_); }, sTile, rows,
                   store_chunk);
  }

  // Starts copying 16 bytes to shared memory, or zeros if `valid` is false.
  static FA_DEVICE void load_chunk(const void* global, void* shared, bool valid) {
    if constexpr (ASYNC_COPY) {
      copy(Tiled{}.with(valid), make_tensor(make_gmem_ptr<Element>(global), Layout<_8>{}),
           make_tensor(make_smem_ptr<Element>(shared), Layout<_8>{}));
    } else {
      *static_cast<uint4*>(shared) = valid ? __ldg(static_cast<const uint4*>(global)) : uint4{};
    }
  }
  // endregion

 private:
  static FA_DEVICE void store_chunk(void* global, const void* shared, bool valid) {
    if (valid) *static_cast<uint4*>(global) = *static_cast<const uint4*>(shared);
  }

  // address(down) is this thread's first chunk in the pass that starts at row `down`.
  template <class Address, class Shared, class Move>
  FA_DEVICE void for_each_chunk(Address address, Shared& sTile, int rows, Move move) const {
    static_assert(Shared::kRows % kDown == 0, "a tile must be whole passes of the block");
    CUTE_UNROLL
    for (int down = 0; down < Shared::kRows; down += kDown) {
      auto* global = address(down);
      CUTE_UNROLL
      for (int across = 0; across < Cols; across += kPanel) {
        // A pass of fewer than 8 rows is shorter than the swizzle's period.
        move(global + across, sTile.at(row_ + down % 8, column_, down / 8 * 8, across),
             down < rows - row_ && column_ + across < head_dim_);
      }
    }
  }

  int row_, column_;  // of this thread's first chunk
  int head_dim_;
};

// region: await_loads
// Waits until every load that any thread of the block has started is in shared memory. The barrier
// also means that no warp still reads what it read before, so that memory may be loaded anew.
FA_DEVICE void await_loads() {
  cp_async_wait<0>();
  __syncthreads();
}
// endregion

}  // namespace fa
