#pragma once

#include <cstdint>
#include <optional>

#include "pipeshard/launcher/data/dataset.h"
#include "pipeshard/launcher/job.h"

namespace pipeshard::cli {

// Refuses data whose last batch is short, if MeanLoss would come to it and could not give its loss.
absl::Status CheckCanEvaluate(const Plan& plan, const Dataset& dataset, int64_t batches);

// The mean loss of the first `batches` batches of one pass, in which each label counts once, or
// else each row. It is NaN if every label is ignored, and absent if a signal came first.
absl::StatusOr<std::optional<double>> MeanLoss(Job& job, const Dataset& dataset, int64_t batches);

}  // namespace pipeshard::cli
