// A plan as text and as JSON.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/plan_access.h"
#include "pipeshard/plan/queries.h"

namespace pipeshard {
namespace {

using Json = nlohmann::ordered_json;

// Indexed by proto::Buffer::Kind.
constexpr std::array kMemoryKinds = {"state", "gradients", "inputs", "activations", "temporary"};
constexpr size_t kShownPasses = 24;

struct StageFacts {
  std::array<int64_t, kMemoryKinds.size()> memory = {};
  int64_t weights = 0;
  int64_t sent_bytes = 0;
  std::vector<std::string> passes;  // "F0", "B0" and so on.
};

bool IsWeight(const proto::State& state) {
  return state.kind() == proto::State::TRAINED_WEIGHT || state.kind() == proto::State::FIXED_WEIGHT;
}

std::vector<int> StagesOf(const proto::State& state) {
  std::vector<int> stages;
  for (const proto::Location& location : state.locations()) stages.push_back(location.mesh());
  return stages;
}

std::vector<StageFacts> FactsOf(const proto::Plan& plan) {
  std::vector<StageFacts> stages(plan.meshes_size());
  for (const proto::State& state : plan.state()) {
    if (!IsWeight(state)) continue;
    for (int stage : StagesOf(state)) stages[stage].weights += NumElements(state.shape());
  }
  const proto::Program& train = *FindProgram(plan, kTrainProgram);
  for (int i = 0; i < plan.meshes_size(); ++i) {
    StageFacts& facts = stages[i];
    facts.memory[proto::Buffer::TEMPORARY] = plan.meshes(i).scratch_bytes();
    for (const proto::Buffer& buffer : plan.meshes(i).buffers()) {
      facts.memory[buffer.kind()] += buffer.bytes();
    }
    for (const proto::Instruction& instruction : train.meshes(i).instructions()) {
      for (const proto::Transfer::Part& part : instruction.send().parts()) {
        for (const auto& piece : plan.routes(part.route()).pieces()) {
          facts.sent_bytes += piece.bytes();
        }
      }
      if (!instruction.has_run()) continue;
      const std::string& name = plan.task_sets(instruction.run().task_set()).name();
      if (name != "forward" && name != "backward") continue;
      std::string pass = absl::StrCat(name == "forward" ? "F" : "B", instruction.microbatch());
      if (facts.passes.empty() || facts.passes.back() != pass)
        facts.passes.push_back(std::move(pass));
    }
  }
  return stages;
}

int CountDevices(const proto::Plan& plan) {
  return std::accumulate(plan.devices_per_host().begin(), plan.devices_per_host().end(), 0);
}

std::string DevicesText(const proto::Mesh& mesh) {
  if (mesh.devices_size() == 1) return absl::StrCat("device ", mesh.devices(0));
  return absl::StrCat("devices ", mesh.devices(0), "-", *mesh.devices().rbegin());
}

std::string Headline(const proto::Plan& plan) {
  int64_t tensors = 0;
  int64_t trained = 0;
  int64_t elements = 0;
  for (const proto::State& state : plan.state()) {
    tensors += IsWeight(state) ? 1 : 0;
    if (state.kind() != proto::State::TRAINED_WEIGHT) continue;
    ++trained;
    elements += NumElements(state.shape());
  }
  const auto idle = std::ranges::count(DevicePlaces(plan), -1, &DevicePlace::mesh);
  return absl::StrCat(
      "Plan: ", Plural(plan.meshes_size(), "stage"), " on ", Plural(CountDevices(plan), "device"),
      " of ", Plural(plan.devices_per_host_size(), "host"),
      idle > 0 ? absl::StrCat(" (", idle, " idle)") : "", ", batch ", plan.batch(), " as ",
      Plural(plan.microbatches(), "microbatch", "es"), ", ", plan.schedule(), "\n  ", trained,
      " of ", tensors, " weight tensors train (", FormatCount(elements), " values), ", plan.loss(),
      ", ", plan.optimizer(), "\n");
}

std::string StageLine(const proto::Plan& plan, int stage, const StageFacts& facts) {
  const proto::Mesh& mesh = plan.meshes(stage);
  return absl::StrCat("stage ", stage, ": ", DevicesText(mesh), ", ", FormatCount(facts.weights),
                      " weights, ", FormatBytes(ArenaBytes(mesh)), " a device\n");
}

std::string StageDetails(const proto::Mesh& mesh, StageFacts facts) {
  std::vector<std::string> memory;
  for (size_t kind = 0; kind < kMemoryKinds.size(); ++kind) {
    memory.push_back(absl::StrCat(kMemoryKinds[kind], " ", FormatBytes(facts.memory[kind])));
  }
  if (facts.passes.size() > kShownPasses) {
    facts.passes.resize(kShownPasses);
    facts.passes.emplace_back("...");
  }
  return absl::StrCat(
      "  from      ", mesh.first_op(), "\n  to        ", mesh.last_op(), "\n  sharding  ",
      mesh.devices_size() == 1 ? "none" : "data: rows are split, weights are replicated",
      "\n  memory    ", absl::StrJoin(memory, ", "), "\n  sends     ",
      FormatBytes(facts.sent_bytes), " a step\n  passes    forward ",
      FormatSeconds(mesh.forward_seconds()), ", backward ", FormatSeconds(mesh.backward_seconds()),
      " (predicted)\n  schedule  ", absl::StrJoin(facts.passes, " "), "\n");
}

std::string WeightLine(const proto::State& state) {
  const std::vector<int> stages = StagesOf(state);
  const char* label = stages.size() == 1 ? "stage " : "tied across stages ";
  return absl::StrFormat("  %s %s: %s, %s\n", state.name(), ShapeToString(state.shape()),
                         state.kind() == proto::State::TRAINED_WEIGHT ? "trains" : "fixed",
                         stages.empty() ? "unused" : label + absl::StrJoin(stages, ", "));
}

Json StageJson(const proto::Mesh& mesh, const StageFacts& facts) {
  Json memory;
  for (size_t kind = 0; kind < kMemoryKinds.size(); ++kind) {
    memory[kMemoryKinds[kind]] = facts.memory[kind];
  }
  return {{"devices", std::vector<int>(mesh.devices().begin(), mesh.devices().end())},
          {"peak_bytes", ArenaBytes(mesh)},
          {"memory_bytes", memory},
          {"sent_bytes", facts.sent_bytes},
          {"first_op", mesh.first_op()},
          {"last_op", mesh.last_op()},
          {"predicted_forward_seconds", mesh.forward_seconds()},
          {"predicted_backward_seconds", mesh.backward_seconds()},
          {"passes", facts.passes}};
}

}  // namespace

std::string Plan::Summary() const {
  constexpr int kShownStages = 8;
  const std::vector<StageFacts> stages = FactsOf(*message_);
  std::string text = Headline(*message_);
  for (int i = 0; i < std::min(message_->meshes_size(), kShownStages); ++i) {
    absl::StrAppend(&text, "  ", StageLine(*message_, i, stages[i]));
  }
  if (stages.size() > kShownStages) {
    absl::StrAppend(&text, "  and ", stages.size() - kShownStages, " more\n");
  }
  return text;
}

std::string Plan::Explain() const {
  const proto::Plan& plan = *message_;
  const std::vector<StageFacts> stages = FactsOf(plan);
  std::string text = absl::StrCat(
      Headline(plan), "  predicted step: ", FormatSeconds(plan.predicted_step_seconds()), "\n");
  if (!plan.model_path().empty()) absl::StrAppend(&text, "  model: ", plan.model_path(), "\n");
  for (int i = 0; i < plan.meshes_size(); ++i) {
    absl::StrAppend(&text, "\n", StageLine(plan, i, stages[i]),
                    StageDetails(plan.meshes(i), stages[i]));
  }
  absl::StrAppend(&text, "\nInputs\n");
  for (const proto::Input& input : plan.inputs()) {
    if (input.is_setting()) continue;
    absl::StrAppend(&text, "  ", input.name(), " ", TypeOf(input).ToString(), "\n");
  }
  absl::StrAppend(&text, "\nWeights\n");
  for (const proto::State& state : plan.state()) {
    if (IsWeight(state)) absl::StrAppend(&text, WeightLine(state));
  }
  return text;
}

std::string Plan::ExplainJson() const {
  const proto::Plan& plan = *message_;
  const std::vector<StageFacts> stages = FactsOf(plan);
  Json json = {
      {"devices", CountDevices(plan)}, {"hosts", plan.devices_per_host_size()},
      {"batch", plan.batch()},         {"microbatches", plan.microbatches()},
      {"schedule", plan.schedule()},   {"loss", plan.loss()},
      {"optimizer", plan.optimizer()}, {"predicted_step_seconds", plan.predicted_step_seconds()},
      {"stages", Json::array()},       {"weights", Json::array()}};
  for (int i = 0; i < plan.meshes_size(); ++i) {
    json["stages"].push_back(StageJson(plan.meshes(i), stages[i]));
  }
  for (const proto::State& state : plan.state()) {
    if (!IsWeight(state)) continue;
    json["weights"].push_back({{"name", state.name()},
                               {"shape", ShapeOf(state)},
                               {"trains", state.kind() == proto::State::TRAINED_WEIGHT},
                               {"stages", StagesOf(state)}});
  }
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace pipeshard
