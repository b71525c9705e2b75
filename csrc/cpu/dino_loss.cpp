// A sample's views pass through L1 together, a piece at a time, once forward and once backward.
#include "cpu/distillation.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kPiece = 1024;

// Walks over pieces of the samples' logits. A piece is taken as rows of one vector.
class Pieces {
 public:
  Pieces(Scratch& scratch, const Array& student, const Array& teacher, const float* center)
      : student_(student),
        teacher_(teacher),
        center_(center),
        buffer_(scratch.take(kPiece)),
        centred_(scratch.take((teacher.size[0] + 1) * kPiece)) {}

  TeacherStrip select(Index sample, Index piece) {
    sample_ = sample, first_ = piece * kPiece, count_ = min(kPiece, student_.size[2] - first_);
    for (Index g = 0; g < teacher_.size[0]; ++g) {
      const float *const logits = read(teacher_, g, -kInfinity), *const center = center_ + first_;
      float* const out = centred_ + g * kPiece;
      for (Index i = 0, n = count_; i < n; i += kLanes) {
        prefetch(logits + i, kPiece);
        store(out + i, load(logits + i) - load(center + i));
      }
    }
    return {centred_, ceil_div(count_, kLanes), kLanes, kPiece};
  }

  // Filled up with a finite number: the teacher's 0 times infinity would be NaN.
  const float* student(Index v) const { return read(student_, v, kLowest); }

  Array part(const Array& all, Index view) const { return all[view][sample_].slice(0, first_, count_); }
  bool whole_vectors() const { return count_ % kLanes == 0; }

 private:
  const float* read(const Array& all, Index view, float filler) const {
    if (whole_vectors()) return read_row(part(all, view), buffer_);
    load_row(part(all, view), buffer_);
    fill(buffer_ + count_, padded(count_) - count_, filler);
    return buffer_;
  }

  const Array student_, teacher_;
  const float* const center_;
  float *const buffer_, *const centred_;
  Index sample_ = 0, first_ = 0, count_ = 0;
};

// Samples, cut into runs of pieces where they are too few for the workers.
struct Plan {
  Index batch, pieces;
  int workers;
  Index splits;
  Scratch scratch;
  float* center;

  Plan(const Array& student, const Array& teacher, const Array& source)
      : batch(student.size[1]),
        pieces(ceil_div(student.size[2], kPiece)),
        workers(workers_for(kMoveCost * (student.size[0] + teacher.size[0]) * batch * (student.size[2] + 256),
                            batch * pieces)),
        splits(splits_for(batch, workers, pieces)),
        center(scratch.take(padded(source.size[0]))) {
    load_matrix(source.batch_of_one(), center, 0);
  }
};

}  // namespace

void dino_loss_forward(Array student, Array teacher, Array center, float student_temperature,
                       float teacher_temperature, bool skip_same, Array sums, Array statistics) {
  const Pairing pairing{student.size[0], teacher.size[0], skip_same, student_temperature,
                        teacher_temperature};
  Plan plan(student, teacher, center);
  // A split sample's parts wait for each other. Whole samples reuse their worker's columns.
  const bool split = plan.splits > 1;
  PairSums pairs(plan.scratch, pairing, (split ? plan.batch * plan.splits : plan.workers) * kLanes);
  const auto finish = [&](Index sample, Index column) {
    sums.at<float>(sample) =
        float(pairs.finish(column, plan.splits * kLanes, 1, statistics.slice(2, sample, 1)));
  };
  in_parallel(plan.workers, [&](int worker) {
    const FlushSubnormals flush;
    Scratch scratch;
    Pieces pieces(scratch, student, teacher, plan.center);
    const Share tasks(plan.batch * plan.splits, worker, plan.workers);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index sample = task / plan.splits, column = (split ? task : worker) * kLanes;
      const Share run(plan.pieces, task % plan.splits, plan.splits);
      pairs.start(column);
      for (Index piece = run.begin; piece < run.end; ++piece) {
        const TeacherStrip strip = pieces.select(sample, piece);
        pairs.add_teacher(column, strip);
        for (Index v = 0; v < pairing.students; ++v) {
          if (pairing.partners(v)) pairs.add_student(column, strip, v, pieces.student(v), kPiece);
        }
        pairs.end_piece(column);
      }
      if (!split) finish(sample, column);
    }
  });
  for (Index sample = 0; split && sample < plan.batch; ++sample)
    finish(sample, sample * plan.splits * kLanes);
}

void dino_loss_backward(Array grad, Array student, Array teacher, Array center, float student_temperature,
                        float teacher_temperature, Array statistics, bool skip_same, Array grad_student) {
  const Pairing pairing{student.size[0], teacher.size[0], skip_same, student_temperature,
                        teacher_temperature};
  const Plan plan(student, teacher, center);
  in_parallel(plan.workers, [&](int worker) {
    const FlushSubnormals flush;
    Scratch scratch;
    Pieces pieces(scratch, student, teacher, plan.center);
    PairGradients gradients(scratch, pairing);
    float* buffer = scratch.take(kPiece);
    const Share share(plan.batch * plan.pieces, worker, plan.workers);
    for (Index task = share.begin; task < share.end; ++task) {
      const Index sample = task / plan.pieces, piece = task % plan.pieces;
      if (piece == 0 || task == share.begin)
        gradients.select(statistics.repeated(2, sample, kLanes), grad.repeated(0, sample, kLanes));
      const TeacherStrip strip = pieces.select(sample, piece);
      gradients.set_teacher(strip);
      for (Index v = 0; v < pairing.students; ++v) {
        const Array out = pieces.part(grad_student, v);
        float* values = pieces.whole_vectors() ? row_to_write(out, buffer) : buffer;
        gradients.write(strip, v, pieces.student(v), values, kPiece);
        store_row(values, out);
      }
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA
