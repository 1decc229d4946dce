// How the two blocks of a cluster, on neighbouring SMs, share jobs and tiles.
#pragma once

#include "sm90_copy.cuh"
#include "sm90_jobs.cuh"

namespace fa {

// The address of the same place in the shared memory of the block with this rank.
FA_DEVICE uint32_t address_in_block(const void* own, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
  return address;
}

// In a cluster, a shared address has the block's rank in its top byte. A descriptor must not.
template <class Operand>
FA_DEVICE Operand without_rank(Operand operand) {
  return {operand.start & 0xffff};
}

// Says to both blocks, for the whole warp, that it has finished with item n of a ring.
template <int kStages>
FA_DEVICE void release_in_both(Thread thread, Ring<kStages>& ring, uint32_t n) {
  __syncwarp();
  if (thread.lane < 2) ring.empty[ring.stage(n)].arrive_in_block(thread.lane);
}

// One thread of each block loads every second slab of a tile, from `first_slab` on, into both
// blocks. So the tile is read from L2 only once. All of its bytes count toward `landed` in each.
template <class Tile>
FA_DEVICE void load_into_both(Tile& tile, CUtensorMap const& map, Rows rows, int row,
                              Mbarrier& landed, int first_slab) {
#pragma unroll
  for (int i = 0; i < Tile::kSlabs; i += 2) {
    int s = first_slab + i;
    if (s >= Tile::kSlabs) break;
    tma_multicast(tile.slabs[s], map, landed, 0b11, rows.at(row, s * kSlab).coordinates);
  }
}

// One thread copies bytes from its block's shared memory to the other's. `to` and `landed` are
// given as the same places in this block.
FA_DEVICE void send_to_other(void* to, const void* from, uint32_t bytes, Mbarrier& landed) {
  uint32_t other = cluster_rank() ^ 1;
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(address_in_block(to, other)), "r"(shared_address(from)), "r"(bytes),
        "r"(address_in_block(&landed, other))
      : "memory");
}

// Block 0 draws the pair's jobs, and tells block 1 their indices through this.
struct SharedDraws {
  Ring<1> ring;  // `full` is used in block 1, and `empty` in block 0
  unsigned index;

  // For one thread of each block: the pair's draw number n.
  FA_DEVICE unsigned draw(Scheduler const& scheduler, unsigned jobs, uint32_t n) {
    if (cluster_rank() == 1) {
      ring.full[0].arrive_and_expect(sizeof index);
      ring.wait(n);
      unsigned drawn = index;
      ring.empty[0].arrive_in_block(0);
      return drawn;
    }
    unsigned pairs = gridDim.x / 2;
    unsigned drawn = atomicInc(scheduler.drawn, (scheduler.persistent ? jobs : 0) + pairs - 1);
    ring.empty[0].wait(ring.round(n) ^ 1);
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
                 :
                 : "r"(address_in_block(&index, 1)), "r"(drawn), "r"(address_in_block(ring.full, 1))
                 : "memory");
    return drawn;
  }

  // As Scheduler::serve<true>, but both blocks get the same jobs.
  template <class Plan, class Begin>
  FA_DEVICE void serve(Scheduler const& scheduler, JobSlot& slot, int batch_size, Plan plan,
                       Begin begin) {
    unsigned jobs = scheduler.packed_jobs ? *scheduler.packed_jobs : scheduler.jobs;
    uint32_t n = 0;
    for (uint32_t draws = 0; draws == 0 || scheduler.persistent; ++draws) {
      unsigned i = draw(scheduler, jobs, draws);
      if (i >= jobs) break;
      Job job = plan(scheduler.work(i, batch_size));
      if (!job.exists()) continue;
      slot.post(job);
      begin(job, n++);
      slot.await_empty(n);
    }
    slot.post(Job{});
  }
};

}  // namespace fa
