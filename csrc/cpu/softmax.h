// The exponential, and the building blocks of an online softmax.
#pragma once

#include <cmath>

#include "cpu/simd.h"

namespace tilefuse::TILEFUSE_ISA {

// x -> exp(x / temperature), for x / temperature < 88. Below -88 it returns exactly 0. NaN propagates.
class ScaledExp {
 public:
  explicit ScaledExp(float temperature) : rate_(float(M_LOG2E / temperature)), floor_(-127 / rate_) {}

  Vec operator()(Vec x) const {
    constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the low bits
    x = max(splat(floor_), x);
    const Vec rounded = fma(x, splat(rate_), splat(kRounder));
    const Vec f = fma(x, splat(rate_), kRounder - rounded);
    Vec power = splat(0.00132647272f);  // a minimax fit of 2^f on [-1/2, 1/2], within 9.2e-8
    power = fma(power, f, splat(0.00967151281f));
    power = fma(power, f, splat(0.0555073374f));
    power = fma(power, f, splat(0.240222421f));
    power = fma(power, f, splat(0.693146978f));
    power = fma(power, f, splat(1));
    return power * (Vec)((VecBits)rounded << 23);
  }

  double operator()(double x) const { return std::exp2(x * rate_); }

  // x / temperature, with the temperature rounded as above.
  double logit(double x) const { return x * rate_ * M_LN2; }

 private:
  float rate_, floor_;
};

// The sum of exp(score - shift) over the scores seen so far. `shift` is normally their max.
struct RunningSumExp {
  float shift;
  double sum;

  void merge(float other_shift, double other_sum, const ScaledExp& exp) {
    if (other_shift > shift) {
      sum = sum * exp(double(shift) - other_shift) + other_sum;
      shift = other_shift;
    } else {
      sum += other_shift == shift ? other_sum : other_sum * exp(double(other_shift) - shift);
    }
  }
};

// The cross-entropy of one positive among negatives. The positive is left out of the sumexp, so that neither
// a loss near 0 nor its gradient, 1 - p_pos = prob_scale * sumexp, suffers cancellation.
struct ContrastiveLoss {
  double loss;
  double prob_scale;  // a negative's probability is prob_scale * exp(score - shift)

  ContrastiveLoss(float positive, RunningSumExp negatives, const ScaledExp& exp) {
    const double margin = positive == kInfinity ? NAN : double(negatives.shift) - positive;
    const double factor = exp(margin);
    const bool overflows = factor > 1e200;
    loss = overflows ? exp.logit(margin) + std::log(negatives.sum) : std::log1p(negatives.sum * factor);
    prob_scale = overflows ? 1 / negatives.sum : factor / (1 + negatives.sum * factor);
  }
};

// The rows of `statistics` (3, anchors), which a contrastive loss saves for its backward pass.
enum Statistic { kShift, kSumExp, kProbScale };

// The rows after kShift and kSumExp, which hold the scores if the caller allocated them. Else empty.
inline Array saved_scores(const Array& statistics) {
  return statistics.size[0] > 2 ? statistics.slice(0, 2, statistics.size[0] - 2) : Array{};
}

}  // namespace tilefuse::TILEFUSE_ISA
