// Hopper's asynchronous machinery, one PTX instruction a function: mbarriers, TMA, named barriers,
// clusters, and WGMMA's fences. It needs nothing of CuTe.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace fa::hopper {

constexpr int kWarpgroup = 128;  // threads

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// True in one lane of the warp.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The shuffle tells the compiler that the whole warp agrees, so it may use uniform registers.
__device__ inline int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0); }

// region: mbarrier
// A barrier in shared memory. Its phase ends, and the next begins, when `arrivals` threads have
// arrived and all the bytes that they announced have landed.
struct alignas(8) Mbarrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  __device__ void arrive_and_expect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives at this same barrier in another block of the cluster.
  __device__ void arrive_in_block(uint32_t rank) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "  mapa.shared::cluster.u32 remote, %0, %1;\n"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  // Waits until the phase of this parity has ended. On a new barrier, parity 1 has.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "  AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @!ended bra AGAIN; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  __device__ uint32_t address() const { return shared_address(this); }
};
// endregion

// region: ring
// The barriers of a ring of buffers between one producer and its consumers. Each side counts the
// items that it has handled: item n uses buffer n % kStages, in round n / kStages.
template <int kStages>
struct Ring {
  Mbarrier full[kStages], empty[kStages];

  __device__ static uint32_t stage(uint32_t n) { return n % kStages; }
  __device__ static uint32_t round(uint32_t n) { return n / kStages % 2; }

  // `releases`: how many threads call release() for each item.
  __device__ void init(int releases) {
    for (int s = 0; s < kStages; ++s) {
      full[s].init(1);
      empty[s].init(releases);
    }
  }
  // Producer: waits until item n's buffer is free, and announces the bytes that will fill it.
  __device__ Mbarrier& acquire(uint32_t n, uint32_t bytes) {
    empty[stage(n)].wait(round(n) ^ 1);
    full[stage(n)].arrive_and_expect(bytes);
    return full[stage(n)];
  }
  // Consumer: waits until item n has landed; says that its buffer may be refilled.
  __device__ void wait(uint32_t n) { full[stage(n)].wait(round(n)); }
  __device__ void release(uint32_t n) { empty[stage(n)].arrive(); }
};
// endregion

// After initialising mbarriers, before the barrier that shows them to other threads and to TMA.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// After ordinary stores to shared memory that TMA or WGMMA will read, before the barrier.
__device__ inline void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Barriers 1 to 15 among `threads` threads; __syncthreads is barrier 0.
__device__ inline void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
__device__ inline void named_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A whole warpgroup gives registers back to the block's pool, or takes them.
template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ inline uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;\n barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Each rank of tensor is an instruction of its own. FA_TMA emits the one for `c`, with the
// operands %0 to %4 for the coordinates, then the given ones from %5.
#define FA_TMA_RANK(rank, head, dims, middle, list, tail, ...)                              \
  if constexpr (kRank == rank)                                                              \
  asm volatile(head dims middle list tail::"r"(c[0]), "r"(c[1 % kRank]), "r"(c[2 % kRank]), \
               "r"(c[3 % kRank]), "r"(c[4 % kRank]), __VA_ARGS__                            \
               : "memory")
#define FA_TMA(head, middle, tail, ...)                                    \
  FA_TMA_RANK(1, head, ".1d", middle, "{%0}", tail, __VA_ARGS__);          \
  FA_TMA_RANK(2, head, ".2d", middle, "{%0,%1}", tail, __VA_ARGS__);       \
  FA_TMA_RANK(3, head, ".3d", middle, "{%0,%1,%2}", tail, __VA_ARGS__);    \
  FA_TMA_RANK(4, head, ".4d", middle, "{%0,%1,%2,%3}", tail, __VA_ARGS__); \
  FA_TMA_RANK(5, head, ".5d", middle, "{%0,%1,%2,%3,%4}", tail, __VA_ARGS__)

// One thread starts the copy of the box whose corner is `c`, contiguous dimension first:
// tma_load(tile, map, barrier, {column, row}). Its bytes count toward `landed`.
template <int kRank>
__device__ inline void tma_load(void* shared, const CUtensorMap& map, Mbarrier& landed,
                                const int (&c)[kRank]) {
  FA_TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%5], [%6,",
         "], [%7];", "r"(shared_address(shared)), "l"(&map), "r"(landed.address()));
}

// The same box lands at the same place, and counts toward the same barrier, in each block of the
// cluster whose bit is set in `blocks`.
template <int kRank>
__device__ inline void tma_multicast(void* shared, const CUtensorMap& map, Mbarrier& landed,
                                     uint16_t blocks, const int (&c)[kRank]) {
  FA_TMA("cp.async.bulk.tensor",
         ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%5], [%6,",
         "], [%7], %8;", "r"(shared_address(shared)), "l"(&map), "r"(landed.address()),
         "h"(blocks));
}

template <int kRank>
__device__ inline void tma_store(const CUtensorMap& map, const void* shared,
                                 const int (&c)[kRank]) {
  FA_TMA("cp.async.bulk.tensor", ".global.shared::cta.bulk_group [%5,", "], [%6];", "l"(&map),
         "r"(shared_address(shared)));
}

template <int kRank>
__device__ inline void tma_prefetch(const CUtensorMap& map, const int (&c)[kRank]) {
  FA_TMA("cp.async.bulk.prefetch.tensor", ".L2.global [%5,", "];", "l"(&map));
}

#undef FA_TMA
#undef FA_TMA_RANK

// Plain runs of bytes need no map. Addresses and sizes are multiples of 16.
__device__ inline void bulk_load(void* shared, const void* global, uint32_t bytes,
                                 Mbarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(landed.address())
      : "memory");
}
__device__ inline void bulk_add(float* global, const float* shared, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
      "r"(shared_address(shared)), "r"(bytes)
      : "memory");
}

// Stores are waited for in groups, by the thread that started them: until all but the last
// kPending groups have read their shared memory, or have finished altogether.
__device__ inline void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int kPending = 0>
__device__ inline void store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}
template <int kPending = 0>
__device__ inline void store_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

// WGMMA: fence before a batch whose registers other instructions touched, commit after it, and
// wait until at most kPending batches still run.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending = 0>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace fa::hopper
