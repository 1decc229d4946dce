// The shared memory of sm90_backward_wide.cu, and the producer warpgroup that fills it.
#pragma once

#include "sm90_backward_walk.cuh"
#include "sm90_pair.cuh"

namespace fa {

constexpr int kOwnKeys = kN / kBlocks;  // of one block
constexpr int kTermStages = 4;  // more than Q has, so that Q never waits for the terms' buffer

// The slab of dQ's columns that a consumer of this block computes. At head dim 192 there are only
// three, so one consumer has none.
FA_DEVICE int slab_of(int consumer) { return 2 * (1 - consumer) + cluster_rank(); }

// dS of one warp's 16 keys. It is a B operand without swizzle, which is made of blocks of 8 queries
// by 8 keys. So it is one run of bytes, and one instruction sends it to the other block.
struct alignas(128) WarpDs {
  uint16_t blocks[kM / 8][2][8][8];
};

struct Shared {
  Tile<kOwnKeys, kD> k, v;
  Tile<kOwnKeys, kSlab> other_k[kConsumers];  // the other block's keys, in each consumer's slab
  Tile<kM, kD> streamed[4];                   // see q() and dout()
  Tile<16, STAGING_COLUMNS> staging[4 * kConsumers];  // of results, one for each warp
  WarpDs ds[2][kN / 16];  // for two steps: the block's own keys, then the other block's
  RowTerms terms[kTermStages];
  Steps steps;
  Ring<1> k_ring, v_ring;
  Ring<2> q_ring, dout_ring;
  Ring<kTermStages> terms_ring;  // only `empty` is used: the terms land together with Q
  Ring<2> ds_ring;  // full: the factors are written; empty: both blocks have computed dQ
  JobSlot slot;
  SharedDraws draws;

  // A step needs Q first and frees it last. So Q of step n + 2 takes the buffer of dO of step n,
  // and the other way round. Each load then has about a whole step to land.
  FA_DEVICE auto& q(uint32_t n) { return streamed[n % 2 * 2 + n / 2 % 2]; }
  FA_DEVICE auto& dout(uint32_t n) { return streamed[n % 2 * 2 + 1 - n / 2 % 2]; }

  FA_DEVICE void init_barriers() {
    constexpr int kWarps = 4 * kConsumers;
    k_ring.init(kWarps);
    v_ring.init(4);
    q_ring.init(kBlocks * 4);  // The warpgroup that keeps dK is always the last to read Q.
    dout_ring.init(kBlocks * kWarps);
    terms_ring.init(32 * kWarps);
    for (int s = 0; s < 2; ++s) ds_ring.full[s].init(4), ds_ring.empty[s].init(kBlocks * kWarps);
    steps.init(4);
    slot.ring.init(32 * (kWarps + 1));
    draws.ring.init(1);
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
    auto load = [&](Job const& job, uint32_t n) {
      Rows keys(problem.keys, job.sequence.keys, job.batch, job.head / parts);
      int own = job.rows.start + kOwnKeys * cluster_rank();
      int other = job.rows.start + kOwnKeys * (cluster_rank() ^ 1);
      // The job before frees K last, so K is loaded last, from a copy in L2.
      prefetch_tile<kD>(maps.k, keys, own);
      load_tile(shared.v, maps.v, keys, own, shared.v_ring.acquire(n, sizeof shared.v));
      Mbarrier& landed = shared.k_ring.acquire(n, sizeof shared.k + sizeof shared.other_k);
      load_tile(shared.k, maps.k, keys, own, landed);
#pragma unroll
      for (int i = 0; i < kConsumers; ++i) {
        tma_load(shared.other_k + i, maps.k, landed,
                 keys.at(other, slab_of(i) * kSlab).coordinates);
      }
    };
    auto plan_job = [&](Work work) { return plan(problem, lists, work); };
    shared.draws.serve(scheduler, shared.slot, problem.batch, plan_job, load);
  }

  FA_DEVICE void stream_queries(bool deterministic) {
    auto load = [&](Rows queries, Step step, uint32_t n) {
      int stage = n % 2, before = shared.q_ring.round(n) ^ 1, rank = cluster_rank();
      Mbarrier &q_landed = shared.q_ring.full[stage], &dout_landed = shared.dout_ring.full[stage];

      int terms_stage = n % kTermStages;
      shared.terms_ring.empty[terms_stage].wait(shared.terms_ring.round(n) ^ 1);
      shared.dout_ring.empty[stage].wait(before);
      q_landed.arrive_and_expect(sizeof shared.q(n) + sizeof(RowTerms));
      load_into_both(shared.q(n), maps.q, queries, step.query, q_landed, rank);
      bulk_load(shared.terms + terms_stage, scratch.terms + step.summary.tile(), sizeof(RowTerms),
                q_landed);

      shared.q_ring.empty[stage].wait(before);
      dout_landed.arrive_and_expect(sizeof shared.dout(n));
      load_into_both(shared.dout(n), maps.dout, queries, step.query, dout_landed, rank ^ 1);
    };
    for_each_step(shared.slot, shared.steps, problem, scratch, lists, deterministic, load);
  }

  FA_DEVICE void run(int warp, Scheduler const& scheduler, int parts, bool deterministic) {
    if (warp == 0) {
      if (elect_one()) draw_and_load_keys(scheduler, parts);
    } else if (warp == 1) {
      stream_queries(deterministic);
    } else if (warp == 2) {
      if (elect_one()) shared.steps.allow_each(scratch.added + cluster_rank());
    } else if (elect_one()) {
      shared.steps.count_each(scratch.added + cluster_rank());
    }
  }
};

}  // namespace fa
