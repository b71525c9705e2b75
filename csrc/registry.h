// How a file in csrc/cpu exposes a function to Python:
//
//   namespace tilefuse::TILEFUSE_ISA {
//   void scale_rows(Array x, float factor, Array out) { ... }
//   }
//   TILEFUSE_REGISTER_KERNEL(scale_rows);  // now tilefuse._C.scale_rows(x, factor, out)
//
// Parameters may have the types that KernelCall reads, by value or const reference. The result is void or
// double. The kernel runs without the GIL. Throwing std::out_of_range raises IndexError, and any other
// std::logic_error raises ValueError.
//
// The Python side has checked the shapes, and no size is 0. It has not checked index values. Inputs may have
// any strides, and be float32, bfloat16 or float16. Outputs come last and have contiguous rows. A gradient
// that is not needed is an empty Array (None).
//
// This header does not include pybind11, which would add seconds to the compilation of every kernel.
#pragma once

// Each file is compiled once per instruction set, and only its baseline build registers anything. So the code
// that runs at import, or before the dispatch, has no instruction that the CPU may lack.
#ifndef TILEFUSE_BASELINE
#define TILEFUSE_REGISTER_KERNEL(name) static_assert(true)
#else

#include <array>
#include <type_traits>
#include <vector>

#include "array.h"

// TILEFUSE_ENTRY_POINTS lists a function's builds by level: baseline, AVX2, AVX-512.
#ifdef TILEFUSE_X86
#define TILEFUSE_DECLARE_OTHER_BUILDS(name) \
  namespace tilefuse::avx2 {                \
  decltype(baseline::name) name;            \
  }                                         \
  namespace tilefuse::avx512 {              \
  decltype(baseline::name) name;            \
  }
#define TILEFUSE_ENTRY_POINTS(name) \
  std::array { tilefuse::baseline::name, tilefuse::avx2::name, tilefuse::avx512::name }
#else
#define TILEFUSE_DECLARE_OTHER_BUILDS(name)
#define TILEFUSE_ENTRY_POINTS(name) \
  std::array { tilefuse::baseline::name }
#endif

// Use it at global scope, after the function's definition.
#define TILEFUSE_REGISTER_KERNEL(name)                                                               \
  TILEFUSE_DECLARE_OTHER_BUILDS(name)                                                                \
  static const tilefuse::Kernel registered_##name(#name, [](tilefuse::KernelCall& call, int level) { \
    static constexpr auto kEntryPoints = TILEFUSE_ENTRY_POINTS(name);                                \
    call.invoke(kEntryPoints[level]);                                                                \
  })

namespace tilefuse {

// One call from Python. module.cpp implements the virtual functions.
class KernelCall {
 public:
  template <typename Result, typename... Parameters>
  void invoke(Result (*function)(Parameters...)) {
    check_argument_count(sizeof...(Parameters));
    read_and_run(function, std::decay_t<Parameters>{}...);
  }

 protected:
  ~KernelCall() = default;

 private:
  template <typename Function, typename... Arguments>
  void read_and_run(Function function, Arguments&&... arguments) {
    (read(arguments), ...);
    release_gil();
    if constexpr (std::is_void_v<decltype(function(arguments...))>) {
      function(arguments...);
    } else {
      set_result(function(arguments...));
    }
  }

  // Each converts the next positional argument.
  virtual void read(Array& value) = 0;
  virtual void read(bool& value) = 0;
  virtual void read(Index& value) = 0;
  virtual void read(float& value) = 0;
  virtual void read(double& value) = 0;
  virtual void read(std::vector<Array>& value) = 0;
  virtual void read(std::vector<float>& value) = 0;

  virtual void check_argument_count(std::size_t expected) const = 0;
  virtual void release_gil() = 0;
  virtual void set_result(double result) = 0;
};

// A node of the linked list of registered kernels. The list is complete before the module is initialised.
struct Kernel {
  using Run = void (*)(KernelCall& call, int level);

  static inline const Kernel* first = nullptr;

  const char* const name;
  const Run run;
  const Kernel* const next;

  Kernel(const char* name, Run run) : name(name), run(run), next(first) { first = this; }
};

}  // namespace tilefuse
#endif
