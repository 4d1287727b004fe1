// Writes one mesh's part of a plan: it binds the mesh's slots to buffers, instruction by
// instruction. A slot of activations has a pool, which grows only when all its buffers are held.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/compiler/lowering/instruction_list.h"
#include "pipeshard/compiler/lowering/mesh_code.h"

namespace pipeshard {

class MeshWriter {
 public:
  // A crossing, with its entries in the plan's tables.
  struct Transfer {
    const Crossing& crossing;
    int group = 0;
    std::vector<int> routes;  // By item.
  };

  MeshWriter(const PlacedStep& step, MeshId mesh, PlanTables& tables);

  const Address& AddressOf(int value) const { return code_.addresses.at(value); }
  // An index into the mesh's row tasks, or nothing if it lacks this one.
  std::optional<int> FindTask(const RowTaskId& id) const;

  // Begins a program that runs all passes, or only the forward ones.
  void Begin(bool runs_backward);
  // These add to it.
  void RunCreateState();
  void RunOnce(int round);
  void RunForMicrobatch(int task, int microbatch);
  void SumNorm(int group, int64_t order);
  // This mesh's end of it.
  void Communicate(const Transfer& transfer, std::optional<int> microbatch, int64_t order);

  // A task or a send holds its activations until these say that it is over.
  void EndTask(int task, int microbatch);
  void EndSend(const Crossing& crossing, int microbatch);

  // Ends the program, whose last round is given, and adds this mesh's part and fetches to it.
  void End(int last_round, proto::Program& program);
  // Whether the buffers of the programs so far are already too much for a device.
  bool ExceedsMemory() const;
  // For a plan that will not run. From now on, only the first and the last microbatch get
  // instructions, which show its communicators. All still get their buffers.
  void OnlyMeasure() { only_measures_ = true; }
  // Adds the mesh, and the locations of its state.
  void Finish(proto::Mesh& mesh);

 private:
  using SlotUses = std::map<SlotId, bool>;  // With whether the slot is written.

  // A task set, ready to be run many times. Without uses, it does nothing.
  struct Runnable {
    int task_set = 0;
    SlotUses uses;
  };
  struct Occasion {
    int stream = 0;
    std::optional<int> microbatch = {};
    bool continues = false;
  };
  struct Binding {
    int buffer = 0;
    int holders = 0;
  };

  Runnable Prepare(const TaskVariants& variants, const char* name,
                   std::optional<int> stage = std::nullopt);
  Runnable Prepare(const TaskVariants& variants, const RowTaskId& id);
  void RunBucket(const BucketCode& code);
  void RunInParts(int task, int microbatch);
  void Run(const Runnable& runnable, const Occasion& occasion);
  bool Runs(const RowTaskId& id) const;
  bool Skips(std::optional<int> microbatch) const;
  bool IsForMicrobatch(SlotId slot) const;
  int Bind(SlotId slot, std::optional<int> microbatch);
  void Feed(int value, int buffer, std::optional<int> microbatch);
  int TilingOf(int value, int microbatch);
  void AddYields(const StepYield& yield, proto::MeshProgram& program);
  void Release(SlotId slot, int microbatch);
  void Locate(Address address, proto::Location& location);

  const PlacedStep& step_;
  MeshId mesh_;
  const MeshStep& contents_;
  PlanTables& tables_;
  MeshCode code_;
  std::map<RowTaskId, int> task_of_;
  std::map<int64_t, std::vector<Runnable>> row_tasks_;  // As MeshCode::for_rows.
  // By the rows of a microbatch, and by slot: its tasks and sends that use the slot.
  std::map<int64_t, std::map<SlotId, int>> holders_;

  bool runs_backward_ = true;
  bool only_measures_ = false;
  int64_t buffer_bytes_ = 0;
  std::vector<SlotId> slot_of_buffer_;
  std::map<std::pair<SlotId, std::optional<int>>, Binding> bindings_;  // By slot and microbatch.
  std::map<SlotId, std::vector<int>> free_buffers_;                    // By slot.
  InstructionList instructions_;
  std::map<int, proto::Feed> feeds_;                // By buffer.
  std::map<std::pair<int, int64_t>, int> tilings_;  // By value and rows.
};

}  // namespace pipeshard
