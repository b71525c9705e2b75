// Writes an output's rows. An ordinary store first reads its cache line, which nearly doubles the memory
// traffic for an output larger than the caches. Such an output gets non-temporal (streaming) stores.
#pragma once

#include "cpu/rows.h"

namespace tilefuse::TILEFUSE_ISA {

// For one thread.
class RowWriter {
 public:
  // `output` is contiguous or empty.
  explicit RowWriter(const Array& output)
      : streams_(output.dtype == DType::kFloat32 && output.size[0] * output.stride[0] >= kMinStreamedFloats) {
  }
  ~RowWriter() {
    if (streams_) end_streaming();
  }

  // Where to compute a row before `store`: the row itself if that is fastest, else `buffer`.
  float* buffer_for(const Array& row, float* buffer) const {
    return streams(row) ? buffer : row_to_write(row, buffer);
  }

  void store(const float* values, const Array& row) const {
    if (!streams(row)) return store_row(values, row);
    float* const out = row.as<float>();
    for (Index i = 0, n = row.size[0]; i < n; i += kLanes) stream(out + i, load(values + i));
  }

  void zero(const Array& row) const {
    if (!streams(row)) return zero_row(row);
    float* const out = row.as<float>();
    for (Index i = 0, n = row.size[0]; i < n; i += kLanes) stream(out + i, Vec{});
  }

 private:
  static constexpr Index kMinStreamedFloats = 4 << 20;

  // Only whole, aligned cache lines are streamed: a partial line would have to be read anyway.
  bool streams(const Array& row) const {
    return streams_ && (reinterpret_cast<std::uintptr_t>(row.data) | 4 * row.size[0]) % 64 == 0;
  }

  const bool streams_;
};

}  // namespace tilefuse::TILEFUSE_ISA
