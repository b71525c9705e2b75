// All views of a sample pass through L1 together, one chunk at a time: once forward and once backward.
#include "cpu/distillation.h"
#include "cpu/row_writer.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kChunk = 1024;

// Reads long rows of logits in chunks. A chunk is viewed as (kChunk / kLanes, kLanes).
class ChunkReader {
 public:
  ChunkReader(Scratch& scratch, const Array& student, const Array& teacher, const float* center)
      : student_(student),
        teacher_(teacher),
        center_(center),
        buffer_(scratch.alloc(kChunk)),
        centred_(scratch.alloc((teacher.size[0] + 1) * kChunk)) {}

  TeacherStrip select(Index sample, Index chunk) {
    sample_ = sample, first_ = chunk * kChunk, count_ = min(kChunk, student_.size[2] - first_);
    for (Index g = 0; g < teacher_.size[0]; ++g) {
      const float *const logits = read(teacher_, g, -kInfinity), *const center = center_ + first_;
      float* const out = centred_ + g * kChunk;
      for (Index i = 0, n = count_; i < n; i += kLanes) {
        prefetch(logits + i, kChunk);
        store(out + i, load(logits + i) - load(center + i));
      }
    }
    return {centred_, ceil_div(count_, kLanes), kLanes, kChunk};
  }

  // Padded with a finite number, because the teacher's probability of 0 times infinity would be NaN.
  const float* student(Index v) const { return read(student_, v, kLowest); }

  Array chunk_slice(const Array& all, Index view) const {
    return all[view][sample_].slice(0, first_, count_);
  }
  bool whole_vectors() const { return count_ % kLanes == 0; }

 private:
  const float* read(const Array& all, Index view, float padding) const {
    if (whole_vectors()) return read_row(chunk_slice(all, view), buffer_);
    load_row(chunk_slice(all, view), buffer_);
    fill(buffer_ + count_, padded(count_) - count_, padding);
    return buffer_;
  }

  const Array student_, teacher_;
  const float* const center_;
  float *const buffer_, *const centred_;
  Index sample_ = 0, first_ = 0, count_ = 0;
};

// Divides the samples among workers, and splits each sample's chunks too if the samples are few.
struct Schedule {
  Index batch, chunks;
  int workers;
  Index splits;
  Scratch scratch;
  float* center;

  Schedule(const Array& student, const Array& teacher, const Array& source)
      : batch(student.size[1]),
        chunks(ceil_div(student.size[2], kChunk)),
        workers(workers_for(kMoveCost * (student.size[0] + teacher.size[0]) * batch * (student.size[2] + 256),
                            batch * chunks)),
        splits(splits_for(batch, workers, chunks)),
        center(scratch.alloc(padded(source.size[0]))) {
    load_matrix(source.batch_of_one(), center, 0);
  }
};

void forward_by_chunks(const Pairing& pairing, const Array& student, const Array& teacher,
                       const Array& center, double* losses, const Array& statistics) {
  Schedule schedule(student, teacher, center);
  // A split sample's partials are stored, and merged at the end. Otherwise each worker reuses one vector.
  const bool split = schedule.splits > 1;
  PairLosses shared(schedule.scratch, pairing, split ? schedule.batch * schedule.splits * kLanes : 0);
  in_parallel(schedule.workers, [&](int worker) {
    const FlushSubnormals flush;
    Scratch scratch;
    ChunkReader chunks(scratch, student, teacher, schedule.center);
    PairLosses pairs = split ? shared : PairLosses(scratch, pairing, kLanes);
    const Range tasks(schedule.batch * schedule.splits, worker, schedule.workers);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Index sample = task / schedule.splits, column = split ? task * kLanes : 0;
      const Range chunk_range(schedule.chunks, task % schedule.splits, schedule.splits);
      pairs.start(column);
      for (Index chunk = chunk_range.begin; chunk < chunk_range.end; ++chunk) {
        const TeacherStrip strip = chunks.select(sample, chunk);
        pairs.add_teacher(column, strip);
        for (Index v = 0; v < pairing.students; ++v) {
          if (pairing.pair_count(v)) pairs.add_student(column, strip, v, chunks.student(v), kChunk);
        }
        pairs.end_chunk(column);
      }
      pairs.merge_lanes(column);
      if (!split) losses[sample] = pairs.finish(column, 1, kLanes, statistics.slice(2, sample, 1));
    }
  });
  for (Index sample = 0; split && sample < schedule.batch; ++sample) {
    losses[sample] = shared.finish(sample * schedule.splits * kLanes, schedule.splits, kLanes,
                                   statistics.slice(2, sample, 1));
  }
}

// Reads short rows of logits, for which the reduction across lanes would cost more than the row. It
// transposes kLanes samples at a time, so that each sample has one lane.
class SampleReader {
 public:
  static bool is_preferred(const Array& student) {
    return student.size[2] <= kShortRow && 2 * student.size[1] >= kLanes;
  }

  // Calls work(begin, end) on ranges of vectors of samples.
  template <typename Work>
  static void parallel_for(const Pairing& pairing, const Array& student, const Work& work) {
    const double cost = 2 * kMoveCost * kLanes * pairing.views() * (student.size[2] + 16);
    parallel_ranges(ceil_div(student.size[1], kLanes), cost, work);
  }

  SampleReader(Scratch& scratch, const Array& student, const Array& teacher, const Array& center)
      : student_(student),
        teacher_(teacher),
        length_(student.size[2]),
        center_(read_row(center, scratch.alloc(length_))),
        logits_(scratch.alloc(length_ * kLanes)),
        rows_(scratch.alloc(length_ * kLanes)),
        centred_(scratch.alloc((teacher.size[0] + 1) * length_ * kLanes)) {}

