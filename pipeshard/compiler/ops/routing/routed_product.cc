// Products in which the data picks each row's matrix. Rows stay in the order of their tokens, and
// only the kernel sorts them, so tokens split as they do in any other op.
#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/kernels/routed_shape.h"

namespace pipeshard {
namespace {

// Calls `visit(i, w, j)` for each term of the product, with its places in x, in the matrices and in
// y.
template <typename Visit>
absl::Status ForEachTerm(const Array& x, const Array& matrices, const Array& y,
                         const Array& experts, bool is_transposed, const Visit& visit) {
  const int64_t k = experts.dim(1);
  const int64_t m = x.dim(2);
  const int64_t n = y.dim(2);
  for (int64_t slot = 0; slot < experts.size(); ++slot) {
    const int64_t expert = SaturateToInt64(experts[slot]);
    if (expert == kNoExpert) continue;
    if (expert < 0 || expert >= matrices.dim(0))
      return InvalidArgument("index ", expert, " is out of range for ", matrices.dim(0),
                             " entries");
    const auto row_of = [&](const Array& rows) { return rows.dim(1) == k ? slot : slot / k; };
    for (int64_t i = 0; i < m; ++i) {
      for (int64_t j = 0; j < n; ++j)
        visit(row_of(x) * m + i, expert * m * n + (is_transposed ? j * m + i : i * n + j),
              row_of(y) * n + j);
    }
  }
  return absl::OkStatus();
}

// x, dy and experts -> [e,m,n].
class RoutedWeightGradientOp : public GradientOp<Routing> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return "routed_weight_gradient"; }
  bool HasProducts() const override { return true; }
  bool CanAccumulate() const override { return true; }

  FactorRule Factors(const OpTypes& types) const override {
    FactorRule rule = FactorRule::FromPatterns(types, {"t_m", "t_n", "t_"}, {"emn"});
    rule.NeedsPosition(rule.results[0][0]);
    return rule;
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[0];
    const Array& dy = *operands[1];
    return ForEachTerm(x, results[0], dy, *operands[2], /*is_transposed=*/false,
                       [&](int64_t i, int64_t w, int64_t j) { results[0][w] += x[i] * dy[j]; });
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    proto::RoutedProduct& options = *kernel.mutable_routed_weight_gradient();
    if (const auto tiles = emitter.ResultTiles(0, 0)) *options.mutable_experts() = *tiles;
    const auto dense = [&](int index) {
      return emitter.DenseOperand(index, emitter.operand_shape(index));
    };
    emitter.Emit(kernel, {dense(0), dense(1), dense(2)},
                 {emitter.Result(0, emitter.result_shape(0))});
  }
};

class RoutedProductOp : public OpWith<Routing> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override {
    return attributes().is_transposed ? "routed_product(T)" : "routed_product(N)";
  }
  bool HasProducts() const override { return true; }

  FactorRule Factors(const OpTypes& types) const override {
    FactorRule rule = FactorRule::FromPatterns(
        types, {"t_m", attributes().is_transposed ? "enm" : "emn", "t_"}, {"t_n"});
    rule.NeedsPosition(rule.operands[1][0]);
    return rule;
  }

  // Absorbing a transpose gives the weights' gradient their own layout.
  Value Simplify(const std::vector<Value>& operands, const TensorType& result) const override {
    const auto* transposition = Match<Transposition>(operands[1]);
    if (transposition == nullptr || !SwapsLastAxes(*transposition)) return {};
    return Emit<RoutedProductOp>(Routing{!attributes().is_transposed},
                                 {operands[0], OperandOf(operands[1]), operands[2]}, result);
  }

  Value Gradient(const GradientRequest& request, int operand) const override {
    const std::vector<Value>& given = request.operands;
    const bool is_transposed = attributes().is_transposed;
    if (operand == 0)
      return Emit<RoutedProductOp>(Routing{!is_transposed}, {request.gradient, given[1], given[2]},
                                   given[0].type());
    std::vector operands = {given[0], request.gradient, given[2]};
    if (is_transposed) std::swap(operands[0], operands[1]);
    return Emit<RoutedWeightGradientOp>(Routing{.gives_matrices = true}, operands, given[1].type());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[0];
    const Array& matrices = *operands[1];
    return ForEachTerm(
        x, matrices, results[0], *operands[2], attributes().is_transposed,
        [&](int64_t i, int64_t w, int64_t j) { results[0][j] += x[i] * matrices[w]; });
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    proto::RoutedProduct& options = *kernel.mutable_routed_product();
    if (const auto tiles = emitter.OperandTiles(1, 0)) *options.mutable_experts() = *tiles;
    Strided matrices = emitter.Operand(1);
    if (!IsRowOrColumnMajor(matrices.shape, matrices.strides))
      matrices = emitter.Dense(matrices, matrices.shape);
    if (attributes().is_transposed) matrices = matrices.Transposed({0, 2, 1});
    const auto dense = [&](int index) {
      return emitter.DenseOperand(index, emitter.operand_shape(index));
    };
    emitter.Emit(kernel, {dense(0), matrices, dense(2)},
                 {emitter.Result(0, emitter.result_shape(0))});
  }
};

}  // namespace

std::optional<FactorRule::Part> ExpertPartOf(const FactorRule& routed) {
  const auto found = std::ranges::find_if(routed.factors, &FactorRule::Factor::needs_position);
  if (found == routed.factors.end() || found->size == 1) return std::nullopt;
  return FactorRule::Part{static_cast<int>(found - routed.factors.begin()), found->size};
}

Value RoutedProduct(Value x, Value matrices, Value experts, bool sums_slots) {
  if (!Usable({x, matrices, experts})) return {};
  if (x.dtype() != DType::kFloat32 || matrices.dtype() != DType::kFloat32 ||
      experts.dtype() != DType::kInt64 || x.rank() != 3 || matrices.rank() != 3 ||
      experts.rank() != 2 || x.dim(0) != experts.dim(0) || experts.dim(1) == 0 ||
      (x.dim(1) != 1 && x.dim(1) != experts.dim(1)) || x.dim(2) != matrices.dim(1)) {
    return Refuse("routed_product", {x, matrices, experts},
                  "it takes [tokens, k or 1, in], [experts, in, out] and integers [tokens, k]");
  }
  return Emit<RoutedProductOp>(
      Routing{}, {x, matrices, experts},
      {DType::kFloat32, {x.dim(0), sums_slots ? 1 : experts.dim(1), matrices.dim(2)}});
}

}  // namespace pipeshard
