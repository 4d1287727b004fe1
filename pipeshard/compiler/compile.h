// From a model and a mesh to a plan. Compiling opens no socket, starts no process, touches no
// device and loads no weights, so the mesh may be far larger than this machine.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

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
// The model's first output is the loss itself, a single number. It adds no input.
struct ModelLoss {};
using Loss = std::variant<CrossEntropy, NextToken, MeanSquaredError, ModelLoss>;

// PyTorch's formulas. The numbers are defaults, which a job may change at any step.
struct Sgd {
  double lr = 1e-3;
  double weight_decay = 0;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  bool maximize = false;
};
struct AdamW {
  double lr = 1e-3;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  bool decoupled = true;  // Or else the decay joins the gradient, as in Adam.
  bool amsgrad = false;
  bool maximize = false;
};
// AdamW's update, scaled for each tensor by the ratio of its norm to the update's. As in Apex, a
// tensor without decay keeps a ratio of 1.
struct Lamb {
  double lr = 1e-3;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};
// torch.optim.Muon, which orthogonalizes each matrix's momentum.
struct Muon {
  double lr = 1e-3;
  double weight_decay = 0;
  double momentum = 0.95;
  bool nesterov = true;
  // Whether updates have the size of AdamW's, as with PyTorch's "match_rms_adamw".
  bool matches_adamw = true;
  std::array<double, 3> coefficients = {3.4445, -4.7750, 2.0315};
  int steps = 5;
  double epsilon = 1e-7;
  // For all but the hidden matrices, with the rate and the decay above. Embeddings and the last
  // product's matrix are not hidden. Without it, every weight takes Muon and must be a matrix.
  std::optional<AdamW> others = AdamW{};
};
using Optimizer = std::variant<Sgd, AdamW, Lamb, Muon>;

// Weights with an optimizer of their own: those whose name contains a match of an RE2 pattern.
struct ParameterGroup {
  std::string pattern;
  Optimizer optimizer = AdamW{};
  std::vector<std::string> names = {};  // Whole names, beside or in place of the pattern.
  // How many more steps than group 0 its optimizer's given state has taken.
  int64_t extra_steps = 0;
};

// With kBFloat16, activations, their gradients and the operands of products are stored and sent in
// 16 bits. Sums, weights, their gradients and the loss stay float32.
// kFloat8 also rounds the operands of products with weights to 8 bits, with delayed scaling.
enum class Precision { kFloat32, kBFloat16, kFloat8 };

struct Training {
  Graph model;
  Loss loss = CrossEntropy{};
  Optimizer optimizer = AdamW{};
  double clip_norm = 0;     // The limit of the global gradient norm; 0 for none.
  std::string freeze = {};  // Weights whose name contains a match of this RE2 pattern do not train.
  Precision precision = Precision::kFloat32;
  std::string no_decay = {};  // Weights whose name contains a match of this pattern do not decay.
  // Whether every run on GPUs gives the same bits, as on CPUs. It costs the fastest gradient of
  // attention, whose sums depend on timing.
  bool deterministic = false;
  std::string train_only = {};  // If it is set, only weights whose name contains a match train.
  // Groups 1, 2 and so on, of which a weight may be in one. The others are group 0, and have
  // `optimizer`. Clipping is by the norm of all groups.
  std::vector<ParameterGroup> groups = {};
  // Whether the model's outputs after the first are single numbers that each step reports.
  bool reports_metrics = false;
  // Whether a step over several batches adds their losses, in place of taking their mean.
  bool adds_batches = false;
  bool reports_expert_load = false;  // See StepResult::expert_load.
};

// The forward pass alone, without dropout. It gives all of the model's outputs.
struct Inference {
  Graph model;
  Precision precision = Precision::kFloat32;  // Not kFloat8, whose scales come from training.
};

// kInterleaved and kZeroBubbleV put several stages on each mesh: two, unless the devices are too
// few.
enum class Schedule { kGPipe, k1F1B, kInterleaved, kZeroBubbleH1, kZeroBubbleV };

// What an axis of a stage's logical mesh splits.
enum class Sharding {
  kData,     // The batch.
  kZero1,    // The batch, and the optimizer's state and work.
  kZero3,    // The same, and also the weights and their gradients.
  kTensor,   // The weights and their products, and never the batch.
  kContext,  // The sequence that attention runs over.
  kExpert,   // The experts of a mixture, and in all other ops the batch.
};

struct MeshAxis {
  Sharding sharding = Sharding::kData;
  int size = 1;
  bool operator==(const MeshAxis&) const = default;
};

// Whether backward passes compute a layer's activations again, instead of keeping them.
enum class Recompute { kNone, kAll };

struct MeshShape {
  int rows = 1;
  int columns = 1;
  bool operator==(const MeshShape&) const = default;
};

// The dimension of a value that each axis of its logical mesh splits, if any.
struct ValueSharding {
  std::optional<int> rows = {};
  std::optional<int> columns = {};
  bool operator==(const ValueSharding&) const = default;
};

// A choice that is left out is the compiler's. One that is given is obeyed or refused. With
// `stages`, `stage_ends` or a sharding, every device is used.
struct Parallelism {
  std::optional<int> stages = {};
  std::optional<int> microbatches = {};
  std::optional<Schedule> schedule = {};
  std::optional<Sharding> sharding = {};
  std::optional<Recompute> recompute = {};

  // The logical meshes, which take the devices in order.
  std::vector<MeshShape> meshes = {};
  // For the column axis, in place of `sharding`.
  std::optional<Sharding> column_sharding = {};
  // The values, named by Graph::Name, that end each stage but the last.
  std::vector<std::string> stage_ends = {};
  // For weights, and for values that Graph::Name has named.
  std::map<std::string, ValueSharding> values = {};
  // The axes of every logical mesh, outermost first, in place of the two shardings. At most 8.
  std::vector<MeshAxis> axes = {};

  bool operator==(const Parallelism&) const = default;
};

// The same arguments give the same plan, byte for byte. The model is left as it is.
absl::StatusOr<Plan> Compile(const Training& training, const VirtualMesh& mesh,
                             const Parallelism& parallelism = {});
// Of the schedules it takes those without weight gradients, and it recomputes nothing.
absl::StatusOr<Plan> CompileInference(const Inference& inference, const VirtualMesh& mesh,
                                      const Parallelism& parallelism = {});

// The first takes the place of Training::model, and must train the same weights. The second is for
// Job::Infer, also in a job that trains.
Variant TrainingVariant(const Graph& model);
Variant InferenceVariant(const Graph& model);

}  // namespace pipeshard
