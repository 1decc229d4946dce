// Attention's backward pass for Hopper.
//
// A job is kN keys of one key/value head. Their K and V stay in shared memory, and their dK and dV
// in registers, while the tiles of every query that sees them stream past. All is transposed, with
// keys down and queries across, so that Pᵀ and dSᵀ are A operands as they lie in the registers:
//
//     Sᵀ  = K Qᵀ      Pᵀ  = exp(Sᵀ - lse)        dV  += Pᵀ dO
//     dPᵀ = V dOᵀ     dSᵀ = Pᵀ (dPᵀ - delta)     dK  += dSᵀ Q      dQᵀ += Kᵀ dSᵀ
//
// Only the last product needs both warpgroups' keys: dS meets in shared memory, and dQ is summed
// over jobs in global memory. This file has the consumers' steps, and its headers have the rest:
//
//     sm90_backward_loads.cuh    the shared memory, and the producer
//     sm90_backward_scores.cuh   Pᵀ and dSᵀ, with masks, rules and dropout
//     sm90_backward_dq.cuh       the last product
#include "sm90_backward_dq.cuh"
#include "sm90_backward_scores.cuh"
#include "sm90_preprocess.cuh"

using namespace fa;

// A warpgroup that keeps dK and dV of 64 keys. Of a tile's dQ it computes kOwnPanels panels.
template <int kOwnPanels>
struct Consumer {
  Shared& shared;
  Problem const& problem;
  Scratch const& scratch;
  TileLists const& lists;
  Maps maps;
  int index;
  Thread thread;
  uint32_t jobs = 0, tiles = 0;  // finished
  JobInLanes current;
  Accumulator<kD> dk;  // (64 keys, kD)
  Accumulator<kDv> dv;
  RoundedScores p, ds;
  PendingDq<kOwnPanels> pending{shared, problem, scratch, maps.dq, index, thread};
  uint32_t ds_chunk;  // the lane's place in dS, which is moved as a SumsPointer is

  FA_DEVICE int own_key() const { return 64 * index; }

  FA_DEVICE void run() {
    ds_chunk = ds.transposed_chunk(thread.lane, shared.ds[1], 0, own_key() + 16 * thread.warp);
    for (;;) {
      current = shared.slot.take(jobs);
      Job job = current.gather();
      int steps = job.exists() ? problem.group * (job.others.end - job.others.begin) : 0;
      if (K_STAGES == 2 && !steps && pending.exists()) pending.finish_alone(tiles - 1);
      if (!job.exists()) return;
      dk.clear();
      dv.clear();
      shared.k_ring.wait(jobs);
      shared.v_ring.wait(jobs);
      if (!steps) {
        release(shared.k_ring, jobs);
        release(shared.v_ring, jobs);
      }
      sweep(steps);
      if (K_STAGES == 1) pending.job = current, pending.job_number = jobs;
      if (K_STAGES == 1 && pending.exists()) pending.finish_alone(tiles - 1);
      ++jobs;
      store(dv, Variant{problem}.keep_scale(), maps.dv);
      store(dk, problem.scale, maps.dk);
      __syncwarp();  // or ptxas takes the whole loop for divergent
    }
  }

  FA_DEVICE void sweep(int steps) {
    // Without these shuffles, ptxas works out descriptors in each lane.
    tiles = __shfl_sync(~0u, tiles, 0), jobs = __shfl_sync(~0u, jobs, 0);
    if (K_STAGES == 2) pending.job_number = __shfl_sync(~0u, pending.job_number, 0);
    pending.step.word = __shfl_sync(~0u, pending.step.word, 0);
#pragma unroll 1
    for (; steps; --steps) {
      Step::Summary step = differentiate(steps == 1);
      if (K_STAGES == 1) pending.job = current;
      accumulate();
      pending.step = step, pending.job = current, pending.job_number = jobs;
    }
  }

  // The first half of a step: recomputes Pᵀ from the forward pass's LSE, and gets dSᵀ from it.
  FA_DEVICE Step::Summary differentiate(bool last) {
    int stage = tiles % STAGES, zero = unforeseen_zero(tiles);
    RowTerms const& terms = shared.terms[stage];
    Scores s, dp;
    Halves halves;
    shared.q_ring.wait(tiles);
    start_with_terms(s, shared.k[jobs % K_STAGES + zero], own_key(), shared.q[stage], terms.lse,
                     halves);
    start_with_terms(dp, shared.v[zero], own_key(), shared.dout[stage], terms.delta, halves);
    if (pending.exists()) shared.steps.report_ds(tiles - 1);
    ScoreTile tile(problem, lists, thread, current, shared.steps[tiles], own_key());

    // The exponentials run behind the product for dP. But if there are terms to load and subtract,
    // it is faster to have dP too, and do that between the exponentials.
    await_products<kFolded>(s);
    if (!kFolded) dp.pin();
    tile.find_weights(s, p, Terms(thread, terms.lse), dp, terms.delta);
    if (kFolded) p.pin(), await_products<0>(dp);
    tile.for_each_dropped([&](int r, int c) { p.clear(r, c), dp(r, c) = 0; });
    tile.find_ds(ds, s, dp, Terms(thread, terms.delta));
    halves.pin();
    tile.clear_hidden(p, ds);
    if (last) release(shared.v_ring, jobs);
    return tile.summary;
  }

