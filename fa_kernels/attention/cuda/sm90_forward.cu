// Attention's forward pass for Hopper: TMA loads, WGMMA multiplies, and warps with one job each.
//
// A block stays on its SM and takes one job after another: kM queries of one head. Its producer
// streams Q, K and V through rings of shared buffers. Each consumer warpgroup owns 64 of the
// queries, and for each tile of kN keys it computes
//
//     S = Q Kᵀ (Tensor Cores)     P = softmax step of S (FMA, exp)     O += P V (Tensor Cores)
//
// The softmax must hide behind multiplies. There are two ways, and each plan picks what pays:
//   OVERLAP    a warpgroup starts this tile's S ahead of the last tile's P V, and works on S while
//              P V still runs;
//   PINGPONG   warpgroups take turns at the Tensor Cores, so one multiplies while others don't.
// The stream of tiles runs on from one job into the next, with no pause to fill or drain it.
//
// A job starts at its last keys and walks back. Most models favour recent keys, so a row meets its
// large scores early, and the softmax seldom has to move its reference.
#include <climits>

#include "sm90_cache.cuh"
#include "sm90_jobs.cuh"
#include "softmax.cuh"
#include "tile_lists.cuh"
#include "variant.cuh"

using namespace fa;

// region: shared
using Element = ELEMENT;
constexpr int kConsumers = CONSUMERS, kM = 64 * kConsumers, kN = BLOCK_N;
constexpr int kD = HEAD_DIM, kDv = VALUE_DIM;

struct Shared {
  Tile<kM, kD> q[Q_STAGES];
  Tile<kN, kD> k[STAGES];
  Tile<kN, kDv> v[STAGES];
  Tile<16, STAGING_COLUMNS> o[4 * kConsumers];  // one for each warp
  Ring<Q_STAGES> q_ring;
  Ring<STAGES> k_ring, v_ring;
  JobSlot slot;
};

struct Maps {
  CUtensorMap const &q, &k, &v;
};
// endregion

FA_DEVICE int list_of(TileLists const& lists, Job const& job) {
  return lists.list(job.batch, job.head, job.rows.start / kM);
}

// region: producer
FA_DEVICE Job plan(Problem const& problem, TileLists const& lists, Pages const& pages, Work work) {
  Sequence sequence =
      kCached ? Sequence(problem, pages.cache, work.batch) : Sequence(problem, work.batch);
  if (kListed) {  // A mask tensor: the job goes through places in a list of key tiles.
    int own = lists.own_tiles - 1 - work.rank;
    int length = lists.lengths[lists.list(work.batch, work.head, own)];
    return {work.batch, work.head, {own * kM, kM}, sequence, {0, max(length, 1)}};
  }
  Band band(problem, sequence);
  // Jobs are cut from the end, where queries see the most keys, so the short one is the cheapest.
  int end = 64 * tiles_in(band.queries, 64) - work.rank * kM;
  Span rows{max(end - kM, 0), min(end, kM)};
  TileRange range = key_tiles(band, rows.start, rows.length, kN);
  if (range.begin == range.end) {  // No keys: take a tile beyond them, all zeros and all masked.
    range = {tiles_in(band.keys, kN), tiles_in(band.keys, kN) + 1};
  }
  return {work.batch, work.head, rows, sequence, range};
}

constexpr int kTilesAfterDraw = 3;  // enough to hide the draw, and the load of the next Q

// One warp draws the jobs and loads their Q, one streams K, and one V. None holds up another.
FA_DEVICE void produce(Shared& shared, Problem const& problem, Scheduler const& scheduler,
                       TileLists const& lists, Pages const& pages, Maps maps, int warp) {
  if (warp == 0 && elect_one()) {
    scheduler.serve<false>(
        shared.slot, problem.batch, [&](Work work) { return plan(problem, lists, pages, work); },
        [&](Job const& job, uint32_t n) {
          Rows queries(problem.queries, job.sequence.queries, job.batch, job.head);
          load_item(shared.q, shared.q_ring, n, maps.q, queries, job.rows.start);
        });
  }
  auto stream = [&](auto& buffers, auto& ring, CUtensorMap const& map) {
    uint32_t tiles = 0;
    for (uint32_t jobs = 0;; ++jobs) {
      Job job = shared.slot.read(jobs).gather();
      if (!job.exists()) return;
      // Releasing the slot lets the scheduler draw the next job. That waits until this job has
      // almost ended, so that each job goes to the block that will be free first.
      int draw_at = min(job.others.begin + kTilesAfterDraw, job.others.end - 1);
      Rows keys(problem.keys, job.sequence.keys, job.batch, job.head / problem.group);
#pragma unroll 1
      for (int n = job.others.end - 1; n >= job.others.begin; --n, ++tiles) {
        if (n == draw_at) shared.slot.ring.release(jobs);
        int tile = kListed ? lists.tiles[lists.index(list_of(lists, job), n)].number() : n;
        if (kCached) {
          int length = job.sequence.keys.length;
          pages.load_item(buffers, ring, tiles, map, job.batch, keys.head, tile * kN, length);
        } else if (elect_one()) {
          load_item(buffers, ring, tiles, map, keys, tile * kN);
        }
      }
    }
  };
  if (warp == 1) stream(shared.k, shared.k_ring, maps.k);
  if (warp == 2) stream(shared.v, shared.v_ring, maps.v);
}
// endregion

