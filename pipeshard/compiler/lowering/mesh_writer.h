// Writes one mesh's part of a plan: it binds the stage's slots to buffers, instruction by
// instruction. A slot of activations has a pool, which grows only when all its buffers are held.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/compiler/lowering/instruction_list.h"
#include "pipeshard/compiler/lowering/stage_code.h"
#include "pipeshard/plan/task_access.h"

namespace pipeshard {

class MeshWriter {
 public:
  MeshWriter(const PlacedStep& step, int stage, PlanTables& tables);

  // These add to the current program.
  void RunCreateState();
  void RunOnce(int round);
  void RunForMicrobatch(int task, int microbatch);
  void AllReduce(int sum_group, int64_t order);
  // This mesh's end of it.
  void Transfer(const Crossing& crossing, int microbatch, int64_t order);

  // A task or a send holds its activations until these say that it is over.
  void EndTask(int task, int microbatch);
  void EndSend(const Crossing& crossing, int microbatch);

  // Hands over the current program, and begins the next.
  proto::MeshProgram TakeProgram();
  // Adds the mesh, the locations of its state, and its fetches.
  void Finish(proto::Mesh& mesh, proto::Program& train);

 private:
  using SlotUses = std::map<int, bool>;  // With whether the slot is written.

  struct Occasion {
    int stream = 0;
    std::optional<int> microbatch = {};
    bool continues = false;
  };
  struct Binding {
    int buffer = 0;
    int holders = 0;
  };

  SlotUses UsesOf(const std::vector<int>& tasks) const;
  void RunVariants(int task, int microbatch);
  void Run(proto::TaskSet set, const SlotUses& uses, const Occasion& occasion);
  int Bind(int slot, std::optional<int> microbatch);
  void Feed(int input, int slot, std::optional<int> microbatch);
  void Release(int slot, int microbatch);
  Interval RowsOf(int microbatch) const;
  std::vector<Interval> TilesOf(int microbatch) const;

  const PlacedStep& step_;
  int stage_;
  PlanTables& tables_;
  StageCode code_;
  std::vector<SlotUses> task_uses_;  // For each task that runs for every microbatch.
  std::vector<int> holders_;         // By slot: the tasks and sends of a microbatch that use it.

  std::vector<int> slot_of_buffer_;
  std::map<std::pair<int, std::optional<int>>, Binding> bindings_;  // By slot and microbatch.
  std::map<int, std::vector<int>> free_buffers_;                    // By slot.
  InstructionList instructions_;
  std::map<int, proto::Feed> feeds_;  // By buffer.
};

}  // namespace pipeshard
