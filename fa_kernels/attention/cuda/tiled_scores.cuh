// What scores.cuh does to a tile of scores, at the full precision of fp32 or fp64.
#pragma once

#include "dropout.cuh"
#include "tiled_products.cuh"

namespace fa::tiled {

// Problem has these as floats, which would limit fp64 to seven digits.
struct Scalars {
  double scale, softcap, keep_scale;
};

// Products that are never fused with a later sum, so that forward and backward round alike.
FA_DEVICE float times(float a, float b) { return __fmul_rn(a, b); }
FA_DEVICE double times(double a, double b) { return __dmul_rn(a, b); }

// One head of one sequence.
struct Head {
  Problem const& problem;
  Scalars const& scalars;
  Band band;
  int batch, head;
};

// One tile of a head's scores. Its rows are queries, or keys if it is Transposed.
template <bool Transposed>
struct ScoreTile : Head {
  int first_owned, first_streamed;

  FA_DEVICE int query(int r, int c) const {
    return Transposed ? first_streamed + tile_column(c) : first_owned + tile_row(r);
  }
  FA_DEVICE int key(int r, int c) const {
    return Transposed ? first_owned + tile_row(r) : first_streamed + tile_column(c);
  }
  FA_DEVICE bool inside(int r, int c) const {
    return query(r, c) < band.queries && key(r, c) < band.keys;
  }

  // Turns dot products into scores: scaled, capped, biased, and -inf where masked.
  // Returns the derivative of the cap at each.
  FA_DEVICE Fragment to_scores(Fragment& s) const {
    Options const& options = problem.options;
    Fragment slopes;
    for_each([&](int r, int c) {
      s.x[r][c] = times(s.x[r][c], Real(scalars.scale));
      slopes.x[r][c] = 1;
    });
    if (scalars.softcap > 0 || options.alibi || options.mask) {
      // A loop over memory: sixteen unrolled copies of the options would double the build time.
      Real scores[16], derivatives[16];
      for_each([&](int r, int c) { scores[8 * r + c] = s.x[r][c]; });
#pragma unroll 1
      for (int i = 0; i < 16; ++i) {
        derivatives[i] = 1;
        if (inside(i / 8, i % 8)) {
          apply_options(scores[i], derivatives[i], query(i / 8, i % 8), key(i / 8, i % 8));
        }
      }
      for_each([&](int r, int c) {
        s.x[r][c] = scores[8 * r + c];
        slopes.x[r][c] = derivatives[8 * r + c];
      });
    }
    for_each([&](int r, int c) {
      int i = query(r, c), j = key(r, c);
      bool seen = i < band.queries && band.sees(i, j) && custom_mask(batch, head, i, j);
      if (!seen) s.x[r][c] = -kInfinity;
    });
    return slopes;
  }

  // Bit 8 r + c is set if dropout drops that element.
  FA_DEVICE unsigned dropped() const {
    unsigned bits = 0;
    if (!problem.options.rng) return bits;
    Positions<Transposed ? 8 : 2, Transposed ? 2 : 8> at;
    for_each([&](int r, int c) {
      at.query[Transposed ? c : r] = query(r, c);
      at.key[Transposed ? r : c] = key(r, c);
    });
    Dropout dropout(problem, batch, head);
    dropout.for_each_dropped<Transposed ? 2 : 1, Transposed ? 1 : 2>(
        at, [&](int i, int j) { bits |= 1u << (Transposed ? 8 * j + i : 8 * i + j); });
    return bits;
  }

 private:
  FA_DEVICE void apply_options(Real& score, Real& derivative, int i, int j) const {
    Options const& options = problem.options;
    if (scalars.softcap > 0) {
      Real t = tanh(score / Real(scalars.softcap));
      score = times(t, Real(scalars.softcap));
      derivative = 1 - t * t;
    }
    if (options.alibi) {
      int64_t at = batch * options.alibi_batch_stride + head * options.alibi_head_stride;
      score -= times(Real(options.alibi[at]), Real(abs(band.diagonal(i) - j)));
    }
    int64_t at = batch * options.mask_batch_stride + head * options.mask_head_stride +
                 i * options.mask_query_stride + j * options.mask_key_stride;
    if (options.mask_type == MaskType::kFloat) score += ((const float*)options.mask)[at];
    if (options.mask_type == MaskType::kElement) score += ((const Real*)options.mask)[at];
    if (options.mask_type == MaskType::kBool && !((const bool*)options.mask)[at]) {
      score = -kInfinity;
    }
  }
};

FA_DEVICE bool is_set(unsigned bits, int r, int c) { return bits >> (8 * r + c) & 1; }

// exp(score - shift), which is 0 for a masked score even in a row whose shift is -inf too.
FA_DEVICE Real weight(Real score, Real shift) {
  return score == -kInfinity ? 0 : exp(score - shift);
}

}  // namespace fa::tiled
