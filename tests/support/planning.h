// The planner taken apart, for tests that look inside the search or overrule it.
#pragma once

#include <optional>
#include <random>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/plan_selector.h"
#include "pipeshard/compiler/step.h"

namespace pipeshard {

class Planning {
 public:
  // The arguments must be ones that Compile accepts.
  Planning(const Training& training, const VirtualMesh& mesh, const Parallelism& given);

  const Module& module() const { return step_.module; }
  const Chain& chain() const { return step_.chain; }
  ShardingSearch& search() { return *search_; }

  // A plan that obeys what was given, in which every op is split in a random way.
  absl::StatusOr<Plan> Scrambled(std::mt19937& random);
  // A random one of the candidates that obey what was given, as estimated and as lowered.
  LoweredPlan AnyCandidate(std::mt19937& random);

 private:
  Candidate PickCandidate(std::mt19937& random) const;
  proto::Plan EmptyPlan() const;

  VirtualMesh mesh_;
  Step step_;
  std::optional<Request> request_;
  std::optional<OptionFinder> finder_;
  std::optional<ShardingSearch> search_;
};

}  // namespace pipeshard
