// The score rules: each changes one score, knowing only where that score lies. variant.cuh chains
// them, and every kernel applies the chain, forward and backward.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "mask.cuh"

// 1 for inputs of 32 bits or more, in which the GPU's approximate tanh and exp would show.
#ifndef EXACT
#define EXACT 0
#endif

namespace fa {

// Where a score lies. A tile may reach past the end of its sequence. Scores there are never used,
// but a rule that reads memory must stay inside, with last_query and last_key.
struct Place {
  int batch, head, query, key;
  int diagonal;  // the key that lines up with the query
  int last_query, last_key;

  template <int Rows, int Cols>
  static FA_DEVICE Place of(Band const& band, Positions<Rows, Cols> const& at, int r, int c) {
    return {at.batch,         at.head[r],   at.query[r], at.key[c], band.diagonal(at.query[r]),
            band.queries - 1, band.keys - 1};
  }
};

// A score is value * unit. The unit is the same for all scores, so the softmax can fold it into a
// multiplication that it needs anyway, and a rule saves an instruction by changing only the unit.
struct Score {
  Real value, unit;
  Real slope;  // for backward: the score's derivative by the scaled product that it came from

  FA_DEVICE void add(Real bias) { value = fma(value, unit, bias), unit = 1; }
};

// The entry of a rule's tensor for a place.
template <class Entry>
FA_DEVICE Entry entry_at(Place const& at, Operand const& x) {
  return static_cast<const Entry*>(x.data)[at.batch * x.batch_stride + at.head * x.head_stride +
                                           min(at.query, at.last_query) * x.query_stride +
                                           min(at.key, at.last_key) * x.key_stride];
}

// Squeezes scores into (-cap, cap).
struct Softcap {
  static FA_DEVICE void apply(Score& score, Place const&, Operand const& cap) {
#if EXACT
    Real squeezed = tanh(score.value * (score.unit / cap.number));
#else
    float squeezed = score.value * __fdividef(score.unit, cap.number);
    asm("tanh.approx.f32 %0, %0;" : "+f"(squeezed));
#endif
    score = {squeezed, cap.number, score.slope * (1 - squeezed * squeezed)};
  }
};

// Softcap for Softmax::try_weights: turns a product straight into its weight's exponent.
struct AnySoftcap {
  float scale;
  Operand const& cap;

  FA_DEVICE float operator()(float product, float shift) const {
    Score score{product, scale, 1};
    Softcap::apply(score, Place{}, cap);
    return fmaf(score.value, score.unit * kLog2e, -shift);
  }
  FA_DEVICE void pace(int column, float sum_so_far) const {}
  FA_DEVICE bool valid() const { return true; }
};

// The same without the tanh instruction, which would compete with the exponentials for their unit.
// For |x| <= 1/2, tanh x = x + a x³ + b x⁵ to within 1e-5. After a tile, valid() says whether all
// its scores were in that range.
struct SmallSoftcap {
  static constexpr float kLargestTanh = 0.45f;  // a little less than tanh(1/2)

  float linear, cubic, quintic, largest_square;  // all in terms of the product
  unsigned top = 0;  // the largest square so far, as bits: Hopper compares three integers at once
  float zero = 0, next_zero = 0;

  FA_DEVICE SmallSoftcap(float scale, float cap) {
    float ratio = __fdividef(scale, cap), square = ratio * ratio;
    linear = scale * kLog2e;
    cubic = linear * square * -0.33185092f;
    quintic = linear * square * square * 0.11544097f;
    // With larger products, a coefficient that has underflowed would be missed.
    largest_square = fminf(__fdividef(0.25f, square), 1e12f);
  }

  FA_DEVICE float operator()(float product, float shift) {
    float square = fmaf(product, product, zero);
    top = max(top, __float_as_uint(square));
    return fmaf(fmaf(fmaf(quintic, square, cubic), square, linear), product, -shift);
  }

  // Makes later columns depend on earlier weights. Otherwise ptxas works out most polynomials
  // before the first exponential, and runs out of registers.
  FA_DEVICE void pace(int column, float sum_so_far) {
    if (column > 0 && column % 4 == 0) zero = next_zero, next_zero = 0 * sum_so_far;
  }

  FA_DEVICE bool valid() const { return __uint_as_float(top) <= largest_square; }
};

// ALiBi: a penalty for distance, with a slope for each head.
struct Alibi {
  static FA_DEVICE void apply(Score& score, Place const& at, Operand const& slopes) {
    int64_t head = at.batch * slopes.batch_stride + at.head * slopes.head_stride;
    Real slope = __ldg(static_cast<const float*>(slopes.data) + head);
    score.add(-slope * fabs(Real(at.diagonal - at.key)));
  }
};

// A mask tensor. True or false says whether a score counts; a number is added to it.
template <class Entry>
struct Mask {
  static FA_DEVICE void apply(Score& score, Place const& at, Operand const& mask) {
    if constexpr (std::is_same_v<Entry, bool>) {
      if (!entry_at<bool>(at, mask)) score.value = -kInfinity;
    } else {
      score.add(Real(entry_at<Entry>(at, mask)));
    }
  }
};

}  // namespace fa
