#include "runtime/threads.h"

#include <algorithm>
#include <exception>
#include <new>
#include <stdexcept>
#include <thread>

namespace tilefuse {
namespace {

ParallelFor pool_parallel_for = nullptr;
ThreadCount pool_thread_count = nullptr;

constexpr double kMinWorkPerThread = 4e5;  // about 10 µs, the cost of waking a thread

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

void use_thread_pool(ParallelFor parallel_for, ThreadCount thread_count) {
  pool_parallel_for = parallel_for;
  pool_thread_count = thread_count;
}

int workers_for(double work, Index tasks) {
  std::uint32_t threads = 1;
  if (pool_thread_count) pool_thread_count(&threads);
  return static_cast<int>(
      std::max(1.0, std::min({work / kMinWorkPerThread, double(tasks), double(threads)})));
}

void run_workers(int workers, void (*function)(int, const void*), const void* context) {
  Job job{function, context};
  if (workers == 1 || !pool_parallel_for) {
    run_range(0, workers, &job);
  } else if (pool_parallel_for(0, workers, 1, run_range, &job)) {
    throw std::runtime_error("the thread pool could not run a parallel loop");
  }
  if (job.error) std::rethrow_exception(job.error);
}

ReductionOrder::ReductionOrder(Index accumulators)
    : current_(scratch_.alloc<std::atomic<Index>>(accumulators)) {
  for (Index accumulator = 0; accumulator < accumulators; ++accumulator)
    new (current_ + accumulator) std::atomic<Index>(0);
}

void ReductionOrder::wait(Index accumulator, Index turn) const {
  for (Index spins = 0; current_[accumulator].load(std::memory_order_acquire) != turn; ++spins) {
    if (spins > 1000) std::this_thread::yield();  // the awaited task may need this core
  }
}

}  // namespace tilefuse
