// The variant of attention that a kernel computes: what happens to a score between the product
// Q Kᵀ and the softmax, and to a weight after it. Every kernel, forward and backward, asks this
// file.
//
// The variant is fixed when the kernel is compiled, so an option that is off costs nothing:
//   SCORE_RULES   the rules of rules.cuh that change a score, in order: `Softcap, Alibi`
//   DROPOUT       1 if weights are dropped at random
//   SINKS         1 if each head has a logit that takes part in the softmax but has no value
// and those of mods.cuh, for the functions of flex_attention.
#pragma once

#include "block_mask.cuh"
#include "dropout.cuh"
#include "rules.cuh"
#include "tile_lists.cuh"

#ifndef SCORE_RULES
#define SCORE_RULES
#endif
#ifndef DROPOUT
#define DROPOUT 0
#endif
#ifndef SINKS
#define SINKS 0
#endif

namespace fa {

// Calls visit(r, c) for each of a thread's scores.
template <int Rows, int Cols, class Visit>
FA_DEVICE void for_each_score(Positions<Rows, Cols> const&, Visit visit) {
#pragma unroll
  for (int c = 0; c < Cols; ++c) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) visit(r, c);
  }
}

// What backward knows of a query: its LSE, and delta = dO . O - dLSE.
struct alignas(2 * sizeof(Real)) RowStatistics {
  Real lse, delta;
};

template <class... Rules>
struct VariantOf {
  // A kernel that walks no lists of tiles asks a BlockMask about every score.
  static constexpr bool kAsksBlockMask = kMaskMod && !kListed;
  static constexpr bool kChangesScores = sizeof...(Rules) > 0 || kScoreMod || kAsksBlockMask;
  static constexpr bool kOnlySoftcap =
      std::is_same_v<VariantOf, VariantOf<Softcap>> && !kScoreMod && !kAsksBlockMask;
  static constexpr bool kDropout = DROPOUT, kSinks = SINKS;

  Problem const& problem;

  // The score at one place, from the product of its query and its key.
  FA_DEVICE Score score(Real product, Place const& place) const {
    Score score{product, problem.scale, 1};
    if constexpr (kScoreMod) {
      score = score_mod(product, place.batch, place.head, place.query, place.key, problem);
    }
    [[maybe_unused]] int slot = 0;
    (Rules::apply(score, place, problem.options.operands[slot++]), ...);
    if constexpr (kAsksBlockMask) {
      if (!block_mask_keeps(problem, place)) score.value = -kInfinity;
    }
    return score;
  }

  // What the softmax must multiply each Score::value by. The rest of this call is dead code.
  FA_DEVICE Real unit() const { return score(0, Place{}).unit; }

  // Forward: replaces each of a thread's products with its Score::value.
  template <class Scores, int Rows, int Cols>
  FA_DEVICE void change(Scores&& scores, Band const& band, Positions<Rows, Cols> const& at) const {
    if constexpr (kChangesScores) {
      for_each_score(at, [&](int r, int c) {
        scores(r, c) = score(scores(r, c), Place::of(band, at, r, c)).value;
      });
    }
  }

  // Calls drop(r, c) for each weight that dropout drops. See Dropout::for_each_dropped.
  template <int RowStep, int ColStep, int Rows, int Cols, class Drop>
  FA_DEVICE void for_each_dropped(Positions<Rows, Cols> const& at, Drop drop) const {
    if constexpr (kDropout) {
      Dropout(problem, at.batch, at.head[0]).for_each_dropped<RowStep, ColStep>(at, drop);
    }
  }

  // What the weights that dropout keeps are multiplied by.
  FA_DEVICE Real keep_scale() const { return kDropout ? problem.options.keep_scale : 1; }

  // Adds the head's sink to a finished row's LSE, and returns the share of the row's weight that
  // stays with its keys. Backward needs nothing more: it recomputes the weights from this LSE.
  FA_DEVICE Real add_sink(Real& lse, int head) const {
    if constexpr (!kSinks) return 1;
    Real sink = problem.options.sinks[head], top = fmax(lse, sink);
    if (top == -kInfinity) return 1;
    Real keys = exponential(lse - top), all = keys + exponential(sink - top);
#if EXACT
    lse = top + log(all);
    return keys / all;
#else
    lse = top + __logf(all);
    return __fdividef(keys, all);
#endif
  }

  // Backward. `p` holds the products q . k, and becomes the weights that dropout keeps, not yet
  // multiplied by keep_scale(). `ds` holds the products dO . v, and becomes the gradient of the
  // scaled q . k. row(r) gives RowStatistics, and report(r, c, x) is told each score's gradient.
  // If the tile is `partial`, mask() must zero the masked weights in `p`. Of the blocks that visit
  // a score, one must be told `with_captured`: it adds to the gradients of captured tensors.
  template <int RowStep, int ColStep, class View, int Rows, int Cols, class Mask, class Row,
            class Report>
  FA_DEVICE void differentiate(View p, View ds, Band const& band, Positions<Rows, Cols> const& at,
                               bool partial, Mask mask, Row row, Report report,
                               bool with_captured) const {
    static_assert(!kDropout || Rows * Cols <= 64);
    uint64_t dropped = 0;  // a bit for each score
    for_each_dropped<RowStep, ColStep>(at, [&](int r, int c) {
      dropped |= uint64_t(1) << (r * Cols + c);
      ds(r, c) = 0;
    });

    Real surplus[Rows][Cols];  // dP - delta
    [[maybe_unused]] Real products[Rows][Cols];
    for_each_score(at, [&](int r, int c) {
      if constexpr (kCapturedGradients) products[r][c] = p(r, c);
      Score s = score(p(r, c), Place::of(band, at, r, c));
      // Rows past the last query hold zeros and add nothing, unless a rule makes their P infinite.
      bool exists = !kChangesScores || at.query[r] < band.queries;
      p(r, c) = exists ? exponential(rounded_product(s.value, s.unit) - row(r).lse) : 0;
      surplus[r][c] = ds(r, c) * keep_scale() - row(r).delta;
      ds(r, c) = surplus[r][c] * s.slope;
    });
    if (partial) mask();

    if constexpr (kCapturedGradients) {
      CapturedGradients captured;
      for_each_score(at, [&](int r, int c) {
        Real gradient = with_captured ? p(r, c) * surplus[r][c] : 0;
        captured.add(problem, products[r][c], Place::of(band, at, r, c), gradient);
      });
      captured.finish();
    }
    for_each_score(at, [&](int r, int c) {
      report(r, c, p(r, c) * surplus[r][c]);
      ds(r, c) *= p(r, c);
      if (kScoreMod && p(r, c) == 0) ds(r, c) = 0;  // Its slope may be NaN where it is masked.
      if (kDropout && dropped >> (r * Cols + c) & 1) p(r, c) = 0;
    });
  }

  // Never fused with the subtraction that follows, so a huge score minus its own LSE is exactly 0.
  static FA_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
  static FA_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

  static FA_DEVICE Real exponential(Real x) {
#if EXACT
    return exp(x);
#else
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * kLog2e));
    return x;
#endif
  }
};

using Variant = VariantOf<SCORE_RULES>;

}  // namespace fa