// region: turns
// Consumer c waits at named barrier 1 + c until the one before it has started its multiplies.
struct Turns {
  int self;

  FA_DEVICE void wait() const {
    if (PINGPONG) named_sync(1 + self, 2 * kWarpgroup);
  }
  FA_DEVICE void pass() const {
    if (PINGPONG) named_arrive(1 + (self + 1) % kConsumers, 2 * kWarpgroup);
  }
};
// endregion

using Weights = Fragment<Element, kN>;  // (64, kN)

// Whether whole tiles can take a short cut from products to weights: see Consumer::guess. Wider
// heads have no registers to spare for it, and their longer products hide the softmax anyway.
constexpr bool kShortCut = LAZY_RESCALE && kD <= 128 && !kListed && !Variant::kDropout &&
                           (!Variant::kChangesScores || Variant::kOnlySoftcap);

struct Consumer {
  Shared& shared;
  Problem const& problem;
  TileLists const& lists;
  int index;  // which 64 of a job's queries
  Thread thread;
  uint32_t jobs = 0, tiles = 0;  // finished so far; they number the items of the rings
  JobInLanes current;
  TileRange range, whole;     // its key tiles, and those of them that need no mask
  Weights p;                  // of the tile before
  Accumulator<kDv> o;         // (64, kDv)
  bool small_scores = false;  // with softcap: whether SmallSoftcap may suit this job
  int list;                   // with tile lists: the job's,
  ListedTile listed, ahead;   // this step's entry and the next,
  unsigned kept[2] = {};      // and this step's mask

  FA_DEVICE Variant variant() const { return {problem}; }
  FA_DEVICE int first_query(Job const& job) const { return job.rows.start + 64 * index; }

  // Takes the next job, if there is one, and waits for its Q.
  FA_DEVICE bool next_job() {
    current = shared.slot.take(jobs);
    Job job = current.gather();
    if (!job.exists()) return false;
    range = job.others;
    whole = whole_key_tiles(Band(problem, job.sequence), first_query(job), 64, kN);
    if (kListed) list = list_of(lists, job), ahead = lists.tiles[lists.index(list, range.end - 1)];
    shared.q_ring.wait(jobs);
    return true;
  }

