// Flash attention in true fp32 or fp64, or with TF32 products, in plain CUDA.
//
// Defines: REAL (float or double), TF32 (0 or 1), WIDTH (32, 64 or 128), and one of FORWARD,
// BACKWARD and PROBABILITIES. Every option is chosen at run time. Nothing is summed by atomics, so
// all results are bit-reproducible.
#include "schedule.cuh"
#include "tiled_scores.cuh"

using namespace fa;
using namespace fa::tiled;

// Row r of a tile that starts at row `first` of a sequence, or null past the sequence's end.
FA_DEVICE auto rows_of(View const& view, Span span, int batch, int head, int first) {
  Real* start = view.row<Real>(batch, span.start + first, head);
  return [=, stride = view.row_stride](int r) {
    return first + r < span.length ? start + r * stride : nullptr;
  };
}

// The same for keys or values, which may be in a cache.
FA_DEVICE auto keys_of(View const& view, Cache const& cache, bool cached, Span span, int batch,
                       int head, int first) {
  return [=](int r) -> const Real* {
    if (first + r >= span.length) return nullptr;
    int row = span.start + first + r;
    Slot slot = cached ? find_slot(cache, batch, row) : Slot{batch, row, true};
    return slot.valid ? view.row<Real>(slot.entry, slot.row, head) : nullptr;
  };
}

// The four lanes that share a row combine their values.
template <class Combine>
FA_DEVICE Real over_row(Real x, Combine combine) {
  x = combine(x, __shfl_xor_sync(~0u, x, 1));
  return combine(x, __shfl_xor_sync(~0u, x, 2));
}
FA_DEVICE Real row_max(Real x) {
  return over_row(x, [](Real a, Real b) { return fmax(a, b); });
}
FA_DEVICE Real row_sum(Real x) {
  return over_row(x, [](Real a, Real b) { return a + b; });
}

#ifdef FORWARD
// A block owns 64 queries of one head, and streams the keys that they see.
extern "C" __global__ void __launch_bounds__(kThreads)
    forward(Problem problem, Scalars scalars, Schedule schedule, Cache cache, int cached, View out,
            Real* lse, Real* lse_residual) {
  Work work = schedule.work(blockIdx.x, problem.batch);
  int batch = work.batch, head = work.head, kv_head = head / problem.group, dim = problem.head_dim;
  Sequence sequence = cached ? Sequence(problem, cache, batch) : Sequence(problem, batch);
  Head here{problem, scalars, Band(problem, sequence), batch, head};
  int first_query = (schedule.tiles - 1 - work.rank) * kOwned;
  if (first_query >= here.band.queries) return;

  auto q = rows_of(problem.q, sequence.queries, batch, head, first_query);
  auto keys_from = [&](View const& x, int first) {
    return keys_of(x, cache, cached, sequence.keys, batch, kv_head, first);
  };

  Result o;
  Real top[2] = {-kInfinity, -kInfinity}, sum[2] = {};
  TileRange tiles = key_tiles(here.band, first_query, kOwned, kStreamed);
  for (int n = tiles.begin; n < tiles.end; ++n) {
    int first_key = n * kStreamed;
    ScoreTile<false> tile{here, first_query, first_key};
    Fragment s = dot_products(q, keys_from(problem.k, first_key), dim, n > tiles.begin);
    tile.to_scores(s);

    Real new_top[2] = {top[0], top[1]}, correction[2], tile_sum[2] = {};
    for_each([&](int r, int c) { new_top[r] = fmax(new_top[r], s.x[r][c]); });
    for (int r = 0; r < 2; ++r) {
      new_top[r] = row_max(new_top[r]);
      correction[r] = weight(top[r], new_top[r]);
      top[r] = new_top[r];
    }
    unsigned dropped = tile.dropped();
    for_each([&](int r, int c) {
      Real p = weight(s.x[r][c], top[r]);
      tile_sum[r] += p;
      s.x[r][c] = is_set(dropped, r, c) ? 0 : p;
#pragma unroll
      for (Fragment& part : o) part.x[r][c] *= correction[r];
    });
    for (int r = 0; r < 2; ++r) sum[r] = sum[r] * correction[r] + tile_sum[r];
    add_weighted_rows(o, s, keys_from(problem.v, first_key), here.band.keys - first_key, dim);
  }

  Real divisor[2];
  for (int r = 0; r < 2; ++r) {
    Real total = row_sum(sum[r]);
    divisor[r] = total == 0 ? 1 : total / Real(scalars.keep_scale);
    int query = first_query + tile_row(r);
    if (query < here.band.queries && blockIdx.y == 0 && threadIdx.x % 4 == 0) {
      int64_t at = lse_index(problem, sequence.queries, batch, head) + query;
      Real log_sum = log(total), rounded = top[r] + log_sum;
      lse[at] = rounded;
      if (lse_residual && total > 0) lse_residual[at] = (top[r] - rounded) + log_sum;
    }
  }
  store(o, rows_of(out, sequence.queries, batch, head, first_query), dim,
        [&](int r, Real x) { return x / divisor[r]; });
}
#endif

