#include "cpu/cubics.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

// Rows are processed in blocks that fit L1. The blocks' float32 sums are accumulated in double.
Index block_rows(Index width) { return max<Index>(1, min<Index>(32, 2048 / width)); }

}  // namespace

// z (N, H); coefficients (H, 4).
void poly_forward(Array z, Array coefficients, Array out) {
  const Index width = z.size[1], stride = padded(width), block = block_rows(width);
  Scratch shared;
  const Cubics cubics(shared, coefficients);
  parallel_ranges(z.size[0], kMoveCost * stride, [&](Index begin, Index end) {
    Scratch scratch;
    float* values = scratch.alloc(block * stride);
    for (Index row = begin; row < end; row += block) {
      const Index rows = min(block, end - row);
      load_matrix(z.slice(0, row, rows), values, stride);
      for (Index j = 0; j < width; j += kLanes) {
        const Cubic cubic = cubics.at(j);
        for (Index at = j; at < rows * stride; at += stride)
          store(values + at, cubic.value(load(values + at)));
      }
      store_matrix(values, stride, out.slice(0, row, rows));
    }
  });
}

void poly_backward(Array grad, Array z, Array coefficients, Array grad_z, Array grad_coefficients) {
  const Index width = z.size[1], stride = padded(width), block = block_rows(width);
  const int workers = workers_for(2 * kMoveCost * z.size[0] * stride, z.size[0]);
  Scratch shared;
  const Cubics cubics(shared, coefficients);
  double* sums = shared.filled(workers * 4 * stride, 0.0);
  in_parallel(workers, [&](int worker) {
    Scratch scratch;
    float *values = scratch.alloc(block * stride), *grads = scratch.alloc(block * stride);
    float* block_sums = scratch.alloc(4 * stride);
    const Range range(z.size[0], worker, workers);
    for (Index row = range.begin; row < range.end; row += block) {
      const Index rows = min(block, range.end - row);
      load_matrix(z.slice(0, row, rows), values, stride);
      load_matrix(grad.slice(0, row, rows), grads, stride);
      for (Index j = 0; j < width; j += kLanes) {
        const Cubic cubic = cubics.at(j);
        Vec moments[4] = {};
        for (Index at = j; at < rows * stride; at += stride) {
          const Vec x = load(values + at);
          Vec term = load(grads + at);
          store(grads + at, term * cubic.slope(x));
          for (Index power = 0; power < 4; ++power, term *= x) moments[power] += term;
        }
        for (Index power = 0; power < 4; ++power) store(block_sums + power * stride + j, moments[power]);
      }
      if (grad_z) store_matrix(grads, stride, grad_z.slice(0, row, rows));
      if (grad_coefficients) accumulate(sums + worker * 4 * stride, block_sums, 4 * stride);
    }
  });

  if (!grad_coefficients) return;
  for (int worker = 1; worker < workers; ++worker) accumulate(sums, sums + worker * 4 * stride, 4 * stride);
  float* rounded = shared.filled(4 * stride, 0.0f);
  accumulate(rounded, sums, 4 * stride);
  store_coefficients(rounded, stride, grad_coefficients);
}

}  // namespace tilefuse::TILEFUSE_ISA

TILEFUSE_REGISTER_KERNEL(poly_forward);
TILEFUSE_REGISTER_KERNEL(poly_backward);
