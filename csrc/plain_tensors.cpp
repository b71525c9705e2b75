#include "plain_tensors.h"

#include <algorithm>

#include "dlpack.h"

namespace py = pybind11;

namespace tilefuse {
namespace {

bool is_true(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result).ptr() == Py_True;
}

bool is_plain(PyObject* object, dlpack::Tensor& tensor) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  const dlpack::Torch& torch = dlpack::Torch::get();
  if (Py_TYPE(object) != torch.tensor && Py_TYPE(object) != torch.parameter) return false;
  if (!dlpack::describe(object, tensor)) {  // sparse, batched or meta
    PyErr_Clear();
    return false;
  }
  // Autograd's ZeroTensor has no data, and x.conj().imag is a lazily negated view.
  return (tensor.data || !tensor.count()) && !is_true(PyObject_CallMethodNoArgs(object, is_neg));
}

bool is_float(const dlpack::Tensor& tensor) {
  return tensor.dtype() && *tensor.dtype() != DType::kInt64 && *tensor.dtype() != DType::kByte;
}

// Whether some permutation of its dimensions is contiguous.
bool is_dense(const dlpack::Tensor& tensor) {
  for (Index covered = 1, count = tensor.count(); covered < count;) {
    int d = tensor.rank - 1;
    while (d >= 0 && (tensor.sizes[d] == 1 || tensor.strides[d] != covered)) --d;
    if (d < 0) return false;
    covered *= tensor.sizes[d];
  }
  return true;
}

bool same_dense_layout(const dlpack::Tensor& a, const dlpack::Tensor& b) {
  if (a.rank != b.rank) return false;
  for (int d = 0; d < a.rank; ++d) {
    if (a.sizes[d] != b.sizes[d] || (a.sizes[d] > 1 && a.strides[d] != b.strides[d])) return false;
  }
  return is_dense(a);
}

Array flattened(const dlpack::Tensor& tensor) {
  return {tensor.first(), *tensor.dtype(), {tensor.count(), 1, 1, 1}, {1}};
}

}  // namespace

bool all_plain(py::handle arguments, bool forbid_grad) {
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  PyObject* const object = arguments.ptr();
  if (PyTuple_Check(object) || PyList_Check(object)) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
      if (!all_plain(PySequence_Fast_GET_ITEM(object, i), forbid_grad)) return false;
    }
    return true;
  }
  if (!dlpack::is_tensor(object)) return true;
  dlpack::Tensor tensor;
  return is_plain(object, tensor) && !(forbid_grad && is_true(PyObject_GetAttr(object, requires_grad)));
}

bool flatten_pairs(const py::list& first, const py::list& second, std::vector<Array>& flat_first,
                   std::vector<Array>& flat_second) {
  if (first.size() != second.size()) return false;
  std::vector<void*> starts;
  for (std::size_t i = 0; i < first.size(); ++i) {
    dlpack::Tensor a, b;
    if (!is_plain(first[i].ptr(), a) || !is_plain(second[i].ptr(), b)) return false;
    if (!a.on_cpu() || !b.on_cpu()) return false;
    if (!is_float(a) || !is_float(b) || !same_dense_layout(a, b)) return false;
    if (!a.count()) continue;
    flat_first.push_back(flattened(a));
    flat_second.push_back(flattened(b));
    starts.push_back(a.first());
  }
  std::sort(starts.begin(), starts.end());
  return std::adjacent_find(starts.begin(), starts.end()) == starts.end();
}

}  // namespace tilefuse
