// The values of the reference evaluation: slow, simple, and double precision for every type.
#pragma once

#include <vector>

#include "pipeshard/base/tensor.h"

namespace pipeshard {

struct Array {
  Array() = default;
  // All zeros.
  explicit Array(const TensorType& array_type)
      : type(array_type), values(NumElements(array_type.shape)) {}
  explicit Array(const Tensor& tensor);

  Tensor ToTensor() const;
  int64_t size() const { return static_cast<int64_t>(values.size()); }
  // A negative axis counts from the end.
  int64_t dim(int axis) const { return type.shape[axis < 0 ? axis + type.shape.size() : axis]; }
  double& operator[](int64_t index) { return values[index]; }
  double operator[](int64_t index) const { return values[index]; }

  TensorType type;
  std::vector<double> values;
};

}  // namespace pipeshard
