// What the verifier's parts share.
#pragma once

#include <cstdint>
#include <string>

#include "pipeshard/base/status.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

template <typename List>
bool HasIndex(const List& list, int64_t index) {
  return index >= 0 && index < static_cast<int64_t>(list.size());
}

// Whether the mesh has that buffer, and the bytes lie inside it.
inline bool FitsBuffer(const proto::Mesh& mesh, int buffer, int64_t offset, int64_t bytes) {
  return HasIndex(mesh.buffers(), buffer) && offset >= 0 && bytes >= 0 &&
         bytes <= mesh.buffers(buffer).bytes() - offset;
}

inline bool FitsLocation(const proto::Plan& plan, const proto::Location& location, int64_t bytes) {
  return HasIndex(plan.meshes(), location.mesh()) &&
         FitsBuffer(plan.meshes(location.mesh()), location.buffer(), location.offset(), bytes);
}

inline std::string InstructionPlace(const proto::Program& program, int mesh, int instruction) {
  return absl::StrCat("program ", program.name(), ", stage ", mesh, ", instruction ", instruction);
}

}  // namespace pipeshard
