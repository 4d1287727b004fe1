#include "pipeshard/cli/train/evaluation.h"

#include <algorithm>
#include <cmath>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/interrupt.h"
#include "pipeshard/launcher/data/prefetcher.h"
#include "pipeshard/launcher/short_batches.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard::cli {

absl::Status CheckCanEvaluate(const Plan& plan, const Dataset& dataset, int64_t batches) {
  const int64_t batch = PlanAccess::Message(plan).batch();
  const int64_t whole = dataset.rows() / batch;
  if (std::min(batches, dataset.batches()) <= whole ||
      CanEvaluateRows(plan, dataset.rows() % batch)) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "the held-out data has ", Plural(dataset.rows(), "row"),
      ", so its last batch is short; the plan's batch is fixed, and its loss is ",
      "no plain mean over rows that are independent of each other; give a multiple of ", batch,
      " rows", whole > 0 ? absl::StrCat(", or --eval-batches ", whole) : "");
}

absl::StatusOr<std::optional<double>> MeanLoss(Job& job, const Dataset& dataset, int64_t batches) {
  Prefetcher<NamedTensors> prefetcher(
      [&](int64_t index) { return dataset.ReadBatchOfOnePass(index); }, 0, batches);
  MeanOfLosses losses;
  for (int64_t index = 0; index < batches; ++index) {
    if (IsInterrupted()) return std::nullopt;
    ASSIGN_OR_RETURN(const NamedTensors rows, prefetcher.Next());
    ASSIGN_OR_RETURN(const Evaluation loss, job.Evaluate(rows));
    losses.Add(loss);
  }
  const Evaluation all = losses.mean();
  return all.count == 0 || std::isnan(all.loss) ? NAN : all.loss;
}

}  // namespace pipeshard::cli
