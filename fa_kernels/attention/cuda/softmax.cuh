// Online softmax over rows that arrive a tile at a time, in the registers of a Tensor Core
// accumulator. Each row is spread over four neighbouring lanes, for mma.sync and WGMMA alike.
#pragma once

#include <cfloat>

#include "problem.cuh"

// Whether a row's reference may lag behind its maximum. With 0, every tile rescales the output.
#ifndef LAZY_RESCALE
#define LAZY_RESCALE 1
#endif

namespace fa {

constexpr unsigned kAllLanes = 0xffffffff;

// One instruction on the special function unit; exp2f adds three more for subnormal results.
FA_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// region: row_reductions
FA_DEVICE float max_over_row(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

FA_DEVICE float sum_over_row(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}
// endregion

// The largest of a lane's scores in row r. Four chains, since each step waits for the one before.
template <class Scores>
FA_DEVICE float top_of_row(Scores&& scores, int r) {
  float top[4] = {scores(r, 0), scores(r, 1), scores(r, 2), scores(r, 3)};
#pragma unroll
  for (int c = 4; c < scores.kCols; ++c) top[c % 4] = fmaxf(top[c % 4], scores(r, c));
  return fmaxf(fmaxf(top[0], top[1]), fmaxf(top[2], top[3]));
}

// What a guess raises 2 to, for each score. rules.cuh has two more such structs, for softcap.
struct LinearExponent {
  float factor;

  FA_DEVICE float operator()(float score, float shift) const { return fmaf(score, factor, -shift); }
  FA_DEVICE void pace(int column, float sum_so_far) const {}
  FA_DEVICE bool valid() const { return true; }
};

// region: softmax_state
// A row's weights are exp(scale * (score - reference)). Any reference gives the same softmax; one
// near the row's maximum keeps the weights in range. So it moves only when a score passes it by
// far, which after a row's first tile is rare, and most tiles need no rescaling.
template <int Rows>
struct Softmax {
  static constexpr float kLag = 8;      // weights stay below 2^8, which fp16 holds
  static constexpr float kHuge = 4096;  // from here on, rounding scale * reference would show

  float scale, scale_log2;
  float reference[Rows];
  float sum[Rows];         // of this lane's weights
  float shift[Rows];       // what is still to be subtracted from this tile's exponents
  float correction[Rows];  // what the last move of the reference does to older weights
  bool moved;              // whether this tile moved any reference of this warp
  bool started = false, guessing = false;  // see plan_guess

  FA_DEVICE explicit Softmax(float scale) : scale(scale), scale_log2(scale * kLog2e) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      reference[r] = -FLT_MAX;  // not -inf, so that a masked score minus it is -inf, not NaN
      sum[r] = 0;
    }
  }
  // endregion

