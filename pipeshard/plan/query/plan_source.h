// What a running job may ask of the compiler, without depending on it.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "pipeshard/base/shape.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/plan/plan.h"

namespace pipeshard {

struct BatchForm {
  std::map<std::string, Shape> shapes;  // Of the model's inputs.
  bool accumulates = false;             // Whether it is one of several batches of a step.
  Variant variant = {};

  bool operator==(const BatchForm&) const = default;
};

// Thread-safe.
class PlanSource {
 public:
  using Warn = std::function<void(const std::string&)>;

  virtual ~PlanSource() = default;

  // A plan for such batches, in which all state of `first`, the plan that has this source, lies
  // where it does there. State of its own lies in later buffers, and sums of gradients in the first
  // of those, alike in all such plans.
  virtual absl::StatusOr<Plan> LowerFor(const proto::Plan& first, const BatchForm& form) const = 0;
  // The same job for other hardware. It warns of each given choice of layout that it must drop.
  virtual absl::StatusOr<Plan> CompileFor(const Cluster& cluster, const Warn& warn) const = 0;
};

}  // namespace pipeshard
