#include "pipeshard/plan/explain/facts.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <set>

#include "pipeshard/mesh/cluster_figures.h"
#include "pipeshard/plan/backends/cuda_epilogues.h"
#include "pipeshard/plan/backends/cuda_paths.h"
#include "pipeshard/plan/query/axis_names.h"
#include "pipeshard/plan/query/planned_cluster.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::explain {
namespace {

Activity ActivityOf(const proto::Plan& plan, const proto::TaskSet& set) {
  if (set.has_stage()) {
    if (set.name() == "forward") return kForward;
    if (set.name() == "backward") return kBackward;
    if (set.name() == "weight gradient") return kWeightGradient;
  }
  const auto& kernels = plan.tasks(set.tasks(0)).kernels();
  const bool only_communicates = std::ranges::all_of(kernels, &proto::Kernel::has_collective);
  return only_communicates && !kernels.empty() ? kSum : kOtherWork;
}

Block BlockOf(const proto::Plan& plan, const proto::Instruction& instruction,
              const Simulation::Span& span) {
  Block block = {.activity = kSum, .begin = span.begin, .end = span.end};
  if (instruction.has_microbatch()) block.microbatch = instruction.microbatch();
  if (instruction.has_send()) block.activity = kSend;
  if (instruction.has_receive()) block.activity = kReceive;
  if (instruction.has_run()) {
    const proto::TaskSet& set = plan.task_sets(instruction.run().task_set());
    block.activity = ActivityOf(plan, set);
    block.stage = set.stage();
  }
  return block;
}

std::vector<Block> BlocksOf(const proto::Plan& plan, const proto::MeshProgram& program,
                            const std::vector<Simulation::Span>& spans) {
  std::vector<Block> blocks;
  std::optional<size_t> last_pass;
  for (const Simulation::Span& span : spans) {
    const proto::Instruction& instruction = program.instructions(span.instruction);
    const Block block = BlockOf(plan, instruction, span);
    const bool is_pass = block.activity < kPassKinds;
    if (is_pass && last_pass && instruction.run().continues()) {
      blocks[*last_pass].end = block.end;
      continue;
    }
    if (block.activity == kOtherWork && !blocks.empty() && blocks.back().activity == kOtherWork &&
        blocks.back().end == block.begin) {
      blocks.back() = {.begin = blocks.back().begin, .end = block.end};
      continue;
    }
    if (is_pass) last_pass = blocks.size();
    blocks.push_back(block);
  }
  return blocks;
}

}  // namespace

Facts::Facts(const proto::Plan& verified)
    : plan(verified),
      cluster(PlannedCluster(plan).value()),
      simulation(Simulate(plan, cluster)),
      traffic(TrafficOf(plan)),
      meshes(plan.meshes_size()),
      stages(plan.stages_size()) {
  for (int stage = 0; stage < plan.stages_size(); ++stage) {
    meshes[plan.stages(stage).mesh()].stages.push_back(stage);
  }
  const proto::Program& step = ProgramOfSteps(plan);
  const std::vector<MeshMemory> memory = MemoryOf(plan);
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
    meshes[mesh].memory = memory[mesh];
    meshes[mesh].blocks = BlocksOf(plan, step.meshes(mesh), simulation.meshes[mesh].spans);
    for (const Block& block : meshes[mesh].blocks) {
      if (block.activity >= kPassKinds) continue;
      stages[block.stage].pass_seconds[block.activity] +=
          (block.end - block.begin) / plan.microbatches();
    }
  }
}

TimeShares Facts::Times() const {
  const double devices = CountDevices(plan) - static_cast<double>(IdleDevices(plan).size());
  const std::vector<DevicePlace> places = DevicePlaces(plan);
  TimeShares times;
  for (const MeshId id : MeshIds(plan)) {
    const proto::Mesh& mesh = MeshOf(plan, id);
    std::map<int, int> runs;  // By task.
    for (const proto::Instruction& step : MeshOf(ProgramOfSteps(plan), id).instructions()) {
      if (step.has_run()) ++runs[TaskAt(plan.task_sets(step.run().task_set()), 0)];
    }
    KernelSeconds first;  // Of its first device, which tells how the mesh's time is shared.
    for (const auto& [task, count] : runs) {
      first.Add(ComputeSeconds(plan.tasks(task), cluster.DeviceOf(places[mesh.devices(0)].host),
                               ArenaBytes(mesh)),
                count);
    }
    const Simulation::MeshTimes& own = simulation.meshes[id.value()];
    const double share = mesh.devices_size() / devices;
    if (first.all() > 0) times.kernels.Add(first, share * own.compute_seconds / first.all());
    times.collectives += share * own.collective_seconds;
    times.idle += share * own.idle_seconds;
  }
  return times;
}