  // The second half: adds this step to dV and dK, and computes the pending dQ.
  FA_DEVICE void accumulate() {
    auto close_pending = [&] {
      shared.steps.report_added(tiles - 1);
      if (K_STAGES == 2 && pending.job_number != jobs) release(shared.k_ring, pending.job_number);
    };
    ds_chunk += tiles % 2 ? sizeof *shared.ds : -sizeof *shared.ds;
    if (!pending.step.is(Step::kLast | Step::kEnd)) {  // The usual case.
      pending.await_ds(tiles - 1);
      multiply_and_add_dq();
      close_pending();
      await_dv_and_dk();
    } else if (!pending.exists()) {
      start_dv(), start_dk();
      write_ds();
      await_dv_and_dk();
    } else {
      pending.await_ds(tiles - 1);
      pending.write(0, [&] { write_ds(), start_dv(), start_dk(); }, [&] { await_dv_and_dk(); });
      if constexpr (kOwnPanels == 2) pending.write(1, [] {}, [] {});
      close_pending();
    }
    shared.q_ring.release(tiles++);  // each lane, for its own reads of the terms
    __syncwarp();                    // or ptxas takes the loop over steps for divergent
  }

  // Starts the three products, and adds dQ to the sums while the others run.
  FA_DEVICE void multiply_and_add_dq() {
    Accumulator<kPanelRows> dq;
    pending.start(dq, 0);
    if constexpr (kOwnPanels == 2) {  // There are registers for one panel at a time.
      write_ds();
      start_dv();
      pending.template add<1>(dq, 0);
      pending.start(dq, 1);
      start_dk();
      pending.template add<1>(dq, 1);
    } else if constexpr (kM == 128) {  // dS is twice as large, and would hold up dV.
      start_dv();
      write_ds();
      start_dk();
      pending.template add<2>(dq, 0);
    } else {
      write_ds();
      start_dv();
      pending.template add<1>(dq, 0);
      start_dk();
    }
  }

  FA_DEVICE void write_ds() {
#pragma unroll
    for (int k = 0; k < kM / 16; ++k)
      ds.store_transposed(k, ds_chunk + 16 * k * sizeof(Element[kSlab]));
  }
  FA_DEVICE void start_dv() {
    start_product<Element, kM, true>(dv, p, shared.dout[tiles % STAGES].transposed());
  }
  FA_DEVICE void start_dk() {
    start_product<Element, kM, true>(dk, ds, shared.q[tiles % STAGES].transposed());
  }
  FA_DEVICE void await_dv_and_dk() { await_products<0>(dv, p), await_products<0>(dk, ds); }

  template <int kWidth>
  FA_DEVICE void store(Accumulator<kWidth> const& total, float factor, CUtensorMap const& map) {
    Fragment<Element, kWidth> rounded;
    rounded.round(total, factor);
    Job job = current.gather();
    Rows keys(problem.keys, job.sequence.keys, job.batch, job.head);
    store_rows(thread, rounded, shared.staging[4 * index + thread.warp], map, keys,
               job.rows.start + own_key());
  }
};

// The query heads of a key head may be cut into `parts`, with jobs of their own. Each is then a
// head of dK and dV, and problem.group is its size.
extern "C" __global__ void __launch_bounds__(kWarpgroup * (1 + kConsumers), 1) attention_backward(
    const __grid_constant__ CUtensorMap q, const __grid_constant__ CUtensorMap k,
    const __grid_constant__ CUtensorMap v, const __grid_constant__ CUtensorMap dout,
    const __grid_constant__ CUtensorMap dq, const __grid_constant__ CUtensorMap dk,
    const __grid_constant__ CUtensorMap dv, const __grid_constant__ Problem problem,
    const __grid_constant__ Scheduler scheduler, const __grid_constant__ Scratch scratch,
    const __grid_constant__ TileLists lists, int parts, int deterministic) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) shared.init_barriers();
  __syncthreads();
  Maps maps{q, k, v, dout, dq, dk, dv};
  specialize<kConsumers>(
      [&](int warp) {
        Producer{shared, problem, scratch, lists, maps}.run(warp, scheduler, parts, deterministic);
      },
      [&](int index) {
        if constexpr (kPanels % 2 == 0) {
          Consumer<kPanels / 2>{shared, problem, scratch, lists, maps, index}.run();
        } else if (index == 0) {
          Consumer<kPanels / 2>{shared, problem, scratch, lists, maps, 0}.run();
        } else {
          Consumer<kPanels / 2 + 1>{shared, problem, scratch, lists, maps, 1}.run();
        }
      });
}
