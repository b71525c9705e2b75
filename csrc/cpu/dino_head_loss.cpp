// The logits of a tile of prototypes and a block of samples are computed, used and discarded in cache.
// Samples lie along the SIMD lanes, one view after another. The backward pass recomputes the logits unless
// they were saved.
#include "cpu/distillation.h"
#include "cpu/gemm.h"
#include "cpu/rows.h"
#include "cpu/wide_gradients.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kMaxTileRows = 96;       // prototypes
constexpr Index kMaxBlockColumns = 320;  // student views × samples

// Divides the batch into blocks. In a block's matrices, each view is zero-padded to whole vectors.
struct SampleBlocks {
  Index batch, size, count;

  SampleBlocks(Index views, Index batch)
      : batch(batch),
        size(padded(
            ceil_div(batch, ceil_div(batch, max(kMaxBlockColumns / views / kLanes, Index{1}) * kLanes)))),
        count(ceil_div(batch, size)) {}

  Index first(Index block) const { return block * size; }
  Index samples(Index block) const { return min(size, batch - first(block)); }
  Index lanes(Index block) const { return padded(samples(block)); }  // per view
};

// The student's or teacher's features (views, B, D), packed block by block.
class PackedFeatures {
 public:
  PackedFeatures(Scratch& scratch, const Array& source, const SampleBlocks& blocks, bool with_columns,
                 bool with_rows)
      : dtype(source.dtype),
        views(source.size[0]),
        width(source.size[2]),
        columns_size_(packed_size(width, views * blocks.size)),
        rows_size_(packed_size(views * blocks.size, width)),
        blocks_(blocks),
        columns_(with_columns ? scratch.alloc(blocks.count * columns_size_) : nullptr),
        rows_(with_rows ? scratch.alloc(blocks.count * rows_size_) : nullptr) {
    // One task per panel of a block's packed columns or rows.
    const Index column_panels = with_columns ? ceil_div(views * blocks.size, kPanel) : 0;
    const Index panels = column_panels + (with_rows ? ceil_div(width, kPanel) : 0);
    const double work = kMoveCost * blocks.count * (with_columns + with_rows) * columns_size_;
    WorkQueue queue(blocks.count * panels);
    in_parallel(workers_for(work, blocks.count * panels), [&](int) {
      Scratch local;
      float* unpacked = local.alloc(views * blocks.size * kPanel);
      for (Index task; queue.pop(task);) {
        const Index block = task / panels, panel = task % panels;
        if (panel < column_panels) {
          const Index first = panel * kPanel;
          for (Index lane = 0; lane < min(kPanel, count(block) - first); lane += kLanes) {
            pack(samples(source, block, first + lane).transposed(),
                 columns_ + block * columns_size_ + first * width + lane, dtype);
          }
        } else {
          const Index first = (panel - column_panels) * kPanel;
          pack(stacked(source.slice(2, first, min(kPanel, width - first)), block, unpacked),
               rows_ + block * rows_size_ + first * count(block), dtype);
        }
      }
    });
  }

  Index count(Index block) const { return views * blocks_.lanes(block); }
  Rhs columns(Index block) const { return packed(columns_ + block * columns_size_, width, dtype); }
  Rhs rows(Index block) const { return packed(rows_ + block * rows_size_, count(block), dtype); }

  const DType dtype;
  const Index views, width;

 private:
  // The features of the kLanes samples that start at this column of a block.
  Array samples(const Array& source, Index block, Index column) const {
    const Index lanes = blocks_.lanes(block), sample = column % lanes;
    return source[column / lanes].slice(0, blocks_.first(block) + sample,
                                        min(kLanes, blocks_.samples(block) - sample));
  }

  // Copies a block's views to `out` as float32, concatenated by rows. `source` is at most kPanel wide.
  Array stacked(const Array& source, Index block, float* out) const {
    for (Index row = 0; row < count(block); row += kLanes) {
      const Array vector_rows = samples(source, block, row);
      load_matrix(vector_rows, out + row * kPanel, kPanel);
      fill(out + (row + vector_rows.size[0]) * kPanel, (kLanes - vector_rows.size[0]) * kPanel, 0.0f);
    }
    return Array::matrix(out, count(block), source.size[2], kPanel);
  }

  const Index columns_size_, rows_size_;
  const SampleBlocks blocks_;
  float *const columns_, *const rows_;
};

