// Writes one mesh's step on demand. An anchored node runs with its strategy, and asks for its
// operands in the layouts that this needs. Any other value is made afresh in the layout that is
// asked for, so masks and weights come into being already split.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "pipeshard/compiler/partition/step_index.h"
#include "pipeshard/compiler/partition/tile_builder.h"

namespace pipeshard {

class MeshPartitioner {
 public:
  // What the meshes of a step share.
  struct Shared {
    const StepIndex& index;
    const ShardingSearch& search;
    PartitionedStep& result;
    IdVector<MeshId, MeshPartitioner, std::deque<MeshPartitioner>> meshes = {};
    std::set<int> counted_weights = {};  // In the norm.
  };

  MeshPartitioner(Shared& shared, MeshId mesh);

  // Each phase must be over for all meshes before the next begins. Passes go in the index's order.
  void WritePass(const RowTaskId& pass, const std::vector<NodeId>& nodes);
  void WriteReport();  // On one mesh.
  void WriteBuffers(bool is_last);
  void WriteAccumulation();
  void WriteNorm();
  void WriteUpdates();
  void WriteOutcome();  // On the same mesh, last of all.
  void WriteCreateState();

  const std::vector<HeldState>& state() const { return step_.state; }

 private:
  // A value of the step, as a value of the mesh.
  struct Version {
    int value = 0;
    int round = 0;  // From which on it exists.
  };
  using Versions = std::map<int, std::vector<Version>>;

  // Where nodes go, and which versions they may use.
  struct Context {
    int round = 0;
    int row_task = -1;  // None for a task that runs once.
    Versions* lasting = nullptr;
    Versions* passing = nullptr;  // Forgotten when the task ends.
  };
  class Enter;

  // In mesh_partitioner.cc: values.
  int Get(int value, const MeshLayout& layout);
  int GetAnchored(int value, const MeshLayout& layout);
  int GetForRows(int value, const MeshLayout& layout);
  int GetOnce(int value, const MeshLayout& layout);
  std::vector<Version> VersionsOf(int value) const;
  std::optional<int> FindExact(int value, const MeshLayout& layout) const;
  int Remember(int value, int made) { return RememberAs(value, value, made); }
  int RememberAs(int key, int value, int made);
  int MakeUnanchored(int value, const MeshLayout& layout);
  int MakeSource(int value, const MeshLayout& layout);
  void RunAnchored(NodeId id);
  Strategy IfSuitable(const Node& node, const FactorRule& rule, const Strategy& strategy) const;
  std::vector<int> Run(const Node& node, const FactorRule& rule, const Strategy& strategy);
  std::vector<int> Append(const Node& node, std::vector<int> operands,
                          const std::vector<MeshLayout>& layouts);
  int Receive(int value, const MeshLayout& wanted);
  int Receive(MeshId source, int sent, MeshLayout layout, const Crossing& way);
  void Yield(int value);
  int AddRowTask(const RowTaskId& id);

  // In mesh_gathers.cc: weights that are spread over the devices.
  int GatherInPass(int value, const MeshLayout& home, const MeshLayout& layout);
  int GatherOnce(int value, const MeshLayout& home, const MeshLayout& layout);
  void PrefetchWeights(std::vector<NodeId>& nodes) const;

  // In mesh_sums.cc: accumulations, the norm and the state.
  void AddTerm(int term, int sum);
  void AddAmaxTerm(int term, int made);
  void AddUnanchoredTerms(Direction direction);
  void AddUnanchoredTerm(int term, int sum);
  int AccumulatorFor(int sum, const MeshLayout& layout, int round);
  MeshLayout HomeOf(int sum, const MeshLayout& terms) const;
  int OwnTotal(int sum);
  int Total(int sum, const MeshLayout& wanted);
  int SumOfSquares(int value, const MeshLayout& layout);
  void WriteTensorNorms();
  void Update(size_t held);
  int Reduce(Accumulator& accumulator, const MeshLayout& home);
  bool IsHeldAnywhere(int entry) const;

  // In mesh_experts.cc: routed ops and the experts' interior, on a mesh with an expert axis.
  int RunAmongExperts(const Node& node, const FactorRule& rule, Strategy strategy);
  std::optional<MeshLayout> ExchangedLayout(int value, const MeshLayout& layout, int choices) const;
  int Exchange(int rows, int choices, int64_t experts, const MeshLayout& layout);
  int GetForExperts(int value, const MeshLayout& layout, int choices, int64_t experts);

  // In mesh_muon.cc.
  void WriteOrthogonalizations();
  void Orthogonalize(absl::Span<const HeldState> weights);

  Shared& shared_;
  const StepIndex& index_;
  const Module& module_;
  MeshId mesh_;
  const MeshSetting& setting_;
  MeshStep& step_;
  TileBuilder builder_;
  Context context_;

  Versions once_;
  Versions saved_;  // Along the passes of a microbatch.
  std::map<int, int> sources_;
  std::map<std::pair<int, MeshLayout>, int> inputs_;
  std::map<std::pair<int, MeshLayout>, int> gathered_;  // Once a step.
  std::map<int, int> sent_;
  std::map<int, std::vector<size_t>> accumulators_;  // By accumulation.
  std::map<int, int> own_totals_;
};

class MeshPartitioner::Enter {
 public:
  // Into a round's task that runs once.
  Enter(MeshPartitioner& mesh, int round)
      : Enter(mesh, {round, -1, &mesh.once_, &mesh.once_}, {&mesh.step_.once[round], true}) {}
  Enter(MeshPartitioner& mesh, const Context& context, TileBuilder::Target target)
      : mesh_(mesh), outer_(std::exchange(mesh.context_, context)), scope_(mesh.builder_, target) {}
  Enter(const Enter&) = delete;
  Enter& operator=(const Enter&) = delete;
  ~Enter() { mesh_.context_ = outer_; }

 private:
  MeshPartitioner& mesh_;
  Context outer_;
  TileBuilder::Scope scope_;
};

}  // namespace pipeshard
