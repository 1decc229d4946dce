// How the jobs of Hopper's backward pass sum dQ, in global memory.
//
// Each job that meets a tile of queries has a term for that tile's dQ. The job with the first keys
// stores its term, so nothing has to be zeroed beforehand. Those after it add theirs. The job with
// the last keys then reads the sum, adds its own term and writes dQ, so nothing has to be rounded
// afterwards. For each tile, a counter says how many jobs are done with it:
//
//     the first job   waits for nobody
//     a middle job    waits for the first, or in a deterministic pass for all before it
//     the last job    waits for all before it
//
// Jobs start in the order of their keys, so they seldom wait, and never for one that has not begun.
// Reading and raising a counter take a microsecond each, so two spare warps do that.
#pragma once

#include "sm90_backward.cuh"
#include "sm90_jobs.cuh"

namespace fa {

// One step of a job: a tile of queries of one head.
struct alignas(16) Step {
  static constexpr int kFirst = 1, kLast = 2;  // this job's place among those that meet the tile
  static constexpr int kPartial = 4, kEnd = 8;

  // All that consumers need on their fast path, in one word.
  struct Summary {
    int word;  // 16 * the tile's place in the scratch space + flags

    FA_DEVICE int tile() const { return word >> 4; }
    FA_DEVICE bool is(int flag) const { return word & flag; }
  } summary;
  int head, query;
  unsigned awaited;  // how many jobs must be done with the tile before this one may add to it
};

// The block's steps, from when their queries are loaded until their terms of dQ are counted. Step n
// passes from warp to warp, in the order of these functions.
struct Steps {
  static constexpr int kStages = 8;
  Step steps[kStages];
  Ring<kStages> ring;
  Mbarrier ready[kStages];  // all of its dS is written, and the tile's counter is high enough
  Mbarrier added[kStages];

  // `writers`: how many warps write dS.
  FA_DEVICE void init(int writers) {
    ring.init(1);
    for (int s = 0; s < kStages; ++s) ready[s].init(1 + writers), added[s].init(4 * kConsumers);
  }
  FA_DEVICE Step const& operator[](uint32_t n) const { return steps[ring.stage(n)]; }

  // For the thread that loads the queries.
  FA_DEVICE void post(uint32_t n, Step step) {
    ring.empty[ring.stage(n)].wait(ring.round(n) ^ 1);
    steps[ring.stage(n)] = step;
    ring.full[ring.stage(n)].arrive();
  }

  // For one thread: lets the consumers add to each tile once its counter is high enough.
  FA_DEVICE void allow_each(const unsigned* counters) {
    for (uint32_t n = 0;; ++n) {
      ring.wait(n);
      Step step = (*this)[n];
      if (step.summary.is(Step::kEnd)) return;
      for (unsigned done = 0; done < step.awaited;) {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(done)
                     : "l"(counters + kBlocks * step.summary.tile())
                     : "memory");
      }
      ready[ring.stage(n)].arrive();
    }
  }

  // For a whole consumer warp: when it has written its dS, before it computes dQ from all the
  // warps' dS, and when it has added that. The fence waits for all of the warp's shared-memory
  // traffic, so report_ds is best called behind a product.
  FA_DEVICE void report_ds(uint32_t n) {
    fence_async_shared();
    __syncwarp();
    if (elect_one()) ready[ring.stage(n)].arrive();
  }
  FA_DEVICE void await_ready(uint32_t n) { ready[ring.stage(n)].wait(ring.round(n)); }
  FA_DEVICE void report_added(uint32_t n) {
    __syncwarp();
    if (elect_one()) added[ring.stage(n)].arrive();
  }

  // For one thread: raises each tile's counter, once the whole GPU can see the consumers' terms.
  FA_DEVICE void count_each(unsigned* counters) {
    for (uint32_t n = 0;; ++n) {
      ring.wait(n);
      Step::Summary step = (*this)[n].summary;
      if (step.is(Step::kEnd)) return;
      added[ring.stage(n)].wait(ring.round(n));
      ring.release(n);
      if (step.is(Step::kLast)) continue;
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counters + kBlocks * step.tile())
                   : "memory");
    }
  }
};

// A lane's first quad of one panel, in the sums of some tile. The pointer is moved from tile to
// tile rather than worked out anew. Otherwise ptxas reuses its registers at once, and the warp then
// stands still until the atomics that read them have left the SM.
struct SumsPointer {
  float4* quad;
  int tile = 0;

  FA_DEVICE SumsPointer(Scratch const& scratch, int panel, Thread thread)
      : quad(&scratch.dq->warps[panel][thread.warp].quads[0][thread.lane]) {}

  FA_DEVICE void move_to(int next) {
    asm volatile("mad.wide.s32 %0, %1, %2, %0;"  // In C++, nvcc would make a second pointer.
                 : "+l"(quad)
                 : "r"(next - tile), "n"(sizeof(TileSums)));
    __builtin_assume(__isGlobal(quad));
    tile = next;
  }
};

// Calls move(the address, the registers) for each of a lane's quads of a panel. `first` is the
// address of its first one.
template <class Move>
FA_DEVICE void for_each_quad(Accumulator<kPanelRows>& term, float4* first, Move move) {
#pragma unroll
  for (int j = 0; j < kPanelRows / 8; ++j) {
    float4 quad;
    memcpy(&quad, term.values + 4 * j, sizeof quad);
    move(first + 32 * j, quad);
    memcpy(term.values + 4 * j, &quad, sizeof quad);
  }
}

// For any job but a tile's last.
FA_DEVICE void add_term(Accumulator<kPanelRows>& term, float4* sums, Step::Summary step) {
  if (step.is(Step::kFirst)) {
    for_each_quad(term, sums, [](float4* sum, float4& quad) { __stcg(sum, quad); });
  } else {
    for_each_quad(term, sums, [](float4* sum, float4& quad) { atomicAdd(sum, quad); });
  }
}

// For the last: the sum of the other jobs' terms, to which its product will add.
FA_DEVICE void load_sum(Accumulator<kPanelRows>& total, float4* sums) {
  for_each_quad(total, sums, [](float4* sum, float4& quad) { quad = __ldcg(sum); });
}

// Also for the last: writes a warp's share of a finished panel to dQ.
template <class Staging>
FA_DEVICE void store_dq(Thread thread, Accumulator<kPanelRows> const& total, Staging& staging,
                        CUtensorMap const& map, Problem const& problem, Job const& job,
                        Step const& step, Panel panel) {
  Rows queries(problem.queries, job.sequence.queries, job.batch, step.head);
  Fragment<Element, kPanelRows> rounded;
  rounded.round(total, problem.scale);
  store_strip(thread, rounded, staging, map, queries, step.query + panel.row, panel.column(thread));
}

}  // namespace fa
