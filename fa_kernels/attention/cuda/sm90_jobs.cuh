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

// region: job_slot
// A job as a warp holds it: one word in each lane, so it takes one register. Gathering it also
// tells the compiler that all lanes agree, which keeps loop counters and descriptors in uniform
// registers.
struct JobInLanes {
  static constexpr int kWords = sizeof(Job) / sizeof(int);
  int word;

  FA_DEVICE Job gather() const {
    int words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = __shfl_sync(~0u, word, i);
    Job job;
    memcpy(&job, words, sizeof(Job));
    return job;
  }
};

// Hands each job from the scheduler to the block's other warps, which so spend no time on working
// it out.
struct JobSlot {
  Ring<1> ring;
  int words[JobInLanes::kWords];

  FA_DEVICE void await_empty(uint32_t n) { ring.empty[0].wait(ring.round(n) ^ 1); }
  FA_DEVICE void post(Job const& job) {
    memcpy(words, &job, sizeof(Job));
    ring.full[0].arrive();
  }

  // For a whole warp: job n of the block. The scheduler draws the next when all have released it.
  FA_DEVICE JobInLanes read(uint32_t n) {
    ring.wait(n);
    return {words[min(int(threadIdx.x % 32), JobInLanes::kWords - 1)]};
  }
  FA_DEVICE JobInLanes take(uint32_t n) {
    JobInLanes job = read(n);
    ring.release(n);  // each lane for its own read
    return job;
  }

  // For a whole warp: calls work(job) for each job of the block. With kHold, the next job is not
  // drawn until that call has ended.
  template <bool kHold = false, class Do>
  FA_DEVICE void for_each(Do work) {
    for (uint32_t n = 0;; ++n) {
      Job job = (kHold ? read(n) : take(n)).gather();
      if (!job.exists()) return;
      work(job);
      if (kHold) ring.release(n);
    }
  }
};
// endregion

// region: scheduler
// All the jobs of a launch, in order. Each block draws the next that nobody has, from a counter.
struct Scheduler {
  Schedule schedule;
  unsigned jobs;
  int persistent;   // if not, there is a block for each job
  unsigned* drawn;  // Starts at 0, and the last draw wraps it round to 0 again.
  // Packed sequences: sm90_packed.cu has counted the jobs, and made a schedule for each sequence.
  const unsigned* packed_jobs;
  const PackedTile* packed_tiles;

  FA_DEVICE Work work(unsigned index, int batch_size) const {
    if (!packed_tiles) return schedule.work(index, batch_size);
    PackedTile tile = packed_tiles[index / schedule.heads];
    Work work = tile.schedule.work(index - tile.first_job, 1);
    return {tile.batch, work.head, work.rank};
  }

  // For one thread: posts plan(work) unless that is empty, then calls begin(job, its number).
  //
  // A block's first job is the one of its own index, which saves a draw. But if jobs wait for
  // earlier ones (kInOrder), none may be kept for a block that has not started yet.
  template <bool kInOrder, class Plan, class Begin>
  FA_DEVICE void serve(JobSlot& slot, int batch_size, Plan plan, Begin begin) const {
    unsigned count = packed_jobs ? *packed_jobs : jobs;
    auto draw = [&] {
      if (!kInOrder) return gridDim.x + atomicInc(drawn, count - 1);
      return atomicInc(drawn, (persistent ? count : 0) + gridDim.x - 1);
    };
    uint32_t n = 0;
    for (unsigned i = kInOrder ? draw() : blockIdx.x; i < count; i = persistent ? draw() : count) {
      Job job = plan(work(i, batch_size));
      if (!job.exists()) continue;
      if (!kInOrder) slot.await_empty(n);
      slot.post(job);
      begin(job, n++);
      // A draw takes longer than a job of a few tiles, so after such a job it starts at once.
      if (kInOrder || job.others.end - job.others.begin > 2) slot.await_empty(n);
    }
    if (!kInOrder) slot.await_empty(n);
    slot.post(Job{});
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
