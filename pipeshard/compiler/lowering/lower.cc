// All meshes' programs are written in one walk through the simulated step. Both ends of a transfer
// are issued at the same point of that walk, which gives the plan its one issue order.
#include "pipeshard/compiler/lowering/lower.h"

#include <numeric>

#include "pipeshard/compiler/lowering/mesh_writer.h"
#include "pipeshard/compiler/lowering/routes.h"
#include "pipeshard/plan/cost/communicator_memory.h"

namespace pipeshard {
namespace {

class ProgramWriter {
 public:
  ProgramWriter(const PlacedStep& step, proto::Plan& plan)
      : step_(step), pipeline_(step.pipeline), rounds_(step.partition.rounds), tables_(plan) {
    for (const MeshId mesh : pipeline_.shape.mesh_ids()) meshes_.emplace_back(step, mesh, tables_);
    for (const Crossing& crossing : step.partition.crossings) {
      if (!crossing.passes) continue;
      leaving_[crossing.passes->first].push_back(&crossing);
      arriving_[crossing.passes->second].push_back(&crossing);
    }
  }

  void Run() {
    for (MeshWriter& mesh : meshes_) mesh.RunCreateState();
    AddProgram(kCreateStateProgram, /*last_round=*/-1);
    if (step_.partition.trains) {
      WriteTrainingPrograms();
    } else {
      WriteProgram(kInferProgram, rounds_.report());
    }
    for (MeshWriter& mesh : meshes_) mesh.Finish(*tables_.plan().add_meshes());
  }

 private:
  void WriteTrainingPrograms() {
    WriteProgram(kTrainProgram, rounds_.update());
    if (exceeds_memory_) return;
    if (rounds_.accumulates) WriteProgram(kAccumulateProgram, rounds_.accumulation());
    WriteProgram(kEvaluateProgram, rounds_.report());
  }

  void AddProgram(const char* name, int last_round) {
    proto::Program& program = *tables_.plan().add_programs();
    program.set_name(name);
    for (MeshWriter& mesh : meshes_) mesh.End(last_round, program);
  }

  void WriteProgram(const char* name, int last_round) {
    runs_backward_ = last_round > rounds_.report();
    for (MeshWriter& mesh : meshes_) mesh.Begin(runs_backward_);
    for (int round = 0; round <= last_round; ++round) WriteRound(round);
    AddProgram(name, last_round);
  }

  bool Runs(Direction direction) const {
    return runs_backward_ || direction == Direction::kForward;
  }

  void WriteRound(int round) {
    for (MeshWriter& mesh : meshes_) mesh.RunOnce(round);
    if (round < rounds_.pipeline) SumOverRows(round);
    if (round == rounds_.pipeline || round == rounds_.OfPass(Direction::kBackward)) {
      for (const auto& [time, is_start, pass] :
           PlayPasses(pipeline_.shape, step_.orders, pipeline_.times)) {
        if (Runs(pass.direction) && IdOf(pass).round == round) is_start ? Start(pass) : End(pass);
      }
    }
    for (const Crossing& crossing : step_.partition.crossings) {
      if (!crossing.passes && crossing.round == round) Send(crossing, std::nullopt);
    }
    if (round == rounds_.norm()) SumNorm();
  }

  void SumOverRows(int round) {
    for (MeshWriter& mesh : meshes_) {
      const std::optional<int> task = mesh.FindTask({round});
      for (int microbatch = 0; task && microbatch < pipeline_.shape.microbatches; ++microbatch) {
        mesh.RunForMicrobatch(*task, microbatch);
      }
    }
  }

  void SumNorm() {
    if (meshes_.size() == 1 && pipeline_.meshes.front().devices.size() == 1) return;
    std::vector<MeshId> all(meshes_.size());
    std::iota(all.begin(), all.end(), MeshId(0));
    for (MeshWriter& mesh : meshes_) mesh.SumNorm(tables_.AddSumGroup(all), next_order_);
    ++next_order_;
  }

  RowTaskId IdOf(const Pass& pass) const {
    return {rounds_.OfPass(pass.direction), pass.stage, pass.direction};
  }
  MeshWriter& MeshOf(const Pass& pass) { return meshes_[pipeline_.shape.MeshOf(pass.stage)]; }

