#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace pipeshard {
namespace proto {
class Plan;
}
class PlanSource;
struct VariantModel;

// Another model over the weights of a plan's own, such as that model in evaluation mode. The
// compiler makes it, and a job runs it where the weights lie. Null stands for the plan's own.
using Variant = std::shared_ptr<const VariantModel>;

// A compiled job: what each device runs, in which order and in which memory. It names devices by
// number and holds no weights. Every Plan has passed the verifier. Copies are cheap and share it.
//
// One that comes from the compiler remembers its model, so that a job can have it lowered for
// batches of other shapes, or compiled for fewer hosts. One that was loaded from a file does not.
class Plan {
 public:
  static absl::StatusOr<Plan> Load(const std::string& path);
  // Records the model's path relative to the plan, so that the two can move together.
  absl::Status Save(const std::string& path) const;

  // A few lines for a person, the whole story for a person, and the same for a program.
  std::string Summary() const;
  std::string Explain() const;
  std::string ExplainJson() const;
  // A page that loads nothing else, with pictures of the devices, the schedule and the memory.
  std::string ExplainHtml() const;

 private:
  friend struct PlanAccess;
  explicit Plan(std::shared_ptr<const proto::Plan> message) : message_(std::move(message)) {}

  std::shared_ptr<const proto::Plan> message_;
  std::shared_ptr<const PlanSource> source_;
};

}  // namespace pipeshard
