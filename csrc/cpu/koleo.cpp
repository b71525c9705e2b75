// knn finds the neighbours. Distances are computed from the rows' differences, because 1 - cosine cancels for
// close rows.
#include <stdexcept>

#include "cpu/knn.h"
#include "cpu/unit_rows.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// The normalised rows, and the distance from each anchor to its nearest neighbour.
class NeighbourPairs {
 public:
  NeighbourPairs(const Array& x, const Array& nearest, Index start, float eps)
      : width(x.size[1]),
        stride(padded(width)),
        unit_rows(scratch_.alloc(x.size[0] * stride)),
        norms(scratch_.alloc(x.size[0])),
        nearest_(nearest),
        start_(start),
        eps_(eps) {
    for (Index i = 0; i < nearest.size[0]; ++i) {
      if (neighbour(i) < 0 || neighbour(i) >= x.size[0]) throw std::out_of_range("nearest lies outside x");
    }
    parallel_ranges(x.size[0], kMoveCost * width, [&](Index begin, Index end) {
      load_unit_rows(x.slice(0, begin, end - begin), true, unit_rows + begin * stride, stride, norms + begin,
                     eps);
    });
  }

  Index neighbour(Index i) const { return nearest_.at<Index>(i); }
  const float* anchor_row(Index i) const { return unit_rows + (start_ + i) * stride; }
  const float* neighbour_row(Index i) const { return unit_rows + neighbour(i) * stride; }

  double distance(Index i) const {
    const auto square = [eps = eps_](auto a, auto b) { return (a - b + eps) * (a - b + eps); };
    return std::sqrt(double(sum_of(anchor_row(i), neighbour_row(i), width, square)));
  }

  bool are_equal(Index i) const {
    for (Index d = 0; d < width; ++d) {
      if (anchor_row(i)[d] != neighbour_row(i)[d]) return false;
    }
    return true;
  }

 private:
  Scratch scratch_;

 public:
  const Index width, stride;
  float *const unit_rows, *const norms;

 private:
  const Array nearest_;
  const Index start_;
  const float eps_;
};

}  // namespace

// x (N, D). Writes nearest (B), the nearest neighbours of rows [start, start + B), and returns the sum of
// those rows' losses.
double koleo_forward(Array x, Index start, float eps, Array nearest) {
  const Index count = nearest.size[0];
  knn(x.slice(0, start, count), x, start, eps, {}, nearest.batch_of_one().transposed());
  const NeighbourPairs pairs(x, nearest, start, eps);
  double sum = 0;
  for (Index i = 0; i < count; ++i) sum -= std::log(pairs.distance(i) + eps);
  return sum;
}

// The gradient of `scale` times the sum that koleo_forward returns.
void koleo_backward(double scale, Array x, Array nearest, Index start, float eps, Array grad_x) {
  const NeighbourPairs pairs(x, nearest, start, eps);
  const Index rows = x.size[0], count = nearest.size[0], width = pairs.width, stride = pairs.stride;
  Scratch shared;
  float* sums = shared.alloc(rows * stride);
  // Each worker owns a range of the gradient's rows, and scans all pairs for the terms of those rows.
  parallel_ranges(rows, 3 * kMoveCost * width, [&](Index begin, Index end) {
    fill(sums + begin * stride, (end - begin) * stride, 0.0f);
    const auto add = [&](Index i, Index row, double sign) {
      if (row < begin || row >= end || pairs.are_equal(i)) return;
      const double distance = pairs.distance(i);
      const float factor = distance == 0 ? 0 : float(sign / (distance * (distance + eps)));
      const float* __restrict anchor = pairs.anchor_row(i), * __restrict other = pairs.neighbour_row(i);
      float* __restrict sum = sums + row * stride;
      for (Index d = 0; d < width; ++d) sum[d] += (anchor[d] - other[d] + eps) * factor;
    };
    for (Index i = 0; i < count; ++i) add(i, start + i, -1), add(i, pairs.neighbour(i), 1);
    for (Index row = begin; row < end; ++row) {
      store_row_gradient(sums + row * stride, scale, pairs.unit_rows + row * stride, width, true,
                         pairs.norms[row], grad_x[row], eps);
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(koleo_forward);
TILEFUSE_REGISTER_KERNEL(koleo_backward);
