// Matrix products.
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/kernels/kernel_check.h"

namespace pipeshard {
namespace {

struct Skipped {
  proto::MatMul::Skipping kind = proto::MatMul::NOTHING;
  Value live = {};
};

Value MakeProduct(Value a, bool transpose_a, Value b, bool transpose_b, Skipped skipped = {});

Shape BatchOf(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

// An operand as the product reads it: transposed if asked, and with the result's batch dimensions.
Strided AsFactor(Strided matrix, bool transposed, const Shape& result) {
  const size_t last = result.size() - 1;
  if (transposed) {
    std::swap(matrix.shape[last - 1], matrix.shape[last]);
    std::swap(matrix.strides[last - 1], matrix.strides[last]);
  }
  Shape shape = BatchOf(result);
  shape.insert(shape.end(), {matrix.shape[last - 1], matrix.shape[last]});
  return matrix.BroadcastTo(shape);
}

// Its operands have one rank, of at least 2. A third, if there is one, says what is live, or else
// is a scalar factor.
class MatMulOp : public OpWith<Product> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override {
    return absl::StrCat("matmul(", transposed(0) ? "T" : "N", transposed(1) ? "T" : "N",
                        std::array{"", ",live rows", ",live terms"}[skips()], ")");
  }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string batch = Letters(types.results[0].shape.size() - 2);
    return FactorRule::FromPatterns(
        types,
        {batch + (transposed(0) ? "km" : "mk"), batch + (transposed(1) ? "nk" : "kn"),
         std::array{"", "m", "k"}[skips()]},
        {batch + "mn"});
  }

  bool HasProducts() const override { return true; }

  // Absorbing a transpose gives a weight's gradient the weight's own layout.
  Value Simplify(const std::vector<Value>& operands, const TensorType& /*result*/) const override {
    const auto is_swapped = [](Value x) {
      const auto* transposition = Match<Transposition>(x);
      return transposition != nullptr && SwapsLastAxes(*transposition);
    };
    const Value a = operands[0];
    const Value b = operands[1];
    const Skipped same = {skips(), operands.back()};
    if (is_swapped(a)) return MakeProduct(OperandOf(a), !transposed(0), b, transposed(1), same);
    if (is_swapped(b)) return MakeProduct(a, transposed(0), OperandOf(b), !transposed(1), same);
    return {};
  }

