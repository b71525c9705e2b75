// Measures peak FMA throughput, which the benchmarks compare the kernels with.
#include "cpu/simd.h"
#include "registry.h"
#include "runtime/threads.h"

namespace tilefuse::TILEFUSE_ISA {

// Runs `steps` iterations of independent FMAs on every thread. Returns the number of flops.
double multiply_add_loop(Index steps) {
  constexpr Index kChains = 12;  // more than FMA units × latency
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

TILEFUSE_REGISTER_KERNEL(multiply_add_loop);
