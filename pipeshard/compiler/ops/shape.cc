// Ops that rearrange elements.
#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// An op that only changes how its operand's memory is seen.
template <typename Attributes>
class ViewOp : public OpWith<Attributes> {
 public:
  using OpWith<Attributes>::OpWith;

  bool IsView() const final { return true; }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const final {
    const Strided view = *Apply(Strided::Dense(operands[0]->type), results[0].type.shape);
    std::ranges::transform(view.Positions(), results[0].values.begin(),
                           [&](int64_t position) { return (*operands[0])[position]; });
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const final {
    const Shape& shape = emitter.result_shape(0);
    const std::optional<Strided> view = Apply(emitter.Operand(0), shape);
    emitter.SetResult(0, view ? *view : emitter.DenseOperand(0, shape));
  }

 private:
  // Never nothing for a dense source.
  virtual std::optional<Strided> Apply(const Strided& source, const Shape& shape) const = 0;
};

// For slicing and joining. Along `axis`, every tensor is a whole number of equal blocks, which
// `boundary` also respects. The blocks cannot be parted, but all of them split alike, so the heads
// of a fused projection stay a factor.
FactorRule InBlocks(const OpTypes& types, int axis, int64_t boundary) {
  const std::string pattern = Letters(types.results[0].shape.size(), axis);
  FactorRule rule =
      FactorRule::FromPatterns(types, std::vector(types.operands.size(), pattern), {pattern});
  int64_t block = std::gcd(boundary, types.results[0].shape[axis]);
  for (const TensorType& type : types.operands) block = std::gcd(block, type.shape[axis]);
  if (block <= 1 || types.results[0].shape[axis] == 0) return rule;
  const int inside = rule.AddFactor({block});
  const auto factors_of = [&](const TensorType& type) {
    return std::vector{rule.AddFactor({type.shape[axis] / block, /*splittable=*/false}), inside};
  };
  for (size_t i = 0; i < types.operands.size(); ++i)
    rule.operands[i][axis] = factors_of(types.operands[i]);
  rule.results[0][axis] = factors_of(types.results[0]);
  return rule;
}

// Hands out a shape's elements as factors, from the outermost dimension in.
class FactorCursor {
 public:
  explicit FactorCursor(const Shape& shape) : left_(shape), dims_(shape.size()) {}

  // What is left of the first dimension that has anything left; 1 at the end.
  int64_t Peek() {
    while (dim_ < left_.size() && left_[dim_] == 1) ++dim_;
    return dim_ < left_.size() ? left_[dim_] : 1;
  }
  void Take(int factor, int64_t size) {
    dims_[dim_].push_back(factor);
    left_[dim_] /= size;
  }
  int64_t TakeRestOfDim(FactorRule& rule) {
    const int64_t size = Peek();
    Take(rule.AddFactor({.size = size, .splittable = false}), size);
    return size;
  }
  const FactorRule::Dims& dims() const { return dims_; }

 private:
  Shape left_;
  FactorRule::Dims dims_;
  size_t dim_ = 0;
};

class ReshapeOp : public ViewOp<Reshaping> {
 public:
  using ViewOp::ViewOp;

  std::string ToString() const override { return "reshape"; }

  FactorRule Factors(const OpTypes& types) const override {
    FactorRule rule;
    FactorCursor from(types.operands[0].shape);
    FactorCursor to(types.results[0].shape);
    while (NumElements(types.results[0].shape) > 0 && from.Peek() > 1) {
      if (const int64_t common = std::gcd(from.Peek(), to.Peek()); common > 1) {
        const int factor = rule.AddFactor({common});
        from.Take(factor, common);
        to.Take(factor, common);
        continue;
      }
      // As in [3,2] -> [2,3]: the two sides share nothing until they have covered the same
      // elements.
      int64_t from_size = from.TakeRestOfDim(rule);
      int64_t to_size = 1;
      while (from_size != to_size) {
        if (from_size < to_size) {
          from_size *= from.TakeRestOfDim(rule);
        } else {
          to_size *= to.TakeRestOfDim(rule);
        }
      }
    }
    rule.operands = {from.dims()};
    rule.results = {to.dims()};
    return rule;
  }

