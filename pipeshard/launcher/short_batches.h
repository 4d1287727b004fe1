// Evaluates fewer rows than a plan has, for a model that cannot be lowered for them: one whose
// shapes are fixed, or one of a saved plan.
#pragma once

#include "absl/functional/function_ref.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// A mean of losses, each with its count.
class MeanOfLosses {
 public:
  void Add(const Evaluation& part, double times = 1) {
    if (part.count == 0) return;
    sum_ += times * part.count * part.loss;
    count_ += times * part.count;
  }
  Evaluation mean() const { return {count_ == 0 ? 0 : sum_ / count_, count_}; }

 private:
  double sum_ = 0;
  double count_ = 0;
};

// Whether a job of the plan can evaluate a batch of that many rows, fewer than the plan's.
bool CanEvaluateRows(const Plan& plan, int64_t rows);

// `evaluate` takes whole batches. The plan must not need them.
absl::StatusOr<Evaluation> EvaluateByFilling(
    const proto::Plan& plan, const NamedTensors& batch,
    absl::FunctionRef<absl::StatusOr<Evaluation>(const NamedTensors&)> evaluate);

}  // namespace pipeshard
