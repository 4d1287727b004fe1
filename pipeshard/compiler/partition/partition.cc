#include "pipeshard/compiler/partition/partition.h"

#include "pipeshard/compiler/partition/mesh_partitioner.h"

namespace pipeshard {

PartitionedStep Partition(const Module& module, const Chain& chain, const Pipeline& pipeline,
                          const ShardingSearch& search) {
  const StepIndex index(module, chain, pipeline);
  PartitionedStep result = {index.rounds, index.trains()};
  MeshPartitioner::Shared shared = {index, search, result};
  for (const MeshId mesh : pipeline.shape.mesh_ids()) shared.meshes.emplace_back(shared, mesh);

  for (const auto& [pass, nodes] : index.passes) {
    shared.meshes[pipeline.shape.MeshOf(pass.stage)].WritePass(pass, nodes);
  }
  MeshPartitioner& last = shared.meshes[pipeline.shape.MeshOf(pipeline.shape.stages - 1)];
  last.WriteReport();
  for (MeshPartitioner& mesh : shared.meshes) mesh.WriteBuffers(&mesh == &shared.meshes.back());
  if (index.rounds.accumulates) {
    for (MeshPartitioner& mesh : shared.meshes) mesh.WriteAccumulation();
  }
  if (index.trains()) {
    for (MeshPartitioner& mesh : shared.meshes) mesh.WriteNorm();
    for (MeshPartitioner& mesh : shared.meshes) mesh.WriteUpdates();
  }
  last.WriteOutcome();
  for (MeshPartitioner& mesh : shared.meshes) mesh.WriteCreateState();
  return result;
}

}  // namespace pipeshard
