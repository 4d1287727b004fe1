// A device's memory is two regions. One has the state of a job's first plan. The other, the
// workspace, has all else of whichever program runs.
#pragma once

#include <cstdint>
#include <vector>

#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct MemoryRegions {
  struct Place {
    bool is_in_workspace = false;
    int64_t offset = 0;
  };

  std::vector<Place> buffers;
  int64_t state_bytes = 0;
  int64_t scratch_offset = 0;  // In the workspace, after its buffers.
};

// `first` is the same mesh in the job's first plan. The earliest state buffers of `mesh` are its.
MemoryRegions RegionsOf(const proto::Mesh& mesh, const proto::Mesh& first);

// With the scratch that the compiler set aside.
inline int64_t WorkspaceBytes(const proto::Mesh& mesh, const proto::Mesh& first) {
  return RegionsOf(mesh, first).scratch_offset + mesh.scratch_bytes();
}

std::vector<int64_t> StateBufferSizes(const proto::Mesh& mesh);

}  // namespace pipeshard
