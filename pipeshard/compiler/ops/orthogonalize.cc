#include "pipeshard/compiler/ops/orthogonalize.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "pipeshard/compiler/ops/emit.h"

namespace pipeshard {
namespace {

// An elementwise program of two inputs, which are its values 0 and 1.
class PairProgram {
 public:
  int Step(proto::Function function, std::initializer_list<int> operands, double constant = 0) {
    proto::Elementwise::Step& step = *kernel_.mutable_elementwise()->add_steps();
    step.set_function(function);
    step.mutable_operands()->Assign(operands.begin(), operands.end());
    step.set_constant(constant);
    return 1 + kernel_.elementwise().steps_size();
  }
  int Constant(double value) { return Step(proto::FN_CONSTANT, {}, value); }

  // The rounding is a step, so that it stays where the program is merged into its reader.
  Strided Run(Emitter& emitter, int result, const std::vector<Strided>& inputs) {
    const int rounded = Step(proto::FN_ROUND_TO_BFLOAT16, {result});
    kernel_.mutable_elementwise()->add_results(rounded);
    Strided output = emitter.Allocate({DType::kBFloat16, inputs[0].shape});
    emitter.Emit(kernel_, inputs, {output});
    return output;
  }

 private:
  proto::Kernel kernel_;
};

// The iteration's arithmetic as kernels, on [matrices, rows, columns].
struct KernelMatrices {
  using Matrix = Strided;

  static Strided Transposed(const Strided& x) { return x.Transposed({0, 2, 1}); }

  Strided Normalized(const Strided& x, double epsilon) const {
    const int64_t count = x.shape[0];
    const Strided squares = emitter.Allocate({DType::kFloat32, {count, 1}});
    proto::Kernel sum;
    sum.mutable_reduce()->set_kind(proto::Reduce::SUM_OF_SQUARES);
    emitter.Emit(sum, {emitter.Dense(x, {count, x.shape[1] * x.shape[2], 1})}, {squares});
    PairProgram program;
    const int norm = program.Step(proto::FN_ROUND_TO_BFLOAT16, {program.Step(proto::FN_SQRT, {1})});
    const int divisor = program.Step(proto::FN_MAX, {norm, program.Constant(epsilon)});
    return program.Run(emitter, program.Step(proto::FN_DIV, {0, divisor}),
                       {x, emitter.Dense(squares, {count, 1, 1}).BroadcastTo(x.shape)});
  }

  Strided Multiply(const Strided& a, const Strided& b, DType dtype) const {
    Strided product = emitter.Allocate({dtype, {a.shape[0], a.shape[1], b.shape[2]}});
    proto::Kernel kernel;
    kernel.mutable_matmul();
    emitter.Emit(kernel, {a, b}, {product});
    return product;
  }

  Strided Combine(double a, const Strided& x, double b, const Strided& y) const {
    PairProgram program;
    const int first = program.Step(proto::FN_MUL, {0, program.Constant(a)});
    const int second = program.Step(proto::FN_MUL, {1, program.Constant(b)});
    return program.Run(emitter, program.Step(proto::FN_ADD, {first, second}), {x, y});
  }

  Emitter& emitter;
};

// The same for the reference, on one matrix.
struct ReferenceMatrices {
  using Matrix = Array;

  static Array Rounded(Array x) {
    x.type.dtype = DType::kBFloat16;
    return Array(x.ToTensor());
  }

  static Array Transposed(const Array& x) {
    Array result(TensorType{x.type.dtype, {x.dim(1), x.dim(0)}});
    for (int64_t i = 0; i < x.size(); ++i) result[i % x.dim(1) * x.dim(0) + i / x.dim(1)] = x[i];
    return result;
  }

  static Array Normalized(Array x, double epsilon) {
    Array norm(TensorType{DType::kFloat32, {}});
    for (double element : x.values) norm[0] = std::hypot(norm[0], element);
    const double divisor = std::max(Rounded(norm)[0], epsilon);
    for (double& element : x.values) element /= divisor;
    return Rounded(std::move(x));
  }

  static Array Multiply(const Array& a, const Array& b, DType dtype) {
    const int64_t depth = a.dim(1);
    const int64_t columns = b.dim(1);
    Array product(TensorType{DType::kFloat32, {a.dim(0), columns}});
    for (int64_t i = 0; i < product.size(); ++i) {
      for (int64_t k = 0; k < depth; ++k)
        product[i] += a[i / columns * depth + k] * b[k * columns + i % columns];
    }
    return dtype == DType::kFloat32 ? product : Rounded(product);
  }

  static Array Combine(double a, Array x, double b, const Array& y) {
    for (int64_t i = 0; i < x.size(); ++i) x[i] = a * x[i] + b * y[i];
    return Rounded(std::move(x));
  }
};

// The Gram matrix is that of the shorter side.
template <typename Math>
typename Math::Matrix Iterate(const Math& math, typename Math::Matrix x, bool is_tall,
                              const Orthogonalizing& how) {
  const auto [a, b, c] = how.coefficients;
  x = math.Normalized(x, how.epsilon);
  for (int step = 0; step < how.steps; ++step) {
    const auto wide = is_tall ? Math::Transposed(x) : x;
    const auto gram = math.Multiply(wide, Math::Transposed(wide), DType::kBFloat16);
    const auto factor = math.Combine(b, gram, c, math.Multiply(gram, gram, DType::kFloat32));
    x = math.Combine(a, x, 1,
                     is_tall ? math.Multiply(x, Math::Transposed(factor), DType::kFloat32)
                             : math.Multiply(factor, x, DType::kFloat32));
  }
  return x;
}

class OrthogonalizeOp : public GradientOp<Orthogonalizing> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override {
    const auto& [rows, coefficients, steps, epsilon] = attributes();
    return absl::StrFormat("orthogonalize(rows=%d,steps=%d,%.9g,%.9g,%.9g,%.9g)", rows, steps,
                           coefficients[0], coefficients[1], coefficients[2], epsilon);
  }

  FactorRule Factors(const OpTypes& types) const override {
    FactorRule rule;
    const int matrices = rule.AddFactor({types.results[0].shape[0] / attributes().rows});
    const int rows = rule.AddFactor({.size = attributes().rows, .splittable = false});
    rule.operands = rule.results = {{{matrices, rows}, {}}};
    return rule;
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    Array x(TensorType{DType::kFloat32, {attributes().rows, operands[0]->dim(1)}});
    for (int64_t first = 0; first < operands[0]->size(); first += x.size()) {
      std::copy_n(operands[0]->values.begin() + first, x.size(), x.values.begin());
      const Array result = Iterate(ReferenceMatrices(), ReferenceMatrices::Rounded(x),
                                   x.dim(0) > x.dim(1), attributes());
      std::ranges::copy(result.values, results[0].values.begin() + first);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    const Shape& stack = emitter.result_shape(0);
    const Shape shape = {stack[0] / attributes().rows, attributes().rows, stack[1]};
    Strided x = emitter.DenseOperand(0, shape);
    if (x.dtype != DType::kBFloat16) {
      const Strided wide = std::exchange(x, emitter.Allocate({DType::kBFloat16, shape}));
      emitter.Copy(wide, x);
    }
    x = Iterate(KernelMatrices{emitter}, x, shape[1] > shape[2], attributes());
    emitter.SetResult(0, emitter.Dense(x, stack));
  }
};

}  // namespace

Value Orthogonalize(Value matrices, const Orthogonalizing& how) {
  if (NumElements(matrices.shape()) == 0) return matrices;
  return Emit<OrthogonalizeOp>(how, {matrices}, matrices.type());
}

}  // namespace pipeshard
