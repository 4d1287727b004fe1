#include <algorithm>
#include <set>

#include "pipeshard/base/units.h"
#include "pipeshard/mesh/virtual_mesh.h"
#include "pipeshard/plan/kernel_check.h"
#include "pipeshard/plan/queries.h"
#include "pipeshard/plan/verify.h"
#include "pipeshard/plan/verify_support.h"

namespace pipeshard {
namespace {

constexpr int64_t kMaxArenaBytes = int64_t{1} << 56;

absl::Status VerifyDevices(const proto::Plan& plan) {
  ASSIGN_OR_RETURN(const VirtualMesh cluster,
                   VirtualMesh::Create({.devices_per_host = {plan.devices_per_host().begin(),
                                                             plan.devices_per_host().end()}}));
  if (plan.meshes().empty()) return InvalidArgument("the plan has no mesh");
  std::vector<bool> used(cluster.size());
  for (const proto::Mesh& mesh : plan.meshes()) {
    if (mesh.devices().empty()) return InvalidArgument("a mesh has no device");
    for (int device : mesh.devices()) {
      if (!HasIndex(used, device) || used[device]) {
        return InvalidArgument("device ", device, " does not exist or is in two meshes");
      }
      used[device] = true;
    }
  }
  return absl::OkStatus();
}

absl::Status VerifyMemory(const proto::Plan& plan, const proto::Mesh& mesh) {
  const auto is_size = [](int64_t bytes) { return bytes >= 0 && bytes <= kMaxArenaBytes; };
  int64_t end = 0;
  for (const proto::Buffer& buffer : mesh.buffers()) {
    if (!is_size(buffer.offset()) || !is_size(buffer.bytes()) ||
        buffer.offset() % kBufferAlignment != 0 || !proto::Buffer::Kind_IsValid(buffer.kind())) {
      return InvalidArgument("the buffer at ", buffer.offset(), " is malformed");
    }
    if (buffer.offset() < end) {
      return InvalidArgument("the buffer at ", buffer.offset(), " overlaps the one before it");
    }
    end = buffer.offset() + buffer.bytes();
  }
  if (!is_size(mesh.scratch_bytes())) return InvalidArgument("the scratch size is malformed");
  if (plan.device_memory_bytes() > 0 && ArenaBytes(mesh) > plan.device_memory_bytes()) {
    return InvalidArgument("each device needs ", FormatBytes(ArenaBytes(mesh)), " and has ",
                           FormatBytes(plan.device_memory_bytes()),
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
  if (!HasValidType(input) || (input.is_setting() ? !input.shape().empty() : !has_rows) ||
      (input.has_range() && input.type() != proto::INT64)) {
    return InvalidArgument("input '", input.name(), "' is malformed");
  }
  return absl::OkStatus();
}

absl::Status VerifyState(const proto::Plan& plan, const proto::State& state) {
  if (!HasValidType(state) || !DTypeFromCode(state.stored_type()) ||
      (state.has_literal() && std::ssize(state.literal()) != TypeOf(state).bytes()) ||
      state.file_range().offset() < 0) {
    return InvalidArgument("state '", state.name(), "' is malformed");
  }
  if (state.locations().empty() && state.source_case() == proto::State::SOURCE_NOT_SET) {
    return InvalidArgument("state '", state.name(), "' has no value anywhere");
  }
  for (const proto::Location& location : state.locations()) {
    if (!FitsLocation(plan, location, TypeOf(state).bytes()) ||
        plan.meshes(location.mesh()).buffers(location.buffer()).kind() != proto::Buffer::STATE) {
      return InvalidArgument("state '", state.name(), "' lies outside a state buffer");
    }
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

absl::Status VerifyTiling(const proto::Plan& plan, const proto::Tiling& tiling) {
  const auto& boundaries = tiling.boundaries();
  if (boundaries.empty() || boundaries[0] != 0 || *boundaries.rbegin() > plan.batch() ||
      !std::is_sorted(boundaries.begin(), boundaries.end())) {
    return InvalidArgument("a tiling is malformed");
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
    RETURN_IF_ERROR(At(absl::StrCat("stage ", i), VerifyMemory(plan, plan.meshes(i))));
  }
  for (const proto::Input& input : plan.inputs()) RETURN_IF_ERROR(VerifyInput(plan, input));
  for (const proto::State& state : plan.state()) RETURN_IF_ERROR(VerifyState(plan, state));
  for (const proto::Group& group : plan.groups()) RETURN_IF_ERROR(VerifyGroup(plan, group));
  for (const proto::Tiling& tiling : plan.tilings()) RETURN_IF_ERROR(VerifyTiling(plan, tiling));
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) RETURN_IF_ERROR(CheckKernel(kernel));
  }
  for (const char* name : {kCreateStateProgram, kTrainProgram}) {
    if (FindProgram(plan, name) == nullptr) return InvalidArgument("the plan lacks program ", name);
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