struct Problem {
  Scratch scratch;
  const Pairing pairing;
  const Array student_weight, teacher_weight, center;
  const SampleBlocks blocks;
  const PackedFeatures student, teacher;
  const Index prototypes = center.size[0];
  const int workers = workers_for(work(), blocks.count* ceil_div(prototypes, 4 * kStripRows));
  // Equal tiles, and the same number for each worker, so that even a few tiles balance.
  const Index tile_rows =
      round_up(ceil_div(prototypes, round_up(ceil_div(prototypes, kMaxTileRows), workers)), kStripRows);
  const Index tiles = ceil_div(prototypes, tile_rows);

  Problem(Pairing pairing, Array student, Array student_weight, Array teacher, Array teacher_weight,
          Array center, bool with_columns, bool with_rows)
      : pairing(pairing),
        student_weight(student_weight),
        teacher_weight(teacher_weight),
        center(center),
        blocks(pairing.students, student.size[1]),
        student(scratch, student, blocks, with_columns, with_rows),
        teacher(scratch, teacher, blocks, with_columns, false) {}

  double work() const {
    const Index depth = student.views * student.width + teacher.views * teacher.width + 16 * pairing.views();
    return double(prototypes) * padded(blocks.batch) * depth;
  }
};

class LogitTile {
 public:
  LogitTile(Scratch& scratch, const Problem& problem)
      : stride(row_stride_for((problem.pairing.views() + 1) * problem.blocks.size)),
        logits(scratch.alloc(kMaxTileRows * stride)),
        problem_(problem) {}

  void select(Index start, Index count) { first = start, rows = count; }
  void select(Index tile) {
    const Index start = tile * problem_.tile_rows;
    select(start, min(problem_.tile_rows, problem_.prototypes - start));
  }

  void compute(Index block) {
    const PackedFeatures &student = problem_.student, &teacher = problem_.teacher;
    select_block(block);
    gemm(tile_slice(problem_.student_weight), student.count(block), student.columns(block), Mode::kSet,
         logits, stride);
    gemm(tile_slice(problem_.teacher_weight), teacher.count(block), teacher.columns(block), Mode::kSet,
         teacher_, stride);
    float center[kMaxTileRows];
    load_row(tile_slice(problem_.center), center);
    for (Index i = 0, n = teacher.count(block); i < rows; ++i) {
      float* const row = teacher_ + i * stride;
      const Vec shift = splat(-center[i]);
      for (Index j = 0; j < n; j += kLanes) add_to(row + j, shift);
    }
  }

  // saved: (K, views, B)
  void save(Index block, const Array& saved) const {
    for (Index view = 0; view < saved.size[1]; ++view)
      store_matrix(logits + view * lanes_, stride, saved_slice(saved, block, view));
  }

  // Loads or recomputes the logits, and overwrites the student's with their gradient.
  void logit_gradients(Index block, PairGradients& gradients, const Array& statistics, const Array& grad) {
    const SampleBlocks& blocks = problem_.blocks;
    const Array saved = saved_scores(statistics);
    saved ? load_saved(block, saved) : compute(block);
    for (Index j = 0; j < lanes_; j += kLanes) {
      const Index sample = blocks.first(block) + j, n = min(kLanes, blocks.batch - sample);
      gradients.select(statistics.slice(2, sample, n), grad.slice(0, sample, n));
      gradients.set_teacher(teacher(j));
      for (Index v = 0; v < problem_.pairing.students; ++v)
        gradients.write(teacher(j), v, student(v, j), student(v, j));
    }
  }

  Array tile_slice(const Array& all) const { return all.slice(0, first, rows); }

  // The logits of samples [j, j + kLanes) of the block.
  float* student(Index v, Index j) const { return logits + v * lanes_ + j; }
  TeacherStrip teacher(Index j) const { return {teacher_ + j, rows, stride, lanes_}; }

  const Index stride;
  float* const logits;  // (rows, student views + teacher views + 1 spare, lanes_)
  Index first = 0, rows = 0;

 private:
  void select_block(Index block) {
    lanes_ = problem_.blocks.lanes(block);
    teacher_ = logits + problem_.student.count(block);
  }

  void load_saved(Index block, const Array& saved) {
    select_block(block);
    for (Index view = 0; view < saved.size[1]; ++view)
      load_matrix(saved_slice(saved, block, view), logits + view * lanes_, stride);
  }

  Array saved_slice(const Array& saved, Index block, Index view) const {
    const SampleBlocks& blocks = problem_.blocks;
    return tile_slice(saved.transposed()[view]).slice(1, blocks.first(block), blocks.samples(block));
  }

