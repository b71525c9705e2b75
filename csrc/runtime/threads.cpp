#include "runtime/threads.h"

#include <algorithm>
#include <exception>
#include <new>
#include <stdexcept>
#include <thread>

namespace tilefuse {
namespace {

ParallelFor lent_parallel_for = nullptr;
ThreadCount lent_thread_count = nullptr;

constexpr double kLeastWork = 4e5;  // about 10 µs: less does not repay waking a thread

struct Job {
  void (*function)(int, const void*);
  const void* context;
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
};

void run_range(Index begin, Index end, void* context) {
  Job& job = *static_cast<Job*>(context);
  try {
    for (Index worker = begin; worker < end; ++worker) job.function(static_cast<int>(worker), job.context);
  } catch (...) {
    if (!job.failed.exchange(true)) job.error = std::current_exception();
  }
}

}  // namespace

void borrow_threads(ParallelFor parallel_for, ThreadCount thread_count) {
  lent_parallel_for = parallel_for;
  lent_thread_count = thread_count;
}

int workers_for(double work, Index tasks) {
  std::uint32_t threads = 1;
  if (lent_thread_count) lent_thread_count(&threads);
  return static_cast<int>(std::max(1.0, std::min({work / kLeastWork, double(tasks), double(threads)})));
}

void run_workers(int workers, void (*function)(int, const void*), const void* context) {
  Job job{function, context};
  if (workers == 1 || !lent_parallel_for) {
    run_range(0, workers, &job);
  } else if (lent_parallel_for(0, workers, 1, run_range, &job)) {
    throw std::runtime_error("the thread pool could not run a parallel loop");
  }
  if (job.error) std::rethrow_exception(job.error);
}

Turns::Turns(Index sums) : current_(scratch_.take<std::atomic<Index>>(sums)) {
  for (Index sum = 0; sum < sums; ++sum) new (current_ + sum) std::atomic<Index>(0);
}

void Turns::wait(Index sum, Index turn) const {
  for (Index spins = 0; current_[sum].load(std::memory_order_acquire) != turn; ++spins) {
    if (spins > 1000) std::this_thread::yield();  // the task ahead may need this core
  }
}

}  // namespace tilefuse
