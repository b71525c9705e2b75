#include "cpu/score_tile.h"

#include "cpu/unit_rows.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kStride = ScoreTile::kStride;

// The online softmax of a block of targets over the candidates seen so far.
class OnlineSoftmax {
 public:
  OnlineSoftmax(Scratch& scratch, Index targets, Index channels, ScaledExp exp)
      : channels_(channels),
        stride_(row_stride_for(targets)),
        exp_(exp),
        row_max_(scratch.alloc(kStride)),
        sumexp_(scratch.alloc<double>(kStride)),
        readout_(scratch.alloc(channels * stride_)) {}

  void start(Index count) {
    count_ = count;
    fill(row_max_, kStride, kLowest);
    fill(sumexp_, kStride, 0.0);
    fill(readout_, channels_ * stride_, 0.0f);
  }

  // values: (tile.rows, channels)
  void add(ScoreTile& tile, const Array& values) {
    Index j = 0;
    for (; j + 4 * kLanes <= padded(count_); j += 4 * kLanes) exponentiate<4>(tile, j);
    for (; j < count_; j += kLanes) exponentiate<1>(tile, j);
    if (!channels_) return;
    gemm(values.transposed(), padded(count_), Rhs::rows(tile.scores, kStride), Mode::kAdd, readout_, stride_,
         tile.dtype());
  }

  // Writes the results, or merges them into those of earlier candidates.
  void finish(Mode mode, const Array& row_max, const Array& sumexp, const Array& readout) const {
    if (mode == Mode::kSet && channels_) {
      transpose(readout_, stride_, channels_, count_, readout.as<float>(), readout.stride[0]);
    }
    for (Index t = 0; t < count_; ++t) {
      RunningSumExp merged{row_max_[t], sumexp_[t]};
      if (mode == Mode::kAdd) {
        const float previous_max = row_max.at<float>(t);
        merged.merge(previous_max, sumexp.at<float>(t), exp_);
        const float old_scale = exp_(double(previous_max) - merged.shift),
                    new_scale = exp_(double(row_max_[t]) - merged.shift);
        for (Index c = 0; c < channels_; ++c) {
          readout.at<float>(t, c) =
              readout.at<float>(t, c) * old_scale + readout_[c * stride_ + t] * new_scale;
        }
      }
      row_max.at<float>(t) = merged.shift;
      sumexp.at<float>(t) = float(merged.sum);
    }
  }

 private:
  // Updates the running max and sumexp of kVectors vectors of targets, from target j on, and overwrites their
  // scores with exp(score - row_max).
  template <int kVectors>
  void exponentiate(ScoreTile& tile, Index j) {
    const ScaledExp exp = exp_;
    float *const first = tile.scores + j, *const end = first + tile.rows * kStride;
    Vec shifts[kVectors], sums[kVectors] = {};
    for (int v = 0; v < kVectors; ++v) shifts[v] = load(row_max_ + j + v * kLanes);
    for (const float* row = first; row != end; row += kStride) {
      for (int v = 0; v < kVectors; ++v) shifts[v] = max(load(row + v * kLanes), shifts[v]);
    }
    for (int v = 0; v < kVectors; ++v) rescale(j + v * kLanes, shifts[v]);
    for (float* row = first; row != end; row += kStride) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Vec weights = exp(load(row + v * kLanes) - shifts[v]);
        store(row + v * kLanes, weights);
        sums[v] += weights;
      }
    }
    float tile_sums[kVectors * kLanes];
    for (int v = 0; v < kVectors; ++v) store(tile_sums + v * kLanes, sums[v]);
    accumulate(sumexp_ + j, tile_sums, kVectors * kLanes);
  }

  void rescale(Index j, Vec shift) {
    const Vec max_difference = load(row_max_ + j) - shift;
    if (sum_lanes(max_difference) == 0) return;  // no max changed, which is usual after a few tiles
    const Vec factor = exp_(max_difference);
    store(row_max_ + j, shift);
    for (Index lane = 0; lane < kLanes; ++lane) sumexp_[j + lane] *= factor[lane];
    for (float* row = readout_ + j; row < readout_ + channels_ * stride_; row += stride_)
      store(row, load(row) * factor);
  }

  const Index channels_, stride_;
  const ScaledExp exp_;
  Index count_ = 0;
  float* const row_max_;
  double* const sumexp_;
  float* const readout_;  // (channels, targets), stride_ apart
};

}  // namespace

ScoreTile::ScoreTile(Scratch& scratch, Index width)
    : norms(scratch.alloc(kRows)),
      scores(scratch.alloc(kRows * kStride)),
      width_(width),
      buffer_(scratch.alloc(kRows * row_stride_for(width))) {}