// Where a score is in a contiguous (batch, head, rows, columns) matrix.
template <bool Transposed>
FA_DEVICE int64_t matrix_index(ScoreTile<Transposed> const& tile, int r, int c, int rows,
                               int columns) {
  int64_t head = int64_t(tile.batch) * tile.problem.heads + tile.head;
  return (head * rows + tile.query(r, c)) * columns + tile.key(r, c);
}

#ifdef BACKWARD
struct Gradients {
  View out, dout, dq, dk, dv;
  const Real* lse;
  Real* delta;  // shaped as the LSE: each row's dout . out, from backward_queries to backward_keys
  Real* dmask;  // (batch, head, query, key), or null
};

// Takes the products q . k and dout . v. Leaves the probabilities after dropout in the first, and
// the gradient of the scaled products in the second. `lse` points at the head's rows.
template <bool Transposed, class Delta>
FA_DEVICE void differentiate(ScoreTile<Transposed> const& tile, Fragment& p, Fragment& dp,
                             const Real* lse, Delta delta, Real* dmask) {
  Fragment slopes = tile.to_scores(p);
  unsigned dropped = tile.dropped();
  for_each([&](int r, int c) {
    int query = min(tile.query(r, c), tile.band.queries - 1);
    Real probability = weight(p.x[r][c], lse[query]);
    Real gain = is_set(dropped, r, c) ? 0 : tile.scalars.keep_scale;
    Real dscore = probability * (dp.x[r][c] * gain - delta(r, query));
    if (dmask && tile.inside(r, c)) {
      dmask[matrix_index(tile, r, c, tile.band.queries, tile.band.keys)] = dscore;
    }
    p.x[r][c] = probability * gain;
    dp.x[r][c] = dscore * slopes.x[r][c];
  });
}

// dQ = scale dS K. A block owns 64 queries of one head, and streams the keys that they see.
extern "C" __global__ void __launch_bounds__(kThreads)
    backward_queries(Problem problem, Scalars scalars, Schedule schedule, Gradients g) {
  Work work = schedule.work(blockIdx.x, problem.batch);
  int batch = work.batch, head = work.head, kv_head = head / problem.group, dim = problem.head_dim;
  Sequence sequence(problem, batch);
  Head here{problem, scalars, Band(problem, sequence), batch, head};
  int first_query = (schedule.tiles - 1 - work.rank) * kOwned;
  if (first_query >= here.band.queries) return;

  auto own = [&](View const& x) { return rows_of(x, sequence.queries, batch, head, first_query); };
  int64_t first_row = lse_index(problem, sequence.queries, batch, head);
  Real delta[2] = {};
  for (int r = 0; r < 2; ++r) {
    const Real *out = own(g.out)(tile_row(r)), *dout = own(g.dout)(tile_row(r));
#pragma unroll 1
    for (int c = threadIdx.x % 4; out && c < dim; c += 4) delta[r] += dout[c] * out[c];
    delta[r] = row_sum(delta[r]);
    if (out && blockIdx.y == 0 && threadIdx.x % 4 == 0) {
      g.delta[first_row + first_query + tile_row(r)] = delta[r];
    }
  }

  Result dq;
  TileRange tiles = key_tiles(here.band, first_query, kOwned, kStreamed);
  for (int n = tiles.begin; n < tiles.end; ++n) {
    int first_key = n * kStreamed;
    auto k = rows_of(problem.k, sequence.keys, batch, kv_head, first_key);
    auto v = rows_of(problem.v, sequence.keys, batch, kv_head, first_key);
    Fragment p = dot_products(own(problem.q), k, dim, false);
    Fragment ds = dot_products(own(g.dout), v, dim, false);
    differentiate(
        ScoreTile<false>{here, first_query, first_key}, p, ds, g.lse + first_row,
        [&](int r, int) { return delta[r]; }, blockIdx.y == 0 ? g.dmask : nullptr);
    add_weighted_rows(dq, ds, k, here.band.keys - first_key, dim);
  }
  store(dq, own(g.dq), dim, [&](int, Real x) { return x * Real(scalars.scale); });
}

