#include "pipeshard/compiler/ir/array.h"

#include <algorithm>

namespace pipeshard {

Array::Array(const Tensor& tensor) : type{ComputeType(tensor.dtype()), tensor.shape()} {
  const Tensor wide = tensor.As(DType::kFloat64);
  values.assign(wide.elements<double>().begin(), wide.elements<double>().end());
}

Tensor Array::ToTensor() const {
  Tensor wide(TensorType{DType::kFloat64, type.shape});
  std::copy(values.begin(), values.end(), wide.elements<double>().begin());
  return wide.As(type.dtype);
}

}  // namespace pipeshard
