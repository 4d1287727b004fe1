#include "tests/fuzz/resize.h"

#include <algorithm>
#include <array>
#include <vector>

#include "pipeshard/plan/query/queries.h"

namespace pipeshard::fuzz {

void ResizeKernel(google::protobuf::Message& message, Mutator& mutator) {
  auto& kernel = static_cast<proto::Kernel&>(message);
  std::vector<proto::View*> views;
  std::vector<int64_t> sizes;
  for (auto* list : {kernel.mutable_inputs(), kernel.mutable_outputs()}) {
    for (proto::View& view : *list) {
      views.push_back(&view);
      sizes.insert(sizes.end(), view.shape().begin(), view.shape().end());
    }
  }
  if (sizes.empty()) return;
  constexpr std::array<int64_t, 12> kEdges = {0, 0, 1, 2, 3, 7, 15, 17, 31, 33, 129, 1025};
  const int64_t old_size = sizes[mutator.Below(sizes.size())];
  const int64_t new_size = kEdges[mutator.Below(kEdges.size())];
  for (proto::View* view : views) {
    if (std::ranges::count(view->shape(), old_size) == 0) continue;
    std::ranges::replace(*view->mutable_shape(), old_size, new_size);
    if (!CheckShape(view->shape()).ok()) continue;
    const Shape strides = DenseStrides(view->shape());
    view->mutable_strides()->Assign(strides.begin(), strides.end());
  }
}

}  // namespace pipeshard::fuzz
