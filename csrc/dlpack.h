// Reads a tensor's metadata through DLPack's C exchange API (torch >= 2.10), which is ten times as fast as
// reading its Python attributes. The structs mirror the parts of the DLPack 1 ABI that are used.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>

#include "array.h"

namespace tilefuse::dlpack {

struct Tensor {
  void* data;
  std::int32_t device_type, device_index, rank;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const Index *sizes, *strides;  // borrowed from the tensor
  std::uint64_t byte_offset;

  void* first() const { return static_cast<char*>(data) + byte_offset; }
  bool on_cpu() const { return device_type == 1; }

  Index count() const {
    Index count = 1;
    for (int d = 0; d < rank; ++d) count *= sizes[d];
    return count;
  }

  std::optional<DType> dtype() const {
    enum { kSigned = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4, kBoolean = 6 };
    if (type_code == kFloat && type_bits == 32) return DType::kFloat32;
    if (type_code == kFloat && type_bits == 16) return DType::kFloat16;
    if (type_code == kBrainFloat && type_bits == 16) return DType::kBFloat16;
    if (type_code == kSigned && type_bits == 64) return DType::kInt64;
    if ((type_code == kBoolean || type_code == kUnsigned) && type_bits == 8) return DType::kByte;
    return std::nullopt;
  }
};

struct Exchange {
  std::uint32_t major_version, minor_version;
  const Exchange* earlier_version;
  void* unused[3];
  int (*describe)(void* object, Tensor* out);
};

// Objects that are looked up in torch once. Their references are never released.
struct Torch {
  PyTypeObject *tensor, *parameter;
  const Exchange* exchange;

  // The caller holds the GIL.
  static const Torch& get() {
    static const Torch* torch = nullptr;
    return *(torch ? torch : torch = new Torch);
  }

 private:
  Torch() {
    const auto torch = pybind11::module_::import("torch");
    const auto type = [](pybind11::object found) {
      return reinterpret_cast<PyTypeObject*>(found.release().ptr());
    };
    tensor = type(torch.attr("Tensor"));
    parameter = type(torch.attr("nn").attr("Parameter"));
    exchange = torch.attr("Tensor")
                   .attr("__dlpack_c_exchange_api__")
                   .cast<pybind11::capsule>()
                   .get_pointer<Exchange>();
    while (exchange && exchange->major_version != 1) exchange = exchange->earlier_version;
    if (!exchange) throw pybind11::import_error("this torch no longer supports DLPack 1: upgrade tilefuse");
  }
};

inline bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, Torch::get().tensor); }

// Returns false, with a Python error set, if the tensor has no storage.
inline bool describe(PyObject* tensor, Tensor& out) {
  return Torch::get().exchange->describe(tensor, &out) == 0;
}

}  // namespace tilefuse::dlpack