  Value Gradient(const GradientRequest& request, int operand) const override {
    const Value g = request.gradient;
    const Value other = request.operands[1 - operand];
    const bool other_transposed = transposed(1 - operand);
    const bool own_transposed = transposed(operand);
    Skipped skipped;
    if (skips() == proto::MatMul::ROWS && !transposed(0))
      skipped = {operand == 0 ? proto::MatMul::ROWS : proto::MatMul::TERMS, request.operands[2]};
    const Value full =
        (operand == 0) != own_transposed
            ? MakeProduct(g, own_transposed, other, other_transposed == own_transposed, skipped)
            : MakeProduct(other, other_transposed == own_transposed, g, own_transposed, skipped);
    return SumTo(full, request.operands[operand].shape());
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    Array& result = results[0];
    const Strided a = AsFactor(Strided::Dense(operands[0]->type), transposed(0), result.type.shape);
    const Strided b = AsFactor(Strided::Dense(operands[1]->type), transposed(1), result.type.shape);
    const std::vector<int64_t> a_at = a.Positions();
    const std::vector<int64_t> b_at = b.Positions();
    const int64_t depth = a.shape.back();
    const int64_t columns = result.dim(-1);
    for (int64_t i = 0; i < result.size(); ++i) {
      const int64_t row = i / columns;
      const int64_t batch = row / result.dim(-2);
      for (int64_t k = 0; k < depth; ++k) {
        if (has_live() && (*operands[2])[skips() == proto::MatMul::ROWS ? row : k] == 0) continue;
        result[i] += (*operands[0])[a_at[row * depth + k]] *
                     (*operands[1])[b_at[(batch * depth + k) * columns + i % columns]];
      }
      if (operands.size() > 2 && !has_live()) result[i] *= (*operands[2])[0];
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    const Shape& shape = emitter.result_shape(0);
    std::vector<Strided> factors;
    for (int i = 0; i < 2; ++i) {
      Strided matrix = emitter.Operand(i);
      if (!IsRowOrColumnMajor(matrix.shape, matrix.strides)) {
        matrix = emitter.Dense(matrix, matrix.shape);
      }
      factors.push_back(AsFactor(matrix, transposed(i), shape));
    }
    if (emitter.types().operands.size() > 2)
      factors.push_back(emitter.DenseOperand(2, emitter.operand_shape(2)));
    proto::Kernel kernel;
    kernel.mutable_matmul()->set_skips(skips());
    emitter.Emit(kernel, factors, {emitter.Result(0, shape)});
  }

  bool CanAccumulate() const override { return true; }

 private:
  proto::MatMul::Skipping skips() const { return attributes().skips; }
  bool has_live() const { return skips() != proto::MatMul::NOTHING; }
  bool transposed(int operand) const {
    return operand == 0 ? attributes().transpose_a : attributes().transpose_b;
  }
};

Value MakeProduct(Value a, bool transpose_a, Value b, bool transpose_b, Skipped skipped) {
  if (!Usable({a, b})) return {};
  std::optional<Shape> shape = BroadcastShapes(BatchOf(a.shape()), BatchOf(b.shape()));
  if (!shape) return Refuse("matmul", {a, b}, "the batch dimensions do not broadcast");
  shape->insert(shape->end(), {a.dim(transpose_a ? -1 : -2), b.dim(transpose_b ? -2 : -1)});
  std::vector operands = {a, b};
  if (skipped.kind != proto::MatMul::NOTHING) operands.push_back(skipped.live);
  return Emit<MatMulOp>(Product{transpose_a, transpose_b, skipped.kind}, operands,
                        {DType::kFloat32, *shape});
}

}  // namespace

Value ProductOfLiveRows(const Product& product, Value a, Value b, Value live) {
  return MakeProduct(a, product.transpose_a, b, product.transpose_b, {proto::MatMul::ROWS, live});
}

Value MatMul(Value a, Value b) {
  if (a.dtype() != DType::kFloat32 || b.dtype() != DType::kFloat32) {
    return Refuse("matmul", {a, b}, "it takes floats");
  }
  if (a.rank() == 0 || b.rank() == 0 || a.dim(-1) != b.dim(b.rank() == 1 ? -1 : -2)) {
    return Refuse("matmul", {a, b}, "the inner sizes differ");
  }
  if (b.rank() <= 2) {  // One large product, and one sum for the gradient of b.
    Shape shape(a.shape().begin(), a.shape().end() - 1);
    if (b.rank() == 2) shape.push_back(b.dim(1));
    const Value columns = Reshape(b, {b.dim(0), b.dim(1)});
    return Reshape(MakeProduct(Reshape(a, AsRows(a.shape())), false, columns, false), shape);
  }
  const int rank = std::max(a.rank(), b.rank());
  const Value product = MakeProduct(WithRank(a, rank), false, WithRank(b, rank), false);
  if (a.rank() > 1 || !product.valid()) return product;
  Shape shape = product.shape();
  shape.erase(shape.end() - 2);
  return Reshape(product, shape);
}

Value Linear(Value x, Value weight, Value bias) {
  if (weight.rank() != 2 || weight.dim(1) != x.dim(-1)) {
    return Refuse("linear", {x, weight}, "the weight must be [out, in]");
  }
  const Value product = MatMul(x, Transpose(weight, {1, 0}));
  return bias.valid() ? product + bias : product;
}

}  // namespace pipeshard
