#include "pipeshard/compiler/ops/emit.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// Enough for shape arithmetic. Larger constant expressions run on the devices, once a step.
constexpr int64_t kMaxFoldedElements = 256;

std::vector<Value> FoldConstants(const Op& op, const std::vector<Value>& operands,
                                 const std::vector<TensorType>& types) {
  Operands arrays;
  for (Value operand : operands) {
    const auto* constant = Match<ConstantSource>(operand);
    if (constant == nullptr) return {};
    arrays.push_back(&constant->array);
  }
  std::vector<Array> results;
  for (const TensorType& type : types) {
    if (NumElements(type.shape) > kMaxFoldedElements) return {};
    results.emplace_back(type);
  }
  Module& module = Module::Of(operands[0]);
  const absl::Status status = op.Evaluate(arrays, results);
  std::vector<Value> values;
  for (Array& result : results) {
    RoundToType(result);
    values.push_back(status.ok() ? AddConstant(module, std::move(result))
                                 : module.Fail(status.message()));
  }
  return values;
}

// Sets the dimension that is exactly `factor` to 1. False if the factor is only part of one.
bool Shrink(const FactorRule::Dims& dims, int factor, Shape& shape) {
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (std::ranges::count(dims[dim], factor) == 0) continue;
    if (dims[dim].size() > 1) return false;
    shape[dim] = 1;
  }
  return true;
}

// The op's types with `factor` at size 1, if every operand only repeats itself along it.
std::optional<OpTypes> WithoutRepeats(const FactorRule& rule, int factor, OpTypes types,
                                      const std::vector<Value>& operands) {
  bool shrinks_an_operand = false;
  for (size_t i = 0; i < operands.size(); ++i) {
    Shape& shape = types.operands[i].shape;
    if (!Shrink(rule.operands[i], factor, shape)) return std::nullopt;
    if (shape == operands[i].shape()) continue;
    if (BroadcastShapes(WithoutBroadcast(operands[i]).shape(), shape) != shape) return std::nullopt;
    shrinks_an_operand = true;
  }
  for (size_t i = 0; i < types.results.size(); ++i) {
    const Shape whole = types.results[i].shape;
    Shape& shape = types.results[i].shape;
    if (!Shrink(rule.results[i], factor, shape) || shape == whole) return std::nullopt;
  }
  return shrinks_an_operand ? std::optional(types) : std::nullopt;
}

std::vector<Value> SinkBroadcast(const std::shared_ptr<const Op>& op,
                                 const std::vector<Value>& operands,
                                 const std::vector<TensorType>& results) {
  if (std::ranges::none_of(operands, Match<Broadcasting>)) return {};
  OpTypes types = {.results = results};
  for (Value operand : operands) types.operands.push_back(operand.type());
  const FactorRule rule = op->Factors(types).WithoutPositions();
  for (int factor = 0; factor < std::ssize(rule.factors); ++factor) {
    if (!rule.factors[factor].splittable) continue;
    const std::optional<OpTypes> small = WithoutRepeats(rule, factor, types, operands);
    if (!small) continue;
    std::vector<Value> values = operands;
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = Broadcast(WithoutBroadcast(values[i]), small->operands[i].shape);
    }
    values = Emit(op, values, small->results);
    for (size_t i = 0; i < values.size(); ++i) values[i] = Broadcast(values[i], results[i].shape);
    return values;
  }
  return {};
}

}  // namespace

bool Usable(const std::vector<Value>& values) {
  const auto first_valid = std::ranges::find_if(values, &Value::valid);
  if (first_valid == values.end()) return false;
  Module& module = Module::Of(*first_valid);
  for (Value value : values) {
    if (!value.valid() || &Module::Of(value) != &module) {
      module.Fail("an op was given an invalid value, or one from another graph");
      return false;
    }
  }
  return true;
}

std::optional<int> ResolveAxis(const char* op, Value x, int axis) {
  if (axis >= -x.rank() && axis < x.rank()) return axis < 0 ? axis + x.rank() : axis;
  Refuse(op, {x}, absl::StrCat("there is no axis ", axis));
  return std::nullopt;
}

Value Refuse(const std::string& op, const std::vector<Value>& operands, const std::string& why) {
  if (!Usable(operands)) return {};
  const std::string types = absl::StrJoin(operands, ", ", [](std::string* text, Value operand) {
    absl::StrAppend(text, operand.type().ToString());
  });
  return Module::Of(operands[0]).Fail(op, "(", types, "): ", why);
}

Value RefuseSecondDerivative(const Op& op, const GradientRequest& request) {
  return Refuse(op.ToString(), request.operands,
                "it has no gradient, so no second derivative can pass it");
}

std::vector<Value> Emit(const std::shared_ptr<const Op>& op, const std::vector<Value>& operands,
                        const std::vector<TensorType>& results) {
  if (!Usable(operands)) return std::vector<Value>(results.size());
  for (const TensorType& type : results) {
    if (const absl::Status status = CheckShape(type.shape); !status.ok()) {
      Refuse(op->ToString(), operands, std::string(status.message()));
      return std::vector<Value>(results.size());
    }
  }
  if (const Value simpler = op->Simplify(operands, results[0]); simpler.valid()) return {simpler};
  if (dynamic_cast<const OpWith<Broadcasting>*>(op.get()) == nullptr) {
    if (auto values = FoldConstants(*op, operands, results); !values.empty()) return values;
    if (auto values = SinkBroadcast(op, operands, results); !values.empty()) return values;
  }
  std::vector<int> ids(operands.size());
  std::ranges::transform(operands, ids.begin(), Module::IdOf);
  Module& module = Module::Of(operands[0]);
  return module.Handles(module.AppendOnce(op, std::move(ids), results).results);
}

}  // namespace pipeshard
