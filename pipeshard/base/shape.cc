#include "pipeshard/base/shape.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"

namespace pipeshard {

absl::Status CheckShape(absl::Span<const int64_t> shape) {
  if (shape.size() > kMaxRank) {
    return InvalidArgument("a tensor has ", shape.size(), " dimensions; the limit is ", kMaxRank);
  }
  int64_t elements = 1;
  for (int64_t dim : shape) {
    if (dim < 0) return InvalidArgument("shape ", ShapeToString(shape), " has a negative size");
    if (dim > kMaxElements / elements) {
      return InvalidArgument("shape ", ShapeToString(shape), " is past the limit of 2^48 elements");
    }
    elements *= std::max<int64_t>(dim, 1);
  }
  return absl::OkStatus();
}

int64_t NumElements(absl::Span<const int64_t> shape) {
  int64_t elements = 1;
  for (int64_t dim : shape) elements *= dim;
  return elements;
}

Shape DenseStrides(absl::Span<const int64_t> shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = stride;
    stride *= std::max<int64_t>(shape[i], 1);
  }
  return strides;
}

std::string ShapeToString(absl::Span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

std::string TensorType::ToString() const {
  return absl::StrCat(NameOf(dtype), ShapeToString(shape));
}

}  // namespace pipeshard
