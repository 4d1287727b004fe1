#include "pipeshard/mesh/virtual_mesh.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/mesh/cluster_figures.h"
#include "pipeshard/mesh/layout.h"

namespace pipeshard {
namespace {

absl::Status CheckRange(VirtualMesh::Range range, int size, const char* noun) {
  if (range.begin >= 0 && range.begin < range.end && range.end <= size) return absl::OkStatus();
  return InvalidArgument("cannot take ", noun, "s ", range.begin, " up to ", range.end, " of ",
                         Plural(size, noun));
}

absl::Status TooManyDevices() {
  return InvalidArgument("a mesh may have at most ", VirtualMesh::kMaxDevices, " devices");
}

}  // namespace

std::vector<std::vector<int>> LogicalMesh::Groups(int axis) const {
  std::vector<std::vector<int>> groups(axis == 0 ? columns() : rows());
  for (int row = 0; row < rows(); ++row) {
    for (int column = 0; column < columns(); ++column) {
      groups[axis == 0 ? column : row].push_back(device(row, column));
    }
  }
  return groups;
}

std::string LogicalMesh::ToString() const {
  std::vector<std::string> texts;
  for (const std::vector<int>& row : Groups(1)) texts.push_back(absl::StrJoin(row, ","));
  return absl::StrCat("[[", absl::StrJoin(texts, "],["), "]]");
}

absl::StatusOr<VirtualMesh> VirtualMesh::Create(Cluster cluster) {
  if (cluster.devices_per_host.empty()) return InvalidArgument("a mesh needs at least one host");
  RETURN_IF_ERROR(CheckFigures(cluster));
  std::vector<Member> members;
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host) {
    const int count = cluster.devices_per_host[host];
    if (count < 1) return InvalidArgument("host ", host, " needs at least one device");
    if (count > kMaxDevices - std::ssize(members)) return TooManyDevices();
    for (int i = 0; i < count; ++i) members.push_back({host, static_cast<int>(members.size())});
  }
  return VirtualMesh(std::make_shared<const Cluster>(std::move(cluster)), std::move(members));
}

absl::StatusOr<VirtualMesh> VirtualMesh::Local(LocalShape shape) {
  if (shape.hosts > kMaxDevices) return TooManyDevices();
  return Create(
      {.devices_per_host = std::vector<int>(std::max(shape.hosts, 0), shape.devices_per_host)});
}

std::vector<int> VirtualMesh::devices() const {
  std::vector<int> devices;
  devices.reserve(members_.size());
  for (const Member& member : members_) devices.push_back(member.device);
  return devices;
}

std::vector<int> VirtualMesh::devices_per_host() const {
  std::vector<int> counts;
  for (size_t i = 0; i < members_.size(); ++i) {
    if (i == 0 || members_[i].host != members_[i - 1].host) counts.push_back(0);
    ++counts.back();
  }
  return counts;
}

absl::StatusOr<VirtualMesh> VirtualMesh::Slice(Range hosts, Range devices) const {
  const std::vector<int> counts = devices_per_host();
  RETURN_IF_ERROR(CheckRange(hosts, static_cast<int>(counts.size()), "host"));
  std::vector<Member> members;
  auto first = members_.begin();
  for (int host = 0; host < hosts.end; first += counts[host++]) {
    if (host < hosts.begin) continue;
    RETURN_IF_ERROR(CheckRange(devices, counts[host], "device"));
    members.insert(members.end(), first + devices.begin, first + devices.end);
  }
  return VirtualMesh(cluster_, std::move(members));
}

absl::StatusOr<std::vector<VirtualMesh>> VirtualMesh::Split(int parts) const {
  if (parts < 1 || parts > size()) {
    return InvalidArgument("cannot split ", Plural(size(), "device"), " into ", parts, " meshes");
  }
  std::vector<VirtualMesh> meshes;
  for (const Interval& part : SplitEvenly(size(), parts)) {
    meshes.push_back(
        VirtualMesh(cluster_, {members_.begin() + part.begin, members_.begin() + part.end}));
  }
  return meshes;
}

absl::StatusOr<LogicalMesh> VirtualMesh::View(int rows, int columns) const {
  if (rows < 1 || int64_t{rows} * columns != size()) {
    return InvalidArgument("cannot view ", Plural(size(), "device"), " as ", rows, "x", columns);
  }
  return LogicalMesh(devices(), columns);
}

absl::StatusOr<VirtualMesh> VirtualMesh::Part(Range devices) const {
  if (devices.begin < 0 || devices.begin >= devices.end || devices.end > size()) {
    return InvalidArgument("a mesh of ", Plural(size(), "device"), " has no devices ",
                           devices.begin, " up to ", devices.end);
  }
  return VirtualMesh(cluster_, {members_.begin() + devices.begin, members_.begin() + devices.end});
}

Link VirtualMesh::LinkTo(const VirtualMesh& other) const {
  const bool one_host = members_.front().host == other.members_.back().host &&
                        members_.back().host == other.members_.front().host;
  return one_host ? cluster_->inside_host : cluster_->between_hosts;
}

std::string VirtualMesh::ToString() const {
  std::string text;
  for (size_t i = 0; i < members_.size(); ++i) {
    if (i == 0 || members_[i].host != members_[i - 1].host) {
      absl::StrAppend(&text, i == 0 ? "" : "; ", "host ", members_[i].host, ":");
    }
    absl::StrAppend(&text, " ", members_[i].device);
  }
  return text;
}

}  // namespace pipeshard
