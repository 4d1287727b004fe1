#include "pipeshard/plan/upgrade.h"

#include <algorithm>

#include "absl/strings/match.h"

namespace pipeshard {
namespace {

// Format 4 adds forms of kernels, and fields whose defaults mean what format 3 did, but for this
// one. Only a note told that rows depend on each other.
void UpgradeFrom3(proto::Plan& plan) {
  const auto says_rows_are_coupled = [](const std::string& note) {
    return absl::StartsWith(note, "There is one microbatch, since ");
  };
  plan.set_needs_whole_batches(std::ranges::any_of(plan.notes(), says_rows_are_coupled));
}

}  // namespace

void UpgradePlan(uint64_t format, proto::Plan& plan) {
  if (format == 3) UpgradeFrom3(plan);
}

}  // namespace pipeshard