  const Problem& problem_;
  float* teacher_ = nullptr;
  Index lanes_ = 0;
};

const float* mean_row(Scratch& scratch, const Array& features) {
  const Index batch = features.size[1], rows = features.size[0] * batch, width = features.size[2];
  double* sums = scratch.filled(width, 0.0);
  float* mean = scratch.alloc(width);
  for (Index i = 0; i < rows; ++i) accumulate(sums, read_row(features[i / batch][i % batch], mean), width);
  for (Index d = 0; d < width; ++d) mean[d] = float(sums[d] / rows);
  return mean;
}

// Reshapes (views, B, D) to (1, views · B, D): a view if the strides allow it, else a float32 copy.
Array flattened(Scratch& scratch, const Array& features) {
  const Index views = features.size[0], batch = features.size[1], width = features.size[2];
  if (!features || views == 1 || features.stride[0] == batch * features.stride[1])
    return features[0].slice(0, 0, views * batch).batch_of_one();
  float* copy = scratch.alloc(views * batch * width);
  for (Index v = 0; v < views; ++v) load_rows(features[v], copy + v * batch * width, width);
  return Array::matrix(copy, views * batch, width, width).batch_of_one();
}

void wide_backward(const Problem& problem, const Array& student, const Array& statistics, const Array& grad,
                   double grad_scale, const Array& grad_student, const Array& grad_weight) {
  const SampleBlocks& blocks = problem.blocks;
  const auto logit_gradients = [&](Index first, const Array& grad_logits) {
    const Index count = grad_logits.size[1];
    const Index tiles = min(count, round_up(ceil_div(count, kMaxTileRows), problem.workers));
    WorkQueue queue(blocks.count * tiles);
    in_parallel(problem.workers, [&](int) {
      const FlushSubnormals flush;
      Scratch scratch;
      LogitTile tile(scratch, problem);
      PairGradients gradients(scratch, problem.pairing, grad_scale);
      for (Index task; queue.pop(task);) {
        const Index block = task / tiles;
        const Range range(count, task % tiles, tiles);
        tile.select(first + range.begin, range.count());
        tile.logit_gradients(block, gradients, statistics, grad);
        const Array rows = grad_logits[0].slice(0, range.begin, range.count());
        for (Index v = 0; v < problem.pairing.students; ++v) {
          store_matrix(tile.student(v, 0), tile.stride,
                       rows.slice(1, v * blocks.batch + blocks.first(block), blocks.samples(block)));
        }
      }
    });
  };
  Scratch scratch;
  write_wide_gradients(problem.student_weight.batch_of_one(), flattened(scratch, student), false,
                       grad_weight.batch_of_one(), flattened(scratch, grad_student), logit_gradients);
}

}  // namespace

// As dino_loss_forward, with the logits computed from student (V, B, D) and student_weight (K, D), and from
// teacher (G, B, E) and teacher_weight (K, E). teacher_mean (K), the mean teacher logit, is float32.
// statistics is (2, V + G, B), or (2 + K, V + G, B) to save the logits too.
double dino_head_loss_forward(Array student, Array student_weight, Array teacher, Array teacher_weight,
                              Array center, float student_temperature, float teacher_temperature,
                              bool skip_same, Array sums, Array teacher_mean, Array statistics) {
  const Pairing pairing{student.size[0], teacher.size[0], skip_same, student_temperature,
                        teacher_temperature};
  const Problem problem(pairing, student, student_weight, teacher, teacher_weight, center, true, false);
  const Array saved = saved_scores(statistics);
  const SampleBlocks& blocks = problem.blocks;
  const int workers = problem.workers;
  const Index splits = splits_for(blocks.count, workers, problem.tiles), step = padded(blocks.batch);
  Scratch shared;
  const float* mean = mean_row(shared, teacher);
  PairLosses pairs(shared, pairing, splits * step);

  WorkQueue queue(blocks.count * splits);
  in_parallel(workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    LogitTile tile(scratch, problem);
    float* prototype = scratch.alloc(teacher.size[2]);
    for (Index task; queue.pop(task);) {
      const Index block = task / splits, split = task % splits;
      const Index column = split * step + blocks.first(block), lanes = blocks.lanes(block);
      const Range tile_range(problem.tiles, split, splits);
      for (Index j = 0; j < lanes; j += kLanes) pairs.start(column + j);
      for (Index t = tile_range.begin; t < tile_range.end; ++t) {
        tile.select(t);
        tile.compute(block);
        if (saved) tile.save(block, saved);
        for (Index j = 0; j < lanes; j += kLanes) {
          pairs.add_teacher(column + j, tile.teacher(j));
          for (Index v = 0; v < pairing.students; ++v) {
            if (pairing.pair_count(v)) pairs.add_student(column + j, tile.teacher(j), v, tile.student(v, j));
          }
          pairs.end_chunk(column + j);
        }
        for (Index i = 0; t % blocks.count == block && i < tile.rows; ++i)
          teacher_mean.at<float>(tile.first + i) =
              dot(read_row(teacher_weight[tile.first + i], prototype), mean, teacher.size[2]);
      }
    }
  });
  double* losses = shared.alloc<double>(blocks.batch);
  parallel_ranges(blocks.batch, 1000 * splits * pairing.views(), [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) losses[i] = pairs.finish(i, splits, step, statistics.slice(2, i, 1));
  });
  return store_losses(losses, blocks.batch, sums);
}

