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
// over jobs in global memory.
#include "sm90_backward_edges.cuh"
#include "sm90_jobs.cuh"
#include "softmax.cuh"

using namespace fa;

constexpr int kOwnPieces = kPieces / kConsumers;

union Staging {
  Tile<16, kSplitKeys ? kD : kSlab> rows;               // of dK or dV
  float4 quads[DQ_BY_TMA ? sizeof(WarpSums) / 16 : 1];  // of dQ
};

struct Shared {
  Tile<kN, kD> k[1], v[1];
  Tile<kM, kD> q[STAGES], dout[STAGES];
  Tile<kM, kN> ds[2];
  Staging staging[4 * kConsumers];  // one for each warp
  RowTerms terms[STAGES];
  Ring<1> k_ring, v_ring;
  Ring<STAGES> q_ring;  // Q, dO and the terms
  Mbarrier ds_written;
  Mailbox mailbox;
};

struct Maps {
  CUtensorMap const &q, &k, &v, &dout, &dk, &dv;
};

// region: backward_producer
FA_DEVICE Job plan(Problem const& problem, Work work) {
  Sequence sequence(problem, work.batch);
  Band band(problem, sequence);
  int key = work.rank * kN;  // the first keys are seen by the most queries
  Span rows{key, min(kN, band.keys - key)};
  return {work.batch, work.head, rows, sequence, query_tiles(band, key, kN, kM)};
}

// One warp draws the jobs and loads their K and V. Another streams the queries' side.
FA_DEVICE void produce(Shared& shared, Problem const& problem, Queue const& queue,
                       Scratch const& scratch, Maps maps, int parts, int warp) {
  if (warp == 0 && elect_one()) {
    queue.serve(
        shared.mailbox, problem.batch, [&](Work work) { return plan(problem, work); },
        [&](Job const& job, uint32_t n) {
          Rows keys(problem.keys, job.sequence.keys, job.batch, job.head / parts);
          prefetch_tile<kD>(maps.k, keys, job.rows.start);  // the job before holds K to its end
          load_item(shared.v, shared.v_ring, n, maps.v, keys, job.rows.start);
          load_item(shared.k, shared.k_ring, n, maps.k, keys, job.rows.start);
        });
  }
  if (warp != 1) return;
  uint32_t tiles = 0;
  shared.mailbox.for_each([&](Job const& job) {
#pragma unroll 1
    for (int head = job.head * problem.group; head < (job.head + 1) * problem.group; ++head) {
      Span span = job.sequence.queries;
      Rows queries(problem.queries, span, job.batch, head);
      RowTerms* terms = scratch.terms + scratch.first_tile(problem.queries, span, job.batch, head);
#pragma unroll 1
      for (int m = job.others.begin; m < job.others.end; ++m, ++tiles) {
        if (!elect_one()) continue;
        int stage = tiles % STAGES;
        Mbarrier& landed = shared.q_ring.acquire(tiles, 2 * shared.q->kBytes + sizeof(RowTerms));
        load_tile(shared.q[stage], maps.q, queries, m * kM, landed);
        load_tile(shared.dout[stage], maps.dout, queries, m * kM, landed);
        bulk_load(&shared.terms[stage], terms + m, sizeof(RowTerms), landed);
      }
    }
  });
}
// endregion

// A thread's entries of one of a tile's RowTerms.
struct Terms {
  float2 pairs[kM / 8];

  FA_DEVICE Terms(Thread thread, const float* terms) {
    auto where = Accumulator<kM>::where(thread);
#pragma unroll
    for (int i = 0; i < kM / 8; ++i) {
      pairs[i] = *reinterpret_cast<const float2*>(terms + where.column(2 * i));
    }
  }
  FA_DEVICE float operator[](int c) const { return c % 2 ? pairs[c / 2].y : pairs[c / 2].x; }
};

struct Consumer {
  Shared& shared;
  Problem const& problem;
  Scratch const& scratch;
  int index;
  Thread thread;
  uint32_t jobs = 0, tiles = 0;     // finished
  Accumulator<kOwnColumns> dk, dv;  // (64 keys, kOwnColumns)
  Fragment<Element, kM> p, ds;      // (64 keys, kM)

  FA_DEVICE int own_key() const { return kSplitKeys ? 64 * index : 0; }
  FA_DEVICE int own_slab() const { return kSplitKeys ? 0 : kOwnColumns / kSlab * index; }
  FA_DEVICE Staging& staging() const { return shared.staging[4 * index + thread.warp]; }

