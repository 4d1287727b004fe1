// A plan as JSON, for a program. Nothing is folded or shortened.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/explain/facts.h"
#include "pipeshard/plan/explain/overview.h"
#include "pipeshard/plan/explain/words.h"
#include "pipeshard/plan/plan.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace explain {
namespace {

using Json = nlohmann::ordered_json;

int64_t WholeBytes(double bytes) { return SaturateToInt64(std::round(bytes)); }

// The keys that a mesh and each of its stages share.
Json MeshFigures(const Facts& facts, int number) {
  constexpr std::array<const char*, proto::Buffer::Kind_ARRAYSIZE> kBufferKinds = {
      "state", "gradients", "inputs", "activations", "temporary", "outputs"};
  const proto::Mesh& mesh = facts.plan.meshes(number);
  const MeshMemory& memory = facts.meshes[number].memory;
  const Simulation::MeshTimes& times = facts.simulation.meshes[number];
  Json json;
  json["devices"] = DevicesOf(mesh);
  json["shape"] = SizesOf(mesh);
  json["peak_bytes"] = memory.peak;
  json["limit_bytes"] = mesh.memory_bytes() > 0 ? Json(mesh.memory_bytes()) : Json();
  for (size_t kind = 0; kind < kBufferKinds.size(); ++kind) {
    json["memory_bytes"][kBufferKinds[kind]] = memory.by_buffer_kind[kind];
  }
  json["weight_bytes"] = memory.by_use[MeshMemory::kWeights];
  json["optimizer_bytes"] = memory.by_use[MeshMemory::kOptimizer];
  json["snapshot_bytes"] = memory.snapshot;
  json["activation_bytes"] = memory.by_use[MeshMemory::kActivations];
  json["sent_bytes"] = WholeBytes(facts.traffic.sent_by_mesh[number]);
  json["compute_seconds"] = times.compute_seconds;
  json["collective_seconds"] = times.collective_seconds;
  json["idle_seconds"] = times.idle_seconds;
  return json;
}

Json StageJson(const Facts& facts, int number) {
  const proto::Stage& stage = facts.plan.stages(number);
  Json json = MeshFigures(facts, stage.mesh());
  json["mesh"] = stage.mesh();
  json["axes"] = Json::object();
  const AxisSizes shape = SizesOf(facts.plan.meshes(stage.mesh()));
  for (int axis = 0; axis < std::min<int64_t>(stage.axes_size(), std::ssize(shape)); ++axis) {
    const std::string& name = stage.axes(axis);
    if (shape[axis] > 1) json["axes"][name] = json["axes"].value(name, 1) * shape[axis];
  }
  json["first_layer"] = stage.first_layer();
  json["layers"] = stage.layers();
  json["recomputed_layers"] = stage.recomputed_layers();
  json["state_sharding"] = stage.state_sharding();
  json["first_op"] = stage.first_op();
  json["last_op"] = stage.last_op();
  json["shardings"] = Json::array();
  for (const proto::Stage::Sharding& ops : stage.shardings()) {
    std::vector<std::string> splits(ops.splits().begin(), ops.splits().end());
    splits.resize(std::max<size_t>(shape.size(), 2));
    json["shardings"].push_back({{"op", ops.op()},
                                 {"example", ops.example()},
                                 {"count", ops.count()},
                                 {"splits", splits},
                                 {"rows", splits.front()},
                                 {"columns", splits.back()}});
  }
  const auto& seconds = facts.stages[number].pass_seconds;
  json["predicted_forward_seconds"] = seconds[kForward];
  json["predicted_backward_seconds"] = seconds[kBackward];
  json["predicted_weight_gradient_seconds"] = seconds[kWeightGradient];
  Json& passes = json["passes"] = Json::array();
  for (const Block& block : facts.meshes[stage.mesh()].blocks) {
    if (block.activity >= kPassKinds || block.stage != number) continue;
    passes.push_back(absl::StrFormat("%c%d", kPassLetters[block.activity], block.microbatch));
  }
  return json;
}

Json OrNull(double figure) { return figure > 0 ? Json(figure) : Json(); }

Json TimesJson(const TimeShares& times) {
  return {{"products", times.kernels.products},
          {"attention", times.kernels.attention},
          {"other_kernels", times.kernels.others},
          {"collectives", times.collectives},
          {"idle", times.idle}};
}

Json TrafficJson(const Traffic& traffic) {
  constexpr std::array<const char*, Traffic::kKinds> kKeys = {
      "row_collectives", "column_collectives", "mesh_collectives", "between_stages", "gradients"};
  Json json;
  for (int kind = 0; kind < Traffic::kKinds; ++kind) {
    json[kKeys[kind]] = {{"inside_hosts", WholeBytes(traffic.by_kind[kind].inside_hosts)},
                         {"between_hosts", WholeBytes(traffic.by_kind[kind].between_hosts)}};
  }
  return json;
}

Json WeightJson(const Facts& facts, const proto::State& state) {
  std::vector<int> stages;
  for (int mesh : MeshesOf(state)) {
    stages.insert(stages.end(), facts.meshes[mesh].stages.begin(), facts.meshes[mesh].stages.end());
  }
  std::ranges::sort(stages);
  return {{"name", state.name()},
          {"shape", ShapeOf(state)},
          {"trains", Trains(facts.plan) && state.kind() == proto::State::TRAINED_WEIGHT},
          {"stages", stages},
          {"meshes", MeshesOf(state)}};
}

Json PlanJson(const Facts& facts) {
  const proto::Plan& plan = facts.plan;
  Json json = {{"devices", CountDevices(plan)},
               {"hosts", plan.devices_per_host_size()},
               {"idle_devices", IdleDevices(plan)},
               {"batch", plan.batch()},
               {"microbatches", plan.microbatches()},
               {"schedule", plan.schedule()},
               {"loss", plan.loss()},
               {"optimizer", plan.optimizer()},
               {"precision", plan.precision()},
               {"predicted_step_seconds", plan.predicted_step_seconds()},
               {"tokens_per_second",
                OrNull(static_cast<double>(CountTokens(plan)) / plan.predicted_step_seconds())},
               {"model_flops", OrNull(plan.model_flops())},
               {"share_of_peak", OrNull(facts.ShareOfPeak())},
               {"time_seconds", TimesJson(facts.Times())},
               {"hardware", HardwarePhrases(facts)},
               {"traffic_bytes", TrafficJson(facts.traffic)}};
  const GpuKernels kernels = CountGpuKernels(plan);
  json["gpu_kernels"] = kernels.heavy;
  json["gpu_step"] = {{"kernels", kernels.count}, {"bytes", kernels.bytes}};
  const ProductCount products = CountProducts(plan);
  json["products"] = {{"all", products.all}, {"skipping", products.skipping}};
  if (!Trains(plan)) json["loss"] = json["optimizer"] = nullptr;
  for (const char* list :
       {"notes", "runners_up", "stages", "meshes", "inputs", "outputs", "weights"}) {
    json[list] = Json::array();
  }
  for (const std::string& note : plan.notes()) json["notes"].push_back(note);
  for (const proto::RunnerUp& other : plan.runners_up()) {
    json["runners_up"].push_back({{"description", other.description()},
                                  {"predicted_step_seconds", other.predicted_step_seconds()},
                                  {"simulated", other.simulated()},
                                  {"reason", other.reason()}});
  }
  for (int stage = 0; stage < plan.stages_size(); ++stage) {
    json["stages"].push_back(StageJson(facts, stage));
  }
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
    json["meshes"].push_back(MeshFigures(facts, mesh));
    json["meshes"].back()["stages"] = facts.meshes[mesh].stages;
  }
  for (const proto::Input& input : plan.inputs()) {
    if (input.is_setting()) continue;
    json["inputs"].push_back({{"name", input.name()}, {"type", TypeOf(input).ToString()}});
  }
  for (const proto::Output& output : plan.outputs()) {
    json["outputs"].push_back({{"name", output.name()}, {"type", TypeOf(output).ToString()}});
  }
  for (const proto::State& state : plan.state()) {
    if (IsWeight(state)) json["weights"].push_back(WeightJson(facts, state));
  }
  return json;
}

}  // namespace
}  // namespace explain

std::string Plan::ExplainJson() const {
  // In ASCII, so that no name can steer a terminal.
  return explain::PlanJson(explain::Facts(*message_))
             .dump(2, ' ', /*ensure_ascii=*/true, explain::Json::error_handler_t::replace) +
         "\n";
}

}  // namespace pipeshard
