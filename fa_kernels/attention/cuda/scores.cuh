// Soft-capping, ALiBi and mask tensors: the options that change scores before the softmax.
//
// They are compiled in together and chosen at run time, by branches that a whole block takes alike.
#pragma once

#include "mask.cuh"

namespace fa {

FA_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Calls visit(r, c) for each of a thread's scores.
template <int Rows, int Cols, class Visit>
FA_DEVICE void for_each_score(Positions<Rows, Cols> const&, Visit visit) {
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
#pragma unroll
    for (int c = 0; c < Cols; ++c) visit(r, c);
  }
}

// region: softcap
// Multiplies raw scores by the scale, and squeezes them into (-softcap, softcap) if that is set.
template <bool MayCap = true, class Scores, int Rows, int Cols>
FA_DEVICE void scale_and_cap(Scores&& scores, Problem const& problem,
                             Positions<Rows, Cols> const& at) {
  float cap = problem.options.softcap;
  if (MayCap && cap > 0) {
    float slope = __fdividef(problem.scale, cap);
    for_each_score(at, [&](int r, int c) { scores(r, c) = cap * fast_tanh(scores(r, c) * slope); });
  } else {
    // Rounded on its own, as in the LSE, so that a huge score minus its own LSE is exactly 0.
    for_each_score(at,
                   [&](int r, int c) { scores(r, c) = __fmul_rn(scores(r, c), problem.scale); });
  }
}
// endregion

// Calls visit(r, c, value) with each score's entry of the mask tensor. Positions past the end of
// a sequence read its last row or column; their scores are never used.
template <class T, int Rows, int Cols, class Visit>
FA_DEVICE void read_mask(Options const& options, Band const& band, Positions<Rows, Cols> const& at,
                         Visit visit) {
  for_each_score(at, [&](int r, int c) {
    const T* row = static_cast<const T*>(options.mask) + at.batch * options.mask_batch_stride +
                   at.head[r] * options.mask_head_stride +
                   min(at.query[r], band.queries - 1) * options.mask_query_stride;
    visit(r, c, row[min(at.key[c], band.keys - 1) * options.mask_key_stride]);
  });
}

// region: bias
// Adds ALiBi's penalty for distance and the mask tensor to scaled scores.
template <class Element, class Scores, int Rows, int Cols>
FA_DEVICE void add_bias(Scores&& scores, Options const& options, Band const& band,
                        Positions<Rows, Cols> const& at) {
  if (options.alibi) {
    const float* slopes = options.alibi + at.batch * options.alibi_batch_stride;
    for_each_score(at, [&](int r, int c) {
      float distance = abs(band.diagonal(at.query[r]) - at.key[c]);
      scores(r, c) -= slopes[at.head[r] * options.alibi_head_stride] * distance;
    });
  }
  auto add = [&](int r, int c, auto bias) { scores(r, c) += float(bias); };
  auto hide = [&](int r, int c, bool attend) { scores(r, c) = attend ? scores(r, c) : -kInfinity; };
  if (options.mask_type == MaskType::kBool) read_mask<bool>(options, band, at, hide);
  if (options.mask_type == MaskType::kFloat) read_mask<float>(options, band, at, add);
  if (options.mask_type == MaskType::kElement) read_mask<Element>(options, band, at, add);
}
// endregion

// Raw scores become what the softmax sees, which then must not scale them again.
template <class Element, class Scores, int Rows, int Cols>
FA_DEVICE void change_scores(Scores&& scores, Problem const& problem, Band const& band,
                             Positions<Rows, Cols> const& at) {
  scale_and_cap(scores, problem, at);
  add_bias<Element>(scores, problem.options, band, at);
}

}  // namespace fa
