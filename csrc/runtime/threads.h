// Parallel loops on threads that the host program lends, so that no second pool competes with its own.
#pragma once

#include <atomic>

#include "array.h"
#include "runtime/memory.h"

namespace tilefuse {

using RangeFunction = void (*)(Index begin, Index end, void* context);
using ParallelFor = int (*)(Index begin, Index end, Index grain, RangeFunction function, void* context);
using ThreadCount = int (*)(std::uint32_t* count);

// Until this is called, everything runs on the calling thread.
void borrow_threads(ParallelFor parallel_for, ThreadCount thread_count);

// How many threads are worth waking for work of about this many multiply-adds, in at most `tasks` pieces.
int workers_for(double work, Index tasks);

// What moving one float through memory costs, in multiply-adds.
constexpr double kMoveCost = 16;

void run_workers(int workers, void (*function)(int worker, const void* context), const void* context);

// Calls work(worker) for each worker, at the same time if threads are free, and rethrows what they throw.
template <typename Work>
void in_parallel(int workers, const Work& work) {
  run_workers(
      workers, [](int worker, const void* context) { (*static_cast<const Work*>(context))(worker); }, &work);
}

// Piece `part` of [0, total), cut into `parts` nearly equal pieces.
struct Share {
  Index begin, end;

  Share(Index total, Index part, Index parts)
      : begin(total * part / parts), end(total * (part + 1) / parts) {}
  Index count() const { return end - begin; }
};

// Calls work(begin, end) on equal shares of [0, count), where each item costs `cost` multiply-adds.
template <typename Work>
void parallel_ranges(Index count, double cost, const Work& work) {
  const int workers = workers_for(cost * count, count);
  in_parallel(workers, [&](int worker) {
    const Share share(count, worker, workers);
    work(share.begin, share.end);
  });
}

// Into how many parts to cut each of `tasks` equal tasks, at most `most`, so that all workers end together.
inline Index splits_for(Index tasks, int workers, Index most) {
  if (tasks % workers == 0 || tasks >= 8 * workers) return 1;
  return most < workers ? most : workers;
}

// Hands out 0, 1, 2, ... to whichever worker asks next, for tasks of uneven cost.
class Tickets {
 public:
  explicit Tickets(Index count) : count_(count) {}

  bool take(Index& ticket) { return (ticket = next_.fetch_add(1, std::memory_order_relaxed)) < count_; }

 private:
  alignas(64) std::atomic<Index> next_{0};
  const Index count_;
};

// Makes tasks add to shared sums in a fixed order, so that results do not depend on timing and no thread
// needs a copy of the sums. A task may wait only for lower tickets, and must not throw while others wait for
// it.
class Turns {
 public:
  explicit Turns(Index sums);

  void wait(Index sum, Index turn) const;
  void pass(Index sum) { current_[sum].fetch_add(1, std::memory_order_release); }

 private:
  Scratch scratch_;
  std::atomic<Index>* current_;
};

}  // namespace tilefuse
