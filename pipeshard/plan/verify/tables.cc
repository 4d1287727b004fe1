#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"
#include "pipeshard/mesh/virtual_mesh.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/verify/support.h"
#include "pipeshard/plan/verify/task_access.h"
#include "pipeshard/plan/verify/verify.h"

namespace pipeshard {
namespace {

absl::Status VerifyShape(const proto::Mesh& mesh) {
  if (mesh.shape_size() > kMaxMeshAxes)
    return InvalidArgument("a mesh may have at most ", kMaxMeshAxes, " axes");
  double devices = 1;
  for (const int size : mesh.shape()) devices *= std::max(size, 0);
  if (devices == mesh.devices_size()) return absl::OkStatus();
  return InvalidArgument("a mesh of ", Plural(mesh.devices_size(), "device"),
                         " cannot have the shape ", absl::StrJoin(mesh.shape(), "x"));
}

absl::Status VerifyDevices(const proto::Plan& plan) {
  ASSIGN_OR_RETURN(const VirtualMesh cluster,
                   VirtualMesh::Create({.devices_per_host = {plan.devices_per_host().begin(),
                                                             plan.devices_per_host().end()}}));
  if (plan.meshes().empty()) return InvalidArgument("the plan has no mesh");
  std::vector<bool> used(cluster.size());
  for (const proto::Mesh& mesh : plan.meshes()) {
    if (mesh.devices().empty()) return InvalidArgument("a mesh has no device");
    RETURN_IF_ERROR(VerifyShape(mesh));
    for (int device : mesh.devices()) {
      if (!HasIndex(used, device) || used[device]) {
        return InvalidArgument("device ", device, " does not exist or is in two meshes");
      }
      used[device] = true;
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyMemory(const proto::Mesh& mesh) {
  int64_t end = 0;
  for (const proto::Buffer& buffer : mesh.buffers()) {
    if (!IsSize(buffer.offset()) || !IsSize(buffer.bytes()) ||
        buffer.offset() % kBufferAlignment != 0 || !proto::Buffer::Kind_IsValid(buffer.kind())) {
      return InvalidArgument("the buffer at ", buffer.offset(), " is malformed");
    }
    if (buffer.offset() < end) {
      return InvalidArgument("the buffer at ", buffer.offset(), " overlaps the one before it");
    }
    end = buffer.offset() + buffer.bytes();
  }
  if (!IsSize(mesh.scratch_bytes())) return InvalidArgument("the scratch size is malformed");
  if (!IsSize(mesh.communicator_bytes())) {
    return InvalidArgument("the communicators' size is malformed");
  }
  if (mesh.memory_bytes() > 0 && DeviceBytes(mesh) > mesh.memory_bytes()) {
    return InvalidArgument("each device needs ", FormatBytes(DeviceBytes(mesh)), " and has ",
                           FormatBytes(mesh.memory_bytes()),
                           "; use more stages or more microbatches");
  }
  return absl::OkStatus();
}

template <typename Message>
bool HasValidType(const Message& message) {
  return proto::ElementType_IsValid(message.type()) && CheckShape(message.shape()).ok();
}

absl::Status VerifyInput(const proto::Plan& plan, const proto::Input& input) {
  const bool has_rows = !input.shape().empty() && input.shape(0) == plan.batch();
  const bool is_valid_setting =
      input.name() == kRowOrderSetting
          ? has_rows && input.shape_size() == 1 && input.type() == proto::INT64
          : input.shape().empty() || input.is_in_batch();
  if (!HasValidType(input) || !(input.is_setting() ? is_valid_setting : has_rows) ||
      (input.has_range() && input.type() != proto::INT64)) {
    return InvalidArgument("input '", input.name(), "' is malformed");
  }
  return absl::OkStatus();
}

// The bytes that state takes, by mesh and buffer.
using TakenBytes = std::map<std::pair<int, int>, IntervalSet>;

// A mesh's first device has the largest tile of every factor.
absl::Status VerifyLocation(const proto::Plan& plan, const proto::State& state,
                            const proto::Location& location, TakenBytes& taken) {
  if (!HasIndex(plan.meshes(), location.mesh())) return InvalidArgument("its mesh does not exist");
  RETURN_IF_ERROR(CheckFactors(state, location));
  const proto::Mesh& mesh = plan.meshes(location.mesh());
  if (!FitsLocation(plan, location, StateTile(state, location, PlaceIn(mesh, 0)).bytes()) ||
      mesh.buffers(location.buffer()).kind() != proto::Buffer::STATE) {
    return InvalidArgument("it lies outside a state buffer");
  }
  const Interval bytes = TileRange(state, location, PlaceIn(mesh, 0));
  IntervalSet& others = taken[{location.mesh(), location.buffer()}];
  if (others.Overlaps(bytes)) return InvalidArgument("it overlaps other state");
  others.Add(bytes);
  return absl::OkStatus();
}

absl::Status VerifyState(const proto::Plan& plan, const proto::State& state, TakenBytes& taken) {
  if (!HasValidType(state) || !DTypeFromCode(state.stored_type()) ||
      (state.has_literal() && std::ssize(state.literal()) != TypeOf(state).bytes()) ||
      state.file_range().offset() < 0) {
    return InvalidArgument("state '", state.name(), "' is malformed");
  }
  if (state.locations().empty() && !HasSource(state)) {
    return InvalidArgument("state '", state.name(), "' has no value anywhere");
  }
  for (const proto::Location& location : state.locations()) {
    RETURN_IF_ERROR(At(absl::StrCat("state '", state.name(), "' on mesh ", location.mesh()),
                       VerifyLocation(plan, state, location, taken)));
  }
  return absl::OkStatus();
}

absl::Status VerifyGroup(const proto::Plan& plan, const proto::Group& group) {
  const std::set<int> meshes(group.meshes().begin(), group.meshes().end());
  if (meshes.empty() || std::ssize(meshes) != group.meshes_size() || *meshes.begin() < 0 ||
      *meshes.rbegin() >= plan.meshes_size()) {
    return InvalidArgument("a group does not name distinct meshes");
  }
  return absl::OkStatus();
}

absl::Status VerifyTiling(const proto::Tiling& tiling, int64_t most_rows) {
  const auto is_in_range = [&](int64_t begin, int64_t end) {
    return begin >= 0 && begin <= end && end <= most_rows;
  };
  if (!std::ranges::equal(tiling.begins(), tiling.ends(), is_in_range)) {
    return InvalidArgument("a tiling is malformed");
  }
  return absl::OkStatus();
}

absl::Status VerifyTasks(const proto::Plan& plan) {
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) RETURN_IF_ERROR(CheckKernel(kernel));
  }
  for (const proto::TaskSet& set : plan.task_sets()) {
    const auto exists = [&](int task) { return HasIndex(plan.tasks(), task); };
    if (set.tasks().empty() || !std::ranges::all_of(set.tasks(), exists) ||
        (set.has_stage() && !HasIndex(plan.stages(), set.stage()))) {
      return InvalidArgument("task set '", set.name(), "' names no such task or stage");
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyOutputs(const proto::Plan& plan) {
  std::set<std::string> names;
  for (const proto::Output& output : plan.outputs()) {
    if (!HasValidType(output) || ComputeType(ToDType(output.type())) != ToDType(output.type()) ||
        !names.insert(output.name()).second) {
      return InvalidArgument("output '", output.name(), "' is malformed, or not the only one");
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyProgramNames(const proto::Plan& plan) {
  const bool infers = FindProgram(plan, kInferProgram) != nullptr;
  for (const char* name : {kCreateStateProgram, infers ? kInferProgram : kTrainProgram}) {
    if (FindProgram(plan, name) == nullptr) return InvalidArgument("the plan lacks program ", name);
  }
  if (infers && FindProgram(plan, kTrainProgram) != nullptr) {
    return InvalidArgument("the plan is both for training and for inference");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status VerifyTables(const proto::Plan& plan) {
  if (plan.batch() < 1 || plan.batch() > kMaxElements) {
    return InvalidArgument("the plan's batch is ", plan.batch());
  }
  RETURN_IF_ERROR(VerifyDevices(plan));
  for (int i = 0; i < plan.meshes_size(); ++i) {
    RETURN_IF_ERROR(At(absl::StrCat("mesh ", i), VerifyMemory(plan.meshes(i))));
  }
  for (const proto::Input& input : plan.inputs()) RETURN_IF_ERROR(VerifyInput(plan, input));
  for (const proto::Stage& stage : plan.stages()) {
    if (!HasIndex(plan.meshes(), stage.mesh())) return InvalidArgument("a stage is on no mesh");
  }
  TakenBytes taken;
  for (const proto::State& state : plan.state()) RETURN_IF_ERROR(VerifyState(plan, state, taken));
  for (const proto::Group& group : plan.groups()) RETURN_IF_ERROR(VerifyGroup(plan, group));
  RETURN_IF_ERROR(VerifyOutputs(plan));
  int64_t rows = plan.batch();
  for (const proto::Output& output : plan.outputs()) rows = std::max(rows, OutputRows(output));
  for (const proto::Tiling& tiling : plan.tilings()) RETURN_IF_ERROR(VerifyTiling(tiling, rows));
  RETURN_IF_ERROR(VerifyTasks(plan));
  return VerifyProgramNames(plan);
}

}  // namespace pipeshard
