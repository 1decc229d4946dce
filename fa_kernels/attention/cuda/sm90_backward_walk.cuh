// Which keys a job of Hopper's backward pass has, and which tiles of queries it walks through.
#pragma once

#include "mods.cuh"
#include "sm90_dq.cuh"

namespace fa {

FA_DEVICE Job plan(Problem const& problem, TileLists const& lists, Work work) {
  Sequence sequence(problem, work.batch);
  Band band(problem, sequence);
  int key = work.rank * kN;  // the first keys are seen by the most queries
  Span rows{key, min(kN, band.keys - key)};
  // With a mask tensor the job goes through places in a list, which all its query heads share.
  TileRange tiles = query_tiles(band, key, kN, kM);
  if (kListed) tiles = {0, lists.lengths[lists.list(work.batch, work.head, work.rank)]};
  return {work.batch, work.head, rows, sequence, tiles};
}

// A job's step at query tile m of one head, or at place m of its list.
FA_DEVICE Step step_at(Problem const& problem, Scratch const& scratch, TileLists const& lists,
                       Job const& job, int head, int m, bool deterministic) {
  Band band(problem, job.sequence);
  TileRange all = key_tiles(band, m * kM, kM, kN);
  int own = job.rows.start / kN, before = own - all.begin;
  bool last = own + 1 == all.end, partial = is_partial(band, m * kM, kM, job.rows.start, kN);
  if (kScoreMod) partial |= (m + 1) * kM > band.queries;  // Past the end it may give NaN.
  if (kListed) {
    ListedTile listed = lists.tiles[lists.index(lists.list(job.batch, job.head, own), m)];
    m = listed.number(), partial = listed.is(ListedTile::kPartial);
    before = listed.order / 2, last = listed.order % 2;
  }
  int tile = scratch.first_tile(problem.queries, job.sequence.queries, job.batch, head) + m;
  int flags = (before == 0) * Step::kFirst + last * Step::kLast + partial * Step::kPartial;
  return {{16 * tile + flags}, head, m * kM, unsigned(deterministic || last ? before : before > 0)};
}

// Calls visit(head, m) for each tile of queries, of each query head that shares the keys. The order
// keeps neighbouring jobs in step, so that they share their loads in L2.
template <class Visit>
FA_DEVICE void for_each_tile(Problem const& problem, Job const& job, Visit visit) {
  // Under a causal mask all jobs have the last tile in common, so they start there and take the
  // heads side by side. In a window each has as many tiles as the next, and takes head after head.
  bool window = problem.left + problem.right < job.sequence.queries.length / 2;
  int first_head = job.head * problem.group, member = 0, m = job.others.end - 1;
#pragma unroll 1
  while (member < problem.group && m >= job.others.begin) {
    visit(first_head + member, m);
    __syncwarp();
    if (window) {
      if (--m < job.others.begin) m = job.others.end - 1, ++member;
    } else {
      if (++member == problem.group) member = 0, --m;
    }
  }
}

// For one warp: posts each step of each of the block's jobs, and has one thread call load(its
// head's rows, the step, its number). It holds each job until its last queries are on their way.
// Jobs then start in the order in which they are drawn, and none is kept waiting behind a long one.
template <class Load>
FA_DEVICE void for_each_step(JobSlot& slot, Steps& steps, Problem const& problem,
                             Scratch const& scratch, TileLists const& lists, bool deterministic,
                             Load load) {
  uint32_t n = 0;
  slot.for_each<true>([&](Job const& job) {
    for_each_tile(problem, job, [&](int head, int m) {
      Step step = step_at(problem, scratch, lists, job, head, m, deterministic);
      Rows queries(problem.queries, job.sequence.queries, job.batch, head);
      if (elect_one()) steps.post(n, step), load(queries, step, n);
      ++n;
    });
  });
  if (elect_one()) steps.post(n, {{Step::kEnd}});
}

}  // namespace fa
