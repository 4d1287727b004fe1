// Holds a launched plan to the oracle: the unsplit step, evaluated by the reference in doubles.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/launcher/job.h"
#include "tests/support/random_values.h"

namespace pipeshard {

struct TestLayout {
  VirtualMesh::LocalShape mesh;
  Parallelism parallelism;
  int64_t device_memory_bytes = 0;
  // If given, each op is split in a random way, in place of the planner's.
  std::optional<unsigned> scramble = {};
  // The CPUs then run the kernels that a plan for GPUs has.
  bool is_lowered_for_gpus = false;
  bool has_slow_links = false;  // In the planner's eyes.

  std::string ToString() const;
};

struct TrainingCase {
  Training training;
  NamedArrays given = {};  // Inputs and weights. Those left out are random, with integers 0 or 1.
  int steps = 2;
  unsigned seed = 1;
};

struct Outcome {
  std::vector<StepResult> steps;
  NamedTensors weights;
};

// Its inputs and first state.
NamedArrays SourcesOf(const TrainingCase& training_case, const Module& step);

absl::StatusOr<Plan> PlanFor(const Training& training, const TestLayout& layout);
absl::StatusOr<Outcome> Train(const TrainingCase& training_case, const TestLayout& layout);

// Compares each step's loss and norm, and the final weights.
void ExpectAsUnsplit(const TrainingCase& training_case, const std::vector<TestLayout>& layouts);

}  // namespace pipeshard
