// What the three kernels of Hopper's backward pass share: the tiling, and the scratch space.
#pragma once

#include "sm90_copy.cuh"

namespace fa {

// region: backward_tiles
// Two consumer warpgroups split a tile's keys. At head dim 256, dK and dV of 64 keys would take
// every register, so there both take the same 64 keys, and split the columns.
using Element = ELEMENT;
constexpr int kM = BLOCK_M, kD = HEAD_DIM, kConsumers = 2;
constexpr bool kSplitKeys = kD <= 128;
constexpr int kN = kSplitKeys ? 128 : 64, kOwnColumns = kSplitKeys ? kD : kD / 2;

// dQ is computed transposed, in pieces of 64 columns by kPieceRows queries.
constexpr int kPieceRows = kD == 64 ? kM / 2 : kM, kPieces = kM / kPieceRows * kD / kSlab;

struct Piece {
  int slab, row;

  FA_DEVICE explicit Piece(int index)
      : slab(kD == 64 ? 0 : index), row(kD == 64 ? index * kPieceRows : 0) {}
};
// endregion

// region: scratch
// For each query of a tile: the LSE in base 2, and delta = dO · O.
struct alignas(16) RowTerms {
  float lse[kM], delta[kM];
};

// One warp's part of a piece of dQ, in the order of its registers: sums need no other layout.
struct WarpSums {
  float4 quads[kPieceRows / 8][32];
};

// One entry for each tile of queries of each head. Packed sequences each start a new tile.
struct Scratch {
  RowTerms* terms;
  WarpSums (*dq)[kPieces][4];
  int64_t tiles_of_head;

  FA_DEVICE int64_t first_tile(Lengths const& queries, Span span, int batch, int head) const {
    int64_t before =
        queries.offsets ? span.start / kM + batch : int64_t(batch) * tiles_in(queries.longest, kM);
    return head * tiles_of_head + before;
  }
};
// endregion

}  // namespace fa
