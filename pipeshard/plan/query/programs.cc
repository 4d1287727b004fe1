#include "pipeshard/plan/query/programs.h"

namespace pipeshard {

int64_t OutputRowBytes(const proto::Output& output) {
  return NumElements(absl::MakeConstSpan(output.shape()).subspan(output.shape().empty() ? 0 : 1)) *
         SizeOf(ToDType(output.type()));
}

Interval YieldRows(const proto::Plan& plan, const proto::Yield& yield, int position) {
  if (!yield.has_tiling()) return {0, OutputRows(plan.outputs(yield.output()))};
  const proto::Tiling& tiling = plan.tilings(yield.tiling());
  return {yield.first_row() + tiling.begins(position), yield.first_row() + tiling.ends(position)};
}

int64_t YieldBytes(const proto::Plan& plan, const proto::Yield& yield, int position) {
  return YieldRows(plan, yield, position).size() * OutputRowBytes(plan.outputs(yield.output()));
}

}  // namespace pipeshard
