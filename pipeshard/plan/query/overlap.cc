#include "pipeshard/plan/query/overlap.h"

#include <algorithm>

namespace pipeshard {
namespace {

bool Touches(const google::protobuf::RepeatedPtrField<proto::View>& views,
             const proto::View& view) {
  return std::ranges::any_of(views, [&](const proto::View& other) { return Overlap(view, other); });
}

}  // namespace

int OverlapEnd(const proto::Task& task, int collective) {
  const proto::View& input = task.kernels(collective).inputs(0);
  const proto::View& output = task.kernels(collective).outputs(0);
  int batch = collective;
  for (int next = collective + 1; next < task.kernels_size(); ++next) {
    const proto::Kernel& kernel = task.kernels(next);
    if (!kernel.collective().joins_previous()) batch = next;
    if (Touches(kernel.inputs(), output) || Touches(kernel.outputs(), output) ||
        Touches(kernel.outputs(), input)) {
      return batch;
    }
  }
  return task.kernels_size();
}

}  // namespace pipeshard