void ScoreTile::select(const Candidates& candidates, Index first, Index end) {
  candidates_ = candidates;
  first_ = first;
  rows = min(kRows, end - first);
  const Array view = candidates.rows.slice(0, first, rows);
  if (candidates.normalize) {
    load_unit_rows(view, true, buffer_, row_stride_for(width_), norms);
    features = Array::matrix(buffer_, rows, width_, row_stride_for(width_));
  } else {
    fill(norms, rows, 1.0f);
    features = view;
  }
}

void ScoreTile::score(Rhs targets, Index first_target, Index count) {
  gemm(features, padded(count), targets, Mode::kSet, scores, kStride);
  const Index span = candidates_.skip_span;
  for (Index i = 0; i < rows && span; ++i) {
    const Index target = (first_ + i) / span * span - candidates_.skip_start - first_target;
    for (Index j = max<Index>(target, 0); j < min(target + span, count); ++j)
      scores[i * kStride + j] = -kInfinity;
  }
}

void ScoreTile::exponentiate(const float* shifts, Index count, ScaledExp exp) {
  for (float *row = scores, *end = scores + rows * kStride; row != end; row += kStride) {
#pragma GCC unroll 2
    for (Index j = 0; j < count; j += kLanes) store(row + j, exp(load(row + j) - load(shifts + j)));
  }
}

Index target_block_size(Index problems, Index targets, int workers) {
  const Index min_blocks = ceil_div(targets, ScoreTile::kTargets);
  const Index blocks = ceil_div(round_up(problems * min_blocks, workers), problems);
  return padded(ceil_div(targets, blocks));
}

void softmax_readout(const Candidates& candidates, Array targets, Array values, float temperature,
                     Array row_max, Array sumexp, Array readout, Array saved) {
  const Index problems = targets.size[0], count = targets.size[1], width = targets.size[2];
  const Index rows = candidates.rows.size[1], channels = readout ? readout.size[2] : 0;
  const Index tiles = ceil_div(rows, ScoreTile::kRows);
  const double work = double(problems) * rows * padded(count) * (width + channels + 16);
  const int workers = workers_for(work, problems * ceil_div(count, kPanel / 2) * tiles);

  // With few blocks of targets, the candidates are split too, and the splits merge in a fixed order.
  const Index block = target_block_size(problems, count, tiles >= 4 * workers ? 1 : workers);
  const Index blocks = ceil_div(count, block), tasks = problems * blocks;
  const Index splits = splits_for(tasks, workers, ceil_div(rows, 4 * min(block, ScoreTile::kRows)));

  WorkQueue queue(tasks * splits);
  ReductionOrder order(tasks);
  in_parallel(workers, [&](int) {
    const FlushSubnormals flush;
    Scratch scratch;
    ScoreTile tile(scratch, width);
    OnlineSoftmax softmax(scratch, block, channels, ScaledExp(temperature));
    float* target_buffer = scratch.alloc(packed_size(width, block));
    for (Index item; queue.pop(item);) {
      const Index task = item % tasks, split = item / tasks, problem = task / blocks;
      const Index first = task % blocks * block, n = min(block, count - first);
      const auto target_slice = [&](const Array& array) { return array[problem].slice(0, first, n); };
      Candidates problem_candidates = candidates;
      problem_candidates.rows = candidates.rows[problem];

      const Rhs columns = pack(target_slice(targets).transposed(), target_buffer, candidates.rows.dtype);
      const Range range(rows, split, splits);
      softmax.start(n);
      for (Index row = range.begin; row < range.end; row += tile.rows) {
        tile.select(problem_candidates, row, range.end);
        tile.score(columns, first, n);
        if (saved)
          store_matrix(tile.scores, kStride, saved[problem].slice(0, row, tile.rows).slice(1, first, n));
        softmax.add(tile, values ? values[problem].slice(0, row, tile.rows) : tile.features);
      }
      order.wait(task, split);
      softmax.finish(split ? Mode::kAdd : Mode::kSet, target_slice(row_max), target_slice(sumexp),
                     target_slice(readout));
      order.release(task);
    }
  });
}

void WeightedTargets::add_gradient(ScoreTile& tile, ScaledExp exp, Index channels, Mode mode, float* out,
                                   Index stride) const {
  for (Index first = 0; first < count; first += ScoreTile::kTargets) {
    const Index n = min(ScoreTile::kTargets, count - first);
    tile.score(columns.from(0, first), first, n);
    tile.exponentiate(shifts + first, n, exp);
    gemm(tile.rows, channels, n, Lhs::rows(tile.scores, kStride), terms.from(first, 0),
         first ? Mode::kAdd : mode, out, stride);
  }
}

}  // namespace tilefuse::TILEFUSE_ISA
