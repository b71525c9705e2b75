// Scores of many candidates (attention's keys) against a block of targets (its queries). The targets lie
// along the SIMD lanes, so a softmax over the candidates needs no reduction across lanes, and the candidates
// need no packing.
#pragma once

#include "cpu/gemm.h"
#include "cpu/softmax.h"

namespace tilefuse::TILEFUSE_ISA {

struct Candidates {
  Array rows;  // (R, D)
  bool normalize = false;
  // Target t ignores candidate r where r / skip_span == (skip_start + t) / skip_span. A span of 0 ignores
  // none.
  Index skip_start = 0, skip_span = 0;
};

class ScoreTile {
 public:
  static constexpr Index kRows = 96, kTargets = 256, kStride = row_stride_for(kTargets);

  ScoreTile(Scratch& scratch, Index width);

  // Selects candidates [first, min(first + kRows, end)).
  void select(const Candidates& candidates, Index first, Index end);

  // Scores them against `targets` (D, count), the first of which is number first_target. Ignored pairs get
  // -infinity.
  void score(Rhs targets, Index first_target, Index count);

  // Turns the scores into exp(score - shifts[target]).
  void exponentiate(const float* shifts, Index count, ScaledExp exp);

  DType dtype() const { return candidates_.rows.dtype; }

  Index rows = 0;
  Array features;  // (rows, D), normalised if candidates.normalize
  float* const norms;
  float* const scores;  // (rows, padded(count)), kStride apart

 private:
  Candidates candidates_;
  Index first_ = 0;
  const Index width_;
  float* const buffer_;
};

// The number of targets per task that gives each worker equally many tasks, over a batch of `problems`.
Index target_block_size(Index problems, Index targets, int workers);

// Unnormalised attention for targets (B, T, D), candidates.rows (B, R, D) and values (B, R, C):
//   row_max (B, T) = the max score over the candidates
//   sumexp (B, T) = sum(exp((score - row_max) / temperature))
//   readout (B, T, C) = sum(exp((score - row_max) / temperature) * values)
//   saved (B, R, T) = the scores
// `readout` and `saved` may be empty. If `values` is empty, the candidates' features are the values.
void softmax_readout(const Candidates& candidates, Array targets, Array values, float temperature,
                     Array row_max, Array sumexp, Array readout, Array saved = {});

// The targets, packed for computing the candidates' gradient.
struct WeightedTargets {
  Index count;
  Rhs columns;          // (D, T), for the scores
  const float* shifts;  // padded(T)
  Rhs terms;            // (T, C): each target's row in the product below

  // out (tile.rows, C) = exp(scores - shifts) · terms, or += with Mode::kAdd.
  void add_gradient(ScoreTile& tile, ScaledExp exp, Index channels, Mode mode, float* out,
                    Index stride) const;
};

}  // namespace tilefuse::TILEFUSE_ISA
