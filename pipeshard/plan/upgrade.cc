#include "pipeshard/plan/upgrade.h"

#include <algorithm>
#include <utility>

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

// Up to format 4, a mesh had rows and columns. Columns that do not divide it give a shape that the
// verifier refuses.
void UpgradeFrom4(proto::Plan& plan) {
  for (proto::Mesh& mesh : *plan.mutable_meshes()) {
    mesh.add_shape(mesh.devices_size() / std::max(mesh.old_columns(), 1));
    mesh.add_shape(mesh.old_columns());
    mesh.clear_old_columns();
  }
  for (proto::Stage& stage : *plan.mutable_stages()) {
    for (int axis = 0; axis < 2; ++axis) stage.add_axes("data");
    for (proto::Stage::Sharding& ops : *stage.mutable_shardings()) {
      ops.add_splits(std::exchange(*ops.mutable_old_rows(), ""));
      ops.add_splits(std::exchange(*ops.mutable_old_columns(), ""));
      for (int axis = 0; axis < 2; ++axis) {
        if (!ops.splits(axis).empty() && ops.splits(axis) != "batch")
          stage.set_axes(axis, "tensor");
      }
    }
  }
}

}  // namespace

void UpgradePlan(uint64_t format, proto::Plan& plan) {
  if (format <= 3) UpgradeFrom3(plan);
  if (format <= 4) UpgradeFrom4(plan);
}

}  // namespace pipeshard
