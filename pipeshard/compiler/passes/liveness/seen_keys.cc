#include "pipeshard/compiler/passes/liveness/seen_keys.h"

#include <cmath>

#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/plan/kernels/bounds.h"

namespace pipeshard {
namespace {

constexpr int kTokenDim = 2;
constexpr int kKeyDim = 3;  // Of a mask.

bool VariesOnlyByKey(Value mask) {
  return mask.dim(1) == 1 && mask.dim(kTokenDim) == 1 && mask.dim(kKeyDim) > 1;
}

Value Both(Value a, Value b) { return a.valid() && b.valid() ? Minimum(a, b) : a.valid() ? a : b; }

// A finite bias hides a key only from queries that also see a far better one.
Value ShownByBias(Value bias, bool causal) {
  const Value good = Cast(Less(ScalarLike(bias, kMaskedBias / 10), bias), DType::kFloat32);
  const Value rivals = causal ? CumSum(good, kKeyDim, /*reverse=*/false) : Sum(good, {kKeyDim});
  const Value limit =
      Select(IsPositive(rivals), ScalarLike(bias, kMaskedBias), ScalarLike(bias, -INFINITY));
  return Not(LessEqual(bias, limit));
}

// What must be true of a key for that bool of the mask's program to be so.
Value KeyConditions(const AttentionParts& attention, int value) {
  const int step = value - static_cast<int>(attention.mask_inputs.size());
  if (step < 0) {
    const Value input = attention.mask_inputs[value];
    return input.dtype() == DType::kBool && VariesOnlyByKey(input) ? input : Value();
  }
  const proto::Elementwise::Step& both = attention.attending.mask->steps(step);
  if (both.type() != proto::BOOL ||
      (both.function() != proto::FN_MIN && both.function() != proto::FN_MUL)) {
    return {};
  }
  const Value first = KeyConditions(attention, both.operands(0));
  return Both(first, KeyConditions(attention, both.operands(1)));
}

// For the form select(condition, anything, -infinity).
Value ShownByProgram(const AttentionParts& attention) {
  const proto::Elementwise& program = attention.attending.mask.value();
  const auto step_of = [&](int value) {
    const int step = value - static_cast<int>(attention.mask_inputs.size());
    return step < 0 ? proto::Elementwise::Step() : program.steps(step);
  };
  const proto::Elementwise::Step last = step_of(program.results(0));
  if (last.function() != proto::FN_SELECT) return {};
  const proto::Elementwise::Step other = step_of(last.operands(2));
  const bool hides = other.function() == proto::FN_CONSTANT && other.constant() == -INFINITY;
  return hides ? KeyConditions(attention, last.operands(0)) : Value();
}

Value ShownByMask(const AttentionParts& attention) {
  Value shown;
  if (attention.attending.mask) shown = ShownByProgram(attention);
  if (attention.bias.valid() && VariesOnlyByKey(attention.bias))
    shown = ShownByBias(attention.bias, attention.attending.causal);
  return shown.valid() ? Reshape(shown, {shown.dim(0), 1, shown.dim(kKeyDim), 1}) : shown;
}

}  // namespace

Value SeenKeys::Find(const AttentionParts& attention, const LiveSet& queries) {
  const Value shown = ShownByMask(attention);
  const Shape& shape = attention.query.shape();
  if (!attention.attending.causal || queries.is_all() || queries.VariesAlong(shape, 1) ||
      shape[kTokenDim] != attention.key.dim(kTokenDim)) {
    return shown;
  }
  const Value prefix = UpToLastOf(queries, shape);
  const Value seen = Both(shown, prefix);
  prefixes_[Module::IdOf(seen)] = prefix;
  return seen;
}

Value SeenKeys::UpToLastOf(const LiveSet& queries, const Shape& shape) {
  std::map<int, Value> distinct;
  for (const Value part : queries.Parts(shape)) {
    Value& prefix = prefixes_[Module::IdOf(part)];
    if (!prefix.valid())
      prefix = IsPositive(CumSum(Cast(part, DType::kFloat32), kTokenDim, /*reverse=*/true));
    distinct[Module::IdOf(prefix)] = prefix;
  }
  Value all;
  for (const auto& [id, prefix] : distinct) all = all.valid() ? Maximum(all, prefix) : prefix;
  return all;
}

}  // namespace pipeshard
