// The kernels' view of a tensor: pointer, dtype, sizes and strides.
#pragma once

#include <cstdint>

namespace tilefuse {

using Index = std::int64_t;

// kByte is bool or uint8.
enum class DType : int { kFloat32, kBFloat16, kFloat16, kInt64, kByte };

constexpr Index size_of(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : dtype == DType::kInt64 ? 8 : dtype == DType::kByte ? 1 : 2;
}

// A non-owning strided view. Strides are in elements. An empty Array (null data) stands for None.
struct Array {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Index size[kMaxRank] = {1, 1, 1, 1};
  Index stride[kMaxRank] = {};

  static Array matrix(const float* data, Index rows, Index columns, Index row_stride) {
    return {const_cast<float*>(data), DType::kFloat32, {rows, columns, 1, 1}, {row_stride, 1}};
  }

  explicit operator bool() const { return data != nullptr; }

  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }

  template <typename T>
  T& at(Index i, Index j = 0) const {
    return as<T>()[i * stride[0] + j * stride[1]];
  }

  // array[i], as in PyTorch. Any view of an empty Array is empty.
  Array operator[](Index i) const {
    return {offset(i * stride[0]), dtype, {size[1], size[2], size[3], 1}, {stride[1], stride[2], stride[3]}};
  }

  Array slice(int dimension, Index start, Index count) const {
    Array view = *this;
    view.data = offset(start * stride[dimension]);
    view.size[dimension] = count;
    return view;
  }

  // transpose(0, 1)
  Array transposed() const {
    return {data, dtype, {size[1], size[0], size[2], size[3]}, {stride[1], stride[0], stride[2], stride[3]}};
  }

  // transpose(1, 2)
  Array batch_transposed() const {
    return {data, dtype, {size[0], size[2], size[1], size[3]}, {stride[0], stride[2], stride[1], stride[3]}};
  }

  // unsqueeze(0)
  Array batch_of_one() const {
    return {data, dtype, {1, size[0], size[1], size[2]}, {0, stride[0], stride[1], stride[2]}};
  }

 private:
  void* offset(Index elements) const { return data ? as<char>() + elements * size_of(dtype) : nullptr; }
};

}  // namespace tilefuse
