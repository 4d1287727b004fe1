// Meshes as plain values. They name devices by number and hold none.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/mesh/cluster.h"

namespace pipeshard {

// The devices of a mesh, seen as a grid whose two axes values are sharded along.
class LogicalMesh {
 public:
  int rows() const { return static_cast<int>(devices_.size()) / columns_; }
  int columns() const { return columns_; }
  int device(int row, int column) const { return devices_.at(row * columns_ + column); }

  // The sets of devices that differ only along `axis`: the columns for 0, and the rows for 1.
  std::vector<std::vector<int>> Groups(int axis) const;

  // "[[0,1],[2,3]]".
  std::string ToString() const;

 private:
  friend class VirtualMesh;
  LogicalMesh(std::vector<int> devices, int columns)
      : devices_(std::move(devices)), columns_(columns) {}

  std::vector<int> devices_;
  int columns_;
};

// Some of a cluster's devices, in order. A device's number counts through the cluster's hosts, and
// stays the same in every slice.
class VirtualMesh {
 public:
  static constexpr int kMaxDevices = 1 << 16;

  struct LocalShape {
    int hosts = 1;
    int devices_per_host = 1;
  };
  // From `begin` up to, and without, `end`.
  struct Range {
    int begin = 0;
    int end = 0;
  };

  // All of the cluster's devices.
  static absl::StatusOr<VirtualMesh> Create(Cluster cluster);
  // CPU devices, of which each host will be a worker process on this machine.
  static absl::StatusOr<VirtualMesh> Local(LocalShape shape);

  const Cluster& cluster() const { return *cluster_; }
  int size() const { return static_cast<int>(members_.size()); }
  std::vector<int> devices() const;
  // The host of the device at `position` of this mesh.
  int host(int position) const { return members_.at(position).host; }
  // How many devices the mesh has on each host that it touches.
  std::vector<int> devices_per_host() const;

  // The given devices of each of the given hosts, both counted within this mesh.
  absl::StatusOr<VirtualMesh> Slice(Range hosts, Range devices) const;
  // `parts` meshes of consecutive devices, whose sizes differ by at most one.
  absl::StatusOr<std::vector<VirtualMesh>> Split(int parts) const;
  // Consecutive devices, counted within this mesh.
  absl::StatusOr<VirtualMesh> Part(Range devices) const;
  absl::StatusOr<LogicalMesh> View(int rows, int columns) const;

  // The slowest link that traffic within this mesh and `other` together crosses.
  Link LinkTo(const VirtualMesh& other) const;

  // "host 0: 0 1; host 1: 2 3".
  std::string ToString() const;

 private:
  struct Member {
    int host;
    int device;
  };

  VirtualMesh(std::shared_ptr<const Cluster> cluster, std::vector<Member> members)
      : cluster_(std::move(cluster)), members_(std::move(members)) {}

  std::shared_ptr<const Cluster> cluster_;
  std::vector<Member> members_;
};

}  // namespace pipeshard