  // Starts to read what the list says of place n, so that it has arrived when the scores have.
  FA_DEVICE void look_up(int n) {
    if (!kListed) return;
    listed.word = __shfl_sync(~0u, ahead.word, 0);
    if (n > 0) ahead = lists.tiles[lists.index(list, n - 1)];
    if (!listed.is(ListedTile::kPartial)) return;
    if constexpr (kMaskMod) {  // The lists come without bits, which would take too much memory.
      Job job = current.gather();
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        int query = first_query(job) + Accumulator<kN>::where(thread).row(r);
        kept[r] = kept_word<false>(problem, job.batch, job.head, query, {listed.number() * kN, kN},
                                   thread.lane % 4);
      }
      __syncwarp();
      return;
    }
    unsigned* words = lists.words(list, listed.number()) + 256 * index + 64 * thread.warp;
    kept[0] = words[thread.lane], kept[1] = words[32 + thread.lane];
  }

  // region: multiplies
  FA_DEVICE void start_scores(Accumulator<kN>& s) {
    shared.k_ring.wait(tiles);
    start_product<Element, kD, false>(s, shared.q[jobs % Q_STAGES].operand(64 * index),
                                      shared.k[tiles % STAGES].operand());
  }

  template <int kPending>
  FA_DEVICE void await_scores(Accumulator<kN>& s) {
    await_products<kPending>(s);
    release(shared.k_ring, tiles);
  }

  FA_DEVICE void start_output() {
    start_product<Element, kN, true>(o, p, shared.v[(tiles - 1) % STAGES].transposed());
  }

  template <int kPending>
  FA_DEVICE void await_output() {
    await_products<kPending>(o, p);
    release(shared.v_ring, tiles - 1);
  }
  // endregion

  // region: weights
  // Hides the scores of key tile n that are masked. Returns false if it knows that all are.
  FA_DEVICE bool mask(Accumulator<kN>& s, int n) {
    auto hide = [&](int r, int c) { s(r, c) = -kInfinity; };
    if (kListed) {
      if (listed.is(ListedTile::kPartial)) for_each_hidden<kN>(kept, hide);
      return !listed.is(ListedTile::kEmpty);
    }
    if (whole.begin <= n && n < whole.end) return true;
    Job job = current.gather();
    Band band(problem, job.sequence);
    int first = first_query(job), key = n * kN;
    if (kM > kN && (key > band.last_key(first + 63) || key + kN <= band.first_key(first))) {
      return false;
    }
    auto seen_by = [&](int r) {
      int query = first + s.where(thread).row(r);
      return columns_between<kN>(thread, band.first_key(query) - key, band.last_key(query) - key);
    };
    for_each_hidden<kN>({seen_by(0), seen_by(1)}, hide);
    return true;
  }

  // Turns the products of key tile n into softmax weights.
  FA_DEVICE void softmax_step(Accumulator<kN>& s, Weights& weights, Softmax<2>& softmax, int n,
                              bool first) {
    if (n == range.begin) release(shared.q_ring, jobs);
    Job job = {};
    if (Variant::kChangesScores || Variant::kDropout) job = current.gather();
    int key = (kListed ? listed.number() : n) * kN;
    auto at = positions_of(s.where(thread), job.batch, job.head, first_query(job), key);
    variant().change(s, Band(problem, job.sequence), at);

    if (!mask(s, n)) {
      weights = {};
      weights.pin();  // or ptxas runs out of registers
      softmax.moved = false;
    } else if (!LAZY_RESCALE || first || !softmax.guess(s, weights)) {
      softmax.observe(s, true);
      softmax.exponentiate(s);
      weights.round(s);
      weights.pin();
      if (LAZY_RESCALE) softmax.plan_guess<Weights>();
      if (kShortCut && Variant::kOnlySoftcap && first) {
        float top = fmaxf(softmax.reference[0], softmax.reference[1]);
        small_scores = __all_sync(kAllLanes, top <= SmallSoftcap::kLargestTanh);
      }
      // This wait has nothing to wait for. But it is a branch, and so keeps ptxas from moving the
      // wait for P V up, ahead of the exponentials that should hide behind it.
      if (OVERLAP && tiles > 0) shared.v_ring.wait(tiles - 1);
    }
    variant().for_each_dropped<1, 2>(at, [&](int r, int c) { weights.clear(r, c); });
  }

  // The tiles from n down to this one may take the short cut. They need no mask, and none is the
  // job's last, after which Q must be released.
  FA_DEVICE int last_to_guess(Softmax<2> const& softmax, int n) const {
    return softmax.guessing && n < whole.end ? max(whole.begin, range.begin + 1) : INT_MAX;
  }

  // The short cut: softmax_step without its branches. If this fails, that step must follow.
  FA_DEVICE bool guess(Accumulator<kN>& s, Weights& weights, Softmax<2>& softmax) {
    if constexpr (Variant::kOnlySoftcap) {
      Operand const& cap = problem.options.operands[0];
      if (small_scores) {
        small_scores = softmax.try_weights(s, weights, SmallSoftcap(problem.scale, cap.number));
        return small_scores;
      }
      if (softmax.try_weights(s, weights, AnySoftcap{problem.scale, cap})) return true;
    } else {
      if (softmax.try_weights(s, weights, softmax.linear())) return true;
    }
    softmax.guessing = false;
    return false;
  }
  // endregion

  // region: step
  // Computes the weights of key tile n. Adds the tile before it to O, and then calls `added`.
  //
  // While the short cut works, it goes straight on to the next tiles, and counts n down. Nearly all
  // tiles pass through that inner loop, which is kept apart because a branch costs about 30 cycles.
  template <class Added>
  FA_DEVICE void step(Softmax<2>& softmax, int& n, bool first, Added added) {
    Accumulator<kN> s;  // (64, kN)
    Weights next;       // With overlap, P V still reads p while these are made.
    Weights& weights = OVERLAP ? next : p;
    Turns turns{index};
    int last = last_to_guess(softmax, n);
#pragma unroll 1
    for (;; --n, ++tiles) {
      look_up(n);
      turns.wait();
      if (OVERLAP) {
        start_scores(s);
        shared.v_ring.wait(tiles - 1);
        start_output();
        turns.pass();
        await_scores<1>(s);
      } else {
        start_output();
        start_scores(s);
        turns.pass();
        await_output<1>();
        added();
        shared.v_ring.wait(tiles);
        await_scores<0>(s);
      }
      if (!kShortCut || first || n < last || !guess(s, weights, softmax)) break;
      if (OVERLAP) await_output<0>(), p.copy_unsigned(next);
    }
    softmax_step(s, weights, softmax, n, first);
    if (OVERLAP) await_output<0>(), p.copy_unsigned(next), added();
    if (!first) softmax.rescale(o);
    ++tiles;
  }
  // endregion

  // region: finish
  FA_DEVICE void finish(Softmax<2>& softmax, Job const& job, CUtensorMap const& out, float* lse) {
    if (64 * index >= job.rows.length) return;
    Span span = job.sequence.queries;
    softmax.finish(o, variant().keep_scale());
    float row_lse[2] = {softmax.lse(0), softmax.lse(1)};
    if constexpr (Variant::kSinks) {
      float share[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) share[r] = variant().add_sink(row_lse[r], job.head);
      o.for_each([&](int r, int c) { o(r, c) *= share[r]; });
    }
    Fragment<Element, kDv> result;
    result.round(o);
    store_rows(thread, result, shared.o[4 * index + thread.warp], out,
               Rows(problem.queries, span, job.batch, job.head), first_query(job));
    lse += lse_index(problem, span, job.batch, job.head);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      int query = first_query(job) + o.where(thread).row(r);
      if (thread.lane % 4 == 0 && query < span.length) lse[query] = row_lse[r];
    }
  }
  // endregion

  // region: consumer
  FA_DEVICE void run(CUtensorMap const& out, float* lse) {
    if (!next_job()) return;
    Turns turns{index};
    if (index == kConsumers - 1) turns.pass();

    // The block's very first tile has none before it.
    Softmax<2> softmax(variant().unit());
    Accumulator<kN> s;
    look_up(range.end - 1);
    start_scores(s);
    await_scores<0>(s);
    softmax_step(s, p, softmax, range.end - 1, true);
    shared.v_ring.wait(tiles++);

    JobInLanes ending;
    while (true) {
      o.clear();
#pragma unroll 1
      for (int n = range.end - 2; n >= range.begin; --n) step(softmax, n, false, [] {});
      ending = current;
      ++jobs;
      if (!next_job()) break;
      // The next job's first step completes this job's O.
      Softmax<2> fresh(variant().unit());
      int n = range.end - 1;
      step(fresh, n, true, [&] { finish(softmax, ending.gather(), out, lse); });
      softmax = fresh;
      __syncwarp();  // or ptxas takes the whole loop for divergent
    }

    // And the very last tile has none after it.
    shared.v_ring.wait(tiles - 1);
    start_output();
    await_output<0>();
    finish(softmax, ending.gather(), out, lse);
    if (index == 0) turns.wait();
  }
  // endregion
};

// region: kernel
extern "C" __global__ void __launch_bounds__(kWarpgroup * (1 + kConsumers), 1) attention_forward(
    const __grid_constant__ CUtensorMap q, const __grid_constant__ CUtensorMap k,
    const __grid_constant__ CUtensorMap v, const __grid_constant__ CUtensorMap out,
    const __grid_constant__ Problem problem, const __grid_constant__ Scheduler scheduler,
    const __grid_constant__ TileLists lists, const __grid_constant__ Pages pages, float* lse) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    constexpr int kWarps = 4 * kConsumers;  // each releases a buffer for itself
    shared.q_ring.init(kWarps);
    shared.k_ring.init(kWarps);
    shared.v_ring.init(kWarps);
    shared.slot.ring.init(32 * (kWarps + 2));
    fence_barrier_init();
  }
  __syncthreads();
  specialize<kConsumers>(
      [&](int warp) { produce(shared, problem, scheduler, lists, pages, {q, k, v}, warp); },
      [&](int index) { Consumer{shared, problem, lists, index}.run(out, lse); });
}
// endregion
