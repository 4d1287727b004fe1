#include "pipeshard/plan/query/axis_names.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace pipeshard {

std::string AxesText(const std::vector<std::string>& names, const AxisSizes& shape) {
  std::string text;
  for (size_t axis = 0; axis < std::min(names.size(), shape.size()); ++axis) {
    if (shape[axis] > 1)
      absl::StrAppend(&text, text.empty() ? "" : " x ", names[axis], " ", shape[axis]);
  }
  return text.empty() ? "one device" : text;
}

}  // namespace pipeshard