  // region: backward_scores
  // Recomputes Pᵀ for query tile m from the forward pass's LSE, and gets dSᵀ from it. `meanwhile`
  // runs behind the two products.
  template <class Meanwhile>
  FA_DEVICE void differentiate(Job const& job, int head, int m, bool last, Meanwhile meanwhile) {
    int stage = tiles % STAGES, key = job.rows.start + own_key();
    Accumulator<kM> s, dp;  // (64 keys, kM)
    shared.q_ring.wait(tiles);
    start_product<Element, kD, false>(s, shared.k->operand(own_key()), shared.q[stage].operand());
    start_product<Element, kD, false>(dp, shared.v->operand(own_key()),
                                      shared.dout[stage].operand());
    meanwhile();

    await_products<1>(s);
    Band band(problem, job.sequence);
    if (is_partial(band, m * kM, kM, key, 64)) {
      auto at = positions_of<true>(s.where(thread), job.batch, head, m * kM, key);
      apply_mask(Transposed<RowView<2, kM / 4, 0, 4>>{s.values}, band, at);
    }
    Terms lse(thread, shared.terms[stage].lse);
    float scale_log2 = problem.scale * kLog2e;
    s.for_each([&](int r, int c) { s(r, c) = fast_exp2(s(r, c) * scale_log2 - lse[c]); });

    await_products<0>(dp);
    Terms delta(thread, shared.terms[stage].delta);
    dp.for_each([&](int r, int c) { dp(r, c) = s(r, c) * (dp(r, c) - delta[c]); });
    p.round(s);
    ds.round(dp);
    if (last) release(shared.v_ring, jobs);
  }
  // endregion

  // region: backward_dq
  // Piece i of this warpgroup's dQ, for the last tile that both have finished.
  FA_DEVICE void start_dq(Accumulator<kPieceRows>& dq, int i) {
    Piece piece(kOwnPieces * index + i);
    start_product<Element, kN, false>(dq, shared.k->transposed(piece.slab),
                                      shared.ds[(tiles - 1) % 2].operand(piece.row));
  }

  FA_DEVICE float4* sums_of(int64_t tile, int i) const {
    return scratch.dq[tile][kOwnPieces * index + i][thread.warp].quads[0];
  }

  // Adds it to the sums, or with DQ_BY_TMA, stages it for send_dq.
  FA_DEVICE void write_dq(Accumulator<kPieceRows>& dq, int64_t tile, int i) {
    if (tile < 0) return;
    if (DQ_BY_TMA) reclaim_staging();
#pragma unroll
    for (int j = 0; j < kPieceRows / 8; ++j) {
      float4 quad{dq.values[4 * j], dq.values[4 * j + 1], dq.values[4 * j + 2],
                  dq.values[4 * j + 3]};
      if (DQ_BY_TMA) {
        staging().quads[32 * j + thread.lane] = quad;
      } else {
        atomicAdd(sums_of(tile, i) + 32 * j + thread.lane, quad);
      }
    }
  }

  FA_DEVICE void send_dq(int64_t tile) {
    if (DQ_BY_TMA && tile >= 0)
      bulk_add(&sums_of(tile, 0)->x, &staging().quads->x, sizeof(WarpSums));
  }
  // endregion

  // region: backward_step
  // Adds this tile to dK and dV, and computes dQ for the tile `before`: a step late, so
  // that the other warpgroup has had time to write its half of that dS. A job's first tile has none
  // before it (-1), and that product is thrown away.
  FA_DEVICE void accumulate(int64_t before) {
    Accumulator<kPieceRows> dq;  // (64 columns, kPieceRows)
    // Both warpgroups have now written the last dS, and have finished with the one before it.
    shared.ds_written.wait((tiles - 1) % 2);
    start_dq(dq, 0);
    if (kSplitKeys || index == 0) {
#pragma unroll
      for (int k = 0; k < kM / 16; ++k) {
        ds.store_transposed(thread.lane, k, shared.ds[tiles % 2], 16 * k,
                            own_key() + 16 * thread.warp);
      }
    }
    start_product<Element, kM, true>(dv, p, shared.dout[tiles % STAGES].transposed(own_slab()));
    await_products<1>(dq);
    write_dq(dq, before, 0);
    if (kOwnPieces == 2) start_dq(dq, 1);
    start_product<Element, kM, true>(dk, ds, shared.q[tiles % STAGES].transposed(own_slab()));
    if (kOwnPieces == 2) {
      await_products<1>(dq);
      write_dq(dq, before, 1);
    }
    await_products<0>(dv, dk, p, ds);
    shared.q_ring.release(tiles++);  // each lane, for its own reads of the terms
  }

