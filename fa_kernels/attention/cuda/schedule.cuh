// Which tile of which head a block works on.
#pragma once

#include "problem.cuh"

namespace fa {

struct Work {
  int batch, head;
  int rank;  // the tile's turn within its head; give the longest job rank 0
};

// region: schedule
// The grid is one-dimensional, because its other two dimensions end at 65,535. Blocks start in the
// order of their index. Under a causal mask tiles differ in cost, and the GPU drains soonest if the
// long ones start first; but blocks that run together should also share what they read from L2.
// So heads are taken in sections that fit in L2, and each section goes through its tiles by rank.
struct Schedule {
  int tiles;    // of one head
  int heads;    // of one sequence
  int section;  // heads of a section, counted across sequences; the last may have fewer

  FA_DEVICE Work work(unsigned index, int batch_size) const {
    unsigned first = index / unsigned(section * tiles) * section;
    unsigned within = index - first * tiles;
    unsigned width = min(section, batch_size * heads - first);
    unsigned head = first + within % width;
    return {int(head / heads), int(head % heads), int(within / width)};
  }
};
// endregion

}  // namespace fa
