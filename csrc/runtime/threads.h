// Parallel loops on PyTorch's thread pool, so that no second pool competes with it.
#pragma once

#include <atomic>

#include "array.h"
#include "runtime/memory.h"

namespace tilefuse {

using RangeFunction = void (*)(Index begin, Index end, void* context);
using ParallelFor = int (*)(Index begin, Index end, Index grain, RangeFunction function, void* context);
using ThreadCount = int (*)(std::uint32_t* count);

// Until this is called, everything runs on the calling thread.
void use_thread_pool(ParallelFor parallel_for, ThreadCount thread_count);

// The number of threads to use for about `work` multiply-adds that divide into at most `tasks` tasks.
int workers_for(double work, Index tasks);

// The cost of moving one float through memory, in multiply-adds.
constexpr double kMoveCost = 16;

void run_workers(int workers, void (*function)(int worker, const void* context), const void* context);

// Calls work(worker) for each worker, concurrently if threads are free, and rethrows the first exception.
template <typename Work>
void in_parallel(int workers, const Work& work) {
  run_workers(
      workers, [](int worker, const void* context) { (*static_cast<const Work*>(context))(worker); }, &work);
}

// Range number `split` of [0, total) divided into `splits` nearly equal ranges.
struct Range {
  Index begin, end;

  Range(Index total, Index split, Index splits)
      : begin(total * split / splits), end(total * (split + 1) / splits) {}
  Index count() const { return end - begin; }
};

// Calls work(begin, end) in parallel on equal ranges of [0, count). Each item costs `cost` multiply-adds.
template <typename Work>
void parallel_ranges(Index count, double cost, const Work& work) {
  const int workers = workers_for(cost * count, count);
  in_parallel(workers, [&](int worker) {
    const Range range(count, worker, workers);
    work(range.begin, range.end);
  });
}

// The number of splits of each of `tasks` equal tasks, at most max_splits, that balances the workers' load.
inline Index splits_for(Index tasks, int workers, Index max_splits) {
  if (tasks % workers == 0 || tasks >= 8 * workers) return 1;
  return max_splits < workers ? max_splits : workers;
}

// Dynamic scheduling for tasks of uneven cost: each pop returns the next of 0, 1, ..., count - 1.
class WorkQueue {
 public:
  explicit WorkQueue(Index count) : count_(count) {}

  bool pop(Index& task) { return (task = next_.fetch_add(1, std::memory_order_relaxed)) < count_; }

 private:
  alignas(64) std::atomic<Index> next_{0};
  const Index count_;
};

// Makes tasks add to shared accumulators in a fixed order, like the semaphore of a serial split-K GEMM.
// Results are deterministic, and no thread needs its own copy of the accumulators.
//
// wait(accumulator, turn) returns once that accumulator has been released `turn` times. To avoid deadlock, a
// task may wait only for tasks earlier in the WorkQueue, and must not throw while others wait for it.
class ReductionOrder {
 public:
  explicit ReductionOrder(Index accumulators);

  void wait(Index accumulator, Index turn) const;
  void release(Index accumulator) { current_[accumulator].fetch_add(1, std::memory_order_release); }

 private:
  Scratch scratch_;
  std::atomic<Index>* current_;
};

}  // namespace tilefuse
