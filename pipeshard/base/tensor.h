#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/base/shape.h"

namespace pipeshard {

// A dense, row-major tensor in host memory.
class Tensor {
 public:
  Tensor() : Tensor(TensorType{DType::kFloat32, {0}}) {}
  // All zeros. The shape must pass CheckShape.
  explicit Tensor(TensorType type);

  // `values` must have one entry for each element of `shape`.
  static Tensor Floats(Shape shape, const std::vector<float>& values);
  static Tensor Integers(Shape shape, const std::vector<int64_t>& values);

  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }

  absl::Span<std::byte> bytes() { return absl::MakeSpan(bytes_); }
  absl::Span<const std::byte> bytes() const { return bytes_; }

  // The elements. T must be the C++ type of dtype().
  template <typename T>
  absl::Span<T> elements() {
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }
  template <typename T>
  absl::Span<const T> elements() const {
    return {reinterpret_cast<const T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

  // A converted copy. Floats round to nearest, and truncate and saturate on the way to integers.
  Tensor As(DType dtype) const;

 private:
  TensorType type_;
  std::vector<std::byte> bytes_;
};

using NamedTensors = std::map<std::string, Tensor>;

}  // namespace pipeshard
