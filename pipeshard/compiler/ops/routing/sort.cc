// The order of a sort. The sorted values are a lookup with it, which gives their gradient.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// Along the last axis.
class SortOp : public OpWith<Sorting> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override {
    return attributes().descending ? "sort(descending)" : "sort";
  }

  FactorRule Factors(const OpTypes& types) const override {
    const size_t rank = types.results[0].shape.size();
    const std::string pattern = Letters(rank, rank - 1);
    return FactorRule::FromPatterns(types, {pattern}, {pattern});
  }

  Value Gradient(const GradientRequest& /*request*/, int /*operand*/) const override { return {}; }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    const Array& x = *operands[0];
    const int64_t count = results[0].dim(-1);
    std::vector<int64_t> order(x.dim(-1));
    for (int64_t row = 0; row * count < results[0].size(); ++row) {
      const auto key = [&](int64_t place) {
        const double value = x[row * x.dim(-1) + place];
        return std::isnan(value) ? std::pair(1, 0.0) : std::pair(0, value);
      };
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int64_t a, int64_t b) {
        return attributes().descending ? key(a) > key(b) : key(a) < key(b);
      });
      for (int64_t i = 0; i < count; ++i)
        results[0][row * count + i] = static_cast<double>(order[i]);
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    proto::Kernel kernel;
    kernel.mutable_sort()->set_descending(attributes().descending);
    emitter.Emit(kernel, {emitter.DenseOperand(0, AsRows(emitter.operand_shape(0)))},
                 {emitter.Result(0, AsRows(emitter.result_shape(0)))});
  }
};

}  // namespace

Value SortedPlaces(Value x, int axis, int64_t count, bool descending) {
  if (!Usable({x}) || !ResolveAxis("sort", x, axis)) return {};
  if (count < 0 || count > x.dim(axis))
    return Refuse("sort", {x}, absl::StrCat("the axis does not have ", count, " elements"));
  const Value rows = SwapAxes(x.dtype() == DType::kBool ? Cast(x, DType::kInt64) : x, axis, -1);
  Shape shape = rows.shape();
  shape.back() = count;
  return SwapAxes(Emit<SortOp>(Sorting{descending}, {rows}, {DType::kInt64, shape}), axis, -1);
}

}  // namespace pipeshard
