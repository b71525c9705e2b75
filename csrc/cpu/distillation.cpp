#include "cpu/distillation.h"

#include "cpu/rows.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

Vec column_max(const float* logits, Index rows, Index stride, Vec old_max) {
  Vec new_max[4] = {old_max, old_max, old_max, old_max};
  for (; rows >= 4; rows -= 4, logits += 4 * stride) {
    for (Index i = 0; i < 4; ++i) new_max[i] = max(load(logits + i * stride), new_max[i]);
  }
  for (; rows > 0; --rows, logits += stride) new_max[0] = max(load(logits), new_max[0]);
  return max(max(new_max[0], new_max[1]), max(new_max[2], new_max[3]));
}

// Sums term(offset) over the rows. Four accumulators hide the latency and reduce the rounding error.
template <typename Term>
[[gnu::always_inline]] inline Vec sum_rows(Index rows, Index stride, const Term& term) {
  Vec sums[4] = {};
  Index offset = 0;
  for (; rows >= 4; rows -= 4) {
#pragma GCC unroll 4
    for (Index i = 0; i < 4; ++i, offset += stride) sums[i] += term(offset);
  }
  for (; rows > 0; --rows, offset += stride) sums[0] += term(offset);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace

PairLosses::PairLosses(Scratch& scratch, Pairing pairing, Index columns)
    : pairing_(pairing),
      student_exp_(pairing.student_temperature),
      teacher_exp_(pairing.teacher_temperature),
      shifts_(scratch.alloc(padded(columns) * pairing.views())),
      chunk_sumexps_(scratch.alloc(padded(columns) * pairing.teachers)),
      sumexps_(scratch.alloc<double>(padded(columns) * pairing.views())),
      crosses_(scratch.alloc<double>(padded(columns) * pairing.students * pairing.teachers)) {}

void PairLosses::start(Index column) {
  fill(shift(column, 0), kLanes * pairing_.views(), kLowest);
  fill(sumexp(column, 0), kLanes * pairing_.views(), 0.0);
  fill(cross(column, 0, 0), kLanes * pairing_.students * pairing_.teachers, 0.0);
}

void PairLosses::add_teacher(Index column, const TeacherStrip& teacher) {
  const ScaledExp exp = teacher_exp_;
  for (Index g = 0; g < pairing_.teachers; ++g) {
    const Index view = pairing_.students + g;
    float* const logits = teacher.view(g);
    const Vec old_max = load(shift(column, view));
    const Vec new_max = column_max(logits, teacher.rows, teacher.stride, old_max);
    if (greater_or_nan_mask(new_max, old_max)) {
      const Vec factor = exp(old_max - new_max);
      store(shift(column, view), new_max);
      scale_and_add(sumexp(column, view), factor, Vec{});
      for (Index v = 0; v < pairing_.students; ++v) scale_and_add(cross(column, v, g), factor, Vec{});
    }
    store(chunk_sumexp(column, g), sum_rows(teacher.rows, teacher.stride, [=](Index offset) {
            const Vec weights = exp(load(logits + offset) - new_max);
            store(logits + offset, weights);
            return weights;
          }));
  }
}

void PairLosses::add_student(Index column, const TeacherStrip& teacher, Index v, const float* logits,
                             Index ahead) {
  const ScaledExp exp = student_exp_;
  const Vec old_max = load(shift(column, v));
  const Vec new_max = column_max(logits, teacher.rows, teacher.stride, old_max);
  store(shift(column, v), new_max);
  scale_and_add(sumexp(column, v), exp(old_max - new_max),
                sum_rows(teacher.rows, teacher.stride, [=](Index offset) {
                  prefetch(logits + offset, ahead);
                  return exp(load(logits + offset) - new_max);
                }));
  for (Index g = 0; g < pairing_.teachers; ++g) {
    if (!pairing_.paired(v, g)) continue;
    const float* const weights = teacher.view(g);
    const Vec chunk_cross = sum_rows(teacher.rows, teacher.stride, [=](Index offset) {
      return load(weights + offset) * (new_max - load(logits + offset));
    });
    const VecDouble max_increase = widen(new_max) - widen(old_max);
    double* total = cross(column, v, g);
    store(total,
          load(total) + load(sumexp(column, pairing_.students + g)) * max_increase + widen(chunk_cross));
  }
}

void PairLosses::end_chunk(Index column) {
  for (Index g = 0; g < pairing_.teachers; ++g)
    accumulate(sumexp(column, pairing_.students + g), chunk_sumexp(column, g), kLanes);
}

void PairLosses::merge_lanes(Index column) {
  const auto max_of = [&](Index view) { return max_lanes(load(shift(column, view))); };
  const auto rescale = [&](Index view, const ScaledExp& exp) {
    const float view_max = max_of(view);
    const VecDouble factor = widen(exp(load(shift(column, view)) - view_max));
    store(sumexp(column, view), load(sumexp(column, view)) * factor);
    return factor;
  };
  for (Index g = 0; g < pairing_.teachers; ++g) {
    const VecDouble factor = rescale(pairing_.students + g, teacher_exp_),
                    sums = load(sumexp(column, pairing_.students + g));
    for (Index v = 0; v < pairing_.students; ++v) {
      if (!pairing_.paired(v, g)) continue;
      const VecDouble max_increase = double(max_of(v)) - widen(load(shift(column, v)));
      *cross(column, v, g) = sum_lanes(load(cross(column, v, g)) * factor + sums * max_increase);
    }
  }
  for (Index view = 0; view < pairing_.views(); ++view) {
    if (view < pairing_.students) rescale(view, student_exp_);
    *sumexp(column, view) = sum_lanes(load(sumexp(column, view)));
    *shift(column, view) = max_of(view);
  }
}

double PairLosses::finish(Index column, Index splits, Index step, const Array& statistics) const {
  const Index end = column + splits * step;
  const auto merge_splits = [&](Index view, const ScaledExp& exp) {
    RunningSumExp merged{*shift(column, view), *sumexp(column, view)};
    for (Index split = column + step; split < end; split += step)
      merged.merge(*shift(split, view), *sumexp(split, view), exp);
    statistics.at<float>(kShift, view) = merged.shift;
    statistics.at<float>(kSumExp, view) = float(merged.sum);
    return merged;
  };
  double loss = 0;
  for (Index v = 0; v < pairing_.students; ++v) {
    const double merged = merge_splits(v, student_exp_).sum;
    if (pairing_.pair_count(v)) loss += pairing_.pair_count(v) * std::log(merged);
  }
  for (Index g = 0; g < pairing_.teachers; ++g) {
    const Index view = pairing_.students + g;
    const RunningSumExp merged = merge_splits(view, teacher_exp_);
    for (Index split = column; split < end; split += step) {
      const double max_difference = double(*shift(split, view)) - merged.shift;
      const double weight = (max_difference == 0 ? 1 : teacher_exp_(max_difference)) /
                            (merged.sum * pairing_.student_temperature);
      for (Index v = 0; v < pairing_.students; ++v) {
        if (!pairing_.paired(v, g)) continue;
        const double max_increase = double(statistics.at<float>(kShift, v)) - *shift(split, v);
        loss += weight * (*cross(split, v, g) + *sumexp(split, view) * max_increase);
      }
    }
  }
  return loss;
}

void PairLosses::finish_samples(Index column, const Array& statistics, double* losses) const {
  const Index n = statistics.size[2];
  for (Index view = 0; view < pairing_.views(); ++view) {
    const Array shifts = statistics[kShift][view], sums = statistics[kSumExp][view];
    for (Index i = 0; i < n; ++i) {
      shifts.at<float>(i) = shift(column, view)[i];
      sums.at<float>(i) = float(sumexp(column, view)[i]);
    }
  }
  VecDouble cross_term{};
  for (Index g = 0; g < pairing_.teachers; ++g) {
    const VecDouble weight =
        1 / (load(sumexp(column, pairing_.students + g)) * double(pairing_.student_temperature));
    for (Index v = 0; v < pairing_.students; ++v) {
      if (pairing_.paired(v, g)) cross_term += weight * load(cross(column, v, g));
    }
  }
  for (Index i = 0; i < n; ++i) losses[i] = cross_term[i];
  for (Index v = 0; v < pairing_.students; ++v) {
    const Index pair_count = pairing_.pair_count(v);
    for (Index i = 0; pair_count && i < n; ++i) losses[i] += pair_count * std::log(sumexp(column, v)[i]);
  }
}

double store_losses(const double* losses, Index batch, const Array& sums) {
  for (Index i = 0; sums && i < batch; ++i) sums.at<float>(i) = float(losses[i]);
  return total(losses, batch);
}

PairGradients::PairGradients(Scratch& scratch, Pairing pairing, double grad_scale)
    : pairing_(pairing),
      student_exp_(pairing.student_temperature),
      teacher_exp_(pairing.teacher_temperature),
      grad_scale_(float(grad_scale / pairing.student_temperature)),
      shifts_(scratch.alloc(pairing.views() * kLanes)),
      factors_(scratch.alloc(pairing.views() * kLanes)),
      scales_(scratch.alloc(kLanes)) {}

void PairGradients::select(const Array& statistics, const Array& grad) {
  const Index n = grad.size[0];
  const auto padded_row = [n](const Array& row, float padding) {
    float values[kLanes];
    return keep_first(load_first(read_row(row, values), n), n, splat(padding));
  };
  store(scales_, padded_row(grad, 0) * grad_scale_);
  for (Index view = 0; view < pairing_.views(); ++view) {
    store(shifts_ + view * kLanes, padded_row(statistics[kShift][view], -kLowest));
    store(factors_ + view * kLanes,
          pairing_.softmax_weight(view) / padded_row(statistics[kSumExp][view], kInfinity));
  }
}

void PairGradients::select_sample(const Array& statistics, const Array& grad, Index sample) {
  store(scales_, splat(grad.at<float>(sample) * grad_scale_));
  for (Index view = 0; view < pairing_.views(); ++view) {
    store(shifts_ + view * kLanes, splat(statistics[kShift].at<float>(view, sample)));
    store(factors_ + view * kLanes,
          splat(pairing_.softmax_weight(view) / statistics[kSumExp].at<float>(view, sample)));
  }
}

void PairGradients::set_teacher(const TeacherStrip& teacher) const {
  const ScaledExp exp = teacher_exp_;
  const Index stride = teacher.stride;
  for (Index g = 0; g < pairing_.teachers; ++g) {
    const Index view = pairing_.students + g;
    const Vec shift = load(shifts_ + view * kLanes), factor = load(factors_ + view * kLanes);
    float* row = teacher.view(g);
#pragma GCC unroll 2
    for (Index i = teacher.rows; i > 0; --i, row += stride) store(row, exp(load(row) - shift) * factor);
  }
}

// The teacher's probabilities, summed over the views that are paired with student view v.
const float* PairGradients::targets(const TeacherStrip& teacher, Index v) const {
  if (pairing_.pair_count(v) == 1) return teacher.view(pairing_.paired(v, 0) ? 0 : 1);
  float* const sums = teacher.view(pairing_.teachers);
  if (v > 0 && !pairing_.skips_one(v - 1)) return sums;  // unchanged since view v - 1
  const Index stride = teacher.stride, end = teacher.rows * stride;
  for (Index offset = 0; offset < end; offset += stride) store(sums + offset, Vec{});
  for (Index g = 0; g < pairing_.teachers; ++g) {
    const float* const probabilities = teacher.view(g);
    if (!pairing_.paired(v, g)) continue;
    for (Index offset = 0; offset < end; offset += stride)
      add_to(sums + offset, load(probabilities + offset));
  }
  return sums;
}

void PairGradients::write(const TeacherStrip& teacher, Index v, const float* logits, float* out,
                          Index ahead) const {
  const Index stride = teacher.stride, end = teacher.rows * stride;
  if (!pairing_.pair_count(v)) {
    for (Index offset = 0; offset < end; offset += stride) store(out + offset, Vec{});
    return;
  }
  const ScaledExp exp = student_exp_;
  const float* const target = targets(teacher, v);
  const Vec shift = load(shifts_ + v * kLanes), factor = load(factors_ + v * kLanes), scale = load(scales_);
#pragma GCC unroll 2
  for (Index offset = 0; offset < end; offset += stride) {
    prefetch(logits + offset, ahead);
    store(out + offset, (exp(load(logits + offset) - shift) * factor - load(target + offset)) * scale);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
