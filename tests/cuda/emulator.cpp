// Replaces csrc/cuda/launch.cu, to run the kernels' source on the CPU.
//
// A GPU guarantees no order of threads between two barriers. So the stream argument of `launch` selects an
// order here: 0 is ascending, 1 is descending, and any other value seeds a shuffle. A missing barrier makes
// the orders disagree. Shared memory starts as NaN, with NaN guard zones on both sides.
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
  int block_index, blocks;
  Float4* memory;

  int index() const { return block_index; }
  int count() const { return blocks; }
  Float4* shared() const { return memory; }

  template <class Body>
  void for_each(int items, Body body) const {
    scheduler.for_each(items, body);
  }
};

}  // namespace

template <class Params>
void launch(const Params& params, int blocks, int shared_float4s, uintptr_t order) {
  if (blocks < 1 || shared_float4s * sizeof(Float4) > 48 * 1024) throw std::runtime_error("invalid launch");
  constexpr int kGuard = 1024;
  const std::vector<Float4> poison(kGuard + shared_float4s + kGuard, {NAN, NAN, NAN, NAN});
  Scheduler scheduler(order);
  scheduler.for_each(blocks, [&](int block_index) {
    std::vector<Float4> memory = poison;
    EmulatedBlock block{scheduler, block_index, blocks, &memory[kGuard]};
    run(block, params);
    for (int guard : {0, kGuard + shared_float4s}) {
      if (std::memcmp(&memory[guard], &poison[guard], kGuard * sizeof(Float4))) {
        throw std::runtime_error("a kernel wrote outside its shared memory");
      }
    }
  });
}

template void launch(const ForwardParams&, int, int, uintptr_t);
template void launch(const BackwardParams&, int, int, uintptr_t);
template void launch(const SumPartialsParams&, int, int, uintptr_t);

}  // namespace tilefuse::cuda