// dV = P' dO and dK = scale dS' Q. A block owns 64 keys of one KV head, and streams the queries
// that see them, for each query head of its group in turn.
extern "C" __global__ void __launch_bounds__(kThreads)
    backward_keys(Problem problem, Scalars scalars, Schedule schedule, Gradients g) {
  Work work = schedule.work(blockIdx.x, problem.batch);
  int batch = work.batch, kv_head = work.head, dim = problem.head_dim;
  Sequence sequence(problem, batch);
  Band band(problem, sequence);
  int first_key = work.rank * kOwned;
  if (first_key >= band.keys) return;

  auto own = [&](View const& x) { return rows_of(x, sequence.keys, batch, kv_head, first_key); };
  Result dk, dv;
  TileRange tiles = query_tiles(band, first_key, kOwned, kStreamed);
  for (int head = kv_head * problem.group; head < (kv_head + 1) * problem.group; ++head) {
    int64_t first_row = lse_index(problem, sequence.queries, batch, head);
    for (int m = tiles.begin; m < tiles.end; ++m) {
      int first_query = m * kStreamed;
      auto q = rows_of(problem.q, sequence.queries, batch, head, first_query);
      auto dout = rows_of(g.dout, sequence.queries, batch, head, first_query);
      Fragment p = dot_products(own(problem.k), q, dim, false);
      Fragment ds = dot_products(own(problem.v), dout, dim, false);
      differentiate(
          ScoreTile<true>{{problem, scalars, band, batch, head}, first_key, first_query}, p, ds,
          g.lse + first_row, [&](int, int query) { return g.delta[first_row + query]; }, nullptr);
      add_weighted_rows(dv, p, dout, band.queries - first_query, dim);
      add_weighted_rows(dk, ds, q, band.queries - first_query, dim);
    }
  }
  store(dv, own(g.dv), dim, [](int, Real x) { return x; });
  store(dk, own(g.dk), dim, [&](int, Real x) { return x * Real(scalars.scale); });
}
#endif

#ifdef PROBABILITIES
// Fills `probs`, (batch, head, rows, columns) and zeroed, with the probabilities before dropout,
// negated where it drops them.
extern "C" __global__ void __launch_bounds__(kThreads)
    probabilities(Problem problem, Scalars scalars, Schedule schedule, Cache cache, int cached,
                  const Real* lse, Real* probs, int rows, int columns) {
  Work work = schedule.work(blockIdx.x, problem.batch);
  int batch = work.batch, head = work.head;
  Sequence sequence = cached ? Sequence(problem, cache, batch) : Sequence(problem, batch);
  Head here{problem, scalars, Band(problem, sequence), batch, head};
  int first_query = work.rank * kOwned;
  if (first_query >= here.band.queries) return;

  auto q = rows_of(problem.q, sequence.queries, batch, head, first_query);
  lse += lse_index(problem, sequence.queries, batch, head);
  for (int first_key = 0; first_key < here.band.keys; first_key += kStreamed) {
    ScoreTile<false> tile{here, first_query, first_key};
    auto k =
        keys_of(problem.k, cache, cached, sequence.keys, batch, head / problem.group, first_key);
    Fragment s = dot_products(q, k, problem.head_dim, first_key > 0);
    tile.to_scores(s);
    unsigned dropped = tile.dropped();
    for_each([&](int r, int c) {
      if (!tile.inside(r, c)) return;
      Real p = weight(s.x[r][c], lse[tile.query(r, c)]);
      probs[matrix_index(tile, r, c, rows, columns)] = is_set(dropped, r, c) ? -p : p;
    });
  }
}
#endif
