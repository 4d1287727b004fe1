// The planner taken apart, for tests that look inside the search or overrule it.
#pragma once

#include <optional>
#include <random>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/search/estimator.h"

namespace pipeshard {

class Planning {
 public:
  // The arguments must be ones that Compile accepts.
  Planning(const Training& training, const VirtualMesh& mesh, const Parallelism& given);

  const Module& module() const { return module_; }
  const Chain& chain() const { return chain_; }
  ShardingSearch& search() { return *search_; }

  // A plan that obeys what was given, in which every op is split in a random way.
  absl::StatusOr<Plan> Scrambled(std::mt19937& random);

 private:
  VirtualMesh mesh_;
  Module module_;
  Chain chain_;
  std::optional<Request> request_;
  std::optional<OptionFinder> finder_;
  StepFacts facts_;
  std::optional<ShardingSearch> search_;
};

}  // namespace pipeshard
