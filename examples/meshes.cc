// Describes a cluster, and cuts it into the meshes that stages run on. Nothing is started.
#include <iostream>

#include "pipeshard/base/status.h"
#include "pipeshard/mesh/virtual_mesh.h"

namespace {

using pipeshard::Cluster;
using pipeshard::LogicalMesh;
using pipeshard::VirtualMesh;

absl::Status ShowMeshes() {
  const Cluster cluster = {.devices_per_host = {4, 4}};
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Create(cluster));
  std::cout << "cluster: " << mesh.ToString() << "\n";

  ASSIGN_OR_RETURN(const VirtualMesh corner, mesh.Slice(/*hosts=*/{1, 2}, /*devices=*/{2, 4}));
  std::cout << "slice:   " << corner.ToString() << "\n";

  ASSIGN_OR_RETURN(const std::vector<VirtualMesh> stages, mesh.Split(2));
  for (const VirtualMesh& stage : stages) {
    ASSIGN_OR_RETURN(const LogicalMesh grid, stage.View(2, 2));
    std::cout << "stage:   " << stage.ToString() << " as " << grid.ToString() << "\n";
  }
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = ShowMeshes();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
