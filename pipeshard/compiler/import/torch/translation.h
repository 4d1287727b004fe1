// One call while it is translated, and the tables of the ops that can be.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "pipeshard/compiler/import/torch/memory.h"
#include "pipeshard/compiler/import/torch/program.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard::aten {

struct Trace {
  Module& module;
  const std::vector<double>& numbers;
  std::vector<TracedTensor> tensors = {};
};

// PyTorch has checked the call's shapes and types. Mistakes go to the module. A call with an
// argument that is not the default, and that its translation never asked for, is refused.
class Translation {
 public:
  Translation(const Call& call, const Trace& trace, std::vector<TensorType> results)
      : call_(call), trace_(trace), results_(std::move(results)) {}

  Module& module() const { return trace_.module; }
  const std::string& op() const { return call_.op; }
  // The first result's, and the type in which a device computes it.
  const Shape& shape() const { return results_[0].shape; }
  DType dtype() const { return ComputeType(results_[0].dtype); }
  const std::vector<TensorType>& results() const { return results_; }

  // Whether the op has the argument, and it is not None.
  bool Has(const char* name) const;
  bool IsTensor(const char* name) const { return Find(name).kind == Argument::Kind::kTensor; }
  // Invalid for None. `Self` is the first argument, whatever its name.
  Value Tensor(const char* name);
  Value Self() { return Tensor(call_.arguments[0].name.c_str()); }
  std::vector<Value> Tensors(const char* name);
  // A tensor or a number, in that type.
  Value As(const char* name, DType dtype);
  double Number(const char* name, double absent = 0);
  int64_t Int(const char* name, int64_t absent = 0);
  bool Flag(const char* name) { return Number(name) != 0; }
  // A single number is a list of one.
  std::vector<double> Numbers(const char* name);
  Shape Ints(const char* name);
  std::string Text(const char* name, const char* absent = "");
  // As non-negative axes of that many. A tensor without axes takes 0 and -1.
  int Axis(const char* name, int rank);
  std::vector<int> AxesOf(const char* name, int rank);

  // For an argument that the result's shape and type make needless.
  void Ignore(const std::string& name) { read_.insert(name); }
  absl::Status CheckAllArgumentsRead() const;
  // That of the tensors that were read.
  Flow flow() const { return flow_; }

  // For an argument that the op changes, though it does not return it. No gradient passes.
  void Write(const char* name, Value value) { writes_.emplace_back(Find(name).index, value); }
  const std::vector<std::pair<int, Value>>& writes() const { return writes_; }

  // The results after the first, in order.
  void AddResult(Value value) { later_results_.push_back(value); }
  const std::vector<Value>& later_results() const { return later_results_; }

 private:
  const Argument& Find(const char* name) const;
  const Argument& Take(const char* name);
  Value Read(const Argument& tensor);

  const Call& call_;
  const Trace& trace_;
  const std::vector<TensorType> results_;
  std::set<std::string> read_;
  Flow flow_ = Flow::kNone;
  std::vector<Value> later_results_;
  std::vector<std::pair<int, Value>> writes_;  // With the numbers of their tensors.
};

// It gives the first result, which is then cast, rounded and broadcast to the type that PyTorch has
// found.
using Translator = std::function<Value(Translation&)>;
using OpTable = std::map<std::string, Translator>;

// One file for each family. A new op is a function and a line in its family's table.
OpTable PointwiseOps();
OpTable CreationOps();
OpTable ReductionOps();
OpTable IndexOps();
OpTable ScatterOps();
OpTable LayerOps();
OpTable ImageOps();

// These give a view for each result, of a first argument with that shape.
using Viewer = std::function<std::vector<View>(Translation&, const Shape& base)>;
const std::map<std::string, Viewer>& ViewOps();

}  // namespace pipeshard::aten