  // A send keeps its buffer until the pass that needs it starts, so that no task has to wait for
  // it.
  void Start(const Pass& pass) {
    for (const Crossing* crossing : arriving_[IdOf(pass)])
      meshes_[crossing->source].EndSend(*crossing, pass.microbatch);
    MeshOf(pass).RunForMicrobatch(MeshOf(pass).FindTask(IdOf(pass)).value(), pass.microbatch);
    if (exceeds_memory_ || !MeshOf(pass).ExceedsMemory()) return;
    exceeds_memory_ = true;
    for (MeshWriter& mesh : meshes_) mesh.OnlyMeasure();
  }

  void End(const Pass& pass) {
    for (const Crossing* crossing : leaving_[IdOf(pass)]) {
      if (Runs(crossing->passes->second.direction)) Send(*crossing, pass.microbatch);
    }
    MeshOf(pass).EndTask(MeshOf(pass).FindTask(IdOf(pass)).value(), pass.microbatch);
  }

  void Send(const Crossing& crossing, std::optional<int> microbatch) {
    const MeshWriter::Transfer& transfer = TransferOf(crossing, microbatch.value_or(0));
    meshes_[crossing.source].Communicate(transfer, microbatch, next_order_);
    meshes_[crossing.target].Communicate(transfer, microbatch, next_order_);
    ++next_order_;
  }

  const MeshWriter::Transfer& TransferOf(const Crossing& crossing, int microbatch) {
    const std::pair key(&crossing, RowsOf(pipeline_, microbatch).size());
    if (const auto known = transfers_.find(key); known != transfers_.end()) return known->second;
    const auto end_of = [&](MeshId mesh, int value) {
      return RouteEnd{mesh, step_.partition.meshes[mesh].module.value(value),
                      meshes_[mesh].AddressOf(value).offset};
    };
    MeshWriter::Transfer transfer = {crossing,
                                     tables_.AddTransferGroup(crossing.source, crossing.target)};
    for (const auto& [sent, received] : crossing.items) {
      transfer.routes.push_back(
          tables_.Add(RouteBetween(pipeline_, microbatch, end_of(crossing.source, sent),
                                   end_of(crossing.target, received))));
    }
    return transfers_.emplace(key, std::move(transfer)).first->second;
  }

  const PlacedStep& step_;
  const Pipeline& pipeline_;
  Rounds rounds_;
  PlanTables tables_;
  IdVector<MeshId, MeshWriter, std::deque<MeshWriter>> meshes_;
  std::map<RowTaskId, std::vector<const Crossing*>> leaving_;
  std::map<RowTaskId, std::vector<const Crossing*>> arriving_;
  std::map<std::pair<const Crossing*, int64_t>, MeshWriter::Transfer>
      transfers_;  // By the microbatch's rows too.
  int64_t next_order_ = 0;
  bool runs_backward_ = true;
  bool exceeds_memory_ = false;
};

}  // namespace

void Lower(const Module& module, const Pipeline& pipeline, const PartitionedStep& partition,
           proto::Plan& plan) {
  for (const InputEntry& input : module.tables().inputs) *plan.add_inputs() = input.description;
  for (const StateEntry& state : module.tables().state) {
    (*plan.add_state() = state.description).clear_locations();
  }
  for (const OutputEntry& entry :
       partition.trains ? std::vector<OutputEntry>() : module.tables().outputs) {
    const TensorType& type = module.value(entry.value).type;
    proto::Output& output = *plan.add_outputs();
    output.set_name(entry.name);
    output.set_type(ToProto(type.dtype));
    output.mutable_shape()->Assign(type.shape.begin(), type.shape.end());
  }
  const PassOrders orders = OrderPasses(pipeline.shape);
  const PlacedStep step = {module, pipeline, partition, orders};
  ProgramWriter(step, plan).Run();
  for (const MeshId mesh : pipeline.meshes.ids()) {
    const VirtualMesh& devices = pipeline.meshes[mesh].devices;
    if (!HasDevices(devices, /*cpus=*/false)) continue;
    plan.mutable_meshes(mesh.value())
        ->set_communicator_bytes(CommunicatorsOfMesh(plan, mesh) *
                                 NcclCommunicatorBytes(devices.cluster()));
  }
}

}  // namespace pipeshard
