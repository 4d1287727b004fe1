// Einsum, as transposes, sums and matrix products from left to right.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"

namespace pipeshard::onnx {
namespace {

// The axes that an ellipsis stands for take the last of these labels, so that they broadcast.
constexpr absl::string_view kEllipsisLabels = "0123456789:;";
static_assert(kEllipsisLabels.size() >= kMaxRank);

// A tensor with a label for each axis.
struct Term {
  Value value;
  std::string labels;

  int AxisOf(char label) const { return static_cast<int>(labels.find(label)); }
  Shape SizesOf(const std::string& some) const {
    Shape sizes;
    for (char label : some) sizes.push_back(value.dim(AxisOf(label)));
    return sizes;
  }
};

std::string Among(std::string labels, const std::string& others) {
  std::erase_if(labels, [&](char label) { return !absl::StrContains(others, label); });
  return labels;
}

std::string Without(std::string labels, const std::string& others) {
  std::erase_if(labels, [&](char label) { return absl::StrContains(others, label); });
  return labels;
}

absl::StatusOr<std::string> ParseLabels(const std::string& text, int rank) {
  const std::pair<std::string, std::string> sides = absl::StrSplit(text, absl::MaxSplits("...", 1));
  const std::string letters = sides.first + sides.second;
  const int64_t spanned = rank - std::ssize(letters);
  if (!std::ranges::all_of(letters, absl::ascii_isalpha) || spanned < 0 || rank > kMaxRank ||
      (spanned > 0 && letters == text)) {
    return InvalidArgument("'", text, "' does not label a tensor of rank ", rank);
  }
  return absl::StrCat(sides.first, kEllipsisLabels.substr(kEllipsisLabels.size() - spanned),
                      sides.second);
}

// `all` is the labels of all inputs. Without an arrow, the result has those that occur once.
absl::StatusOr<std::string> ResultLabels(const std::vector<std::string>& sides, std::string all) {
  const std::string spanned = Among(std::string(kEllipsisLabels), all);
  if (sides.size() == 1) {
    std::ranges::sort(all);
    std::string once = Without(all, spanned);
    std::erase_if(once, [&](char label) { return std::ranges::count(all, label) > 1; });
    return spanned + once;
  }
  const std::string labels = absl::StrReplaceAll(sides[1], {{"...", spanned}});
  const auto repeats = [&](char label) { return std::ranges::count(labels, label) > 1; };
  if (!Without(labels, all).empty() || std::ranges::any_of(labels, repeats)) {
    return InvalidArgument("the result '", sides[1], "' must have distinct labels of the inputs");
  }
  return labels;
}

Term SumAlong(const Term& term, int axis) {
  Shape shape = term.value.shape();
  shape.erase(shape.begin() + axis);
  return {Reshape(Sum(term.value, {axis}), shape), std::string(term.labels).erase(axis, 1)};
}

// Takes the diagonal where a label repeats, and sums over the labels that are not `needed`.
absl::StatusOr<Term> Reduced(Term term, const std::string& needed) {
  for (int axis = term.value.rank() - 1; axis >= 0; --axis) {
    const Value x = term.value;
    const int first = term.AxisOf(term.labels[axis]);
    if (first != axis) {
      if (x.dim(first) != x.dim(axis)) return InvalidArgument("a diagonal needs axes of one size");
      const Value diagonal = Equal(Positions(Module::Of(x), x.dim(axis), first, x.rank()),
                                   Positions(Module::Of(x), x.dim(axis), axis, x.rank()));
      term.value = Select(diagonal, x, ScalarLike(x, 0));
    }
    if (first != axis || !absl::StrContains(needed, term.labels[axis])) term = SumAlong(term, axis);
  }
  return term;
}

Value Arranged(const Term& term, const std::string& order) {
  std::vector<int> permutation;
  for (char label : order) permutation.push_back(term.AxisOf(label));
  return Transpose(term.value, permutation);
}

// Each label is `needed`, or else in both terms.
absl::StatusOr<Term> Contract(const Term& a, const Term& b, const std::string& needed) {
  const std::string shared = Among(a.labels, b.labels);
  const std::string batch = Among(shared, needed);
  const std::string inner = Without(shared, needed);
  const std::string rows = Without(a.labels, shared);
  const std::string columns = Without(b.labels, shared);
  if (!BroadcastShapes(a.SizesOf(shared), b.SizesOf(shared))) {
    return InvalidArgument("a label has different sizes in ", a.value.type().ToString(), " and ",
                           b.value.type().ToString());
  }
  const Shape depth = *BroadcastShapes(a.SizesOf(inner), b.SizesOf(inner));
  const auto as_matrices = [&](const Term& term, const std::string& own) {
    Shape whole = term.SizesOf(batch + own);
    whole.insert(whole.end(), depth.begin(), depth.end());
    Shape matrices = term.SizesOf(batch);
    matrices.insert(matrices.end(), {NumElements(term.SizesOf(own)), NumElements(depth)});
    return Reshape(Broadcast(Arranged(term, batch + own + inner), whole), matrices);
  };
  const Value left = as_matrices(a, rows);
  const Value right = SwapAxes(as_matrices(b, columns), -1, -2);
  Shape shape = *BroadcastShapes(a.SizesOf(batch), b.SizesOf(batch));
  for (const Shape& own : {a.SizesOf(rows), b.SizesOf(columns)}) {
    shape.insert(shape.end(), own.begin(), own.end());
  }
  const Value product = inner.empty() ? left * right : MatMul(left, right);
  return Term{Reshape(product, shape), batch + rows + columns};
}

Translated TranslateEinsum(OnnxNode& node) {
  const std::string equation = absl::StrReplaceAll(node.String("equation", ""), {{" ", ""}});
  const std::vector<std::string> sides = absl::StrSplit(equation, absl::MaxSplits("->", 1));
  const std::vector<std::string> texts = absl::StrSplit(sides[0], ',');
  if (std::ssize(texts) != node.proto().input_size()) {
    return InvalidArgument("the equation '", equation, "' needs one term for each input");
  }
  std::vector<Term> terms;
  std::string later;  // The labels of the terms that are still to come.
  for (int i = 0; i < std::ssize(texts); ++i) {
    if (node.Input(i).dtype() != DType::kFloat32) return InvalidArgument("it takes floats");
    ASSIGN_OR_RETURN(const std::string labels, ParseLabels(texts[i], node.Input(i).rank()));
    terms.push_back({node.Input(i), labels});
    later += labels;
  }
  ASSIGN_OR_RETURN(const std::string wanted, ResultLabels(sides, later));
  Term result;
  for (const Term& term : terms) {
    later.erase(0, term.labels.size());
    ASSIGN_OR_RETURN(const Term next, Reduced(term, result.labels + later + wanted));
    if (result.value.valid()) {
      ASSIGN_OR_RETURN(result, Contract(result, next, later + wanted));
    } else {
      result = next;
    }
    RETURN_IF_ERROR(node.module().status());
  }
  return Arranged(result, wanted);
}

}  // namespace

OpTable EinsumOps() { return {{"Einsum", {1, kAnyNumber, TranslateEinsum}}}; }

}  // namespace pipeshard::onnx