  // Shows what accumulate() wrote to the other warpgroup (dS) and to TMA (dQ). The fence in this
  // waits for all of the warp's shared-memory traffic, so it is best done behind a product.
  FA_DEVICE void publish(int64_t before) {
    send_staging([&] {
      shared.ds_written.arrive();
      send_dq(before);
    });
  }
  // endregion

  // region: backward_consumer
  // Goes through the job's query tiles, for each query head that shares these keys.
  FA_DEVICE void sweep(Job const& job) {
    auto [begin, end] = job.others;
    int head = job.head * problem.group, m = begin, steps = problem.group * (end - begin);
    int64_t tile = scratch.first_tile(problem.queries, job.sequence.queries, job.batch, head) + m;
    int64_t before = -1;
    differentiate(job, head, m, steps == 1, [] {});
#pragma unroll 1
    while (--steps) {
      accumulate(before);
      int64_t next = tile + 1;
      if (++m == end) m = begin, ++head, next += scratch.tiles_of_head - (end - begin);
      differentiate(job, head, m, steps == 1, [&] { publish(before); });
      before = tile, tile = next;
    }
    accumulate(before);
    publish(before);

    shared.ds_written.wait((tiles - 1) % 2);
#pragma unroll
    for (int i = 0; i < kOwnPieces; ++i) {
      Accumulator<kPieceRows> dq;
      start_dq(dq, i);
      await_products<0>(dq);
      if (i == kOwnPieces - 1) release(shared.k_ring, jobs);
      write_dq(dq, tile, i);
    }
    if (DQ_BY_TMA) send_staging([&] { send_dq(tile); });
  }

  FA_DEVICE void run(Job const& job, Maps maps) {
    dk.clear();
    dv.clear();
    shared.k_ring.wait(jobs);
    shared.v_ring.wait(jobs);
    if (job.others.begin < job.others.end) {
      sweep(job);
    } else {
      release(shared.k_ring, jobs);
      release(shared.v_ring, jobs);
    }
    ++jobs;

    Rows keys(problem.keys, job.sequence.keys, job.batch, job.head);
    Fragment<Element, kOwnColumns> result;
    int key = job.rows.start + own_key();
    result.round(dv);
    store_rows(thread, result, staging().rows, maps.dv, keys, key, own_slab() * kSlab);
    result.round(dk, problem.scale);
    store_rows(thread, result, staging().rows, maps.dk, keys, key, own_slab() * kSlab);
  }
  // endregion
};

// To make more jobs, a key head's group of query heads may be cut into `parts`. Each is then a head
// of dK and dV, and problem.group is its size.
extern "C" __global__ void __launch_bounds__(kWarpgroup * (1 + kConsumers), 1)
    attention_backward(const __grid_constant__ CUtensorMap q, const __grid_constant__ CUtensorMap k,
                       const __grid_constant__ CUtensorMap v,
                       const __grid_constant__ CUtensorMap dout,
                       const __grid_constant__ CUtensorMap dk,
                       const __grid_constant__ CUtensorMap dv,
                       const __grid_constant__ Problem problem, const __grid_constant__ Queue queue,
                       const __grid_constant__ Scratch scratch, int parts) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  if (threadIdx.x == 0) {
    constexpr int kWarps = 4 * kConsumers;
    shared.k_ring.init(kWarps);
    shared.v_ring.init(kWarps);
    shared.q_ring.init(32 * kWarps);
    shared.ds_written.init(kWarps);
    shared.mailbox.ring.init(32 * (kWarps + 1));
    fence_barrier_init();
  }
  // The very first product for dQ, which is thrown away, reads this.
  for (int i = threadIdx.x; i < shared.ds->kBytes / 16; i += blockDim.x) {
    reinterpret_cast<uint4*>(shared.ds[1].slabs)[i] = {};
  }
  fence_async_shared();
  __syncthreads();
  Maps maps{q, k, v, dout, dk, dv};
  specialize<kConsumers>(
      [&](int warp) { produce(shared, problem, queue, scratch, maps, parts, warp); },
      [&](int index) {
        Consumer consumer{shared, problem, scratch, index};
        shared.mailbox.for_each([&](Job const& job) { consumer.run(job, maps); });
      });
}