  Value Simplify(const std::vector<Value>& operands, const TensorType& result) const override {
    const Value x = operands[0];
    if (x.shape() == result.shape) return x;
    return Match<Reshaping>(x) != nullptr ? Reshape(OperandOf(x), result.shape) : Value();
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    return Reshape(request.gradient, request.operands[0].shape());
  }

 private:
  std::optional<Strided> Apply(const Strided& source, const Shape& shape) const override {
    return source.Reshaped(shape);
  }
};

// It lasts only until the gradients are there: see WithoutDetaching.
class DetachOp : public ViewOp<Detaching> {
 public:
  using ViewOp::ViewOp;

  std::string ToString() const override { return "detach"; }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string pattern = Letters(types.results[0].shape.size());
    return FactorRule::FromPatterns(types, {pattern}, {pattern});
  }

  Value Simplify(const std::vector<Value>& operands, const TensorType& result) const override {
    const bool is_needless = !IsFloat(result.dtype) || Match<Detaching>(operands[0]) != nullptr;
    return is_needless ? operands[0] : Value();
  }

  Value Gradient(const GradientRequest& /*request*/, int /*operand*/) const override { return {}; }

 private:
  std::optional<Strided> Apply(const Strided& source, const Shape& /*shape*/) const override {
    return source;
  }
};

// Its operand has its rank.
class BroadcastOp : public ViewOp<Broadcasting> {
 public:
  using ViewOp::ViewOp;

  std::string ToString() const override { return "broadcast"; }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string pattern = Letters(types.results[0].shape.size());
    return FactorRule::FromPatterns(types, {pattern}, {pattern});
  }

  Value Simplify(const std::vector<Value>& operands, const TensorType& result) const override {
    const Value x = operands[0];
    if (x.shape() == result.shape) return x;
    return Match<Broadcasting>(x) != nullptr ? Broadcast(OperandOf(x), result.shape) : Value();
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    return SumTo(request.gradient, request.operands[0].shape());
  }

 private:
  std::optional<Strided> Apply(const Strided& source, const Shape& shape) const override {
    return source.BroadcastTo(shape);
  }
};

class TransposeOp : public ViewOp<Transposition> {
 public:
  using ViewOp::ViewOp;

  std::string ToString() const override {
    return absl::StrCat("transpose(", absl::StrJoin(permutation(), ","), ")");
  }

  FactorRule Factors(const OpTypes& types) const override {
    const std::string from = Letters(permutation().size());
    std::string to;
    for (int axis : permutation()) to += from[axis];
    return FactorRule::FromPatterns(types, {from}, {to});
  }

  Value Simplify(const std::vector<Value>& operands, const TensorType& /*result*/) const override {
    if (std::ranges::is_sorted(permutation())) return operands[0];
    const auto* inner = Match<Transposition>(operands[0]);
    if (inner == nullptr) return {};
    std::vector<int> both = permutation();
    for (int& axis : both) axis = inner->permutation[axis];
    return Transpose(OperandOf(operands[0]), both);
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    return Transpose(request.gradient, InversePermutation(permutation()));
  }

 private:
  const std::vector<int>& permutation() const { return attributes().permutation; }

  std::optional<Strided> Apply(const Strided& source, const Shape& /*shape*/) const override {
    return source.Transposed(permutation());
  }
};

class SliceOp : public ViewOp<Slicing> {
 public:
  using ViewOp::ViewOp;

  std::string ToString() const override {
    return absl::StrCat("slice(axis=", attributes().axis, ",begin=", attributes().begin, ")");
  }

  FactorRule Factors(const OpTypes& types) const override {
    return InBlocks(types, attributes().axis, attributes().begin);
  }