double Facts::ShareOfPeak() const {
  double peak = 0;
  for (int host = 0; host < plan.devices_per_host_size(); ++host) {
    peak += plan.devices_per_host(host) *
            PeakFlopsPerSecond(cluster.DeviceOf(host), plan.precision() == "fp32");
  }
  return plan.predicted_step_seconds() > 0
             ? plan.model_flops() / (peak * plan.predicted_step_seconds())
             : 0;
}

int64_t CountTokens(const proto::Plan& plan) {
  for (const proto::Input& input : plan.inputs()) {
    if (!input.is_setting() && input.type() == proto::INT64)
      return input.shape_size() == 2 ? NumElements(input.shape()) : 0;
  }
  return 0;
}

std::string AxesOf(const proto::Plan& plan, const proto::Stage& stage) {
  return AxesText({stage.axes().begin(), stage.axes().end()}, SizesOf(plan.meshes(stage.mesh())));
}

bool Trains(const proto::Plan& plan) { return FindProgram(plan, kTrainProgram) != nullptr; }

bool IsWeight(const proto::State& state) {
  return state.kind() == proto::State::TRAINED_WEIGHT || state.kind() == proto::State::FIXED_WEIGHT;
}

int CountDevices(const proto::Plan& plan) {
  return std::accumulate(plan.devices_per_host().begin(), plan.devices_per_host().end(), 0);
}

GpuKernels CountGpuKernels(const proto::Plan& plan) {
  const std::vector<bool> gpu_hosts = GpuHosts(plan);
  std::set<MeshId> counted_meshes;
  std::map<int, int64_t> runs;  // By task.
  for (const DevicePlace& place : DevicePlaces(plan)) {
    if (!place.mesh.valid() || !gpu_hosts[place.host] || !counted_meshes.insert(place.mesh).second)
      continue;
    for (const proto::Instruction& step : MeshOf(ProgramOfSteps(plan), place.mesh).instructions()) {
      if (step.has_run()) ++runs[TaskAt(plan.task_sets(step.run().task_set()), place.position)];
    }
  }
  GpuKernels found;
  for (const auto& [task, times] : runs) {
    const auto& kernels = plan.tasks(task).kernels();
    for (int i = 0; i < kernels.size(); ++i) {
      if (kernels[i].has_collective()) continue;
      if (const char* path = CudaPathName(kernels[i])) found.heavy[path] += times;
      const bool is_epilogue = i > 0 && IsGeluEpilogue(kernels[i - 1], kernels[i]);
      (is_epilogue ? found.heavy["GELU: in its product's epilogue"] : found.count) += times;
      for (const proto::View& view : kernels[i].inputs())
        found.bytes += is_epilogue ? 0 : times * std::llround(BytesOf(view));
      for (const proto::View& view : kernels[i].outputs())
        found.bytes += times * std::llround(BytesOf(view));
    }
  }
  return found;
}

ProductCount CountProducts(const proto::Plan& plan) {
  ProductCount count;
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) {
      count.all += kernel.has_matmul() ? 1 : 0;
      count.skipping += kernel.matmul().skips() != proto::MatMul::NOTHING ? 1 : 0;
    }
  }
  return count;
}

std::vector<int> IdleDevices(const proto::Plan& plan) {
  const std::vector<DevicePlace> places = DevicePlaces(plan);
  std::vector<int> idle;
  for (int device = 0; device < std::ssize(places); ++device) {
    if (!places[device].mesh.valid()) idle.push_back(device);
  }
  return idle;
}

std::vector<int> MeshesOf(const proto::State& state) {
  std::vector<int> meshes;
  for (const proto::Location& location : state.locations()) meshes.push_back(location.mesh());
  return meshes;
}

}  // namespace pipeshard::explain
