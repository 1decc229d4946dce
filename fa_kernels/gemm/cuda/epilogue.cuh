// Epilogues: what happens to the sums on their way from registers to D.
#pragma once

#include "fa_kernels/gemm/cuda/layouts.cuh"
#include "fa_kernels/gemm/cuda/params.cuh"

namespace fa::gemm {

// Adds C, then runs D's transform and the epilogue, on every sum that lies inside the matrix.
template <class P, class Sums, class C, class Transform, class Epilogue>
FA_INLINE void apply(Sums& sums, int warp, Tile tile, const Problem& problem, const C& c,
                     const Transform& transform, const Epilogue& epilogue) {
  constexpr bool kHasC = !std::is_same_v<C, Absent>;
  const auto run = [&](auto at_edge) {
    Sums::for_each([&](int part, int r, int column, int e) {
      const int i = tile.i + Sums::row(warp, r, e), j = tile.j + Sums::column(warp, column, e);
      if (at_edge && (i >= problem.m || j >= problem.n)) return;
      // region: epilogue
      auto& x = sums.x[part][r][column][e];
      if constexpr (kHasC) {
        x += c.transform(typename Sums::Scalar(c.parts[part].at(tile.batch, i, j)), part);
      }
      x = epilogue(transform(x, part), part, tile.batch, i, j);
      // endregion
    });
  };
  if constexpr (kHasC || !kIsIdentity<Transform> || !kIsIdentity<Epilogue>) {
    // Without a test for each element, the compiler issues an epilogue's loads together.
    if (tile.i + P::kM <= problem.m && tile.j + P::kN <= problem.n) {
      run(std::false_type{});
    } else {
      run(std::true_type{});
    }
  }
}

// Stores the sums straight from registers, in pairs if the layout allows.
template <class P, class D, bool ByTma = D::Layout::kAccess == Access::kTma>
struct Writer {
  using T = typename D::Layout::Element;
  static constexpr int kBytes = 0;
  static constexpr bool kPairs = D::Layout::kAccess == Access::kVectors && D::Layout::kRowMajor;

  char* unused;

  template <class Sums>
  FA_INLINE void store(const Sums& sums, int warp, Tile tile, const Problem& problem, const D& d) {
    Sums::template for_each<kPairs ? 2 : 1>([&](int part, int r, int c, int e) {
      const int i = tile.i + Sums::row(warp, r, e), j = tile.j + Sums::column(warp, c, e);
      if (i >= problem.m || j >= problem.n) return;
      const auto& x = sums.x[part][r][c];
      T& target = d.parts[part].at(tile.batch, i, j);
      if constexpr (kPairs) {
        copy(&target, round_pair<T>(x[e], x[e + 1]));
      } else {
        target = T(x[e]);
      }
    });
  }

  FA_INLINE void drain() {}
};

// Each warp gathers boxes of 16 rows of 128 bytes in buffers of its own and hands them to TMA,
// which writes the last ones while the warp is already multiplying the next tile.
template <class P, class D>
struct Writer<P, D, true> {
  using T = typename D::Layout::Element;
  static constexpr int kPieces = 128 / sizeof(T) / 8;  // In a box.
  using Box = Swizzled<T, 16, 8 * kPieces, true>;
  static constexpr int kBytes = P::kWarps * P::kBuffers * Box::kBytes;

  char* buffers;
  unsigned boxes_sent = 0;

  template <class Sums>
  FA_INLINE void store(const Sums& sums, int warp, Tile tile, const Problem&, const D& d) {
    const int lane = lane_index();
    Sums::template for_each<4 * kPieces>([&](int part, int r, int c, int) {
      Box box;
      box.base = buffers + (warp * P::kBuffers + boxes_sent++ % P::kBuffers) * Box::kBytes;
      if (lane == 0) hopper::store_wait_read<P::kBuffers - 1>();
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 2 * kPieces; ++n) {
        const auto* x = sums.x[part][r][c + n / 2] + n % 2 * 2;
        copy(&box.at(0, lane / 4 + n % 2 * 8, n / 2 * 8 + lane % 4 * 2), round_pair<T>(x[0], x[1]));
      }
      hopper::fence_async_shared();
      __syncwarp();
      if (lane == 0) {
        int where[D::Layout::kRank];
        const auto& layout = d.parts[part];
        layout.coordinates(tile.batch, tile.i + P::row(warp, r), tile.j + P::column(warp, c),
                           where);
        hopper::tma_store(*layout.map, box.base, where);
        hopper::store_commit();
      }
    });
  }

  FA_INLINE void drain() {
    if (lane_index() == 0) hopper::store_wait_read<0>();
  }
};

}  // namespace fa::gemm
