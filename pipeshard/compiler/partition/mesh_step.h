// One mesh's share of a training step, as tasks over a module of its own. Every value there has a
// layout over the mesh, and every change of layout is a node.
//
// A step is a sequence of rounds. In each, a mesh runs one task once, may run tasks for every
// microbatch, and then sums its accumulators over its devices. The rounds are:
//   - any number for weight-free sums over rows, such as the count of labels;
//   - the pipeline, with the passes of the mesh's stages;
//   - the collection, after which meshes send their parts of the loss to the last one;
//   - the report of the loss, with which evaluation and inference end. If the step joins rows, the
//     ops after the join run here, and then the backward passes;
//   - the exchange, after which meshes that share a weight send each other its gradient;
//   - in a step of several batches, the accumulation, with which all but the last batch end;
//   - the gradient norm, which is summed over all meshes;
//   - the update.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <vector>

#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/search/schedule.h"

namespace pipeshard {

struct Rounds {
  int collection() const { return pipeline + 1; }
  int report() const { return pipeline + 2; }
  int OfPass(Direction direction) const {
    return joins && direction != Direction::kForward ? report() : pipeline;
  }
  int exchange() const { return pipeline + 3; }
  int accumulation() const { return accumulates ? exchange() + 1 : -1; }
  int norm() const { return exchange() + (accumulates ? 2 : 1); }
  int update() const { return norm() + 1; }

  int pipeline = 0;
  bool accumulates = false;
  bool joins = false;
};

// Names a task that runs for every microbatch.
struct RowTaskId {
  int round = 0;
  int stage = 0;  // These two are for a pass.
  Direction direction = Direction::kForward;

  auto operator<=>(const RowTaskId&) const = default;
};

struct TaskContents {
  std::vector<NodeId> nodes;      // No sources.
  std::multimap<int, int> terms;  // Values that it adds to accumulators, with those.
  std::set<int> kept;             // Of a task that runs once: values that later tasks read.
  std::set<int> sent;
};

struct RowTask {
  RowTaskId id;
  TaskContents contents;
};

// Makes a weight whole once a step, beside the first microbatch's passes.
struct WeightGather {
  TaskContents contents;
  int value = 0;
  int task = 0;   // The row task that needs it first,
  int nodes = 0;  // and how many of that task's nodes can run without it.
};

struct Accumulator {
  int value = 0;
  int round = 0;
  std::set<int> tasks;    // The row tasks that add to it.
  NodeId reduction = {};  // The node, in no task, that sums it over devices; if one can as it lies.
  // The first forward op, and its operand, whose gradient it sums. Weights lie in that order.
  std::pair<NodeId, int> first_use = {};
  // Whether it is a scalar that keeps the largest of its terms, and has that of all devices in the
  // rounds after its own.
  bool is_amax = false;
  bool is_early = true;  // Whether such a one is of a sharded weight, and so precedes the passes.
};

struct HeldState {
  int entry = 0;
  int value = 0;
  int initial = -1;
  int updated = -1;
  int round = -1;  // In which `updated` is stored.
};

struct StepFetch {
  std::string name;
  int value = 0;
  int round = 0;
};

struct StepYield {
  int output = 0;
  int value = 0;  // A task has it among those that it sends.
};

struct MeshStep {
  Module module;
  std::vector<HeldState> state;
  TaskContents create_state;
  std::vector<TaskContents> once;  // By round.
  // A task may read what an earlier one made for its microbatch, unless that is no pass or
  // a weight-gradient pass.
  std::deque<RowTask> row_tasks;
  std::deque<WeightGather> gathers;  // They follow the pipeline's task that runs once.
  std::vector<Accumulator> accumulators;
  std::vector<StepFetch> fetches;
  std::vector<StepYield> yields;
};

// Values that travel together from one mesh to another.
struct Crossing {
  struct Item {
    int sent = 0;  // In the modules of the two meshes.
    int received = 0;
  };

  MeshId source;
  MeshId target;
  // The passes that make them and that first need them; or else the round after which they go.
  std::optional<std::pair<RowTaskId, RowTaskId>> passes;
  int round = 0;
  std::vector<Item> items;
};

struct PartitionedStep {
  Rounds rounds;
  bool trains = true;
  IdVector<MeshId, MeshStep, std::deque<MeshStep>> meshes;
  std::vector<Crossing> crossings;
};

}  // namespace pipeshard
