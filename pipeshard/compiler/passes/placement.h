// Which nodes each stage runs in which task, and what passes between stages.
//
// A step is a sequence of rounds. In each, a stage runs one task once, may run tasks for every
// microbatch, and then sums its accumulations with the other devices. The rounds are:
//   - any number for weight-free sums over rows, such as the count of labels;
//   - the pipeline, with its forward and backward tasks;
//   - the gradient norm, which has no task for microbatches;
//   - the update, which has no sums either.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "pipeshard/compiler/search/chain.h"
#include "pipeshard/compiler/search/schedule.h"

namespace pipeshard {

struct TaskContents {
  std::set<int> nodes;            // No sources.
  std::multimap<int, int> terms;  // Values that it adds to accumulations, with those.
  std::set<int> kept;             // Replicated values that later tasks read.
};

struct StageContents {
  std::vector<int> state;  // The entries that it holds.
  TaskContents create_state;
  std::vector<TaskContents> once;            // By round.
  std::vector<TaskContents> per_microbatch;  // By round, and then the backward task.
};

// The values that one pass of a stage hands to another stage.
struct Crossing {
  int source = 0;
  Direction direction = Direction::kForward;
  int target = 0;
  std::vector<int> values;
};

// Accumulations that share a buffer, and are summed over their devices together.
struct SumGroup {
  int round = 0;
  std::vector<int> stages;
  // Whether it is one of a stage's buckets, which are in the order in which the backward task
  // completes them. Each can then travel while that task works on the next.
  bool is_bucket = false;
  std::vector<int> values;
};

struct Placement {
  int norm_round() const { return pipeline_round + 1; }
  int update_round() const { return pipeline_round + 2; }
  // An index into StageContents::per_microbatch.
  int TaskOf(Direction direction) const {
    return pipeline_round + (direction == Direction::kForward ? 0 : 1);
  }

  int pipeline_round = 0;
  std::vector<StageContents> stages;  // The last one computes the outputs.
  std::vector<Crossing> crossings;
  std::vector<SumGroup> sums;  // By round.
};

// `links` has each stage's run of the chain.
Placement Place(const Module& module, const Chain& chain, const std::vector<Interval>& links);

}  // namespace pipeshard
