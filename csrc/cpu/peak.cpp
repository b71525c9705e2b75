// The arithmetic ceiling that the benchmarks measure the kernels against.
#include "cpu/kernels.h"
#include "cpu/simd.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {

double multiply_add_loop(Index steps) {
  constexpr Index kChains = 12;  // more than the units' count times their latency
  const int workers = workers_for(1e18, 1 << 20);
  in_parallel(workers, [&](int) {
    volatile float opaque = 0.5f;
    const Vec factor = splat(opaque);
    Vec chains[kChains];
    for (Vec& chain : chains) chain = splat(opaque);
    for (Index step = 0; step < steps; ++step) {
#pragma GCC unroll 12
      for (Vec& chain : chains) chain = fma(chain, factor, factor);
    }
    for (Vec chain : chains) opaque = chain[0];
  });
  return 2.0 * kLanes * kChains * steps * workers;
}

}  // namespace tilefuse::TILEFUSE_ISA
