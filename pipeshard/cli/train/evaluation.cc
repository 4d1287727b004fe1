#include "pipeshard/cli/train/evaluation.h"

#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/interrupt.h"
#include "pipeshard/launcher/data/prefetcher.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cli {
namespace {

struct Sum {
  double losses = 0;
  double count = 0;

  void Add(const Evaluation& mean, double weight = 1) {
    if (mean.count == 0) return;
    losses += weight * mean.count * mean.loss;
    count += weight * mean.count;
  }
};

// The first `kept` rows, and then copies of the first row up to `batch` in all.
NamedTensors Filled(const NamedTensors& rows, int64_t kept, int64_t batch) {
  NamedTensors filled;
  for (const auto& [name, source] : rows) {
    TensorType type = source.type();
    const size_t row_bytes = source.bytes().size() / type.shape[0];
    type.shape[0] = batch;
    Tensor& target = filled[name] = Tensor(std::move(type));
    for (int64_t row = 0; row < batch; ++row) {
      std::ranges::copy(source.bytes().subspan(row < kept ? row * row_bytes : 0, row_bytes),
                        target.bytes().begin() + row * row_bytes);
    }
  }
  return filled;
}

absl::Status AddLoss(Job& job, const NamedTensors& batch, double weight, Sum& sum) {
  ASSIGN_OR_RETURN(const Evaluation mean, job.Evaluate(batch));
  sum.Add(mean, weight);
  return absl::OkStatus();
}

// The rows that fill a short batch must not count. Class labels can say so. For another loss, a
// second batch of nothing but those rows finds their share, which is taken out again.
absl::Status AddRows(Job& job, const proto::Plan& plan, const NamedTensors& rows, Sum& sum) {
  const int64_t count = rows.begin()->second.shape()[0];
  if (count == plan.batch()) return AddLoss(job, rows, 1, sum);
  NamedTensors batch = Filled(rows, count, plan.batch());
  if (plan.loss() == "cross-entropy" || plan.loss() == "next-token") {
    const size_t real_labels = rows.at(kLabelsInput).elements<int64_t>().size();
    std::ranges::fill(batch.at(kLabelsInput).elements<int64_t>().subspan(real_labels),
                      kIgnoredLabel);
    return AddLoss(job, batch, 1, sum);
  }
  RETURN_IF_ERROR(AddLoss(job, batch, 1, sum));
  const double filling = 1 - static_cast<double>(count) / static_cast<double>(plan.batch());
  return AddLoss(job, Filled(rows, 0, plan.batch()), -filling, sum);
}

}  // namespace

absl::Status CheckCanEvaluate(const proto::Plan& plan, const Dataset& dataset, int64_t batches) {
  const int64_t whole = dataset.rows() / plan.batch();
  if (!plan.needs_whole_batches() || std::min(batches, dataset.batches()) <= whole)
    return absl::OkStatus();
  return InvalidArgument(
      "the held-out data has ", Plural(dataset.rows(), "row"),
      ", so its last batch is short, and this loss is ",
      "no plain mean over rows that are independent of each other; give a multiple of ",
      plan.batch(), " rows", whole > 0 ? absl::StrCat(", or --eval-batches ", whole) : "");
}

absl::StatusOr<std::optional<double>> MeanLoss(Job& job, const proto::Plan& plan,
                                               const Dataset& dataset, int64_t batches) {
  Prefetcher prefetcher([&](int64_t index) { return dataset.ReadBatchOfOnePass(index); }, 0,
                        batches);
  Sum sum;
  for (int64_t index = 0; index < batches; ++index) {
    if (IsInterrupted()) return std::nullopt;
    ASSIGN_OR_RETURN(const NamedTensors rows, prefetcher.Next());
    RETURN_IF_ERROR(AddRows(job, plan, rows, sum));
  }
  return sum.losses / sum.count;
}

}  // namespace pipeshard::cli
