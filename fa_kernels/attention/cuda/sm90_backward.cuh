// What the kernels of Hopper's backward pass share: the tiling, and the scratch space.
#pragma once

#include "sm90_copy.cuh"
#include "tile_lists.cuh"

namespace fa {

// A job has kN keys, and a step of it kM queries. The job belongs to one block, or with the widest
// heads to a pair of blocks.
using Element = ELEMENT;
constexpr int kM = BLOCK_M, kN = 128, kD = HEAD_DIM, kDv = VALUE_DIM;
constexpr int kBlocks = kD + kDv > 320 ? 2 : 1, kConsumers = 2;

// A tile of dQ is computed transposed, in panels of 64 columns by kPanelRows queries: one for
// each slab, or if there is only one slab, one for each half of the queries.
constexpr int kSlabs = Tile<kM, kD>::kSlabs;
constexpr int kPanels = kSlabs == 1 ? 2 : kSlabs, kPanelRows = kSlabs == 1 ? kM / 2 : kM;

struct Panel {
  int slab, row;

  FA_DEVICE explicit Panel(int index)
      : slab(kSlabs == 1 ? 0 : index), row(kSlabs == 1 ? index * kPanelRows : 0) {}

  // A warp has 16 columns of the panel. They may lie beyond the head dim.
  FA_DEVICE int column(Thread thread) const { return slab * kSlab + 16 * thread.warp; }
};

// A float as the sum of three bf16 numbers, which a Tensor Core can add to a product. For example,
// 1000.7 is 1000 + 0.69922 + 0.00078. The other five are 0, and fill the row of an operand.
struct alignas(16) Pieces {
  __nv_bfloat16 values[8];

  Pieces() = default;
  FA_DEVICE Pieces(float x) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = i < 3 ? x : 0;
      x = fabsf(x) < kInfinity ? x - float(values[i]) : 0;
    }
  }
};

// For each query of a tile: the LSE in base 2, and delta = dO · O. If they are to be folded into
// the products, they are what must be added to those: -LSE / scale, and -delta.
constexpr bool kFolded = FOLDED;
using Term = std::conditional_t<kFolded, Pieces, float>;

struct alignas(16) RowTerms {
  Term lse[kM], delta[kM];
};

// One warp's share of a panel, in the order of its registers: sums need no other layout.
struct WarpSums {
  float4 quads[kPanelRows / 8][32];
};

struct TileSums {
  WarpSums warps[kPanels][4];
};

// One entry for each tile of queries of each head. Packed sequences each start a new tile.
struct Scratch {
  RowTerms* terms;
  TileSums* dq;
  unsigned* added;  // how many jobs have added to `dq`; each block of a pair counts for itself
  int tiles_of_head;

  FA_DEVICE int first_tile(Lengths const& queries, Span span, int batch, int head) const {
    int before = queries.offsets ? span.start / kM + batch : batch * tiles_in(queries.longest, kM);
    return head * tiles_of_head + before;
  }
};

struct Maps {
  CUtensorMap const &q, &k, &v, &dout, &dq, &dk, &dv;
};

}  // namespace fa
