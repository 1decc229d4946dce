// How a consumer of sm90_backward.cu computes its share of dQᵀ = Kᵀ dSᵀ.
//
// That product needs both warpgroups' dS. So that neither waits for the other, it is computed one
// step late: while step n is multiplied, the dQ of step n - 1 is "pending".
#pragma once

#include "sm90_backward_loads.cuh"

namespace fa {

// ptxas works out the descriptors of K and V before the loop, and past head dim 128 it has no
// registers to keep them in. Adding a 0 that it cannot foresee keeps that work in the loop.
FA_DEVICE uint32_t unforeseen_zero(uint32_t step) { return kD > 128 ? step >> 31 : 0; }

// The warpgroup has kOwnPanels of a tile's panels. `i` counts those.
template <int kOwnPanels>
struct PendingDq {
  using Product = Accumulator<kPanelRows>;

  Shared& shared;
  Problem const& problem;
  Scratch const& scratch;
  CUtensorMap const& map;
  int index;  // of the warpgroup
  Thread thread;

  // The pending step (kEnd if there is none), its job, and that job's number. With two buffers of
  // K, it may be the last step of the job before.
  Step::Summary step{Step::kEnd};
  JobInLanes job;
  uint32_t job_number = 0;
  uint32_t number;  // the step's own, among all the block's steps; known from await_ds on
  SumsPointer sums{scratch, panel(0), thread};

  FA_DEVICE bool exists() const { return !step.is(Step::kEnd); }
  FA_DEVICE int panel(int i) const { return 2 * i + 1 - index; }
  FA_DEVICE bool has_columns(int i) const {
    return kD % kSlab == 0 || Panel(panel(i)).column(thread) < kD;
  }
  FA_DEVICE float4* sums_of(int i) const {
    return sums.quad + (panel(i) - panel(0)) * sizeof(WarpSums[4]) / sizeof(float4);
  }

  // Waits until both warpgroups have written the step's dS, and this job may add to its tile. Both
  // have then also finished with the dS before it.
  FA_DEVICE void await_ds(uint32_t n) {
    number = n;
    if constexpr (kD > 128) {  // No registers are free to keep the pointer in.
      sums.quad = &scratch.dq[step.tile()].warps[panel(0)][thread.warp].quads[0][thread.lane];
    } else {
      sums.move_to(step.tile());
    }
    shared.steps.await_ready(number);
  }

  template <bool kAdd = false>
  FA_DEVICE void start(Product& dq, int i) {
    Panel own(panel(i));
    auto& k = shared.k[job_number % K_STAGES + unforeseen_zero(number + 1)];
    start_product<Element, kN, kAdd>(dq, k.transposed(own.slab),
                                     shared.ds[number % 2].operand(own.row));
  }

  // Awaits that product, which kLater others have followed, and adds it to the sums.
  template <int kLater>
  FA_DEVICE void add(Product& dq, int i) {
    await_products<kLater>(dq);
    if (has_columns(i)) add_term(dq, sums_of(i), step);
  }

  // A tile's last job calls this instead of `start` and `add`, and writes dQ. `meanwhile` hides the
  // time that it takes to read the sums. `computed` is called when the product has ended.
  template <class Meanwhile, class Computed>
  FA_DEVICE void write(int i, Meanwhile meanwhile, Computed computed) {
    Product dq;
    dq.clear();
    if (has_columns(i) && !step.is(Step::kFirst)) load_sum(dq, sums_of(i));
    meanwhile();
    start<true>(dq, i);
    await_products<0>(dq);
    computed();
    if (!has_columns(i)) return;
    store_dq(thread, dq, shared.staging[4 * index + thread.warp], map, problem, job.gather(),
             shared.steps[number], Panel(panel(i)));
  }

  // Does all of that for a job's last step, when no step follows that could carry it.
  FA_DEVICE void finish_alone(uint32_t n) {
    shared.steps.report_ds(n);
    await_ds(n);
#pragma unroll
    for (int i = 0; i < kOwnPanels; ++i) {
      auto free_k = [&] {
        if (i == kOwnPanels - 1) release(shared.k_ring, job_number);
      };
      if (step.is(Step::kLast)) {
        write(i, [] {}, free_k);
      } else {
        Product dq;
        start(dq, i);
        await_products<0>(dq);
        free_k();
        add<0>(dq, i);
      }
    }
    shared.steps.report_added(number);
    __syncwarp();  // or ptxas takes the loop over jobs for divergent
    step = {Step::kEnd};
  }
};

}  // namespace fa
