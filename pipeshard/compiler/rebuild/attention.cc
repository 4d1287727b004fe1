// softmax(scale * q k^T + masks) v, in the forms that exporters write it.
#include <algorithm>
#include <cmath>
#include <set>

#include "pipeshard/compiler/layers/attention.h"
#include "pipeshard/compiler/layers/formulas.h"
#include "pipeshard/compiler/rebuild/patterns.h"

namespace pipeshard {
namespace {

// A selection of this number or less, in place of a score, leaves no weight beside any real score.
constexpr double kSelectedAway = -1e4;

Shape LeadingOf(Value x) { return Dims(x, 0, x.rank() - 2); }

// Something that is added to the scores.
struct Term {
  Value bias;
  Shape leading;  // Of the scores, at the time.
  // Unless it is 0, the term stands for a selection of this number in place of scores. If that is
  // finite it differs from a sum for a query that sees no key: no gradient reaches its scores.
  double fill = 0;
};

bool HasFiniteFill(const Term& term) { return term.fill != 0 && std::isfinite(term.fill); }

struct Pieces {
  void Add(Value bias, Value scores, double fill = 0) {
    terms.push_back({bias, LeadingOf(scores), fill});
  }

  AttentionParts parts;
  double scale = 1;
  double soft_cap = 0;
  Shape leading = {};  // Of the product of queries and keys.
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

// Whether it leaves the elements in their order, as einsum's moves of unit axes do.
bool KeepsOrder(Value x) {
  const auto* transposition = Match<Transposition>(x);
  if (transposition == nullptr) return Match<Reshaping>(x) != nullptr;
  std::vector<int> axes = transposition->permutation;
  std::erase_if(axes, [&](int axis) { return OperandOf(x).dim(axis) == 1; });
  return std::ranges::is_sorted(axes);
}

// Takes off views that only regroup batches and heads.
Value WithoutRegrouping(Value x) {
  Value found = x;
  for (Value inner = x; KeepsOrder(inner);) {
    inner = OperandOf(inner);
    if (inner.rank() >= 3 && inner.dim(-1) == x.dim(-1) && inner.dim(-2) == x.dim(-2))
      found = inner;
  }
  return found;
}

std::optional<Pieces> MatchSelection(Value scores, int depth) {
  for (int kept : {1, 2}) {
    const double number = ScalarOf(OperandOf(scores, 3 - kept)).value_or(0);
    if (!(number <= kSelectedAway) || OperandOf(scores, kept).shape() != scores.shape()) continue;
    std::optional<Pieces> pieces = MatchScores(OperandOf(scores, kept), depth);
    if (!pieces) continue;
    const Value zero = ScalarLike(scores, 0);
    const Value fill = ScalarLike(scores, number);
    pieces->Add(Select(OperandOf(scores), kept == 1 ? zero : fill, kept == 1 ? fill : zero), scores,
                number);
    return pieces;
  }
  return std::nullopt;
}

std::optional<Pieces> MatchSoftCap(Value scores, int depth) {
  std::optional<Pieces> pieces = MatchScores(OperandOf(scores), depth);
  if (!pieces || !pieces->terms.empty() || pieces->soft_cap > 0) return std::nullopt;
  pieces->soft_cap = 1;
  return pieces;
}

// Looks for the product under at most `depth` scales, caps and masks.
std::optional<Pieces> MatchScores(Value scores, int depth) {
  scores = WithoutRegrouping(scores);
  if (const auto* product = Match<Product>(scores)) {
    Pieces pieces;
    pieces.leading = LeadingOf(scores);
    pieces.parts.query = Unscaled(OperandOf(scores, 0), product->transpose_a, pieces.scale);
    pieces.parts.key = Unscaled(OperandOf(scores, 1), !product->transpose_b, pieces.scale);
    return pieces;
  }
  if (depth == 0) return std::nullopt;
  if (const auto [rest, factor] = WithoutScale(scores); rest != scores && factor > 0) {
    std::optional<Pieces> pieces = MatchScores(rest, depth - 1);
    if (!pieces) return std::nullopt;
    pieces->scale *= factor;
    pieces->soft_cap *= factor;
    for (Term& term : pieces->terms) {
      term.bias = term.bias * factor;
      term.fill *= factor;
    }
    return pieces;
  }
  for (const auto& [rest, bias] : BothOrders(scores, proto::FN_ADD)) {
    if (rest.shape() != scores.shape()) continue;
    if (std::optional<Pieces> pieces = MatchScores(rest, depth - 1)) {
      pieces->Add(bias, scores);
      return pieces;
    }
  }
  if (IsFunction(scores, proto::FN_SUB) && OperandOf(scores).shape() == scores.shape()) {
    std::optional<Pieces> pieces = MatchScores(OperandOf(scores), depth - 1);
    if (pieces) pieces->Add(-OperandOf(scores, 1), scores);
    return pieces;
  }
  if (IsFunction(scores, proto::FN_TANH)) return MatchSoftCap(scores, depth - 1);
  return IsFunction(scores, proto::FN_SELECT) ? MatchSelection(scores, depth - 1) : std::nullopt;
}

// Takes off the subtraction of each row's largest, which changes no softmax.
Value WithoutShift(Value x) {
  if (!IsFunction(x, proto::FN_SUB)) return x;
  const Value rest = OperandOf(x);
  Value shift = OperandOf(x, 1);
  if (Match<Detaching>(shift) != nullptr) shift = OperandOf(shift);
  if (shift.dim(-1) != 1 || rest.shape() != x.shape()) return x;
  return shift == Largest(rest, {-1}) || shift == FirstExtreme(rest, Largest, x.rank() - 1) ? rest
                                                                                            : x;
}

// What goes into a softmax that gives these weights, and zeros where it would give NaN.
Value ScoresOf(Value weights) {
  const bool is_guarded =
      IsFunction(weights, proto::FN_SELECT) && ScalarOf(OperandOf(weights, 1)) == 0;
  const Value softmax = is_guarded ? OperandOf(weights, 2) : weights;
  if (Match<SoftmaxRows>(softmax) == nullptr || softmax.shape() != weights.shape()) return {};
  const Value scores = OperandOf(softmax);
  if (!is_guarded || OperandOf(weights) == IsNan(softmax)) return WithoutShift(scores);
  const Value masked = IsFunction(scores, proto::FN_SELECT) ? OperandOf(scores, 2) : Value();
  const bool is_of_seen_keys = IsFunction(masked, proto::FN_ADD) &&
                               SoftmaxOfSeenKeys(masked, OperandOf(masked, 1)) == weights;
  return is_of_seen_keys ? masked : Value();
}

// Sinks are a first or a last column of the scores, which the weights then leave out.
std::optional<Pieces> MatchWeights(Value weights) {
  constexpr int kMaxScoreSteps = 8;
  const auto* slicing = Match<Slicing>(weights);
  Value scores = ScoresOf(slicing == nullptr ? weights : OperandOf(weights));
  if (!scores.valid()) return std::nullopt;
  if (slicing == nullptr) return MatchScores(scores, kMaxScoreSteps);
  const auto* joining = Match<Concatenation>(scores);
  if (joining == nullptr || slicing->axis != scores.rank() - 1 || joining->axis != slicing->axis ||
      slicing->whole != weights.dim(-1) + 1) {
    return std::nullopt;
  }
  const auto own = static_cast<int>(slicing->begin);
  if (OperandOf(scores, own).shape() != weights.shape() || OperandOf(scores, 1 - own).dim(-1) != 1)
    return std::nullopt;
  std::optional<Pieces> pieces = MatchScores(OperandOf(scores, own), kMaxScoreSteps);
  if (pieces) pieces->parts.sinks = WithoutBroadcast(OperandOf(scores, 1 - own));
  return pieces;
}

// The batches and the heads: as the model has them at any point, or else with all but the first
// leading dimension as heads.
Shape HeadsOf(const Pieces& pieces, Value result) {
  for (const Term& term : pieces.terms) {
    if (term.leading.size() == 2) return term.leading;
  }
  if (pieces.leading.size() == 2) return pieces.leading;
  return {result.dim(0), SizeOfDims(result, 1, result.rank() - 2)};
}

std::optional<Pieces> MatchPieces(Value x) {
  const auto* product = Match<Product>(x);
  if (product->transpose_a || x.rank() < 3 || NumElements(x.shape()) == 0) return {};
  Value weights = WithoutRegrouping(OperandOf(x, 0));
  const auto dropout = MatchDropout(weights);
  if (dropout) weights = WithoutRegrouping(dropout->first);
  std::optional<Pieces> pieces = MatchWeights(weights);
  if (!pieces || NumElements(pieces->parts.key.shape()) == 0) return {};
  if (NumElements(pieces->leading) != NumElements(LeadingOf(x))) return {};
  const Shape heads = HeadsOf(*pieces, x);
  const auto in_heads = [&](Value part, const Shape& leading) {
    return Broadcast(WithLeading(part, leading, heads),
                     {heads[0], heads[1], part.dim(-2), part.dim(-1)});
  };
  AttentionParts& parts = pieces->parts;
  parts.query = in_heads(parts.query, pieces->leading);
  parts.key = in_heads(parts.key, pieces->leading);
  parts.value = in_heads(product->transpose_b ? SwapLastAxes(OperandOf(x, 1)) : OperandOf(x, 1),
                         LeadingOf(x));
  if (parts.sinks.valid()) parts.sinks = WithLeading(parts.sinks, LeadingOf(weights), heads);
  if (dropout) parts.dropout = dropout->second;
  for (Term& term : pieces->terms) term.bias = WithLeading(term.bias, term.leading, heads);
  return pieces;
}

std::optional<Pieces> MatchWhole(Value x) {
  const auto* attending = Match<Attending>(x);
  if (attending == nullptr) return std::nullopt;
  Module& module = Module::Of(x);
  Pieces pieces = {
      AttentionParts::Of(*attending, module.Handles(module.producer(Module::IdOf(x)).operands)),
      attending->scale, attending->soft_cap};
  if (const Value bias = std::exchange(pieces.parts.bias, {}); bias.valid()) pieces.Add(bias, x);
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
    const auto is_huge = [](double element) { return std::abs(element) > std::sqrt(-kMaskedBias); };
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
  bool& causal = pieces.parts.attending.causal;
  const auto bounds_of = [&](const Term& term) {
    return masks.Of(term.bias, pieces.parts.query.dim(2), pieces.parts.key.dim(2));
  };
  std::erase_if(pieces.terms, [&](const Term& term) {
    return bounds_of(term).past.IsExactly(0) && bounds_of(term).future.IsExactly(0);
  });
  const auto mask_count = [&] { return std::ranges::count_if(pieces.terms, MayMask, &Term::bias); };
  const auto is_refilled = [&](const Term& term) {
    return std::any_of(&term + 1, std::as_const(pieces.terms).data() + pieces.terms.size(),
                       HasFiniteFill);
  };
  for (const Term& term : pieces.terms) {
    const MaskBounds bounds = bounds_of(term);
    // A finite number hides the future only from a query that is sure to see some other key.
    causal = causal || (bounds.future.high == -INFINITY && !is_refilled(term)) ||
             (bounds.future.high <= kMaskedBias && bounds.past.IsExactly(0) && mask_count() == 1);
  }
  std::erase_if(pieces.terms,
                [&](const Term& term) { return causal && bounds_of(term).past.IsExactly(0); });
}

// Whether each entry that no selection replaces is sure to outweigh all that one does.
bool FillsHideKeys(const std::vector<Term>& terms) {
  return std::ranges::none_of(terms, HasFiniteFill) ||
         std::ranges::all_of(
             terms, [](const Term& term) { return term.fill != 0 || !MayMask(term.bias); });
}

// If all terms select one number, its size does not matter. Kernels skip what a huge one hides.
void DeepenFills(std::vector<Term>& terms) {
  const auto is_like_first = [&](const Term& term) {
    return HasFiniteFill(term) && term.fill == terms[0].fill;
  };
  if (!std::ranges::all_of(terms, is_like_first)) return;
  for (Term& term : terms) {
    if (term.fill > 10 * kMaskedBias) term.bias = term.bias * (10 * kMaskedBias / term.fill);
  }
}

// Zeros in place of the queries that keep no key, through which no gradient then passes. Attention
// over values of 1 finds them, in linear memory.
Value WithoutBlindQueries(const AttentionParts& parts, Value is_kept) {
  const Value mask = WithRank(WithoutBroadcast(is_kept), 4);
  const auto filled = [&](double number, Value like) {
    return Broadcast(ScalarLike(like, number), {mask.dim(0), mask.dim(1), like.dim(2), 1});
  };
  const Value zero = ScalarLike(parts.query, 0);
  const Value sees = Attention(filled(0, parts.query), filled(0, parts.key), filled(1, parts.key),
                               {.causal = parts.attending.causal, .mask = mask});
  return Select(Equal(sees, zero), zero, parts.query);
}

void ApplyTerms(const std::vector<Term>& terms, AttentionParts& parts) {
  Value is_kept;
  for (const Term& term : terms) {
    if (term.fill == 0) {
      parts.bias = parts.bias.valid() ? parts.bias + term.bias : term.bias;
      continue;
    }
    const Value keeps = Equal(term.bias, ScalarLike(term.bias, 0));
    parts.bias = parts.bias.valid() ? Select(keeps, parts.bias, term.bias) : term.bias;
    is_kept = is_kept.valid() ? Minimum(is_kept, keeps) : keeps;
  }
  if (std::ranges::any_of(terms, HasFiniteFill)) parts.query = WithoutBlindQueries(parts, is_kept);
}

}  // namespace

Value RebuildAttention(Value x, MaskAnalysis& masks) {
  std::optional<Pieces> pieces = Match<Product>(x) != nullptr ? MatchPieces(x) : MatchWhole(x);
  if (!pieces) return {};
  if (!std::ranges::all_of(pieces->terms, [](const Term& term) {
        return term.fill == 0 || term.fill <= kSelectedAway;
      }))
    return {};
  DeepenFills(pieces->terms);
  SimplifyTerms(*pieces, masks);
  if (!FillsHideKeys(pieces->terms)) return {};
  AttentionParts& parts = pieces->parts;
  parts.attending.scale = static_cast<float>(pieces->scale);
  parts.attending.soft_cap = static_cast<float>(pieces->soft_cap);
  ApplyTerms(pieces->terms, parts);
  const Value key = DistinctHeads(parts.key);
  const Value value = DistinctHeads(parts.value);
  if (key.dim(1) == value.dim(1)) std::tie(parts.key, parts.value) = std::pair(key, value);
  return Reshape(Attend(parts), x.shape());
}

}  // namespace pipeshard
