// What the verifier's parts share.
#pragma once

#include <cstdint>
#include <string>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/state/state_tile.h"

namespace pipeshard {

inline constexpr int64_t kMaxArenaBytes = int64_t{1} << 56;

inline bool IsSize(int64_t bytes) { return bytes >= 0 && bytes <= kMaxArenaBytes; }

// The map's entry for `key`, which `compute` makes the first time. It lasts until the next new one.
template <typename Map, typename Compute>
const typename Map::mapped_type& Remembered(Map& map, const typename Map::key_type& key,
                                            const Compute& compute) {
  const auto known = map.find(key);
  return known != map.end() ? known->second : map.emplace(key, compute()).first->second;
}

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

// Where a device's tile of a state lies in its buffer.
inline Interval TileRange(const proto::State& state, const proto::Location& location,
                          const MeshPlace& place) {
  return {location.offset(), location.offset() + StateTile(state, location, place).bytes()};
}

inline const proto::Transfer& TransferOf(const proto::Instruction& instruction) {
  return instruction.has_send() ? instruction.send() : instruction.receive();
}

inline std::string InstructionPlace(const proto::Program& program, int mesh, int instruction) {
  return absl::StrCat("program ", program.name(), ", mesh ", mesh, ", instruction ", instruction);
}

// The same, for an instruction whose references have been checked.
inline std::string DescribedPlace(const proto::Plan& plan, const proto::Program& program, int mesh,
                                  int instruction) {
  return absl::StrCat(InstructionPlace(program, mesh, instruction), " (",
                      Describe(plan, program.meshes(mesh).instructions(instruction)), ")");
}

}  // namespace pipeshard