  Value Simplify(const std::vector<Value>& operands, const TensorType& result) const override {
    const Value x = operands[0];
    if (x.shape() == result.shape) return x;
    const auto [axis, begin, whole] = attributes();
    const auto* concatenation = Match<Concatenation>(x);
    if (concatenation == nullptr || concatenation->axis != axis) return {};
    // A slice that lies within one part needs no concatenation.
    int64_t first = begin;
    for (int part = 0; result.shape[axis] > 0 && first >= 0; ++part) {
      const int64_t size = OperandOf(x, part).dim(axis);
      const int64_t end = first + result.shape[axis];
      if (end <= size) return Slice(OperandOf(x, part), axis, first, end);
      first -= size;
    }
    return {};
  }

  Value Gradient(const GradientRequest& request, int /*operand*/) const override {
    const auto [axis, begin, whole] = attributes();
    const int64_t after = whole - begin - request.gradient.dim(axis);
    return Pad(request.gradient, axis, begin, after);
  }

 private:
  std::optional<Strided> Apply(const Strided& source, const Shape& shape) const override {
    const auto [axis, begin, whole] = attributes();
    const int64_t block = std::max<int64_t>(std::gcd(begin, whole), 1);
    const int64_t first = begin == 0 ? 0 : begin / block * (source.shape[axis] / (whole / block));
    return source.Sliced(axis, first, first + shape[axis]);
  }
};

class ConcatOp : public OpWith<Concatenation> {
 public:
  using OpWith::OpWith;

  std::string ToString() const override { return absl::StrCat("concat(axis=", axis(), ")"); }
  FactorRule Factors(const OpTypes& types) const override { return InBlocks(types, axis(), 0); }

  Value Simplify(const std::vector<Value>& operands, const TensorType& /*result*/) const override {
    return operands.size() == 1 ? operands[0] : Value();
  }

  Value Gradient(const GradientRequest& request, int operand) const override {
    int64_t begin = 0;
    for (int i = 0; i < operand; ++i) begin += request.operands[i].dim(axis());
    return Slice(request.gradient, axis(), begin, begin + request.operands[operand].dim(axis()));
  }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    int64_t begin = 0;
    for (const Array* part : operands) {
      const int64_t end = begin + part->dim(axis());
      const auto positions = Strided::Dense(results[0].type).Sliced(axis(), begin, end).Positions();
      for (int64_t i = 0; i < part->size(); ++i) results[0][positions[i]] = (*part)[i];
      begin = end;
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& emitter) const override {
    const Strided result = emitter.Result(0, emitter.result_shape(0));
    int64_t begin = 0;
    for (int i = 0; i < std::ssize(emitter.types().operands); ++i) {
      const int64_t end = begin + emitter.operand_shape(i)[axis()];
      emitter.Copy(emitter.Operand(i), result.Sliced(axis(), begin, end));
      begin = end;
    }
  }

 private:
  int axis() const { return attributes().axis; }
};

}  // namespace

Value Detach(Value x) { return Emit<DetachOp>(Detaching{}, {x}, x.type()); }

Value Reshape(Value x, Shape shape) {
  const std::string refusal = "it cannot become " + ShapeToString(shape);
  const auto open = std::ranges::find(shape, -1);
  if (open != shape.end()) *open = 1;
  if (!CheckShape(shape).ok()) return Refuse("reshape", {x}, refusal);
  if (open != shape.end())
    *open = NumElements(x.shape()) / std::max<int64_t>(NumElements(shape), 1);
  if (NumElements(shape) != NumElements(x.shape())) return Refuse("reshape", {x}, refusal);
  return Emit<ReshapeOp>(Reshaping{}, {x}, {x.dtype(), shape});
}

Value WithRank(Value x, int rank) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), std::max(rank - x.rank(), 0), 1);
  return Reshape(x, shape);
}