  TeacherStrip select(Index vector) {
    first = vector * kLanes, count = min(kLanes, student_.size[1] - first);
    const TeacherStrip strip{centred_, length_, kLanes, length_ * kLanes};
    for (Index g = 0; g < teacher_.size[0]; ++g) {
      load_matrix(teacher_[g].slice(0, first, count).transposed(), strip.view(g), kLanes);
      for (Index k = 0; k < length_; ++k) add_to(strip.view(g) + k * kLanes, splat(-center_[k]));
    }
    return strip;
  }

  float* student(Index v) const {
    load_matrix(student_[v].slice(0, first, count).transposed(), logits_, kLanes);
    return logits_;
  }

  // Writes the buffer of `student`, which now holds the gradient, to the contiguous `view` (B, K).
  void store_to(const Array& view) const {
    const Array out{view[first].data, view.dtype, {count * length_}, {1}};
    float* rows = row_to_write(out, rows_);
    transpose(logits_, kLanes, length_, count, rows, length_);
    store_row(rows, out);
  }

  Index first = 0, count = 0;

 private:
  static constexpr Index kShortRow = 12 * kLanes;

  const Array student_, teacher_;
  const Index length_;
  const float* const center_;
  float *const logits_, *const rows_, *const centred_;
};

void forward_by_samples(const Pairing& pairing, const Array& student, const Array& teacher,
                        const Array& center, double* losses, const Array& statistics) {
  SampleReader::parallel_for(pairing, student, [&](Index begin, Index end) {
    const FlushSubnormals flush;
    Scratch scratch;
    SampleReader samples(scratch, student, teacher, center);
    PairLosses pairs(scratch, pairing, kLanes);
    for (Index vector = begin; vector < end; ++vector) {
      const TeacherStrip strip = samples.select(vector);
      pairs.start(0);
      pairs.add_teacher(0, strip);
      for (Index v = 0; v < pairing.students; ++v) {
        if (pairing.pair_count(v)) pairs.add_student(0, strip, v, samples.student(v));
      }
      pairs.end_chunk(0);
      pairs.finish_samples(0, statistics.slice(2, samples.first, samples.count), losses + samples.first);
    }
  });
}

}  // namespace

// student (V, B, K); teacher (G, B, K); center (K). sums (B), each sample's loss summed over the pairs of
// views, may be empty. It and statistics (2, V + G, B) are float32. Returns the total of the sums.
double dino_loss_forward(Array student, Array teacher, Array center, float student_temperature,
                         float teacher_temperature, bool skip_same, Array sums, Array statistics) {
  const Pairing pairing{student.size[0], teacher.size[0], skip_same, student_temperature,
                        teacher_temperature};
  Scratch scratch;
  double* losses = scratch.alloc<double>(student.size[1]);
  const auto forward = SampleReader::is_preferred(student) ? forward_by_samples : forward_by_chunks;
  forward(pairing, student, teacher, center, losses, statistics);
  return store_losses(losses, student.size[1], sums);
}

// The sums' gradient is grad (B) * grad_scale.
void dino_loss_backward(Array grad, double grad_scale, Array student, Array teacher, Array center,
                        float student_temperature, float teacher_temperature, Array statistics,
                        bool skip_same, Array grad_student) {
  const Pairing pairing{student.size[0], teacher.size[0], skip_same, student_temperature,
                        teacher_temperature};
  if (SampleReader::is_preferred(student)) {
    return SampleReader::parallel_for(pairing, student, [&](Index begin, Index end) {
      const FlushSubnormals flush;
      Scratch scratch;
      SampleReader samples(scratch, student, teacher, center);
      PairGradients gradients(scratch, pairing, grad_scale);
      for (Index vector = begin; vector < end; ++vector) {
        const TeacherStrip strip = samples.select(vector);
        gradients.select(statistics.slice(2, samples.first, samples.count),
                         grad.slice(0, samples.first, samples.count));
        gradients.set_teacher(strip);
        for (Index v = 0; v < pairing.students; ++v) {
          float* logits = samples.student(v);
          gradients.write(strip, v, logits, logits);
          samples.store_to(grad_student[v]);
        }
      }
    });
  }

  const Schedule schedule(student, teacher, center);
  in_parallel(schedule.workers, [&](int worker) {
    const FlushSubnormals flush;
    Scratch scratch;
    ChunkReader chunks(scratch, student, teacher, schedule.center);
    PairGradients gradients(scratch, pairing, grad_scale);
    const RowWriter writer(grad_student);
    float* buffer = scratch.alloc(kChunk);
    const Range range(schedule.batch * schedule.chunks, worker, schedule.workers);
    for (Index task = range.begin; task < range.end; ++task) {
      const Index sample = task / schedule.chunks, chunk = task % schedule.chunks;
      if (chunk == 0 || task == range.begin) gradients.select_sample(statistics, grad, sample);
      const TeacherStrip strip = chunks.select(sample, chunk);
      gradients.set_teacher(strip);
      for (Index v = 0; v < pairing.students; ++v) {
        const Array out = chunks.chunk_slice(grad_student, v);
        float* values = chunks.whole_vectors() ? writer.buffer_for(out, buffer) : buffer;
        gradients.write(strip, v, chunks.student(v), values, kChunk);
        writer.store(values, out);
      }
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(dino_loss_forward);
TILEFUSE_REGISTER_KERNEL(dino_loss_backward);
