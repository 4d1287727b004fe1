// Reads the input as a plan's file and, to get past the checksum, as the message inside one. A plan
// that is accepted is explained in every form.
#include "pipeshard/base/check.h"
#include "pipeshard/plan/query/plan_access.h"
#include "tests/fuzz/support.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using pipeshard::PlanAccess;
  const absl::string_view bytes = pipeshard::fuzz::TextOf(data, size);
  pipeshard::proto::Plan message;
  const bool is_message = message.ParseFromArray(data, static_cast<int>(size));
  const auto plan =
      is_message ? PlanAccess::Parse(PlanAccess::Serialize(message)) : PlanAccess::Parse(bytes);
  if (plan.ok()) {
    for (const std::string& text :
         {plan->Summary(), plan->Explain(), plan->ExplainJson(), plan->ExplainHtml()}) {
      PIPESHARD_CHECK(!text.empty());
    }
  }
  return pipeshard::fuzz::Judge(plan.status());
}
