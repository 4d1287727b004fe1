#include "pipeshard/plan/backends/cuda_epilogues.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// Patterns over the values of a program that has one input.
class Patterns {
 public:
  using Pattern = std::function<bool(int value)>;

  explicit Patterns(const proto::Elementwise& program) : program_(program) {}

  static bool IsInput(int value) { return value == 0; }

  Pattern Number(double wanted) const {
    return [=, this](int value) {
      return Applies(value, proto::FN_CONSTANT) &&
             std::abs(StepOf(value).constant() / wanted - 1) < 1e-6;
    };
  }

  Pattern Of(proto::Function function, Pattern operand) const {
    return [=, this, operand = std::move(operand)](int value) {
      return Applies(value, function) && operand(StepOf(value).operands(0));
    };
  }

  // In either order.
  Pattern Of(proto::Function function, Pattern a, Pattern b) const {
    return [=, this, a = std::move(a), b = std::move(b)](int value) {
      if (!Applies(value, function)) return false;
      const auto& operands = StepOf(value).operands();
      return (a(operands[0]) && b(operands[1])) || (a(operands[1]) && b(operands[0]));
    };
  }

 private:
  const proto::Elementwise::Step& StepOf(int value) const { return program_.steps(value - 1); }
  bool Applies(int value, proto::Function function) const {
    return value > 0 && StepOf(value).function() == function &&
           IsFloat(ToDType(StepOf(value).type()));
  }

  const proto::Elementwise& program_;
};

bool IsGeluTanh(const proto::Elementwise& program) {
  using proto::FN_MUL;
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  const Patterns is(program);
  const Patterns::Pattern x = Patterns::IsInput;
  const Patterns::Pattern factor =
      is.Of(proto::FN_ADD, is.Of(FN_MUL, is.Of(FN_MUL, x, x), is.Number(0.044715 * kSlope)),
            is.Number(kSlope));
  return is.Of(FN_MUL, x, is.Of(proto::FN_SIGMOID, is.Of(FN_MUL, x, factor)))(program.results(0));
}

bool IsDenseAndAligned(const proto::View& view) {
  constexpr int64_t kAlignment = 16;
  return view.type() == proto::BFLOAT16 && IsDense(view.shape(), view.strides()) &&
         view.offset() % kAlignment == 0;
}

}  // namespace

bool IsGeluEpilogue(const proto::Kernel& product, const proto::Kernel& program) {
  constexpr int64_t kRowMultiple = 8;
  if (!product.has_matmul() || !program.has_elementwise() || program.inputs_size() != 1 ||
      program.outputs_size() != 1 || product.accumulate() || ProductAddend(product) != nullptr ||
      ProductFactor(product) != nullptr) {
    return false;
  }
  const proto::View& sums = product.outputs(0);
  const proto::View& read = program.inputs(0);
  const proto::View& result = program.outputs(0);
  const auto is_in_the_way = [&](const proto::View& view) { return Overlap(view, result); };
  return sums.shape_size() == 2 && sums.shape(1) % kRowMultiple == 0 &&
         NumElements(sums.shape()) > 0 && NumElements(product.inputs(0).shape()) > 0 &&
         product.inputs(0).type() == proto::BFLOAT16 &&
         product.inputs(1).type() == proto::BFLOAT16 && IsDenseAndAligned(sums) &&
         IsDenseAndAligned(read) && IsDenseAndAligned(result) && read.slot() == sums.slot() &&
         ByteRange(read) == ByteRange(sums) && !is_in_the_way(sums) &&
         std::ranges::none_of(product.inputs(), is_in_the_way) && IsGeluTanh(program.elementwise());
}

}  // namespace pipeshard
