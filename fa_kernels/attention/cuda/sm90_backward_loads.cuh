// The shared memory of sm90_backward.cu, and the producer warpgroup that fills it.
#pragma once

#include "sm90_backward_walk.cuh"

namespace fa {

struct Shared {
  Tile<kN, kD> k[K_STAGES];
  Tile<kN, kDv> v[1];
  Tile<kM, kD> q[STAGES];
  Tile<kM, kDv> dout[STAGES];
  Tile<kM, kN> ds[2];
  // Not at the end: compute-sanitizer takes a folded product to read twice as far as it does.
  RowTerms terms[STAGES];
  Tile<16, STAGING_COLUMNS> staging[4 * kConsumers];  // of results, one for each warp
  Steps steps;
  Ring<K_STAGES> k_ring;
  Ring<1> v_ring;
  Ring<STAGES> q_ring;  // Q, dO and the terms
  JobSlot slot;

  FA_DEVICE void init_barriers() {
    constexpr int kWarps = 4 * kConsumers;
    k_ring.init(kWarps);
    v_ring.init(kWarps);
    q_ring.init(32 * kWarps);
    steps.init(kWarps);
    slot.ring.init(32 * (kWarps + 1));
    fence_barrier_init();
  }
};

struct Producer {
  Shared& shared;
  Problem const& problem;
  Scratch const& scratch;
  TileLists const& lists;
  Maps maps;

  FA_DEVICE void draw_and_load_keys(Scheduler const& scheduler, int parts) {
    scheduler.serve<true>(
        shared.slot, problem.batch, [&](Work work) { return plan(problem, lists, work); },
        [&](Job const& job, uint32_t n) {
          Rows keys(problem.keys, job.sequence.keys, job.batch, job.head / parts);
          int key = job.rows.start;
          // The buffer that the job before frees last is filled last, from a copy in L2.
          if (K_STAGES == 1) {
            prefetch_tile<kD>(maps.k, keys, key);
            load_item(shared.v, shared.v_ring, n, maps.v, keys, key);
            load_item(shared.k, shared.k_ring, n, maps.k, keys, key);
          } else {
            prefetch_tile<kDv>(maps.v, keys, key);
            load_item(shared.k, shared.k_ring, n, maps.k, keys, key);
            load_item(shared.v, shared.v_ring, n, maps.v, keys, key);
          }
        });
  }

  FA_DEVICE void stream_queries(bool deterministic) {
    auto load = [&](Rows queries, Step step, uint32_t n) {
      constexpr int kBytes = sizeof *shared.q + sizeof *shared.dout + sizeof(RowTerms);
      int stage = n % STAGES;
      Mbarrier& landed = shared.q_ring.acquire(n, kBytes);
      load_tile(shared.q[stage], maps.q, queries, step.query, landed);
      load_tile(shared.dout[stage], maps.dout, queries, step.query, landed);
      bulk_load(&shared.terms[stage], scratch.terms + step.summary.tile(), sizeof(RowTerms),
                landed);
    };
    for_each_step(shared.slot, shared.steps, problem, scratch, lists, deterministic, load);
  }

  FA_DEVICE void run(int warp, Scheduler const& scheduler, int parts, bool deterministic) {
    if (warp == 0) {
      if (elect_one()) draw_and_load_keys(scheduler, parts);
    } else if (warp == 1) {
      stream_queries(deterministic);
    } else if (warp == 2) {
      if (elect_one()) shared.steps.allow_each(scratch.added);
    } else if (elect_one()) {
      shared.steps.count_each(scratch.added);
    }
  }
};

}  // namespace fa
