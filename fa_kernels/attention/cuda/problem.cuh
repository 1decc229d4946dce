// One attention call, as every kernel receives it. arguments.py builds these structs field by
// field, and problem.py says what a kernel may rely on.
#pragma once

#include <cstdint>

#define FA_DEVICE __device__ __forceinline__

namespace fa {

constexpr float kLog2e = 1.4426950408889634f;
constexpr float kInfinity = __builtin_huge_valf();

FA_DEVICE int clamp(int x, int low, int high) { return max(low, min(x, high)); }
FA_DEVICE int tiles_in(int rows, int tile) { return (rows + tile - 1) / tile; }

// A (batch, row, head, dim) tensor whose last dimension is contiguous. Strides count elements.
// Packed sequences have a batch stride of 0, and in a paged cache "batch" is the page.
struct View {
  void* data;
  int64_t batch_stride, row_stride, head_stride;

  template <class T>
  FA_DEVICE T* row(int batch, int row, int head) const {
    return static_cast<T*>(data) + batch * batch_stride + row * row_stride + head * head_stride;
  }
};

// The queries or the keys of a batch: all of one length, or packed end to end.
struct Lengths {
  const int* offsets;  // (batch + 1), or null if every sequence has `longest` rows
  int longest;
  int total;  // rows of the packed tensor
};

enum class MaskType : int { kNone, kBool, kFloat, kElement };

// What may happen to a score besides scaling. The plain kernels never read this.
struct Options {
  const float* alibi;  // (batch, head) slopes, or null
  int64_t alibi_batch_stride, alibi_head_stride;
  const void* mask;  // (batch, head, query, key)
  int64_t mask_batch_stride, mask_head_stride, mask_query_stride, mask_key_stride;
  const uint64_t* rng;  // dropout's seed and offset, or null
  MaskType mask_type;
  float softcap;        // 0: off
  uint32_t drop_below;  // a probability is dropped if its 32 random bits are below this,
  float keep_scale;     // and else multiplied by this: 1 / (1 - p)
};

struct Problem {
  View q, k, v;
  Lengths queries, keys;
  int batch, heads;
  int group;        // query heads that share one key/value head
  int head_dim;     // at most the width of the kernel's tiles
  int left, right;  // how far a query sees to each side of its diagonal; never negative
  int top_left;     // whether the diagonal starts in the top-left corner, or ends bottom-right
  float scale;
  Options options;
};

// How to find a sequence's keys in a cache. Null pointers stand for absent options.
struct Cache {
  const int* lengths;      // (batch) slots in use before the new rows
  const int* leftpad;      // (batch) first slot in use
  const int* batch_index;  // (batch) which entry of the cache a sequence has
  const int* block_table;  // (batch, pages of a sequence)
  int64_t block_table_stride;
  int page_size;
  int entries;   // the cache's first dimension: pages or sequences
  int new_rows;  // appended to each sequence
};

}  // namespace fa