std::optional<Shape> BroadcastShapes(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return BroadcastShapes(b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = shape[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    if (b[i] != 1 && b[i] != size) return std::nullopt;
  }
  return shape;
}

Value Broadcast(Value x, const Shape& shape) {
  if (BroadcastShapes(x.shape(), shape) != shape) {
    return Refuse("broadcast", {x}, "it cannot become " + ShapeToString(shape));
  }
  const Value ranked = WithRank(x, static_cast<int>(shape.size()));
  return Emit<BroadcastOp>(Broadcasting{}, {ranked}, {x.dtype(), shape});
}

Value WithoutBroadcast(Value x) { return Match<Broadcasting>(x) != nullptr ? OperandOf(x) : x; }

std::shared_ptr<const Op> SliceOpOf(const Slicing& slicing) {
  return std::make_shared<SliceOp>(slicing);
}

std::shared_ptr<const Op> ConcatOpOf(int axis) {
  return std::make_shared<ConcatOp>(Concatenation{axis});
}

std::vector<int> Axes(int rank) {
  std::vector<int> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

std::vector<int> InversePermutation(const std::vector<int>& permutation) {
  std::vector<int> inverse(permutation.size());
  for (int i = 0; i < std::ssize(permutation); ++i) inverse[permutation[i]] = i;
  return inverse;
}

Value Transpose(Value x, const std::vector<int>& permutation) {
  std::vector<int> axes = permutation;
  Shape shape;
  for (int& axis : axes) {
    if (axis < 0) axis += x.rank();
    shape.push_back(x.dim(axis));
  }
  if (!std::ranges::is_permutation(axes, Axes(x.rank()))) {
    return Refuse("transpose", {x},
                  absl::StrCat(absl::StrJoin(permutation, ","), " is not an order of its axes"));
  }
  return Emit<TransposeOp>(Transposition{axes}, {x}, {x.dtype(), shape});
}

Value SwapAxes(Value x, int first, int second) {
  const std::optional<int> a = ResolveAxis("transpose", x, first);
  const std::optional<int> b = ResolveAxis("transpose", x, second);
  if (!a || !b) return {};
  std::vector<int> permutation = Axes(x.rank());
  std::swap(permutation[*a], permutation[*b]);
  return Transpose(x, permutation);
}

bool SwapsLastAxes(const Transposition& transposition) {
  std::vector<int> permutation = transposition.permutation;
  if (permutation.size() < 2) return false;
  std::swap(permutation.back(), permutation[permutation.size() - 2]);
  return std::ranges::is_sorted(permutation);
}

Value Slice(Value x, int axis, int64_t begin, int64_t end) {
  const std::optional<int> resolved = ResolveAxis("slice", x, axis);
  if (!resolved) return {};
  if (begin < 0 || begin > end || end > x.dim(axis)) {
    return Refuse("slice", {x}, absl::StrCat("axis ", axis, " has no ", begin, " up to ", end));
  }
  Shape shape = x.shape();
  shape[*resolved] = end - begin;
  return Emit<SliceOp>(Slicing{*resolved, begin, x.dim(axis)}, {x}, {x.dtype(), shape});
}

Value Concat(const std::vector<Value>& parts, int axis) {
  if (!Usable(parts)) return {};
  const std::optional<int> resolved = ResolveAxis("concat", parts[0], axis);
  if (!resolved) return {};
  TensorType type = parts[0].type();
  int64_t total = 0;
  std::vector<Value> kept;
  for (Value part : parts) {
    type.shape[*resolved] = part.dim(axis);
    if (part.type() != type) return Refuse("concat", parts, "they differ in more than one axis");
    total = std::min(total + part.dim(axis), kMaxElements + 1);
    if (part.dim(axis) > 0) kept.push_back(part);
  }
  type.shape[*resolved] = total;
  return kept.empty() ? parts[0] : Emit<ConcatOp>(Concatenation{*resolved}, kept, type);
}

Value Pad(Value x, int axis, int64_t before, int64_t after) {
  if (!ResolveAxis("pad", x, axis)) return {};
  const auto zeros = [&](int64_t size) {
    TensorType type = x.type();
    type.shape[axis < 0 ? axis + x.rank() : axis] = size;
    return Zeros(Module::Of(x), type);
  };
  return Concat({zeros(before), x, zeros(after)}, axis);
}

}  // namespace pipeshard
