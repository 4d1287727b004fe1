// The inside of a Plan, for the compiler, the launcher and the workers.
#pragma once

#include <string>

#include "pipeshard/plan/plan.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct PlanAccess {
  // Runs the verifier.
  static absl::StatusOr<Plan> Create(proto::Plan message);
  static const proto::Plan& Message(const Plan& plan) { return *plan.message_; }
  // Null for a plan that was loaded.
  static const PlanSource* Source(const Plan& plan) { return plan.source_.get(); }
  static void SetSource(Plan& plan, std::shared_ptr<const PlanSource> source) {
    plan.source_ = std::move(source);
  }

  // The bytes of a plan file: "PSHDPLAN", a 64-bit format version, a 64-bit fingerprint of the
  // rest, and the message.
  static std::string Serialize(const proto::Plan& message);
  static absl::StatusOr<Plan> Parse(absl::string_view bytes);
};

}  // namespace pipeshard
