// pybind11 conversion of a tensor to an Array, and of None to an empty Array.
#pragma once

#include "dlpack.h"

namespace pybind11::detail {

template <>
struct type_caster<tilefuse::Array> {
  PYBIND11_TYPE_CASTER(tilefuse::Array, const_name("Tensor | None"));

  bool load(handle source, bool) {
    namespace dlpack = tilefuse::dlpack;
    value = {};
    if (source.is_none()) return true;
    if (!dlpack::is_tensor(source.ptr())) return false;
    dlpack::Tensor tensor;
    if (!dlpack::describe(source.ptr(), tensor)) throw error_already_set();
    if (!tensor.dtype() || tensor.rank > tilefuse::Array::kMaxRank) return false;
    value.data = tensor.count() ? tensor.first() : nullptr;
    value.dtype = *tensor.dtype();
    for (int d = 0; d < tensor.rank; ++d)
      value.size[d] = tensor.sizes[d], value.stride[d] = tensor.strides[d];
    return true;
  }
};

}  // namespace pybind11::detail
