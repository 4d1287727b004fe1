// `pipeshard profile`: measures this machine's devices and links, and writes a cluster file.
#pragma once

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "pipeshard/base/transport_kind.h"
#include "pipeshard/mesh/virtual_mesh.h"

namespace pipeshard::cli {

struct ProfileOptions {
  std::string output;                           // -o
  std::optional<VirtualMesh::LocalShape> mesh;  // By default, one host with the usable cores.
  std::string cluster;  // A cluster file whose hosts to measure, in place of `mesh`.
  TransportKind transport = TransportKind::kAutomatic;
};

absl::Status ProfileCommand(const ProfileOptions& options);

}  // namespace pipeshard::cli
