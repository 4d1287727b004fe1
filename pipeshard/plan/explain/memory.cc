#include "pipeshard/plan/explain/memory.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "pipeshard/plan/explain/facts.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::explain {
namespace {

using proto::Buffer;

int64_t FirstTileBytes(const proto::Plan& plan, const proto::State& state,
                       const proto::Location& location) {
  const MeshPlace first = PlaceIn(plan.meshes(location.mesh()), 0);
  int64_t bytes = TypeOf(state).bytes();
  for (const proto::Location::Factor& factor : location.factors()) {
    if (bytes > 0) bytes = bytes / factor.tiles().size() * first.Tile(factor.tiles()).size();
  }
  return bytes;
}

void AddBuffers(const proto::Mesh& mesh, MeshMemory& memory) {
  auto& kinds = memory.by_buffer_kind;
  kinds[Buffer::TEMPORARY] = mesh.scratch_bytes();
  for (const Buffer& buffer : mesh.buffers()) kinds[buffer.kind()] += buffer.bytes();
  memory.peak = DeviceBytes(mesh);
  auto& uses = memory.by_use;
  uses[MeshMemory::kGradients] = kinds[Buffer::STEP];
  uses[MeshMemory::kTemporary] = kinds[Buffer::TEMPORARY];
  uses[MeshMemory::kActivations] = kinds[Buffer::ACTIVATION];
  uses[MeshMemory::kOther] = memory.peak - std::accumulate(uses.begin(), uses.end(), int64_t{0});
}

std::vector<int> BuffersOf(const proto::Mesh& mesh, const proto::Instruction& instruction) {
  std::vector<int> buffers;
  for (int buffer : instruction.run().buffers()) {
    // The verifier checks only the slots that a task uses.
    if (buffer >= 0 && buffer < mesh.buffers_size()) buffers.push_back(buffer);
  }
  const proto::Transfer& transfer =
      instruction.has_send() ? instruction.send() : instruction.receive();
  for (const proto::Transfer::Part& part : transfer.parts()) buffers.push_back(part.buffer());
  return buffers;
}

// The times at which live bytes change, and by how much.
std::map<double, int64_t> ActivationChanges(const proto::Mesh& mesh,
                                            const proto::MeshProgram& program,
                                            const std::vector<Simulation::Span>& spans) {
  struct Life {
    int microbatch = -1;
    double begin = 0;
    double end = 0;
  };
  std::vector<Life> lives(mesh.buffers_size());
  std::map<double, int64_t> changes;
  const auto close = [&](int buffer) {
    changes[lives[buffer].begin] += mesh.buffers(buffer).bytes();
    changes[lives[buffer].end] -= mesh.buffers(buffer).bytes();
  };
  for (const Simulation::Span& span : spans) {
    const proto::Instruction& instruction = program.instructions(span.instruction);
    for (int buffer : BuffersOf(mesh, instruction)) {
      if (mesh.buffers(buffer).kind() != Buffer::ACTIVATION) continue;
      Life& life = lives[buffer];
      if (life.microbatch != instruction.microbatch()) {
        close(buffer);
        life.microbatch = instruction.microbatch();
        life.begin = std::max(life.end, span.begin);
      }
      life.end = std::max(life.end, span.end);
    }
  }
  for (int buffer = 0; buffer < mesh.buffers_size(); ++buffer) close(buffer);
  return changes;
}

}  // namespace

std::vector<MeshMemory> MemoryOf(const proto::Plan& plan) {
  std::vector<MeshMemory> memory(plan.meshes_size());
  for (const proto::State& state : plan.state()) {
    if (ChangesInSteps(state) && !state.locations().empty())
      memory[state.locations(0).mesh()].snapshot += FirstTileBytes(plan, state, state.locations(0));
    if (!IsWeight(state) && state.kind() != proto::State::OPTIMIZER) continue;
    const MeshMemory::Use use = IsWeight(state) ? MeshMemory::kWeights : MeshMemory::kOptimizer;
    for (const proto::Location& location : state.locations()) {
      memory[location.mesh()].by_use[use] += FirstTileBytes(plan, state, location);
    }
  }
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) AddBuffers(plan.meshes(mesh), memory[mesh]);
  return memory;
}

std::vector<int64_t> LiveActivations(const proto::Plan& plan, const Simulation& simulation,
                                     int mesh, int slices) {
  const std::map<double, int64_t> changes = ActivationChanges(
      plan.meshes(mesh), ProgramOfSteps(plan).meshes(mesh), simulation.meshes[mesh].spans);
  const auto start_of = [&](int slice) { return simulation.step_seconds * slice / slices; };
  std::vector<int64_t> most(slices);
  int64_t live = 0;
  auto change = changes.begin();
  for (int slice = 0; slice < slices; ++slice) {
    for (; change != changes.end() && change->first <= start_of(slice); ++change) {
      live += change->second;
    }
    most[slice] = live;
    for (; change != changes.end() && change->first < start_of(slice + 1); ++change) {
      live += change->second;
      most[slice] = std::max(most[slice], live);
    }
  }
  return most;
}

}  // namespace pipeshard::explain
