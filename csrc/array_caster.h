// Lets pybind11 take an Array from None, or from a tuple (address, dtype, sizes, strides).
#pragma once

#include <pybind11/pybind11.h>

#include "array.h"

namespace pybind11::detail {

template <>
struct type_caster<tilefuse::Array> {
  PYBIND11_TYPE_CASTER(tilefuse::Array, const_name("Array"));

  bool load(handle source, bool) {
    value = {};
    if (source.is_none()) return true;
    PyObject* fields = source.ptr();
    if (!PyTuple_Check(fields) || PyTuple_GET_SIZE(fields) != 4) return false;
    value.data = PyLong_AsVoidPtr(PyTuple_GET_ITEM(fields, 0));
    value.dtype = static_cast<tilefuse::DType>(PyLong_AsLong(PyTuple_GET_ITEM(fields, 1)));
    const bool fits =
        read(PyTuple_GET_ITEM(fields, 2), value.size) && read(PyTuple_GET_ITEM(fields, 3), value.stride);
    if (PyErr_Occurred()) throw error_already_set();
    return fits;
  }

 private:
  static bool read(PyObject* numbers, tilefuse::Index* out) {
    if (!PyTuple_Check(numbers) || PyTuple_GET_SIZE(numbers) > tilefuse::Array::kMaxRank) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(numbers); ++i)
      out[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(numbers, i));
    return true;
  }
};

}  // namespace pybind11::detail
