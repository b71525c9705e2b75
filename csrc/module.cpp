// tilefuse._C: binds each registered CPU kernel, and dispatches its calls to the selected instruction set.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <deque>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "array_caster.h"
#include "cpu/ema_update.h"
#include "plain_tensors.h"
#include "registry.h"
#include "runtime/pages.h"
#include "runtime/threads.h"

TILEFUSE_DECLARE_OTHER_BUILDS(ema_update)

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

class PythonCall final : public KernelCall {
 public:
  PythonCall(const char* name, PyObject* const* arguments, std::size_t count, std::optional<double>& result)
      : name_(name), arguments_(arguments), count_(count), result_(result) {}

 private:
  void read(Array& value) override { convert(value); }
  void read(bool& value) override { convert(value); }
  void read(Index& value) override { convert(value); }
  void read(float& value) override { convert(value); }
  void read(double& value) override { convert(value); }
  void read(std::vector<Array>& value) override { convert(value); }
  void read(std::vector<float>& value) override { convert(value); }

  void check_argument_count(std::size_t expected) const override {
    if (count_ == expected) return;
    throw py::type_error(std::string(name_) + "() takes " + std::to_string(expected) + " arguments; got " +
                         std::to_string(count_));
  }

  void release_gil() override { released_.emplace(); }
  void set_result(double result) override { result_ = result; }

  template <typename T>
  void convert(T& value) {
    const py::handle argument = arguments_[position_++];
    try {
      value = argument.cast<T>();
    } catch (const py::cast_error&) {
      throw py::type_error(std::string(name_) + "() cannot take this " + Py_TYPE(argument.ptr())->tp_name +
                           " as argument " + std::to_string(position_));
    }
  }

  const char* const name_;
  PyObject* const* const arguments_;
  const std::size_t count_;
  std::optional<double>& result_;
  std::size_t position_ = 0;
  std::optional<py::gil_scoped_release> released_;  // the destructor takes the GIL back
};

// A METH_FASTCALL function, which has less overhead than pybind11's. `capsule` holds the Kernel.
PyObject* call_kernel(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  const auto& kernel = *static_cast<const Kernel*>(PyCapsule_GetPointer(capsule, nullptr));
  try {
    std::optional<double> result;
    {
      PythonCall call(kernel.name, arguments, count, result);
      kernel.run(call, level);
    }
    return result ? PyFloat_FromDouble(*result) : Py_NewRef(Py_None);
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::logic_error& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void bind_kernel(py::module_& module, const Kernel& kernel) {
  static std::deque<PyMethodDef> definitions;  // Python keeps pointers to them
  const auto function = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_kernel));
  definitions.push_back({kernel.name, function, METH_FASTCALL, nullptr});
  PyObject* const bound = PyCFunction_New(&definitions.back(), py::capsule(&kernel).ptr());
  if (!bound) throw py::error_already_set();
  module.add_object(kernel.name, py::reinterpret_steal<py::object>(bound));
}

// Updates all the averages, or returns false and changes none: see flatten_pairs. The averages must be
// float32 unless `allow_half` is set.
bool update_averages(const py::list& averages, const py::list& parameters, float weight, bool allow_half) {
  std::vector<Array> flat_averages, flat_parameters;
  if (!flatten_pairs(averages, parameters, flat_averages, flat_parameters)) return false;
  for (const Array& average : flat_averages) {
    if (!allow_half && average.dtype != DType::kFloat32) return false;
  }
  const py::gil_scoped_release released;
  TILEFUSE_ENTRY_POINTS(ema_update)[level](flat_averages, flat_parameters, weight);
  return true;
}

// Pages that back a tensor, through Python's buffer protocol.
struct Buffer {
  const Pages pages;
  const std::size_t bytes;

  explicit Buffer(std::size_t bytes) : pages(acquire_pages(bytes)), bytes(bytes) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { release_pages(pages); }
};

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("best_level", best_level);
  module.def("level", [] { return level.load(); });
  module.def("set_level", [](int requested) {
    if (requested < 0 || requested > best_level())
      throw py::value_error("this processor lacks that instruction set");
    level = requested;
  });
  module.def("borrow_threads", [](std::uintptr_t parallel_for, std::uintptr_t thread_count) {
    use_thread_pool(reinterpret_cast<ParallelFor>(parallel_for), reinterpret_cast<ThreadCount>(thread_count));
  });
  module.def("advise_huge_pages", [](std::uintptr_t address, std::size_t bytes) {
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
  module.def("keep_pages", set_page_cache_limit);
  py::class_<Buffer>(module, "Buffer", py::buffer_protocol(), py::module_local())
      .def(py::init<std::size_t>())
      .def_buffer([](Buffer& buffer) {
        return py::buffer_info(static_cast<std::uint8_t*>(buffer.pages.data), buffer.bytes);
      });

  module.def("all_plain", all_plain);
  module.def("ema_update", update_averages);
  for (const Kernel* kernel = Kernel::first; kernel; kernel = kernel->next) bind_kernel(module, *kernel);
}

}  // namespace tilefuse
