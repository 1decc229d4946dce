// Where one sequence of a batch lies in memory.
//
// The host cannot check offsets, lengths and page numbers without waiting for the GPU, so they are
// all clamped here: wrong ones give wrong answers, but never an access outside the tensors.
#pragma once

#include "problem.cuh"

namespace fa {

// region: span
// The rows [start, start + length) of a View.
struct Span {
  int start, length;
};

FA_DEVICE Span span_of(Lengths const& lengths, int batch) {
  if (!lengths.offsets) return {0, lengths.longest};
  int start = clamp(lengths.offsets[batch], 0, lengths.total);
  int end = clamp(lengths.offsets[batch + 1], start, lengths.total);
  return {start, min(end - start, lengths.longest)};
}
// endregion

struct Sequence {
  Span queries, keys;

  Sequence() = default;
  FA_DEVICE Sequence(Problem const& problem, int batch)
      : queries(span_of(problem.queries, batch)), keys(span_of(problem.keys, batch)) {}

  // A sequence whose keys are in a cache, new rows included. `keys` then counts slots.
  FA_DEVICE Sequence(Problem const& problem, Cache const& cache, int batch)
      : Sequence(problem, batch) {
    int end = keys.length;
    if (cache.lengths) end = min(clamp(cache.lengths[batch], 0, end) + cache.new_rows, end);
    int start = cache.leftpad ? clamp(cache.leftpad[batch], 0, end) : 0;
    keys = {start, end - start};
  }
};

// Where a sequence's first query is in the LSE, which is (batch, head, query) or (head, total).
FA_DEVICE int64_t lse_index(Problem const& problem, Span queries, int batch, int head) {
  if (problem.queries.offsets) return int64_t(head) * problem.queries.total + queries.start;
  return (int64_t(batch) * problem.heads + head) * problem.queries.longest;
}

// region: paging
// A slot of a cache, as the first two indices of its View.
struct Slot {
  int entry, row;
  bool valid;  // if not, the page table or batch index is wrong, and `entry` is merely safe to read
};

// `slot` must be below problem.keys.longest.
FA_DEVICE Slot find_slot(Cache const& cache, int batch, int slot) {
  int entry = batch, row = slot;
  if (cache.block_table) {
    int page = unsigned(slot) / unsigned(cache.page_size);
    entry = cache.block_table[batch * cache.block_table_stride + page];
    row = slot - page * cache.page_size;
  } else if (cache.batch_index) {
    entry = cache.batch_index[batch];
  }
  bool valid = unsigned(entry) < unsigned(cache.entries);
  return {valid ? entry : 0, row, valid};
}
// endregion

}  // namespace fa
