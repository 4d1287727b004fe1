#include "pipeshard/launcher/short_batches.h"

#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/launcher/data/inputs.h"
#include "pipeshard/launcher/program_cache.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

void RepeatLastRowThroughout(Tensor& tensor) {
  const size_t row_bytes = tensor.bytes().size() / tensor.shape()[0];
  for (size_t start = 0; start + row_bytes < tensor.bytes().size(); start += row_bytes) {
    std::ranges::copy(tensor.bytes().last(row_bytes), tensor.bytes().begin() + start);
  }
}

}  // namespace

bool CanEvaluateRows(const Plan& plan, int64_t rows) {
  const proto::Plan& message = PlanAccess::Message(plan);
  if (!message.needs_whole_batches()) return true;
  BatchForm form = FormOf(message, {});
  for (auto& [name, shape] : form.shapes) shape[0] = rows;
  const PlanSource* source = PlanAccess::Source(plan);
  return source != nullptr && source->LowerFor(message, form).ok();
}

// The rows that fill the batch must not count. Class labels can say so. For another loss, a second
// batch of nothing but those rows finds their share, which is taken out again.
absl::StatusOr<Evaluation> EvaluateByFilling(
    const proto::Plan& plan, const NamedTensors& batch,
    absl::FunctionRef<absl::StatusOr<Evaluation>(const NamedTensors&)> evaluate) {
  InputValues values(plan.inputs_size());
  ASSIGN_OR_RETURN(const int64_t rows, At("the batch", AddShortBatch(plan, batch, values)));
  NamedTensors filled;
  for (int i = 0; i < plan.inputs_size(); ++i) {
    if (IsInBatch(plan.inputs(i))) filled[plan.inputs(i).name()] = std::move(values[i]);
  }
  if (plan.loss() == "cross-entropy" || plan.loss() == "next-token") {
    const absl::Span<int64_t> labels = filled.at(kLabelsInput).elements<int64_t>();
    std::ranges::fill(labels.subspan(labels.size() / plan.batch() * rows), kIgnoredLabel);
    return evaluate(filled);
  }
  MeanOfLosses losses;
  ASSIGN_OR_RETURN(const Evaluation all, evaluate(filled));
  losses.Add(all);
  for (auto& [name, tensor] : filled) RepeatLastRowThroughout(tensor);
  ASSIGN_OR_RETURN(const Evaluation filling, evaluate(filled));
  losses.Add(filling, static_cast<double>(rows) / static_cast<double>(plan.batch()) - 1);
  return Evaluation{losses.mean().loss, static_cast<double>(rows)};
}

}  // namespace pipeshard
