#include "pipeshard/compiler/rebuild/mask_bounds.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

// A stored mask is read up to a length of 2048.
constexpr int64_t kMaxLeafElements = 1 << 22;

// Whether each element comes from operands' elements at the same query and key.
bool KeepsPositions(Value x) {
  if (Match<Reshaping>(x) != nullptr) {
    return OperandOf(x).dim(-1) == x.dim(-1) && OperandOf(x).dim(-2) == x.dim(-2);
  }
  return Match<Broadcasting>(x) != nullptr || Match<PointwiseFunction>(x) != nullptr;
}

// A row or a column is small enough to be evaluated, whatever makes it.
bool IsLeaf(Value x) {
  return Match<Broadcasting>(x) == nullptr &&
         (x.dim(-1) == 1 || x.dim(-2) == 1 || !KeepsPositions(x));
}

// The ops that make a mask, from the values whose elements are known or unknowable.
class Expression {
 public:
  explicit Expression(Value root) : module_(Module::Of(root)) {
    std::vector<int> open = {Module::IdOf(root)};
    while (!open.empty()) {
      const Value value = module_.Handle(open.back());
      open.pop_back();
      const auto [entry, is_new] = terms_.try_emplace(Module::IdOf(value));
      if (!is_new) continue;
      Term& term = entry->second;
      if (IsLeaf(value)) {
        term.elements = ConstantValue(value, kMaxLeafElements);
        continue;
      }
      term.operands = module_.producer(Module::IdOf(value)).operands;
      open.insert(open.end(), term.operands.begin(), term.operands.end());
    }
  }

  // Over these queries and keys, and all of the leading dimensions.
  Bounds Over(Interval queries, Interval keys) {
    if (queries.size() <= 0 || keys.size() <= 0) return kEmptyBounds;
    for (auto& [id, term] : terms_) {
      const Value value = module_.Handle(id);
      term.bounds =
          term.elements ? Scan(value, *term.elements, queries, keys) : Derive(value, term);
    }
    return terms_.rbegin()->second.bounds;
  }

 private:
  struct Term {
    std::optional<Array> elements;
    std::vector<int> operands;
    Bounds bounds = kUnknownBounds;
  };

  static Bounds Scan(Value value, const Array& elements, Interval queries, Interval keys) {
    const int64_t rows = value.dim(-2);
    const int64_t columns = value.dim(-1);
    if (rows == 1) queries = {0, 1};
    if (columns == 1) keys = {0, 1};
    Bounds bounds = kEmptyBounds;
    for (int64_t first = 0; first < elements.size(); first += rows * columns) {
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        for (int64_t key = keys.begin; key < keys.end; ++key) {
          const double element = elements[first + query * columns + key];
          bounds = Union(bounds, {element, element});
        }
      }
    }
    return StoredAs(value.dtype(), bounds);
  }

  Bounds Derive(Value value, const Term& term) const {
    if (term.operands.empty()) return StoredAs(value.dtype(), kUnknownBounds);
    std::array<Bounds, 3> operands = {kUnknownBounds, kUnknownBounds, kUnknownBounds};
    for (size_t i = 0; i < term.operands.size(); ++i)
      operands[i] = terms_.at(term.operands[i]).bounds;
    const auto* pointwise = Match<PointwiseFunction>(value);
    return pointwise == nullptr ? operands[0]
                                : BoundsOf(pointwise->function, value.dtype(), operands);
  }

  Module& module_;
  std::map<int, Term> terms_;  // By value, so operands come first.
};

// Covers the square of `positions` with the rectangles on either side of its diagonal.
void CoverSquare(Expression& expression, Interval positions, MaskBounds& bounds) {
  if (positions.size() <= 1) {
    bounds.past = Union(bounds.past, expression.Over(positions, positions));
    return;
  }
  const Interval early = {positions.begin, positions.begin + positions.size() / 2};
  const Interval late = {early.end, positions.end};
  bounds.past = Union(bounds.past, expression.Over(late, early));
  bounds.future = Union(bounds.future, expression.Over(early, late));
  if (std::isnan(bounds.past.low) && std::isnan(bounds.future.low)) return;
  CoverSquare(expression, early, bounds);
  CoverSquare(expression, late, bounds);
}

}  // namespace

const MaskBounds& MaskAnalysis::Of(Value bias, int64_t queries, int64_t keys) {
  const auto [entry, is_new] = known_.try_emplace({Module::IdOf(bias), queries, keys});
  MaskBounds& bounds = entry->second;
  if (!is_new) return bounds;
  Expression expression(bias);
  const int64_t side = std::min(queries, keys);
  bounds = {.past = expression.Over({side, queries}, {0, keys}),
            .future = expression.Over({0, queries}, {side, keys})};
  CoverSquare(expression, {0, side}, bounds);
  return bounds;
}

}  // namespace pipeshard
