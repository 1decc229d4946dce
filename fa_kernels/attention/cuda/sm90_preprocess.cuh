// The small kernel before Hopper's backward pass. A block takes one tile of queries of one head,
// and fills in its entry of the scratch space.
#pragma once

#include "schedule.cuh"
#include "sm90_backward.cuh"

constexpr int kPreprocessThreads = 256;

extern "C" __global__ void __launch_bounds__(kPreprocessThreads)
    preprocess(const __grid_constant__ fa::Problem problem, fa::Scratch scratch, fa::View out,
               fa::View dout, fa::View dq, const float* lse, const unsigned* packed_jobs,
               const fa::PackedTile* packed_tiles, fa::TileLists lists) {
  using namespace fa;
  // Neighbouring blocks take neighbouring heads, which share pages of memory. The last rows come
  // first, so that those which the main kernel starts on are still in L2.
  unsigned block = gridDim.x - 1 - blockIdx.x, tiles = tiles_in(problem.queries.longest, kM);
  int head = block % problem.heads, listed = block / problem.heads;
  int batch = listed / tiles, m = listed % tiles;
  if (packed_tiles) {  // They are listed as jobs of one head.
    if (listed >= *packed_jobs) return;
    batch = packed_tiles[listed].batch, m = listed - packed_tiles[listed].first_job;
  }
  Sequence sequence(problem, batch);
  Span span = sequence.queries;
  int tile = scratch.first_tile(problem.queries, span, batch, head) + m;
  int64_t first_lse = lse_index(problem, span, batch, head);
  if (threadIdx.x < kBlocks) scratch.added[tile * kBlocks + threadIdx.x] = 0;

  struct alignas(16) Chunk {
    Element values[8];
  };
  constexpr int kLanes = kDv <= 32 ? 4 : kDv <= 64 ? 8 : kDv <= 128 ? 16 : 32;  // share a row
  constexpr int kRowsAtOnce = kPreprocessThreads / kLanes, kPasses = kM / kRowsAtOnce;
  static_assert(kM % kRowsAtOnce == 0);
  int chunk = threadIdx.x % kLanes, first_row = threadIdx.x / kLanes;
  Chunk a[kPasses] = {}, b[kPasses] = {};
#pragma unroll
  for (int i = 0; i < kPasses; ++i) {
    int query = min(m * kM + first_row + i * kRowsAtOnce, span.length - 1);
    if (8 * chunk < problem.value_dim) {
      a[i] = reinterpret_cast<Chunk*>(out.row<Element>(batch, span.start + query, head))[chunk];
      b[i] = reinterpret_cast<Chunk*>(dout.row<Element>(batch, span.start + query, head))[chunk];
    }
  }

  // A lane writes one term of one of its rows: the LSE if it is an even lane, or else delta.
  static_assert(2 * kPasses <= kLanes);
  int own_pass = chunk / 2, row = first_row + own_pass * kRowsAtOnce;
  int64_t own_lse = first_lse + min(m * kM + row, span.length - 1);
  float row_lse = lse[own_lse], delta = problem.dlse ? -problem.dlse[own_lse] : 0;
#pragma unroll
  for (int i = 0; i < kPasses; ++i) {
    float dot = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) dot += float(a[i].values[c]) * float(b[i].values[c]);
#pragma unroll
    for (int step = kLanes / 2; step; step /= 2) dot += __shfl_xor_sync(~0u, dot, step);
    if (i == own_pass) delta += dot;
  }
  // A row without keys, or beyond the sequence, gets an LSE that makes its weights 0.
  if (m * kM + row >= span.length || row_lse == -kInfinity) row_lse = kInfinity, delta = 0;
  if (own_pass < kPasses) {
    float lse_term = kFolded ? -row_lse / problem.scale : row_lse * kLog2e;
    float delta_term = kFolded ? -delta : delta;
    RowTerms& terms = scratch.terms[tile];
    (chunk % 2 ? terms.delta : terms.lse)[row] = chunk % 2 ? delta_term : lse_term;
  }

  // If the tile sees no keys, no job will write its dQ.
  TileRange keys = key_tiles(Band(problem, sequence), m * kM, kM, kN);
  if (kListed ? lists.visits[lists.index(lists.mask(batch, head), m)] : keys.begin < keys.end)
    return;
  for (int query = m * kM + first_row; query < min((m + 1) * kM, span.length);
       query += kRowsAtOnce) {
    for (int c = chunk; 8 * c < problem.head_dim; c += kLanes) {
      reinterpret_cast<Chunk*>(dq.row<Element>(batch, span.start + query, head))[c] = {};
    }
  }
}