// The sums' gradient is grad (B) * grad_scale.
void dino_head_loss_backward(Array grad, double grad_scale, Array student, Array student_weight,
                             Array teacher, Array teacher_weight, Array center, float student_temperature,
                             float teacher_temperature, Array statistics, bool skip_same, Array grad_student,
                             Array grad_weight) {
  const Pairing pairing{student.size[0], teacher.size[0], skip_same, student_temperature,
                        teacher_temperature};
  const Index width = student.size[2], stride = row_stride_for(width);
  const Problem problem(pairing, student, student_weight, teacher, teacher_weight, center,
                        !saved_scores(statistics), grad_weight && !is_wide(width));
  if (is_wide(width))
    return wide_backward(problem, student, statistics, grad, grad_scale, grad_student, grad_weight);
  const SampleBlocks& blocks = problem.blocks;
  const int workers = int(min<Index>(problem.workers, problem.tiles));

  // One task per tile of prototypes. Tasks add to each block's feature gradient in a fixed order. If there
  // are so few blocks that tasks would wait, they add to several copies of it.
  const Index copies = min(ceil_div(2 * workers - 1, blocks.count), problem.tiles);
  const Index block_floats = pairing.students * blocks.size * stride;
  Scratch shared;
  float* feature_sums = grad_student ? shared.alloc(copies * blocks.count * block_floats) : nullptr;
  WorkQueue queue(problem.tiles);
  ReductionOrder order(copies * blocks.count);
  in_parallel(workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    LogitTile tile(scratch, problem);
    PairGradients gradients(scratch, pairing, grad_scale);
    float* weight_sums = scratch.alloc(kMaxTileRows * stride);
    float* buffer = scratch.alloc(packed_size(kMaxTileRows, width));
    for (Index t; queue.pop(t);) {
      tile.select(t);
      const Rhs prototypes =
          grad_student ? pack(tile.tile_slice(student_weight), buffer, student.dtype) : Rhs{};
      const Lhs grad_logits = Lhs::rows(tile.logits, tile.stride);
      for (Index block = 0; block < blocks.count; ++block) {
        tile.logit_gradients(block, gradients, statistics, grad);
        const Index rows = problem.student.count(block), sum = t % copies * blocks.count + block;
        if (grad_weight) {
          gemm(tile.rows, padded(width), rows, grad_logits, problem.student.rows(block),
               block ? Mode::kAdd : Mode::kSet, weight_sums, stride);
        }
        if (!grad_student) continue;
        order.wait(sum, t / copies);
        gemm(rows, padded(width), tile.rows, grad_logits.transposed(), prototypes,
             t < copies ? Mode::kSet : Mode::kAdd, feature_sums + sum * block_floats, stride);
        order.release(sum);
      }
      if (grad_weight) store_matrix(weight_sums, stride, tile.tile_slice(grad_weight));
    }
  });

  if (!grad_student) return;
  parallel_ranges(blocks.batch, kMoveCost * copies * pairing.students * width, [&](Index begin, Index end) {
    for (Index sample = begin; sample < end; ++sample) {
      const Index block = sample / blocks.size;
      for (Index v = 0; v < pairing.students; ++v) {
        float* row =
            feature_sums + block * block_floats + (v * blocks.lanes(block) + sample % blocks.size) * stride;
        for (Index copy = 1; copy < copies; ++copy)
          accumulate(row, row + copy * blocks.count * block_floats, width);
        store_row(row, grad_student[v][sample]);
      }
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(dino_head_loss_forward);
TILEFUSE_REGISTER_KERNEL(dino_head_loss_backward);
