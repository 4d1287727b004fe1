#include "pipeshard/plan/query/queries.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/numeric.h"

namespace pipeshard {

bool IsDense(absl::Span<const int64_t> shape, absl::Span<const int64_t> strides) {
  if (NumElements(shape) == 0) return true;
  const Shape dense = DenseStrides(shape);
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1 && strides[i] != dense[i]) return false;
  }
  return true;
}

Interval ByteRange(const proto::View& view) {
  if (NumElements(view.shape()) == 0) return {};
  int64_t last = 0;
  for (int i = 0; i < view.shape_size(); ++i) last += (view.shape(i) - 1) * view.strides(i);
  return {view.offset(), view.offset() + (last + 1) * SizeOf(ToDType(view.type()))};
}

bool Overlap(const proto::View& one, const proto::View& other) {
  if (one.slot() != other.slot()) return false;
  const Interval a = ByteRange(one);
  const Interval b = ByteRange(other);
  return std::max(a.begin, b.begin) < std::min(a.end, b.end);
}

int64_t ArenaBytes(const proto::Mesh& mesh) {
  if (mesh.buffers().empty()) return mesh.scratch_bytes();
  const proto::Buffer& last = *mesh.buffers().rbegin();
  return RoundUp(last.offset() + last.bytes(), kBufferAlignment) + mesh.scratch_bytes();
}

int TaskAt(const proto::TaskSet& set, int position) {
  return set.tasks(set.tasks_size() == 1 ? 0 : position);
}

Interval FeedRows(const proto::Plan& plan, const proto::Feed& feed, int position) {
  if (!feed.has_tiling()) {
    const proto::Input& input = plan.inputs(feed.input());
    return {0, input.is_setting() ? 1 : input.shape(0)};
  }
  const proto::Tiling& tiling = plan.tilings(feed.tiling());
  return {feed.first_row() + tiling.begins(position), feed.first_row() + tiling.ends(position)};
}

int64_t RowBytes(const proto::Input& input) {
  return NumElements(absl::MakeConstSpan(input.shape()).subspan(input.is_setting() ? 0 : 1)) *
         SizeOf(ToDType(input.type()));
}

int64_t FeedBytes(const proto::Plan& plan, const proto::Feed& feed, int position) {
  return FeedRows(plan, feed, position).size() * RowBytes(plan.inputs(feed.input()));
}

const proto::Program* FindProgram(const proto::Plan& plan, absl::string_view name) {
  for (const proto::Program& program : plan.programs()) {
    if (program.name() == name) return &program;
  }
  return nullptr;
}

std::vector<DevicePlace> DevicePlaces(const proto::Plan& plan) {
  std::vector<DevicePlace> places;
  for (int host = 0; host < plan.devices_per_host_size(); ++host) {
    places.insert(places.end(), plan.devices_per_host(host), DevicePlace{.host = host});
  }
  for (const MeshId mesh : MeshIds(plan)) {
    int position = 0;
    for (int device : MeshOf(plan, mesh).devices()) {
      places[device].mesh = mesh;
      places[device].position = position++;
    }
  }
  return places;
}

std::vector<MeshId> GroupMeshes(const proto::Plan& plan, int group) {
  const auto& meshes = plan.groups(group).meshes();
  return std::vector<MeshId>(meshes.begin(), meshes.end());
}

std::vector<DeviceId> GroupDevices(const proto::Plan& plan, int group) {
  std::vector<DeviceId> devices;
  for (const MeshId mesh : GroupMeshes(plan, group)) {
    for (const int device : MeshOf(plan, mesh).devices()) devices.emplace_back(device);
  }
  return devices;
}

std::vector<DeviceId> DevicesAlong(const proto::Mesh& mesh, int position, MeshAxes axes) {
  std::vector<DeviceId> devices;
  for (const int member : PlaceIn(mesh, position).GroupPositions(axes)) {
    devices.emplace_back(mesh.devices(member));
  }
  return devices;
}

std::string Describe(const proto::TaskSet& set) {
  return set.has_stage() ? absl::StrCat(set.name(), " of stage ", set.stage()) : set.name();
}

std::string Describe(const proto::Plan& plan, const proto::Instruction& instruction) {
  std::string text;
  if (instruction.has_run()) {
    text = Describe(plan.task_sets(instruction.run().task_set()));
  } else if (instruction.has_send()) {
    text = absl::StrCat("send to mesh ", plan.groups(instruction.send().group()).meshes(1));
  } else if (instruction.has_receive()) {
    text = absl::StrCat("receive from mesh ", plan.groups(instruction.receive().group()).meshes(0));
  } else if (instruction.has_all_reduce()) {
    const auto& meshes = plan.groups(instruction.all_reduce().group()).meshes();
    text = absl::StrCat("all-reduce over mesh", meshes.size() == 1 ? " " : "es ",
                        absl::StrJoin(meshes, ", "));
  } else if (instruction.has_record()) {
    text = absl::StrCat("record event ", instruction.record());
  } else {
    text = absl::StrCat("wait for event ", instruction.wait());
  }
  if (instruction.has_microbatch()) {
    absl::StrAppend(&text, ", microbatch ", instruction.microbatch());
  }
  return text;
}

}  // namespace pipeshard
