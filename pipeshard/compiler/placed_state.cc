#include "pipeshard/compiler/placed_state.h"

#include "absl/strings/strip.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/plan/query/memory_regions.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

absl::Status OtherState(const std::string& name) {
  return InvalidArgument(
      "for this batch the model uses or trains other weights than in the plan: its state '", name,
      "' is new, gone or changed");
}

}  // namespace

absl::Status PlaceState(const proto::Plan& first, bool trains, ModuleTables& step) {
  std::map<std::string, const proto::State*> placed;
  for (const proto::State& state : first.state()) placed[state.name()] = &state;
  auto unmatched = placed;
  for (StateEntry& entry : step.state) {
    proto::State& state = entry.description;
    if (state.name() == kCountSoFar) {
      for (int mesh = 0; mesh < first.meshes_size(); ++mesh) state.add_locations()->set_mesh(mesh);
      continue;
    }
    const bool is_sum = state.kind() == proto::State::GRADIENT_SUM;
    const std::string name(is_sum ? absl::StripSuffix(state.name(), kGradientSoFar) : state.name());
    const auto known = placed.find(name);
    if (known == placed.end() || TypeOf(*known->second) != TypeOf(state) ||
        (trains && !is_sum && known->second->kind() != state.kind()) ||
        (state.is_updated() && !known->second->is_updated())) {
      return OtherState(name);
    }
    *state.mutable_locations() = known->second->locations();
    unmatched.erase(name);
  }
  for (const auto& [name, state] : unmatched) {
    if (trains && ChangesInSteps(*state)) return OtherState(name);
  }
  for (const proto::Mesh& mesh : first.meshes()) {
    const std::vector<int64_t> sizes = StateBufferSizes(mesh);
    step.state_buffer_bytes.push_back(sizes.empty() ? std::nullopt : std::optional(sizes[0]));
  }
  return absl::OkStatus();
}

absl::Status CheckStateStayed(const ModuleTables& step, const proto::Plan& plan) {
  for (int entry = 0; entry < std::ssize(step.state); ++entry) {
    const proto::State& state = step.state[entry].description;
    if (plan.state(entry).locations_size() == state.locations_size()) continue;
    return InvalidArgument("for this shape, '", state.name(), "' is needed where it does not lie");
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
