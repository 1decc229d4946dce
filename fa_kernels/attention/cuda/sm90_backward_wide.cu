// Attention's backward pass for Hopper, with head dims 192 and 256. Read sm90_backward.cu first.
//
// At these widths, one SM's registers hold dK and dV of only 64 keys. Jobs that small would pass
// twice as much of Q, dO and dQ through L2 for each FLOP, and wait for L2. So a job of 128 keys
// belongs to a pair of blocks, each with 64 of the keys:
//
//     warpgroup 0     Sᵀ  = K Qᵀ       Pᵀ  = exp(Sᵀ - lse)        dV += Pᵀ dO
//     warpgroup 1     dPᵀ = V dOᵀ      dSᵀ = Pᵀ (dPᵀ - delta)     dK += dSᵀ Q
//     all four        64 columns each of dQᵀ += Kᵀ dSᵀ, over all 128 keys
//
// Q and dO are read once, and land in both blocks. Warpgroup 0 writes Pᵀ to shared memory (times
// the slope of any score rules: the "factors"). Warpgroup 1 replaces it with dSᵀ, and sends a copy
// to the other block. This file has the consumers' steps, and its headers have the rest:
//
//     sm90_backward_wide_loads.cuh   the shared memory, and the producer
//     sm90_backward_scores.cuh       Pᵀ and dSᵀ, with masks, rules and dropout
//     sm90_backward_wide_dq.cuh      the last product
#include "sm90_backward_scores.cuh"
#include "sm90_backward_wide_dq.cuh"
#include "sm90_preprocess.cuh"

using namespace fa;

static_assert(kD == kDv && kD % kSlab == 0);
static_assert(!kFolded && STAGES == 2 && K_STAGES == 1, "this kernel lacks these switches");
static_assert(!kCapturedGradients, "these need a warpgroup that has both P and dP");

// Shared memory is the busiest unit, so the first columns of K or V stay in spare registers.
// Dropout and a score_mod leave fewer to spare.
constexpr int kHeldColumns = Variant::kDropout || kScoreMod ? 64 : kD == 192 ? 192 : 128;

template <int kIndex>
struct Consumer {
  static constexpr bool kKeepsDv = kIndex == 0;  // or else dK
  // The product for dQ runs behind the arithmetic, unless that would hold up P with dropout.
  static constexpr bool kEarlyDq = !(kKeepsDv && Variant::kDropout);
  Shared& shared;
  Problem const& problem;
  Scratch const& scratch;
  TileLists const& lists;
  Maps maps;
  Thread thread;
  uint32_t jobs = 0, tiles = 0;  // finished
  JobInLanes current;
  Fragment<Element, kHeldColumns> held;
  Accumulator<kD> total;  // dV or dK: (64 keys, kD)
  PendingDq<kIndex> pending{shared, problem, scratch, maps.dq, thread};

  FA_DEVICE int own_key() const { return kOwnKeys * cluster_rank(); }
  FA_DEVICE auto& k_or_v() const { return kKeepsDv ? shared.k : shared.v; }
  FA_DEVICE WarpDs& own_ds() const { return shared.ds[tiles % 2][thread.warp]; }

  FA_DEVICE void run() {
    for (;; ++jobs) {
      // Without these shuffles, ptxas works out descriptors in each lane.
      tiles = __shfl_sync(~0u, tiles, 0), jobs = __shfl_sync(~0u, jobs, 0);
      current = shared.slot.take(jobs);
      Job job = current.gather();
      if (!job.exists()) return;
      total.clear();
      shared.k_ring.wait(jobs);
      if (!kKeepsDv) shared.v_ring.wait(jobs);
      if (int steps = problem.group * (job.others.end - job.others.begin)) {
        sweep(steps);
      } else {
        release(shared.k_ring, jobs);
        if (!kKeepsDv) release(shared.v_ring, jobs);
      }
      store();
      __syncwarp();  // or ptxas takes the whole loop for divergent
    }
  }

  FA_DEVICE void sweep(int steps) {
#pragma unroll
    for (int k = 0; k < kHeldColumns / 16; ++k) {
      held.load(thread.lane, k, k_or_v(), 16 * thread.warp, 16 * k);
    }
    step<false>(steps == 1);
#pragma unroll 1
    while (--steps) step<true>(steps == 1);

    Scores dq;
    pending.start(dq, tiles - 1);
    await_products<0>(dq);
    release(shared.k_ring, jobs);
    pending.add(dq, tiles - 1, current);
  }

  // All steps but a job's first have a pending dQ.
  template <bool kPending>
  FA_DEVICE void step(bool last) {
    Scores s, dq;
    RoundedScores weights;  // Pᵀ or dSᵀ
    (kKeepsDv ? shared.q_ring : shared.dout_ring).wait(tiles);
    RowTerms const& terms = shared.terms[tiles % kTermStages];
    start_scores(s);
    ScoreTile tile(problem, lists, thread, current, shared.steps[tiles], own_key());
    if (kPending && kEarlyDq) pending.start(dq, tiles - 1);
    await_products<kPending && kEarlyDq>(s, held);

    if constexpr (kKeepsDv) {
      find_weights(weights, tile, s, Terms(thread, terms.lse));
    } else {
      shared.q_ring.wait(tiles);  // first, because releasing dO lets the next Q use this barrier
      release_in_both(thread, shared.dout_ring, tiles);
      if (last) release(shared.v_ring, jobs);
      find_ds(weights, tile, s, Terms(thread, terms.delta));
    }

    if (kPending && !kEarlyDq) pending.start(dq, tiles - 1);
    auto& streamed = kKeepsDv ? shared.dout(tiles) : shared.q(tiles);
    start_product<Element, kM, true>(total, weights, without_rank(streamed.transposed()));
    if (!kKeepsDv) send_ds();
    shared.terms_ring.release(tiles);  // each lane, for its own reads
    if (kPending) await_products<1>(dq), pending.add(dq, tiles - 1, current);
    await_products<0>(total, weights);
    release_in_both(thread, kKeepsDv ? shared.dout_ring : shared.q_ring, tiles);
    pending.step = tile.summary, ++tiles;
    __syncwarp();  // or ptxas takes the loop over steps for divergent
  }