  // region: softmax_step
  // A tile takes three calls. First: moves the references if these scores require it.
  template <class Scores>
  FA_DEVICE void observe(Scores&& scores, bool must_move = false) {
    moved = true;
    if (LAZY_RESCALE && !must_move) {
      bool stale = false;
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        shift[r] = reference[r] * scale_log2;
        stale |= top_of_row(scores, r) * scale_log2 - shift[r] > kLag || fabsf(shift[r]) > kHuge;
      }
      moved = __any_sync(kAllLanes, stale);
    }
    if (!moved) return;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      float maximum = fmaxf(reference[r], max_over_row(top_of_row(scores, r)));
      correction[r] = fast_exp2((reference[r] - maximum) * scale_log2);
      reference[r] = maximum;
      sum[r] *= correction[r];
      // Subtracting before scaling is exact even for huge scores, at one more instruction each.
      shift[r] = 0;
#pragma unroll
      for (int c = 0; c < scores.kCols; ++c) scores(r, c) -= maximum;
    }
  }

  // Then, in either order: brings the output so far to the new references,
  template <class Output>
  FA_DEVICE void rescale(Output&& output) const {
    if (!moved) return;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
#pragma unroll
      for (int c = 0; c < output.kCols; ++c) output(r, c) *= correction[r];
    }
  }

  // and turns the scores into weights, in place.
  template <class Scores>
  FA_DEVICE void exponentiate(Scores&& scores) {
#pragma unroll
    for (int c = 0; c < scores.kCols; ++c) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        scores(r, c) = fast_exp2(scores(r, c) * scale_log2 - shift[r]);
        sum[r] += scores(r, c);
      }
    }
  }
  // endregion

  // region: softmax_guess
  // Nearly every tile leaves the references alone. So this computes the weights without looking
  // for a maximum, and rounds them into `rounded`. No weight exceeds their sum, which therefore
  // shows whether they all fit. If not, nothing has changed, and the tile takes the three calls.
  template <class Scores, class Rounded>
  FA_DEVICE bool guess(Scores& scores, Rounded& rounded) {
    if (!guessing) {
#if OVERLAP  // If this path gives `rounded` no value, ptxas gives up uniform registers in the loop.
      rounded = {};
      rounded.pin();
#endif
      return false;
    }
    return try_weights(scores, rounded, linear());
  }

  // The guess itself. `exponent` is a LinearExponent, or something that can stand in for one.
  template <class Scores, class Rounded, class Exponent>
  FA_DEVICE bool try_weights(Scores& scores, Rounded& rounded, Exponent exponent) {
    Scores weights;
    float added[Rows] = {};
    scores.for_each([&](int r, int c) {
      if (r == 0) exponent.pace(c, added[0]);
      weights(r, c) = fast_exp2(exponent(scores(r, c), reference[r] * scale_log2));
      added[r] = c == 0 ? weights(r, c) : added[r] + weights(r, c);
    });
    rounded.round(weights);
    rounded.pin();  // here, between the exponentials, where it costs no time
    bool fit = exponent.valid();
#pragma unroll
    for (int r = 0; r < Rows; ++r) fit &= added[r] <= Rounded::kLargestWeight;
    moved = !__all_sync(kAllLanes, fit);
    if (moved) return false;
#pragma unroll
    for (int r = 0; r < Rows; ++r) sum[r] += added[r];
    return true;
  }

  FA_DEVICE LinearExponent linear() const { return {scale_log2}; }

  // After a tile that took the three calls: decides whether to guess the next. A wrong guess costs
  // the softmax twice, so there is none while the references climb faster than a guess allows.
  template <class Rounded>
  FA_DEVICE void plan_guess() {
    bool calm = true;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      calm &= !started || correction[r] >= 32 / Rounded::kLargestWeight;
      calm &= fabsf(reference[r] * scale_log2) <= kHuge;
      calm &= sum[r] >= 0;  // Not NaN. Asking this also keeps ptxas from putting off the weights.
    }
    guessing = __all_sync(kAllLanes, calm), started = true;
  }
  // endregion

  // region: softmax_finish
  // Divides the output by the row sums, and multiplies it by `gain`. A row without keys stays 0.
  template <class Output>
  FA_DEVICE void finish(Output&& output, float gain = 1) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      sum[r] = sum_over_row(sum[r]);
      float factor = sum[r] == 0 ? 0 : __fdividef(gain, sum[r]);
#pragma unroll
      for (int c = 0; c < output.kCols; ++c) output(r, c) *= factor;
    }
  }

  // After finish(): log(sum of exp(scale * score)), which is -inf for a row without keys.
  FA_DEVICE float lse(int r) const { return reference[r] * scale + __logf(sum[r]); }
  // endregion

  // What rounding took from lse(r): all of log(sum), in a row that a mask has lowered by 1e9.
  FA_DEVICE float lse_residual(int r) const {
    return sum[r] == 0 ? 0 : (reference[r] * scale - lse(r)) + __logf(sum[r]);
  }
};

}  // namespace fa
