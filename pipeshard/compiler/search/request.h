// What the user has fixed, checked against the model and the mesh.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "pipeshard/compiler/passes/chain.h"
#include "pipeshard/compiler/search/schedule.h"
#include "pipeshard/compiler/sharding/prices.h"

namespace pipeshard {

inline constexpr int64_t kMaxPasses = int64_t{1} << 20;  // Stages times microbatches.

// After a join, microbatches save memory only with recomputation. So whoever asks for more of them
// than fill the pipeline gets that too.
std::optional<Recompute> RecomputationFor(const Parallelism& given, bool joins);

// All that are given for any axis.
std::set<Sharding> ShardingsOf(const Parallelism& given);

struct Request {
  // `splittable` says why the batch's rows cannot be parted, if they cannot.
  static absl::StatusOr<Request> Check(const Parallelism& given, const Module& module,
                                       const Chain& chain, int64_t batch,
                                       const absl::Status& splittable, const VirtualMesh& mesh);

  absl::Status CannotSplit(const std::string& how) const;
  int64_t most_microbatches() const { return splittable.ok() ? batch : 1; }
  bool joins() const { return !join.empty(); }
  bool uses_every_device() const { return stages || names_axes(); }
  // Whether it says what some axis splits.
  bool names_axes() const {
    return given.sharding || given.column_sharding || !given.values.empty() || !given.axes.empty();
  }

  Parallelism given;
  int64_t batch = 1;
  absl::Status splittable;
  std::string join;  // As in ModuleTables.
  std::optional<int> stages = {};
  std::vector<int> cuts = {};  // The links before which the later stages begin, if they are given.
  int meshes = 0;              // How many, if their shapes or their axes are given.
  // The plainest first.
  std::vector<StateSharding> states = {StateSharding::kNone, StateSharding::kZero1,
                                       StateSharding::kZero3};
};

}  // namespace pipeshard
