// Sinkhorn one iteration at a time, for distributed runs that all-reduce the column sums in between, and for
// sinkhorn_center. The column scales are stored as offsets of the logits, and the row scaling is a softmax.
// So an iteration is one pass over the logits, and nothing can overflow.
#include "cpu/rows.h"
#include "cpu/softmax.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kTileRows = 16, kTileColumns = 256;

// For each column, the sum of exp(logit / temperature - shift) over one worker's rows.
struct ColumnSums {
  float* shifts;
  double* sums;
};

void add_exponentials(const Array& logits, float temperature, ColumnSums columns) {
  const ScaledExp exp(1);
  const bool floats = is_float_row(logits[0]);
  alignas(64) float tile[kTileRows * kTileColumns];
  for (Index row = 0; row < logits.size[0]; row += kTileRows) {
    for (Index first = 0; first < logits.size[1]; first += kTileColumns) {
      const Index m = min(kTileRows, logits.size[0] - row), n = min(kTileColumns, logits.size[1] - first);
      load_matrix(logits.slice(0, row, m).slice(1, first, n), tile, kTileColumns);
      for (Index j = 0; j < n; j += kLanes) {
        const Vec previous = load(columns.shifts + first + j);
        Vec shift = previous, sum = {};
        for (float* at = tile + j; at < tile + m * kTileColumns; at += kTileColumns) {
          store(at, load(at) / temperature);
          shift = max(load(at), shift);
        }
        for (Index i = 0; i < m; ++i) {
          if (floats) prefetch(&logits.at<float>(row + i, first + j), kTileColumns);
          sum += exp(load(tile + i * kTileColumns + j) - shift);
        }
        store(columns.shifts + first + j, shift);
        scale_and_add(columns.sums + first + j, exp(previous - shift), sum);
      }
    }
  }
}

// A row's softmax(logits / temperature - offsets[0] - offsets[1]). The offset comes in a high and a low part.
class RowSoftmax {
 public:
  RowSoftmax(Scratch& scratch, const Array& offsets, float temperature)
      : weights(scratch.alloc(padded(offsets.size[1]))),
        high_(offsets.as<float>()),
        low_(scratch.filled(padded(offsets.size[1]), 0.0f)),
        temperature_(temperature) {
    load_row(offsets[1], low_);
  }

  // Fills `weights` with row i's zero-padded exponentials, and returns 1 / their sum.
  float operator()(const Array& all, Index i) const {
    const Array row = all[i];
    const Index next = is_float_row(row) ? all.stride[0] : 0;
    const ScaledExp exp(1);
    const Index n = row.size[0];
    const float *const logits = read_row(row, weights), *const high = high_, *const low = low_;
    const float temperature = temperature_;
    float* const z = weights;
    Vec row_max = splat(kLowest);
    Index j = 0;
    for (; j + kLanes <= n; j += kLanes) {
      const Vec value = load(logits + j) / temperature - load(high + j);
      store(z + j, value);
      row_max = max(value - load(low + j), row_max);
    }
    for (; j < padded(n); ++j) z[j] = j < n ? logits[j] / temperature - high[j] : -kInfinity;
    const Vec shift = splat(max_lanes(max(load(z + j - kLanes) - load(low + j - kLanes), row_max)));

    double sum = 0;
    for (Index first = 0; first < n; first += kTileColumns) {
      Vec partial = {};
      for (j = first; j < min(first + kTileColumns, n); j += kLanes) {
        prefetch(logits + j, next);
        // The low part is subtracted last, so that it is not rounded away.
        const Vec weight = exp(load(z + j) - shift - load(low + j));
        store(z + j, weight);
        partial += weight;
      }
      sum += sum_lanes(partial);
    }
    return float(1 / sum);
  }

  float* const weights;

 private:
  const float* const high_;
  float* const low_;
  const float temperature_;
};

// The previous iteration gave each column a sum of 1, so each sum is now at least 1 / K and needs no shift.
void add_softmaxes(const Array& logits, const Array& offsets, float temperature, ColumnSums columns) {
  const Index rows = logits.size[0], n = padded(logits.size[1]);
  Scratch scratch;
  const RowSoftmax softmax(scratch, offsets, temperature);
  float* chunk_sums = scratch.alloc(n);
  for (Index first = 0; first < rows; first += kTileRows) {
    fill(chunk_sums, n, 0.0f);
    for (Index row = first; row < min(first + kTileRows, rows); ++row) {
      const float scale = softmax(logits, row);
      for (Index j = 0; j < n; j += kLanes) add_to(chunk_sums + j, load(softmax.weights + j) * scale);
    }
    accumulate(columns.sums, chunk_sums, n);
  }
}

}  // namespace

// logs (K) = the log of each column's sum, for logits (B, K). offsets (2, K) is empty in the first iteration.
// Both are float32.
void sinkhorn_column_logs(Array logits, Array offsets, float temperature, Array logs) {
  const Index rows = logits.size[0], count = logits.size[1], stride = row_stride_for(count);
  const int workers = workers_for(2 * kMoveCost * rows * count, ceil_div(rows, 4));
  Scratch shared;
  const ColumnSums all{shared.alloc(workers * stride), shared.alloc<double>(workers * stride)};
  in_parallel(workers, [&](int worker) {
    const FlushSubnormals flush;
    const ColumnSums worker_sums{all.shifts + worker * stride, all.sums + worker * stride};
    fill(worker_sums.shifts, stride, offsets ? 0 : kLowest);
    fill(worker_sums.sums, stride, 0.0);
    const Range range(rows, worker, workers);
    const Array block = logits.slice(0, range.begin, range.count());
    offsets ? add_softmaxes(block, offsets, temperature, worker_sums)
            : add_exponentials(block, temperature, worker_sums);
  });
  parallel_ranges(count, 400 * workers, [&, exp = ScaledExp(1)](Index begin, Index end) {
    for (Index j = begin; j < end; ++j) {
      RunningSumExp column{all.shifts[j], all.sums[j]};
      for (Index at = j + stride; at < workers * stride; at += stride)
        column.merge(all.shifts[at], all.sums[at], exp);
      logs.at<float>(j) = float(column.shift + std::log(column.sum));
    }
  });
}

// assignments (B, K) = softmax(logits / temperature - offsets[0] - offsets[1]), in float32.
void sinkhorn_assign(Array logits, Array offsets, float temperature, Array assignments) {
  const Index count = logits.size[1];
  parallel_ranges(logits.size[0], 2 * kMoveCost * count, [&](Index begin, Index end) {
    const FlushSubnormals flush;
    Scratch scratch;
    const RowSoftmax softmax(scratch, offsets, temperature);
    for (Index row = begin; row < end; ++row) {
      const float scale = softmax(logits, row);
      float* __restrict out = &assignments.at<float>(row);
      for (Index j = 0; j < count; ++j) out[j] = softmax.weights[j] * scale;
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(sinkhorn_column_logs);
TILEFUSE_REGISTER_KERNEL(sinkhorn_assign);
