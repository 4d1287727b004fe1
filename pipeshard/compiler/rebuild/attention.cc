// softmax(scale * q k^T + masks) v, in the forms that exporters write it.
#include <algorithm>
#include <cmath>
#include <set>

#include "pipeshard/compiler/rebuild/patterns.h"

namespace pipeshard {
namespace {

// Added to any score that occurs in practice, this leaves the key a weight of exactly zero.
constexpr double kMasked = -1e30;

// Something that is added to the scores.
struct Term {
  Value bias;
  // It stands for a selection of a finite number. That differs from a sum in the gradient of a
  // query that sees no key, so it is rebuilt only as the causal flag.
  bool must_be_causal = false;
};

struct Pieces {
  Value query;
  Value key;
  Value value;
  double scale = 1;
  bool causal = false;
  std::vector<Term> terms = {};
};

// Exporters swap the last axes of a key between two reshapes that merge batches and heads.
Value SwapLastAxes(Value x) {
  Shape shape = x.shape();
  std::swap(shape.back(), shape[shape.size() - 2]);
  if (Match<Broadcasting>(x) != nullptr) return Broadcast(SwapLastAxes(OperandOf(x)), shape);
  if (Match<Reshaping>(x) != nullptr) {
    const Value merged = OperandOf(x);
    const auto* transposition = Match<Transposition>(merged);
    if (transposition != nullptr && SwapsLastAxes(*transposition) && merged.dim(-1) == x.dim(-1) &&
        merged.dim(-2) == x.dim(-2)) {
      return Reshape(OperandOf(merged), shape);
    }
  }
  return SwapAxes(x, -1, -2);
}

// A factor of the scores' product as [..., length, width], with its scale moved into `scale`.
Value Unscaled(Value factor, bool swapped, double& scale) {
  const auto [rest, number] = WithoutScale(WithoutBroadcast(factor));
  scale *= number;
  const Value unscaled = Broadcast(rest, factor.shape());
  return swapped ? Unscaled(SwapLastAxes(unscaled), false, scale) : unscaled;
}

std::optional<Pieces> MatchScores(Value scores, int depth);

std::optional<Pieces> MatchSelection(Value scores, int depth) {
  for (int kept : {1, 2}) {
    const Value fill = OperandOf(scores, 3 - kept);
    const double number = ScalarOf(fill).value_or(0);
    if (!(number <= kMasked) || OperandOf(scores, kept).shape() != scores.shape()) continue;
    std::optional<Pieces> pieces = MatchScores(OperandOf(scores, kept), depth);
    if (!pieces) continue;
    const Value zero = ScalarLike(fill, 0);
    const Value bias = Select(OperandOf(scores), kept == 1 ? zero : fill, kept == 1 ? fill : zero);
    pieces->terms.push_back({bias, /*must_be_causal=*/std::isfinite(number)});
    return pieces;
  }
  return std::nullopt;
}

// Looks for the product under at most `depth` scales and masks.
std::optional<Pieces> MatchScores(Value scores, int depth) {
  if (const auto* product = Match<Product>(scores)) {
    Pieces pieces;
    pieces.query = Unscaled(OperandOf(scores, 0), product->transpose_a, pieces.scale);
    pieces.key = Unscaled(OperandOf(scores, 1), !product->transpose_b, pieces.scale);
    return pieces;
  }
  if (depth == 0) return std::nullopt;
  if (const auto [rest, factor] = WithoutScale(scores); rest != scores && factor > 0) {
    std::optional<Pieces> pieces = MatchScores(rest, depth - 1);
    if (!pieces) return std::nullopt;
    pieces->scale *= factor;
    for (Term& term : pieces->terms) term.bias = term.bias * factor;
    return pieces;
  }
  for (const auto& [rest, bias] : BothOrders(scores, proto::FN_ADD)) {
    if (rest.shape() != scores.shape()) continue;
    if (std::optional<Pieces> pieces = MatchScores(rest, depth - 1)) {
      pieces->terms.push_back({bias});
      return pieces;
    }
  }
  return IsFunction(scores, proto::FN_SELECT) ? MatchSelection(scores, depth - 1) : std::nullopt;
}

// Takes off the selection of 0 in place of NaN.
Value WithoutGuard(Value x) {
  if (!IsFunction(x, proto::FN_SELECT) || ScalarOf(OperandOf(x, 1)) != 0) return x;
  const Value guarded = OperandOf(x, 2);
  return OperandOf(x, 0) == IsNan(guarded) && guarded.shape() == x.shape() ? guarded : x;
}

std::optional<Pieces> MatchPieces(Value x) {
  constexpr int kMaxScoreSteps = 6;
  const auto* product = Match<Product>(x);
  if (product == nullptr || product->transpose_a || x.rank() < 3 || x.rank() > 4) return {};
  const Value weights = WithoutGuard(OperandOf(x, 0));
  if (Match<SoftmaxRows>(weights) == nullptr || NumElements(x.shape()) == 0) return {};
  std::optional<Pieces> pieces = MatchScores(OperandOf(weights), kMaxScoreSteps);
  if (!pieces || NumElements(pieces->key.shape()) == 0) return {};
  pieces->value = product->transpose_b ? SwapLastAxes(OperandOf(x, 1)) : OperandOf(x, 1);

  const auto as_heads = [&](Value part) {
    const Value ranked = WithRank(part, x.rank());
    return Reshape(
        ranked, {ranked.dim(0), x.rank() == 4 ? ranked.dim(1) : 1, ranked.dim(-2), ranked.dim(-1)});
  };
  for (Value* part : {&pieces->query, &pieces->key, &pieces->value}) {
    Shape shape = x.shape();
    std::copy(part->shape().end() - 2, part->shape().end(), shape.end() - 2);
    *part = as_heads(Broadcast(*part, shape));
  }
  for (Term& term : pieces->terms) term.bias = as_heads(term.bias);
  return pieces;
}

std::optional<Pieces> MatchWhole(Value x) {
  const auto* attending = Match<Attending>(x);
  if (attending == nullptr) return std::nullopt;
  Pieces pieces = {OperandOf(x, 0), OperandOf(x, 1), OperandOf(x, 2), attending->scale,
                   attending->causal};
  if (Module::Of(x).producer(Module::IdOf(x)).operands.size() > 3) {
    pieces.terms.push_back({OperandOf(x, 3)});
  }
  return pieces;
}

// The distinct heads of a key or value that repeats each of them for a group of query heads.
Value DistinctHeads(Value x) {
  if (WithoutBroadcast(x).dim(1) == 1) {
    return Broadcast(WithoutBroadcast(x), {x.dim(0), 1, x.dim(2), x.dim(3)});
  }
  if (Match<Reshaping>(x) == nullptr) return x;
  const Value repeated = OperandOf(x);
  const Value distinct = WithoutBroadcast(repeated);
  const Shape shape = {x.dim(0), repeated.dim(1), 1, x.dim(2), x.dim(3)};
  return distinct.shape() == shape && repeated.dim(1) * repeated.dim(2) == x.dim(1)
             ? Reshape(distinct, {x.dim(0), repeated.dim(1), x.dim(2), x.dim(3)})
             : x;
}

// Whether a bias can hide keys. One that is made of weights and modest constants cannot.
bool MayMask(Value bias) {
  const Module& module = Module::Of(bias);
  std::set<int> open = {Module::IdOf(bias)};
  while (!open.empty()) {
    const Node& node = module.producer(open.extract(std::prev(open.end())).value());
    const auto* state = node.As<StateSource>();
    const auto* constant = node.As<ConstantSource>();
    const auto is_huge = [](double element) { return std::abs(element) > std::sqrt(-kMasked); };
    if (node.As<InputSource>() != nullptr ||
        (state != nullptr &&
         module.tables().state[state->index].description.kind() == proto::State::MODEL_BUFFER) ||
        (constant != nullptr && std::ranges::any_of(constant->array.values, is_huge))) {
      return true;
    }
    open.insert(node.operands.begin(), node.operands.end());
  }
  return false;
}

// Drops the terms that are zero, and turns those that hide the future into the causal flag.
void SimplifyTerms(Pieces& pieces, MaskAnalysis& masks) {
  const auto bounds_of = [&](const Term& term) {
    return masks.Of(term.bias, pieces.query.dim(2), pieces.key.dim(2));
  };
  std::erase_if(pieces.terms, [&](const Term& term) {
    return bounds_of(term).past.IsExactly(0) && bounds_of(term).future.IsExactly(0);
  });
  const auto mask_count = [&] { return std::ranges::count_if(pieces.terms, MayMask, &Term::bias); };
  for (const Term& term : pieces.terms) {
    const MaskBounds bounds = bounds_of(term);
    // A finite number hides the future only from a query that is sure to see some other key.
    pieces.causal =
        pieces.causal || bounds.future.high == -INFINITY ||
        (bounds.future.high <= kMasked && bounds.past.IsExactly(0) && mask_count() == 1);
  }
  std::erase_if(pieces.terms, [&](const Term& term) {
    return pieces.causal && bounds_of(term).past.IsExactly(0);
  });
}

}  // namespace

Value RebuildAttention(Value x, MaskAnalysis& masks) {
  std::optional<Pieces> pieces = Match<Product>(x) != nullptr ? MatchPieces(x) : MatchWhole(x);
  if (!pieces) return {};
  SimplifyTerms(*pieces, masks);
  AttentionOptions options = {.scale = pieces->scale, .causal = pieces->causal};
  for (const Term& term : pieces->terms) {
    if (term.must_be_causal) return {};
    options.mask = options.mask.valid() ? options.mask + term.bias : term.bias;
  }
  const Value key = DistinctHeads(pieces->key);
  const Value value = DistinctHeads(pieces->value);
  const bool grouped = key.dim(1) == value.dim(1);
  return Reshape(Attention(pieces->query, grouped ? key : pieces->key,
                           grouped ? value : pieces->value, options),
                 x.shape());
}

}  // namespace pipeshard
