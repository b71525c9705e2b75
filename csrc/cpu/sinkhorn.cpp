// Sinkhorn-Knopp in a single process. The exponentials are computed once, into the output, shifted so that
// each row's max is 1. The iterations then update only one scale per column. If the scales drift so far apart
// that an underflowed entry could matter, they are absorbed into the exponents.
#include "cpu/rows.h"
#include "cpu/softmax.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kChunkRows = 16, kChunkColumns = 64 * kLanes;  // summed in float32, then in double
constexpr float kMinScale = 1e-12f;                            // one iteration may shrink it by a further B·K

// Calls work(j, lanes) for each vector of [begin, end). `lanes` is a compile-time constant for full ones.
template <typename Work>
[[gnu::always_inline]] inline void for_each_vector(Index begin, Index end, const Work& work) {
  for (; begin + kLanes <= end; begin += kLanes) work(begin, kLanes);
  if (begin < end) work(begin, end - begin);
}

inline Vec load_lanes(const float* at, Index lanes, float padding = 0) {
  return lanes == kLanes ? load(at) : keep_first(load_first(at, lanes), lanes, splat(padding));
}

inline void store_lanes(float* at, Vec v, Index lanes) {
  lanes == kLanes ? store(at, v) : store_first(at, v, lanes);
}

class Sinkhorn {
 public:
  Sinkhorn(const Array& logits, float temperature, const Array& out)
      : logits_(logits),
        out_(out),
        temperature_(temperature),
        rows_(logits.size[0]),
        count_(logits.size[1]),
        stride_(row_stride_for(count_)),
        workers_(workers_for(kMoveCost / 2 * rows_ * (count_ + 64), ceil_div(rows_, 4))),
        column_max_(scratch_.alloc(workers_ * stride_)),
        offsets_(scratch_.filled(stride_, 0.0f)),
        scales_(scratch_.filled(stride_, 1.0f)),
        sums_(scratch_.alloc<double>(workers_ * stride_)) {}

  void run(Index iterations) {
    find_column_max();
    const ScaledExp exp(temperature_);
    rescale_columns([&](Index i) { return exp(splat(exponentiate(i)))[0]; });
    for (Index iteration = 1; iteration < iterations; ++iteration) {
      const bool drifted = min_scale_ < kMinScale;
      for (Index j = 0; drifted && j < count_; ++j) {
        offsets_[j] -= temperature_ * std::log(scales_[j]);
        scales_[j] = 1;
      }
      rescale_columns([&](Index i) {
        if (drifted) exponentiate(i);
        return row_scale(i);
      });
    }
    for_each_worker([&](int, Range range) {
      for (Index i = range.begin; i < range.end; ++i) {
        const float scale = row_scale(i), *const scales = scales_;
        float* const z = row(i);
        for_each_vector(0, count_, [=](Index j, Index n) {
          store_lanes(z + j, load_lanes(z + j, n) * load(scales + j) * scale, n);
        });
      }
    });
  }

 private:
  float* row(Index i) const { return &out_.at<float>(i); }

  template <typename Work>
  void for_each_worker(const Work& work) const {
    in_parallel(workers_, [&](int worker) {
      const FlushSubnormals flush;
      work(worker, Range(rows_, worker, workers_));
    });
  }

  void find_column_max() {
    for_each_worker([&](int worker, Range range) {
      float* const column_max = column_max_ + worker * stride_;
      fill(column_max, stride_, kLowest);
      for (Index i = range.begin; i < range.end; ++i) {
        const float* const x = read_row(logits_[i], row(i));
        for_each_vector(0, count_, [=](Index j, Index n) {
          store(column_max + j, max(load_lanes(x + j, n), load(column_max + j)));
        });
      }
    });
    for (const float* other = column_max_ + stride_; other < column_max_ + workers_ * stride_;
         other += stride_) {
      for (Index j = 0; j < count_; j += kLanes)
        store(column_max_ + j, max(load(other + j), load(column_max_ + j)));
    }
  }

  // Writes a row's exponentials, and returns its shift.
  float exponentiate(Index i) const {
    const ScaledExp exp(temperature_);
    float* const z = row(i);
    const float *const x = read_row(logits_[i], z), *const column_max = column_max_,
                       *const offsets = offsets_;
    const auto exponent = [=](Index j, Index n) {
      return load_lanes(x + j, n, -kInfinity) - load(column_max + j) - load(offsets + j);
    };
    Vec largest = splat(kLowest);
    for_each_vector(0, count_, [&](Index j, Index n) { largest = max(exponent(j, n), largest); });
    const float shift = max_lanes(largest);
    for_each_vector(0, count_, [=](Index j, Index n) { store_lanes(z + j, exp(exponent(j, n) - shift), n); });
    return shift;
  }

  // 1 / the row's sum.
  float row_scale(Index i) const {
    double sum = 0;
    for (Index j = 0; j < count_; j += kChunkColumns)
      sum += dot(row(i) + j, scales_ + j, min(kChunkColumns, count_ - j));
    return float(1 / sum);
  }

  // Sets the column scales so that all columns have equal sums, with row i scaled by prepare(i). The largest
  // scale is 1.
  template <typename Prepare>
  void rescale_columns(const Prepare& prepare) {
    for_each_worker([&](int worker, Range range) {
      Scratch scratch;
      float* const chunk_sums = scratch.alloc(stride_);
      fill(sums_ + worker * stride_, count_, 0.0);
      for (Index first = range.begin; first < range.end; first += kChunkRows) {
        fill(chunk_sums, stride_, 0.0f);
        for (Index i = first; i < min(first + kChunkRows, range.end); ++i) {
          const float scale = prepare(i), *const z = row(i);
          for_each_vector(0, count_,
                          [=](Index j, Index n) { add_to(chunk_sums + j, load_lanes(z + j, n) * scale); });
        }
        accumulate(sums_ + worker * stride_, chunk_sums, count_);
      }
    });
    for (int worker = 1; worker < workers_; ++worker) accumulate(sums_, sums_ + worker * stride_, count_);
    float* const sums = scales_;
    for (Index j = 0; j < count_; ++j) sums[j] = float(sums_[j]);
    Vec largest = {}, negated_smallest = splat(kLowest);
    for_each_vector(0, count_, [&](Index j, Index n) {
      largest = max(load_lanes(sums + j, n), largest);
      negated_smallest = max(-load_lanes(sums + j, n, kInfinity), negated_smallest);
    });
    const float smallest = -max_lanes(negated_smallest);
    for (Index j = 0, count = count_; j < count; ++j) sums[j] = smallest / sums[j];
    min_scale_ = smallest / max_lanes(largest);
  }

  Scratch scratch_;
  const Array logits_, out_;
  const float temperature_;
  const Index rows_, count_, stride_;
  const int workers_;
  float *const column_max_, *const offsets_, *const scales_;  // exponent = logit - column_max - offset
  double* const sums_;
  float min_scale_ = 1;
};

}  // namespace

// logits (B, K); assignments (B, K), float32.
void sinkhorn(Array logits, float temperature, Index iterations, Array assignments) {
  Sinkhorn(logits, temperature, assignments).run(iterations);
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(sinkhorn);
