// How a consumer of sm90_backward_wide.cu computes its 64 columns of dQᵀ = Kᵀ dSᵀ.
//
// The product sums over the keys of both blocks. It is computed one step late, which gives dS time
// to come from the other block: while step n is multiplied, the dQ of step n - 1 is "pending".
#pragma once

#include "sm90_backward_wide_loads.cuh"

namespace fa {

// ptxas works out the descriptors of K and V before the loop, and has no registers to keep them in.
// This returns `tile`, by way of a step's number, so that the work stays in the loop.
template <class Tile>
FA_DEVICE Tile& unforeseen(Tile& tile, uint32_t step) {
  return (&tile)[step >> 31];
}

// The A operand: one slab of the block's own keys, and then of the other block's.
struct KeysOperand {
  static constexpr bool kTransposed = true;
  SharedOperand<Tile<kOwnKeys, kSlab>::kSlabBytes, true> own, other;

  FA_DEVICE uint64_t at(int key) const {
    return key < kOwnKeys ? own.at(key) : other.at(key - kOwnKeys);
  }
};

// The B operand: an array of WarpDs.
struct DsOperand {
  static constexpr bool kTransposed = false;
  uint32_t start;  // in units of 16 bytes, as are the offsets

  FA_DEVICE uint64_t at(int key) const {
    constexpr uint32_t kNextEightKeys = 128 / 16;
    constexpr uint64_t kNextEightQueries = 256 / 16;
    uint32_t first = start + key / 16 * sizeof(WarpDs) / 16;
    return kNextEightQueries << 32 | (first + (kNextEightKeys << 16));
  }
};

template <int kIndex>  // of the warpgroup
struct PendingDq {
  Shared& shared;
  Problem const& problem;
  Scratch const& scratch;
  CUtensorMap const& map;
  Thread thread;
  Step::Summary step;
  SumsPointer sums{scratch, slab_of(kIndex), thread};

  // Starts the product, once both blocks' dS is here and the job may add to the step's tile. The
  // pending step has the number n. A warpgroup without a slab repeats another's, and drops it.
  FA_DEVICE void start(Accumulator<kM>& dq, uint32_t n) {
    sums.move_to(step.tile());
    shared.steps.await_ready(n);
    auto own = unforeseen(shared.k, n + 1).transposed(min(slab_of(kIndex), kSlabs - 1));
    auto other = unforeseen(shared.other_k[kIndex], n + 1).transposed();
    DsOperand ds{shared_address(shared.ds[n % 2]) / 16};
    start_product<Element, kN, false>(dq, KeysOperand{without_rank(own), without_rank(other)},
                                      without_rank(ds));
  }

  // When the product has ended: adds it to the sums. A tile's last job writes dQ instead.
  FA_DEVICE void add(Accumulator<kM>& dq, uint32_t n, JobInLanes job) {
    release_in_both(thread, shared.ds_ring, n);
    if (kSlabs == 4 || slab_of(kIndex) < kSlabs) {
      if (!step.is(Step::kLast)) {
        add_term(dq, sums.quad, step);
      } else {
        Accumulator<kM> total;
        total.clear();
        if (!step.is(Step::kFirst)) load_sum(total, sums.quad);
        total.for_each([&](int r, int c) { total(r, c) += dq(r, c); });
        store_dq(thread, total, shared.staging[4 * kIndex + thread.warp], map, problem,
                 job.gather(), shared.steps[n], Panel(slab_of(kIndex)));
      }
    }
    shared.steps.report_added(n);
  }
};

}  // namespace fa
