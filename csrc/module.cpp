// tilefuse._C: binds each CPU kernel, and sends its calls to the instruction set in use.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "array_caster.h"
#include "plain_tensors.h"
#include "runtime/pages.h"
#include "runtime/threads.h"

#define TILEFUSE_ISA baseline
#include "cpu/kernels.h"
#ifdef TILEFUSE_X86
#undef TILEFUSE_ISA
#define TILEFUSE_ISA avx2
#include "cpu/kernels.h"
#undef TILEFUSE_ISA
#define TILEFUSE_ISA avx512
#include "cpu/kernels.h"
#define BY_LEVEL(name) \
  std::array { baseline::name, avx2::name, avx512::name }
#else
#define BY_LEVEL(name) \
  std::array { baseline::name }
#endif
#define BIND(name) bind(module, #name, BY_LEVEL(name))

namespace py = pybind11;

namespace tilefuse {
namespace {

std::atomic<int> level{0};  // 0 baseline, 1 AVX2, 2 AVX-512

int best_level() {
#ifdef TILEFUSE_X86
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
#ifndef TILEFUSE_EMULATE_AVX512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return 1;
  }
#endif
  return 2;
#else
  return 0;
#endif
}

template <typename Result, typename... Arguments, std::size_t kLevels>
void bind(py::module_& module, const char* name, std::array<Result (*)(Arguments...), kLevels> by_level) {
  module.def(
      name, [by_level](Arguments... arguments) { return by_level[level](arguments...); },
      py::call_guard<py::gil_scoped_release>());
}

// Updates all the averages, or returns false and changes none: see pair_up. Only with `halves` may an average
// be narrower than float32.
bool update_averages(const py::list& averages, const py::list& parameters, float weight, bool halves) {
  std::vector<Array> own, theirs;
  if (!pair_up(averages, parameters, own, theirs)) return false;
  for (const Array& average : own) {
    if (!halves && average.dtype != DType::kFloat32) return false;
  }
  const py::gil_scoped_release released;
  BY_LEVEL(ema_update)[level](own, theirs, weight);
  return true;
}

// Pages that a tensor borrows through Python's buffer protocol.
struct Buffer {
  const Pages pages;
  const std::size_t bytes;

  explicit Buffer(std::size_t bytes) : pages(take_pages(bytes)), bytes(bytes) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { return_pages(pages); }
};

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("best_level", best_level);
  module.def("level", [] { return level.load(); });
  module.def("set_level", [](int wanted) {
    if (wanted < 0 || wanted > best_level())
      throw py::value_error("this processor lacks that instruction set");
    level = wanted;
  });
  module.def("borrow_threads", [](std::uintptr_t parallel_for, std::uintptr_t thread_count) {
    borrow_threads(reinterpret_cast<ParallelFor>(parallel_for), reinterpret_cast<ThreadCount>(thread_count));
  });
  module.def("advise_huge_pages", [](std::uintptr_t address, std::size_t bytes) {
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
  module.def("keep_pages", keep_pages);
  py::class_<Buffer>(module, "Buffer", py::buffer_protocol(), py::module_local())
      .def(py::init<std::size_t>())
      .def_buffer([](Buffer& buffer) {
        return py::buffer_info(static_cast<std::uint8_t*>(buffer.pages.data), buffer.bytes);
      });

  module.def("all_plain", all_plain);
  module.def("ema_update", update_averages);
  BIND(multiply_add_loop);
  BIND(matmul);
  BIND(nt_xent_forward);
  BIND(nt_xent_backward);
  BIND(info_nce_forward);
  BIND(info_nce_backward);
  BIND(affinity_readout_forward);
  BIND(affinity_readout_backward);
  BIND(propagate_labels);
  BIND(knn);
  BIND(koleo_forward);
  BIND(koleo_backward);
  BIND(dino_loss_forward);
  BIND(dino_loss_backward);
  BIND(dino_head_loss_forward);
  BIND(dino_head_loss_backward);
  BIND(sinkhorn);
  BIND(sinkhorn_column_logs);
  BIND(sinkhorn_assign);
  BIND(gather_tokens_forward);
  BIND(gather_tokens_backward);
  BIND(scatter_tokens_forward);
  BIND(scatter_tokens_backward);
  BIND(gather_patches);
  BIND(embed_visible_forward);
  BIND(masked_mse_forward);
  BIND(masked_mse_scale);
  BIND(masked_mse_backward);
  BIND(render_views);
  BIND(poly_forward);
  BIND(poly_backward);
  BIND(dual_stream_forward);
  BIND(dual_stream_backward);
}

}  // namespace tilefuse
