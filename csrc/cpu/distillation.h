// Cross-entropies between the teacher's and the student's softmaxes, computed online over chunks of logits.
//
// Each SIMD lane is an independent "column": a sample, or a slice of one sample's prototypes. With student
// logits s and teacher probabilities p, a pair of views has the loss
//   log(sumexp) + sum_k p_k (max(s) - s_k) / temperature.
// Both terms are non-negative, so nothing cancels.
#pragma once

#include "cpu/softmax.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// Which views are paired. v indexes the student's views, g the teacher's, and `view` both, student first.
struct Pairing {
  Index students, teachers;
  bool skip_same;
  float student_temperature, teacher_temperature;

  Index views() const { return students + teachers; }
  bool skips_one(Index v) const { return skip_same && v < teachers; }
  bool paired(Index v, Index g) const { return !skip_same || v != g; }
  Index pair_count(Index v) const { return teachers - skips_one(v); }
  float softmax_weight(Index view) const {
    return view < students ? pair_count(view) : 1;
  }  // in the gradient
};

// kLanes columns of the teacher's centred logits, which are overwritten. The buffer has room for one extra
// view. The student's logits have the same rows and stride.
struct TeacherStrip {
  float* data;
  Index rows, stride, view_stride;

  float* view(Index g) const { return data + g * view_stride; }
};

class PairLosses {
 public:
  PairLosses(Scratch& scratch, Pairing pairing, Index columns);

  // Resets the kLanes columns from `column` on.
  void start(Index column);

  // For each chunk, call add_teacher, then add_student for each paired view, then end_chunk. add_student
  // prefetches `ahead` floats past the logits.
  void add_teacher(Index column, const TeacherStrip& teacher);
  void add_student(Index column, const TeacherStrip& teacher, Index v, const float* logits, Index ahead = 0);
  void end_chunk(Index column);

  // Merges kLanes columns that are slices of one sample into the first of them.
  void merge_lanes(Index column);

  // Merges one sample's `splits` columns, `step` apart. Writes its statistics (2, views) and returns its
  // loss.
  double finish(Index column, Index splits, Index step, const Array& statistics) const;

  // The same for n <= kLanes columns that are whole samples: statistics (2, views, n) and n losses.
  void finish_samples(Index column, const Array& statistics, double* losses) const;

 private:
  // The offset of a column's entry i in a buffer of shape (columns / kLanes, entries, kLanes).
  static Index at(Index column, Index i, Index entries) {
    return (column / kLanes * entries + i) * kLanes + column % kLanes;
  }
  float* shift(Index column, Index view) const { return shifts_ + at(column, view, pairing_.views()); }
  double* sumexp(Index column, Index view) const { return sumexps_ + at(column, view, pairing_.views()); }
  float* chunk_sumexp(Index column, Index g) const {
    return chunk_sumexps_ + at(column, g, pairing_.teachers);
  }
  double* cross(Index column, Index v, Index g) const {
    return crosses_ + at(column, v * pairing_.teachers + g, pairing_.students * pairing_.teachers);
  }

  const Pairing pairing_;
  const ScaledExp student_exp_, teacher_exp_;
  float *const shifts_, *const chunk_sumexps_;
  double* const sumexps_;  // sum(exp(logit - shift))
  double* const crosses_;  // sum(exp(teacher - teacher_shift) * (student_shift - student))
};

// Writes the per-sample losses to `sums` as float32, unless it is empty, and returns their total.
double store_losses(const double* losses, Index batch, const Array& sums);

// The gradients of kLanes columns of student logits. The losses' gradient is grad * grad_scale.
class PairGradients {
 public:
  PairGradients(Scratch& scratch, Pairing pairing, double grad_scale);

  // statistics (2, views, n) and grad (n), of up to kLanes columns. Further columns get gradients of 0.
  void select(const Array& statistics, const Array& grad);

  // The same where all columns are slices of one sample.
  void select_sample(const Array& statistics, const Array& grad, Index sample);

  // For each chunk, call set_teacher, then write for each student view in order. `out` may alias `logits`.
  void set_teacher(const TeacherStrip& teacher) const;
  void write(const TeacherStrip& teacher, Index v, const float* logits, float* out, Index ahead = 0) const;

 private:
  const float* targets(const TeacherStrip& teacher, Index v) const;

  const Pairing pairing_;
  const ScaledExp student_exp_, teacher_exp_;
  const float grad_scale_;
  float *const shifts_, *const factors_, *const scales_;
};

}  // namespace tilefuse::TILEFUSE_ISA
