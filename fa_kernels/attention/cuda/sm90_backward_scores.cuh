// The arithmetic between the products of Hopper's backward pass: from Sᵀ to Pᵀ, and from Pᵀ and dPᵀ
// to dSᵀ. Masks, score rules and dropout all act here.
#pragma once

#include "sm90_dq.cuh"
#include "sm90_terms.cuh"
#include "softmax.cuh"
#include "variant.cuh"

namespace fa {

static_assert(!kFolded || !(Variant::kChangesScores || Variant::kDropout),
              "folded=True needs plain attention: these options come before the subtractions");

using Scores = Accumulator<kM>;               // (64 keys, kM queries)
using RoundedScores = Fragment<Element, kM>;  // the same in 16 bits, as an A operand

// One step's tile of scores, for the warpgroup that has the job's 64 keys from `own_key` on. It is
// best made while the products run, since it may have to load the bits of a mask.
class ScoreTile {
 public:
  FA_DEVICE ScoreTile(Problem const& problem, TileLists const& lists, Thread thread, JobInLanes job,
                      Step const& step, int own_key)
      : summary{__shfl_sync(~0u, step.summary.word, 0)},
        variant_{problem},
        thread_(thread),
        job_(job),
        step_(step),
        own_key_(own_key) {
    if (kListed && summary.is(Step::kPartial)) find_listed_bits(lists);
    if (Variant::kChangesScores || Variant::kDropout) gathered_ = job.gather();
    at_ = positions(gathered_);
  }

  // Recomputes the weights `p` from the products `s` and the forward pass's LSE. `s` becomes the
  // factor by which dP - delta is to be multiplied: the weight, times the slope of its rules.
  // `dp` and `delta` are read only for the gradients of the tensors that a score_mod captures.
  FA_DEVICE void find_weights(Scores& s, RoundedScores& p, Terms const& lse, Scores& dp,
                              const Term* delta) {
    Problem const& problem = variant_.problem;
    // A rule might turn -inf into a number, so with rules the mask waits for clear_hidden.
    if (!Variant::kChangesScores) for_each_masked([&](int r, int c) { s(r, c) = -kInfinity; });
    Band band(problem, gathered_.sequence);
    Scores weights;
    CapturedGradients captured[2];  // for each of the thread's keys
    unsigned hidden[2] = {};
    if (kCapturedGradients) for_each_masked([&](int r, int c) { hidden[r] |= 1u << c; });
    s.for_each([&](int r, int c) {
      Place place = Place::of(band, at_, c, r);
      Score score = variant_.score(s(r, c), place);
      float exponent = lse.subtract(score.value * (score.unit * kLog2e), c);
      // A score_mod may lower a whole row by 1e9. Rounding must not then make a weight infinite.
      weights(r, c) = fast_exp2(kScoreMod ? fminf(exponent, 0) : exponent);
      if constexpr (kCapturedGradients) {
        float surplus = Terms(thread_, delta).subtract(dp(r, c), c);
        float gradient = hidden[r] >> c & 1 ? 0 : weights(r, c) * surplus;
        captured[r].add(problem, s(r, c), place, gradient);
      }
      s(r, c) = weights(r, c) * score.slope;
    });
    captured[0].finish(), captured[1].finish();
    p.round(weights);
  }

  // Calls drop(r, c) for each weight that dropout drops. Its P and its dP must become 0.
  template <class Drop>
  FA_DEVICE void for_each_dropped(Drop drop) const {
    variant_.for_each_dropped<2, 1>(at_, [&](int c, int r) { drop(r, c); });
  }

  // dS = factor (dP - delta), where the factors are those of find_weights.
  template <class Factors>
  FA_DEVICE void find_ds(RoundedScores& ds, Factors& factors, Scores& dp, Terms const& delta) {
    Scores exact;
    exact.for_each([&](int r, int c) {
      exact(r, c) = factors(r, c) * delta.subtract(dp(r, c) * variant_.keep_scale(), c);
    });
    ds.round(exact);
  }

  // Zeroes the masked places of both, unless find_weights has seen to that.
  FA_DEVICE void clear_hidden(RoundedScores& p, RoundedScores& ds) {
    if (!Variant::kChangesScores) return;
    for_each_masked([&](int r, int c) { p.clear(r, c), ds.clear(r, c); });
  }

  Step::Summary summary;

 private:
  using Places = Positions<Scores::kCols, Scores::kRows>;

  FA_DEVICE Places positions(Job const& job) const {
    int key = job.rows.start + own_key_;
    return positions_of<true>(Scores::where(thread_), job.batch, step_.head, step_.query, key);
  }

  FA_DEVICE void find_listed_bits(TileLists const& lists) {
    Job job = job_.gather();
    if constexpr (kMaskMod) {  // The lists come without bits, which would take too much memory.
      Places at = positions(job);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        kept_[r] = kept_word<true>(variant_.problem, at.batch, step_.head, at.key[r],
                                   {step_.query, kM}, thread_.lane % 4);
      }
      __syncwarp();
    } else {
      int list = lists.list(job.batch, job.head, job.rows.start / kN);
      unsigned* words = lists.words(list, step_.query / kM) + 4 * own_key_ + 64 * thread_.warp;
      kept_[0] = words[thread_.lane], kept_[1] = words[32 + thread_.lane];
    }
  }

  FA_DEVICE void find_band_bits() {
    Job job = job_.gather();
    Band band(variant_.problem, job.sequence);
    Places at = positions(job);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      kept_[r] = columns_between<kM>(thread_, band.first_query(at.key[r]) - step_.query,
                                     band.last_query(at.key[r]) - step_.query);
      if (kScoreMod) kept_[r] &= columns_between<kM>(thread_, 0, band.queries - 1 - step_.query);
    }
  }

  template <class Hide>
  FA_DEVICE void for_each_masked(Hide hide) {
    if (!summary.is(Step::kPartial)) return;
    if (!kListed) find_band_bits();
    for_each_hidden<kM>(kept_, hide);
  }

  Variant variant_;
  Thread thread_;
  JobInLanes job_;
  Step const& step_;
  int own_key_;
  unsigned kept_[2] = {};  // for each of the thread's keys, a bit for each of its queries
  Job gathered_{};         // only if a rule or dropout needs it: gathering takes time
  Places at_;
};

}  // namespace fa
