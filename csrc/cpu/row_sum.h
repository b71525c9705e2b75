// Adding rows of any dtype.
#pragma once

#include "cpu/rows.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// One thread's buffers for rows of one width.
class RowAdder {
 public:
  explicit RowAdder(Index width)
      : width_(width),
        first_(scratch_.take(width)),
        second_(scratch_.take(width)),
        sum_(scratch_.take<double>(width)) {}

  // out = row + addend, where addend may be absent.
  void write(const Array& row, const Array& addend, const Array& out) {
    const float* values = read_row(row, first_);
    if (!addend) return store_row(values, out);
    const float* others = read_row(addend, second_);
    float* target = row_to_write(out, first_);
    Index i = 0;
    for (; i + kLanes <= width_; i += kLanes) store(target + i, load(values + i) + load(others + i));
    for (; i < width_; ++i) target[i] = values[i] + others[i];
    store_row(target, out);
  }

  // A sum of many rows, in doubles.
  void start_sum() { fill(sum_, width_, 0.0); }
  void add(const Array& row) { accumulate(sum_, read_row(row, first_), width_); }
  double* sum() { return sum_; }
  void write_sum(const Array& out) {
    for (Index i = 0; i < width_; ++i) first_[i] = float(sum_[i]);
    store_row(first_, out);
  }

 private:
  Scratch scratch_;
  const Index width_;
  float *const first_, *const second_;
  double* const sum_;
};

}  // namespace tilefuse::TILEFUSE_ISA
