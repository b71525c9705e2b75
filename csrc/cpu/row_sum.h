// Adding rows of any dtype.
#pragma once

#include "cpu/row_writer.h"
#include "runtime/memory.h"

namespace tilefuse::TILEFUSE_ISA {

// One thread's buffers for rows of one width.
class RowAdder {
 public:
  // Pass the `output` that it will write if that may be large enough for streaming stores.
  explicit RowAdder(Index width, const Array& output = {})
      : writer(output),
        width_(width),
        first_(scratch_.alloc(width)),
        second_(scratch_.alloc(width)),
        sum_(scratch_.alloc<double>(width)) {}

  // out = row + addend. `addend` may be empty.
  void write(const Array& row, const Array& addend, const Array& out) {
    if (!addend && row.dtype == out.dtype && row.dtype != DType::kFloat32 && row.stride[0] == 1) {
      std::memcpy(out.data, row.data, width_ * size_of(row.dtype));
      return;
    }
    const float* values = read_row(row, first_);
    if (!addend) return writer.store(values, out);
    const float* others = read_row(addend, second_);
    float* target = writer.buffer_for(out, first_);
    Index i = 0;
    for (; i + kLanes <= width_; i += kLanes) store(target + i, load(values + i) + load(others + i));
    const Index rest = width_ - i;
    if (rest) store_first(target + i, load_first(values + i, rest) + load_first(others + i, rest), rest);
    writer.store(target, out);
  }

  // A sum of many rows, accumulated in double.
  void start_sum() { fill(sum_, width_, 0.0); }
  void add(const Array& row) { accumulate(sum_, read_row(row, first_), width_); }
  double* sum() { return sum_; }
  void write_sum(const Array& out) {
    for (Index i = 0; i < width_; ++i) first_[i] = float(sum_[i]);
    store_row(first_, out);
  }

  const RowWriter writer;

 private:
  Scratch scratch_;
  const Index width_;
  float *const first_, *const second_;
  double* const sum_;
};

}  // namespace tilefuse::TILEFUSE_ISA
