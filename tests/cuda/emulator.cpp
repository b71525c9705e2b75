// Takes the place of csrc/cuda/launch.cu, and runs the kernels' own source on the host.
//
// Between two barriers a GPU promises no order, so `launch` takes one in place of a stream: 0 for ascending,
// 1 for descending, else the seed of a shuffle. Where a barrier is missing, the orders disagree. Shared
// memory starts as NaN, between guard zones of NaN.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#define __device__
#define __forceinline__ inline
#define __ldg(address) (*(address))
using __half = c10::Half;
using __nv_bfloat16 = c10::BFloat16;
using std::min;

#include "cuda/dual_stream.cuh"

namespace tilefuse::cuda {
namespace {

class Scheduler {
 public:
  explicit Scheduler(uintptr_t order) : order_(order), random_(order) {}

  template <class Body>
  void for_each(int count, Body body) {
    std::vector<int> items(count);
    std::iota(items.begin(), items.end(), 0);
    if (order_ == 1) std::reverse(items.begin(), items.end());
    if (order_ > 1) std::shuffle(items.begin(), items.end(), random_);
    for (int item : items) body(item);
  }

 private:
  uintptr_t order_;
  std::minstd_rand random_;
};

struct EmulatedBlock {
  Scheduler& scheduler;
  int number, blocks;
  Quad* memory;

  int index() const { return number; }
  int count() const { return blocks; }
  Quad* shared() const { return memory; }

  template <class Body>
  void for_each(int items, Body body) const {
    scheduler.for_each(items, body);
  }
};

}  // namespace

template <class Call>
void launch(const Call& call, int blocks, int shared_quads, uintptr_t order) {
  if (blocks < 1 || shared_quads * sizeof(Quad) > 48 * 1024) throw std::runtime_error("invalid launch");
  constexpr int kGuard = 1024;
  const std::vector<Quad> poison(kGuard + shared_quads + kGuard, {NAN, NAN, NAN, NAN});
  Scheduler scheduler(order);
  scheduler.for_each(blocks, [&](int number) {
    std::vector<Quad> memory = poison;
    EmulatedBlock block{scheduler, number, blocks, &memory[kGuard]};
    run(block, call);
    for (int guard : {0, kGuard + shared_quads}) {
      if (std::memcmp(&memory[guard], &poison[guard], kGuard * sizeof(Quad))) {
        throw std::runtime_error("a kernel wrote outside its shared memory");
      }
    }
  });
}

template void launch(const Forward&, int, int, uintptr_t);
template void launch(const Backward&, int, int, uintptr_t);
template void launch(const SumPartials&, int, int, uintptr_t);

}  // namespace tilefuse::cuda
