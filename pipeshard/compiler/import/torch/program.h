// A PyTorch model as torch.export traced it: calls of ATen's ops, with sizes that are still open.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/compiler/graph.h"

namespace pipeshard::aten {

// Every number, a size too, is an index into a table that each shape of batch fills in. Tensors are
// numbered through the results of the nodes.
struct Argument {
  enum class Kind { kNone, kNumber, kTensor, kText, kList };

  Kind kind = Kind::kNone;
  int index = 0;
  std::string text = {};
  std::vector<Argument> list = {};
};

struct NamedArgument {
  std::string name;  // As in the op's schema.
  Argument value;
  bool is_default = false;
};

struct Result {
  DType dtype = DType::kFloat32;
  std::vector<int> sizes;
};

// Beside ATen's ops, by their names without an overload, there are:
//   input(name, counts_rows), state(name) and constant(name);
//   coming_gradient(self) and with_gradients(results, coming, inputs, gradients), which are those
//   of ops/custom_gradient.h.
struct Call {
  std::string op;
  std::vector<NamedArgument> arguments;
  std::vector<Result> results;
  bool has_gradients = true;  // False under no_grad.
  bool writes = false;        // To its first argument, which is then its result.
  bool aliases = false;       // Whether its results share its first argument's memory.
  std::string module = {};    // The path of the module that made the call.
  std::string source = {};    // Its file and line, and that line's text.
  std::string refusal = {};   // Why it cannot be translated, if the exporter knows.
};

struct State {
  enum class Kind { kTrained, kFrozen, kBuffer };

  std::string name;
  TensorType type;  // As the model stores it. The launch gives its values.
  Kind kind = Kind::kFrozen;
  bool is_saved = true;
};

struct Program {
  std::string model_name;  // Checkpoints tell models apart by it, and by their weights.
  std::vector<State> state;
  NamedTensors constants;
  std::vector<Call> calls;
  std::vector<std::pair<std::string, int>> outputs;
};

// Whether a call of that name can be translated. The exporter decomposes the others.
bool IsKnownOp(const std::string& name);

// It refuses all calls at once that cannot be translated and that an output needs, a line for each.
absl::StatusOr<Graph> Import(const Program& program, const std::vector<double>& numbers);

}  // namespace pipeshard::aten
