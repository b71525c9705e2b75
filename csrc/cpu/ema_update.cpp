// The tensors are treated as one concatenated vector, which is divided equally among the threads.
#include "cpu/ema_update.h"

#include "cpu/rows.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {
namespace {

constexpr Index kChunk = 2048;
constexpr Index kPrefetchDistance = 1024;      // one page: hardware prefetch stops at page boundaries
constexpr Index kMaxCachedElements = 4 << 20;  // up to this size, prefetching only slows it down

// Interpolates from the nearer end, as torch.lerp does, so that weights of 0 and 1 are exact.
void update(const Array& average, const Array& parameter, float weight, bool use_prefetch) {
  float average_buffer[kChunk], parameter_buffer[kChunk];
  const float* from = read_row(average, average_buffer);
  const float* to = read_row(parameter, parameter_buffer);
  float* out = row_to_write(average, average_buffer);
  const float *const origin = weight < 0.5f ? from : to, step = weight < 0.5f ? weight : weight - 1;
  const Index n = average.size[0];
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) {
    if (use_prefetch) prefetch(from + i, kPrefetchDistance), prefetch(to + i, kPrefetchDistance);
    store(out + i, fma(splat(step), load(to + i) - load(from + i), load(origin + i)));
  }
  for (; i < n; ++i) out[i] = fma(splat(step), splat(to[i] - from[i]), splat(origin[i]))[0];
  store_row(out, average);
}

}  // namespace

void ema_update(const std::vector<Array>& averages, const std::vector<Array>& parameters, float weight) {
  Index length = 0;
  for (const Array& average : averages) length += average.size[0];
  parallel_ranges(length, kMoveCost, [&](Index begin, Index end) {
    for (std::size_t t = 0; end > 0; ++t) {  // begin and end count from tensor t's start
      const Index size = averages[t].size[0], last = min(end, size);
      for (Index i = max<Index>(begin, 0); i < last; i += kChunk) {
        const Index n = min(kChunk, last - i);
        update(averages[t].slice(0, i, n), parameters[t].slice(0, i, n), weight, length > kMaxCachedElements);
      }
      begin -= size, end -= size;
    }
  });
}

}  // namespace tilefuse::TILEFUSE_ISA
