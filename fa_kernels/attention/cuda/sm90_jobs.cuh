// How a persistent block gets its work, and shares it between its producer and its consumers.
#pragma once

#include "schedule.cuh"
#include "sm90_mma.cuh"

namespace fa {

// Some rows of one head, and the tiles along the other side of the score matrix that they meet.
struct Job {
  int batch, head;
  Span rows;  // queries in the forward pass, keys in the backward pass
  Sequence sequence;
  TileRange others;

  FA_DEVICE bool exists() const { return rows.length > 0; }
};

// Says, for the whole warp, that it has finished with item n of a ring.
template <int kStages>
FA_DEVICE void release(Ring<kStages>& ring, uint32_t n) {
  __syncwarp();
  if (elect_one()) ring.release(n);
}

// region: mailbox
// A job as a warp holds it: one word in each lane, so it takes one register. Opening it also tells
// the compiler that all lanes agree, which keeps loop counters and descriptors in uniform
// registers.
struct Ticket {
  static constexpr int kWords = sizeof(Job) / sizeof(int);
  int word;

  FA_DEVICE Job open() const {
    int words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = __shfl_sync(~0u, word, i);
    Job job;
    memcpy(&job, words, sizeof(Job));
    return job;
  }
};

// Hands each job to the block's other warps, which so spend no time on working it out.
struct Mailbox {
  Ring<1> ring;
  int slot[Ticket::kWords];

  FA_DEVICE void await_empty(uint32_t n) { ring.empty[0].wait(ring.round(n) ^ 1); }
  FA_DEVICE void post(Job const& job) {
    memcpy(slot, &job, sizeof(Job));
    ring.full[0].arrive();
  }

  // For a whole warp: job n of the block.
  FA_DEVICE Ticket take(uint32_t n) {
    ring.wait(n);
    Ticket ticket{slot[min(int(threadIdx.x % 32), Ticket::kWords - 1)]};
    ring.release(n);  // each lane for its own read
    return ticket;
  }

  // For a whole warp: calls work(job) for each job of the block.
  template <class Do>
  FA_DEVICE void for_each(Do work) {
    for (uint32_t n = 0;; ++n) {
      Job job = take(n).open();
      if (!job.exists()) return;
      work(job);
    }
  }
};
// endregion

// region: queue
// All the work of a launch, in the order of the schedule. A block starts on the work of its own
// index, and from then on draws the next that nobody has, one job ahead of its consumers.
struct Queue {
  Schedule schedule;
  unsigned length;
  unsigned* drawn;  // Starts at 0. A draw follows each work, so it ends by wrapping to 0.

  // For one thread: posts plan(work) unless that is empty, then calls begin(job, its number).
  template <class Plan, class Begin>
  FA_DEVICE void serve(Mailbox& mailbox, int batch_size, Plan plan, Begin begin) const {
    uint32_t n = 0;
    auto draw = [&] { return gridDim.x + atomicInc(drawn, length - 1); };
    for (unsigned index = blockIdx.x; index < length; index = draw()) {
      Job job = plan(schedule.work(index, batch_size));
      if (!job.exists()) continue;
      mailbox.post(job);
      begin(job, n++);
      mailbox.await_empty(n);
    }
    mailbox.post(Job{});
  }
};
// endregion

// region: roles
// Warpgroup 0 is the producer. Its warps only start loads, so they need few registers, and give
// the rest to the consumers, who do the arithmetic. Each role is told its index.
template <int kConsumers, class Produce, class Consume>
FA_DEVICE void specialize(Produce produce, Consume consume) {
  constexpr int kAtLaunch = 65536 / (kWarpgroup * (1 + kConsumers)) / 8 * 8;
  constexpr int kProducer = kConsumers == 2 ? 24 : 32;
  constexpr int kConsumer = (kAtLaunch * (1 + kConsumers) - kProducer) / kConsumers / 8 * 8;
  int group = warpgroup_index();
  if (group == 0) {
    shrink_registers<kProducer>();
    produce(Thread{}.warp);
  } else {
    grow_registers<kConsumer>();
    consume(group - 1);
    if (elect_one()) store_wait();  // Shared memory must outlast the stores that read it.
  }
}
// endregion

}  // namespace fa
