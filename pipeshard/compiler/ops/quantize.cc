#include "pipeshard/compiler/ops/quantize.h"

#include <algorithm>
#include <cmath>

namespace pipeshard {
namespace {

proto::Kernel MultiplyKernel() {
  proto::Kernel kernel;
  proto::Elementwise::Step& step = *kernel.mutable_elementwise()->add_steps();
  step.set_function(proto::FN_MUL);
  step.add_operands(0);
  step.add_operands(1);
  kernel.mutable_elementwise()->add_results(2);
  return kernel;
}

// It is not pointwise, so it reads x as stored, and a recomputation gets the same bits. Only for a
// GPU may the program that makes x take it in, and then x is not rounded first.
class Quantize : public GradientOp<Quantizing> {
 public:
  using GradientOp::GradientOp;

  std::string ToString() const override { return "quantize"; }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string pattern = Letters(types.results[0].shape.size());
    FactorRule rule = FactorRule::FromPatterns(types, {pattern, ""}, {pattern, ""});
    for (FactorRule::Factor& factor : rule.factors) factor.reduction = Partial::Kind::kMax;
    return rule;
  }

  // It reads x twice.

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[0];
    double& amax = results[1][0];
    for (int64_t i = 0; i < x.size(); ++i) {
      results[0][i] = x[i] * (*operands[1])[0];
      amax = std::isnan(x[i]) ? x[i] : std::max(amax, std::abs(x[i]));
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    const Shape& shape = emitter.result_shape(0);
    const Strided x = emitter.DenseOperand(0, shape);
    proto::Kernel measure;
    measure.mutable_reduce()->set_kind(proto::Reduce::MAX_ABS);
    emitter.Emit(measure, {emitter.Dense(x, {1, NumElements(shape), 1})},
                 {emitter.Result(1, {1, 1})});
    const Strided scaled = emitter.Allocate(emitter.types().results[0]);
    emitter.Emit(MultiplyKernel(), {x, emitter.Operand(1).BroadcastTo(shape)}, {scaled});
    emitter.SetResult(0, scaled);
  }
};

}  // namespace

std::shared_ptr<const Op> QuantizeOp() { return std::make_shared<Quantize>(Quantizing{}); }

}  // namespace pipeshard
