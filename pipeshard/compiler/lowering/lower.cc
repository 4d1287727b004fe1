// All meshes' programs are written in one walk through the simulated step. Both ends of a transfer
// are issued at the same point of that walk, which gives the plan its one issue order.
#include "pipeshard/compiler/lowering/lower.h"

#include "pipeshard/compiler/lowering/mesh_writer.h"

namespace pipeshard {
namespace {

class ProgramWriter {
 public:
  ProgramWriter(const PlacedStep& step, proto::Plan& plan)
      : step_(step),
        placement_(step.placement),
        tables_(plan),
        leaving_(placement_.stages.size()),
        arriving_(placement_.stages.size()) {
    meshes_.reserve(placement_.stages.size());
    for (int stage = 0; stage < std::ssize(placement_.stages); ++stage) {
      meshes_.emplace_back(step, stage, tables_);
    }
    for (const Crossing& crossing : placement_.crossings) {
      leaving_[crossing.source].push_back(&crossing);
      arriving_[crossing.target].push_back(&crossing);
    }
  }

  void Run() {
    for (MeshWriter& mesh : meshes_) mesh.RunCreateState();
    AddProgram(kCreateStateProgram);
    for (int round = 0; round <= placement_.update_round(); ++round) WriteRound(round);
    proto::Program& train = AddProgram(kTrainProgram);
    for (MeshWriter& mesh : meshes_) mesh.Finish(*tables_.plan().add_meshes(), train);
  }

 private:
  proto::Program& AddProgram(const char* name) {
    proto::Program& program = *tables_.plan().add_programs();
    program.set_name(name);
    for (MeshWriter& mesh : meshes_) *program.add_meshes() = mesh.TakeProgram();
    return program;
  }

  void WriteRound(int round) {
    for (MeshWriter& mesh : meshes_) {
      mesh.RunOnce(round);
      if (round >= placement_.pipeline_round) continue;
      for (int microbatch = 0; microbatch < step_.pipeline.microbatches; ++microbatch) {
        mesh.RunForMicrobatch(round, microbatch);
      }
    }
    if (round == placement_.pipeline_round) {
      for (const PassEvent& event : step_.pipeline.events) {
        event.is_start ? Start(event.stage, event.pass) : End(event.stage, event.pass);
      }
    }
    for (int group = 0; group < std::ssize(placement_.sums); ++group) {
      if (placement_.sums[group].round != round) continue;
      for (int stage : placement_.sums[group].stages) meshes_[stage].AllReduce(group, next_order_);
      ++next_order_;
    }
  }

  // A send keeps its buffer until the pass that needs it starts, so that no task has to wait for
  // it.
  void Start(int stage, const Pass& pass) {
    for (const Crossing* crossing : arriving_[stage]) {
      const Direction first_use =
          crossing->source < stage ? Direction::kForward : Direction::kBackward;
      if (first_use == pass.direction)
        meshes_[crossing->source].EndSend(*crossing, pass.microbatch);
    }
    meshes_[stage].RunForMicrobatch(placement_.TaskOf(pass.direction), pass.microbatch);
  }

  void End(int stage, const Pass& pass) {
    for (const Crossing* crossing : leaving_[stage]) {
      if (crossing->direction != pass.direction) continue;
      meshes_[stage].Transfer(*crossing, pass.microbatch, next_order_);
      meshes_[crossing->target].Transfer(*crossing, pass.microbatch, next_order_);
      ++next_order_;
    }
    meshes_[stage].EndTask(placement_.TaskOf(pass.direction), pass.microbatch);
  }

  const PlacedStep& step_;
  const Placement& placement_;
  PlanTables tables_;
  std::vector<MeshWriter> meshes_;
  std::vector<std::vector<const Crossing*>> leaving_;  // By stage.
  std::vector<std::vector<const Crossing*>> arriving_;
  int64_t next_order_ = 0;
};

}  // namespace

void Lower(const PlacedStep& step, proto::Plan& plan) {
  const ModuleTables& tables = step.module.tables();
  for (const InputEntry& input : tables.inputs) *plan.add_inputs() = input.description;
  for (const StateEntry& state : tables.state) *plan.add_state() = state.description;
  ProgramWriter(step, plan).Run();
}

}  // namespace pipeshard