  // Starts Sᵀ or dPᵀ, as start_product would, but with part of the A operand in registers.
  FA_DEVICE void start_scores(Scores& s) {
    auto a = without_rank(unforeseen(k_or_v(), tiles).operand());
    auto b = without_rank((kKeepsDv ? shared.q(tiles) : shared.dout(tiles)).operand());
    held.pin();
    wgmma_fence();
    wgmma<Element, kM, false, false>(s.values, held.pairs[0], b.at(0));
#pragma unroll
    for (int k = 16; k < kHeldColumns; k += 16) {
      wgmma<Element, kM, true, false>(s.values, held.pairs[k / 16], b.at(k));
    }
#pragma unroll
    for (int k = kHeldColumns; k < kD; k += 16) {
      wgmma<Element, kM, true, false, false>(s.values, a.at(k), b.at(k));
    }
    wgmma_commit();
  }

  // The lane's address for the warp's 16 keys, and queries 16 k to 16 k + 15.
  FA_DEVICE uint32_t ds_chunk(int k) const {
    return shared_address(own_ds().blocks[2 * k]) + 16 * thread.lane;
  }

  FA_DEVICE void find_weights(RoundedScores& p, ScoreTile& tile, Scores& s, Terms const& lse) {
    RoundedScores factors;
    tile.find_weights(s, p, lse, s, nullptr);
    factors.round(s);
    tile.for_each_dropped([&](int r, int c) { p.clear(r, c); });
    tile.clear_hidden(p, factors);
    shared.ds_ring.empty[tiles % 2].wait(shared.ds_ring.round(tiles) ^ 1);
#pragma unroll
    for (int k = 0; k < kM / 16; ++k) factors.store_transposed(k, ds_chunk(k));
    __syncwarp();
    if (elect_one()) shared.ds_ring.full[tiles % 2].arrive();
    shared.dout_ring.wait(tiles);
  }

  FA_DEVICE void find_ds(RoundedScores& ds, ScoreTile& tile, Scores& dp, Terms const& delta) {
    RoundedScores factors;
    tile.for_each_dropped([&](int r, int c) { dp(r, c) = 0; });
    shared.ds_ring.wait(tiles);
#pragma unroll
    for (int k = 0; k < kM / 16; ++k) factors.load_transposed(k, ds_chunk(k));
    tile.find_ds(ds, factors, dp, delta);
#pragma unroll
    for (int k = 0; k < kM / 16; ++k) ds.store_transposed(k, ds_chunk(k));
  }

  // The fence waits for all of the warp's shared-memory traffic, so this is best behind a product.
  FA_DEVICE void send_ds() {
    fence_async_shared();
    __syncwarp();
    if (!elect_one()) return;
    Mbarrier& ready = shared.steps.ready[shared.steps.ring.stage(tiles)];
    send_to_other(&own_ds() + kOwnKeys / 16, &own_ds(), sizeof(WarpDs), ready);
    ready.arrive_and_expect(sizeof(WarpDs));  // The other block sends as much.
  }

  FA_DEVICE void store() {
    Fragment<Element, kD> rounded;
    rounded.round(total, kKeepsDv ? Variant{problem}.keep_scale() : problem.scale);
    Job job = current.gather();
    Rows keys(problem.keys, job.sequence.keys, job.batch, job.head);
    store_rows(thread, rounded, shared.staging[4 * kIndex + thread.warp],
               kKeepsDv ? maps.dv : maps.dk, keys, job.rows.start + own_key());
  }
};

// The arguments are those of sm90_backward.cu.
extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(kWarpgroup * (1 + kConsumers), 1)
    attention_backward(
        const __grid_constant__ CUtensorMap q, const __grid_constant__ CUtensorMap k,
        const __grid_constant__ CUtensorMap v, const __grid_constant__ CUtensorMap dout,
        const __grid_constant__ CUtensorMap dq, const __grid_constant__ CUtensorMap dk,
        const __grid_constant__ CUtensorMap dv, const __grid_constant__ Problem problem,
        const __grid_constant__ Scheduler scheduler, const __grid_constant__ Scratch scratch,
        const __grid_constant__ TileLists lists, int parts, int deterministic) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) shared.init_barriers();
  __syncwarp();
  cluster_sync();
  Maps maps{q, k, v, dout, dq, dk, dv};
  specialize<kConsumers>(
      [&](int warp) {
        Producer{shared, problem, scratch, lists, maps}.run(warp, scheduler, parts, deterministic);
      },
      [&](int index) {
        if (index == 0) {
          Consumer<0>{shared, problem, scratch, lists, maps}.run();
        } else {
          Consumer<1>{shared, problem, scratch, lists, maps}.run();
        }
      });
  __syncwarp();
  cluster_sync();  // A block's shared memory must outlast the other's use of it.
}
