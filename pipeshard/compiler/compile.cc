#include "pipeshard/compiler/compile.h"

#include "pipeshard/compiler/lowering/lower.h"
#include "pipeshard/compiler/passes/loss.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/plan/plan_access.h"

namespace pipeshard {
namespace {

void DescribeJob(const Training& training, const Cluster& cluster, proto::Plan& plan) {
  const ModuleTables& model = ModuleOf(training.model).tables();
  plan.set_model_path(model.model_path);
  plan.set_model_fingerprint(model.model_fingerprint);
  plan.set_loss(NameOf(training.loss));
  plan.set_optimizer(NameOf(training.optimizer));
  for (int devices : cluster.devices_per_host) plan.add_devices_per_host(devices);
  plan.set_device_memory_bytes(cluster.device.memory_bytes);
}

void DescribePipeline(const Module& module, const Chain& chain, const Pipeline& pipeline,
                      proto::Plan& plan) {
  plan.set_batch(pipeline.batch);
  plan.set_microbatches(pipeline.microbatches);
  plan.set_schedule(NameOf(pipeline.schedule));
  plan.set_predicted_step_seconds(pipeline.predicted_seconds);
  for (int stage = 0; stage < plan.meshes_size(); ++stage) {
    proto::Mesh& mesh = *plan.mutable_meshes(stage);
    mesh.set_first_op(module.node(chain.links[pipeline.links[stage].begin]).origin.name);
    mesh.set_last_op(module.node(chain.links[pipeline.links[stage].end - 1]).origin.name);
    mesh.set_forward_seconds(pipeline.times[stage].forward);
    mesh.set_backward_seconds(pipeline.times[stage].backward);
  }
}

}  // namespace

absl::StatusOr<Plan> Compile(const Training& training, const VirtualMesh& mesh,
                             const Parallelism& parallelism) {
  ASSIGN_OR_RETURN(const Module step, BuildTrainingStep(training));
  ASSIGN_OR_RETURN(const int64_t batch, BatchOf(step));
  absl::StatusOr<Module> split = SplitBatch(step, batch);
  const absl::Status splittable = split.status();
  const Module module = split.ok() ? *std::move(split) : KeepBatchWhole(step);

  const Chain chain = ChainOf(module);
  if (chain.size() == 0) return InvalidArgument("the loss does not depend on the data");
  const ChainCosts costs(module, chain, batch, mesh.cluster().device);
  ASSIGN_OR_RETURN(const Pipeline pipeline,
                   ChoosePipeline(costs, batch, splittable, mesh, parallelism));
  const Placement placement = Place(module, chain, pipeline.links);

  proto::Plan plan;
  Lower({module, pipeline, placement}, plan);
  DescribeJob(training, mesh.cluster(), plan);
  DescribePipeline(module, chain, pipeline, plan);
  return PlanAccess::Create(std::move(plan));
}

}  // namespace pipeshard
