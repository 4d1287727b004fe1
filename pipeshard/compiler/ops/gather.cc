// Lookups by index, and their gradient.
#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// For each element of `rows`[g,i,c], the position in `table`[g or 1,n,c] that `indices` names.
absl::StatusOr<std::vector<int64_t>> TablePositions(const Array& table, const Array& indices,
                                                    const Array& rows, Gathering gathering) {
  const int64_t length = table.dim(1);
  const int64_t width = table.dim(2);
  std::vector<int64_t> positions;
  for (int64_t row = 0; row < rows.dim(0) * rows.dim(1); ++row) {
    const int64_t given = SaturateToInt64(indices[row % indices.size()]);
    const int64_t index = given < 0 && gathering.wrap_negative ? given + length : given;
    if (index < 0 || index >= length) {
      return InvalidArgument("index ", given, " is out of range for ", length, " entries");
    }
    const int64_t group = row / rows.dim(1) % table.dim(0);
    for (int64_t c = 0; c < width; ++c) positions.push_back((group * length + index) * width + c);
  }
  return positions;
}

void LowerIndexing(Emitter& emitter, const proto::Kernel& kernel) {
  emitter.Emit(kernel,
               {emitter.DenseOperand(0, emitter.operand_shape(0)),
                emitter.DenseOperand(1, emitter.operand_shape(1))},
               {emitter.Result(0, emitter.result_shape(0))});
}

struct Scattering {
  Gathering gathering;
};

class ScatterAddOp : public OpWith<Scattering> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override {
    return attributes().gathering.wrap_negative ? "scatter_add(wrap)" : "scatter_add";
  }

  FactorRule Factors(const OpTypes& types) const override {
    FactorRule rule = FactorRule::FromPatterns(types, {"gic", "gi"}, {"gnc"});
    rule.NeedsPosition(rule.results[0][1]);
    return rule;
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    const Value rows =
        GatherRows(request.gradient, request.operands[1], attributes().gathering.wrap_negative);
    return Broadcast(rows, request.operands[0].shape());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& rows = *operands[0];
    ASSIGN_OR_RETURN(const auto positions,
                     TablePositions(results[0], *operands[1], rows, attributes().gathering));
    for (int64_t i = 0; i < rows.size(); ++i) results[0][positions[i]] += rows[i];
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    kernel.mutable_scatter_add()->set_wrap_negative(attributes().gathering.wrap_negative);
    if (const auto tiles = emitter.ResultTiles(0, 1))
      *kernel.mutable_scatter_add()->mutable_table() = *tiles;
    LowerIndexing(emitter, kernel);
  }

  bool CanAccumulate() const override { return true; }
};

class GatherOp : public OpWith<Gathering> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override {
    return attributes().wrap_negative ? "gather(wrap)" : "gather";
  }

  FactorRule Factors(const OpTypes& types) const override {
    FactorRule rule = FactorRule::FromPatterns(types, {"gnc", "gi"}, {"gic"});
    rule.NeedsPosition(rule.operands[0][1]);
    return rule;
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    return Emit<ScatterAddOp>(Scattering{attributes()}, {request.gradient, request.operands[1]},
                              request.operands[0].type());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& table = *operands[0];
    ASSIGN_OR_RETURN(const auto positions,
                     TablePositions(table, *operands[1], results[0], attributes()));
    for (int64_t i = 0; i < results[0].size(); ++i) results[0][i] = table[positions[i]];
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    kernel.mutable_gather()->set_wrap_negative(attributes().wrap_negative);
    if (const auto tiles = emitter.OperandTiles(0, 1))
      *kernel.mutable_gather()->mutable_table() = *tiles;
    LowerIndexing(emitter, kernel);
  }
};

}  // namespace

Value GatherRows(Value table, Value indices, bool wrap_negative) {
  if (indices.dtype() != DType::kInt64) {
    return Refuse("gather", {table, indices}, "the indices must be integers");
  }
  const std::optional<Shape> groups = BroadcastShapes({table.dim(0)}, {indices.dim(0)});
  if (table.rank() != 3 || indices.rank() != 2 || !groups) {
    return Refuse("gather", {table, indices}, "the shapes do not match");
  }
  return Emit<GatherOp>(Gathering{wrap_negative}, {table, indices},
                        {table.dtype(), {groups->front(), indices.dim(1), table.dim(2)}});
}

Value ScatterRows(Value rows, Value indices, int64_t length) {
  return Emit<ScatterAddOp>(Scattering{{.wrap_negative = false}}, {rows, indices},
                            {rows.dtype(), {rows.dim(0), length, rows.dim(2)}});
}

Value Take(Value table, Value indices, int axis, bool wrap_negative) {
  const std::optional<int> resolved = ResolveAxis("gather", table, axis);
  if (!resolved) return {};
  const auto at_axis = table.shape().begin() + *resolved;
  Shape shape(table.shape().begin(), at_axis);
  const Shape after(at_axis + 1, table.shape().end());
  const Value rows = GatherRows(Reshape(table, {NumElements(shape), *at_axis, NumElements(after)}),
                                Reshape(indices, {1, NumElements(indices.shape())}), wrap_negative);
  shape.insert(shape.end(), indices.shape().begin(), indices.shape().end());
  shape.insert(shape.end(), after.begin(), after.end());
  return Reshape(rows, shape);
}

Value Embedding(Value table, Value indices) {
  return Take(table, indices, 0, /*wrap_negative=*/false);
}

}  // namespace pipeshard
