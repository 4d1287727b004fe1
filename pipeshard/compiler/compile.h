// From a model and a mesh to a plan. Compiling opens no socket, starts no process, touches no
// device and reads no weights, so the mesh may be far larger than this machine.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "absl/status/statusor.h"
#include "pipeshard/compiler/graph.h"
#include "pipeshard/mesh/virtual_mesh.h"
#include "pipeshard/plan/plan.h"

namespace pipeshard {

// A loss compares the model's first output with an input named "labels".

// The classes come last. The mean is over the labels that are not -100.
struct CrossEntropy {};
// The same, with each position predicting the next label. Labels default to the token input.
struct NextToken {};
struct MeanSquaredError {};
using Loss = std::variant<CrossEntropy, NextToken, MeanSquaredError>;

// PyTorch's formulas. The rate and the decay are defaults, which a job may override.
struct Sgd {
  double lr = 1e-3;
  double weight_decay = 0;
};
// Betas 0.9 and 0.999, epsilon 1e-8.
struct AdamW {
  double lr = 1e-3;
  double weight_decay = 0;
};
using Optimizer = std::variant<Sgd, AdamW>;

struct Training {
  Graph model;
  Loss loss = CrossEntropy{};
  Optimizer optimizer = AdamW{};
  double clip_norm = 0;     // The limit of the global gradient norm; 0 for none.
  std::string freeze = {};  // Weights whose name contains a match of this RE2 pattern do not train.
};

enum class Schedule { kGPipe, k1F1B };
enum class Sharding { kData };

// A choice that is left out is the compiler's. One that is given is obeyed or refused. With
// `stages` or `sharding`, every device is used.
struct Parallelism {
  std::optional<int> stages = {};
  std::optional<int> microbatches = {};
  std::optional<Schedule> schedule = {};
  std::optional<Sharding> sharding = {};
};

// The same arguments give the same plan, byte for byte. The model is left as it is.
absl::StatusOr<Plan> Compile(const Training& training, const VirtualMesh& mesh,
                             const Parallelism& parallelism = {});

}  // namespace pipeshard
