#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/base/dtype.h"

namespace pipeshard {

// Dimensions, outermost first. Tensors are row-major.
using Shape = std::vector<int64_t>;

inline constexpr int kMaxRank = 12;
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

// Refuses negative dimensions and shapes past the two limits above, so that sizes in bytes of a
// checked shape never overflow.
absl::Status CheckShape(absl::Span<const int64_t> shape);

int64_t NumElements(absl::Span<const int64_t> shape);

// Row-major strides, in elements.
Shape DenseStrides(absl::Span<const int64_t> shape);

// "[8,16]".
std::string ShapeToString(absl::Span<const int64_t> shape);

struct TensorType {
  DType dtype = DType::kFloat32;
  Shape shape;

  int64_t bytes() const { return NumElements(shape) * SizeOf(dtype); }
  // "float32[8,16]".
  std::string ToString() const;
  bool operator==(const TensorType&) const = default;
};

}  // namespace pipeshard
