// Padding through the ops that combine elements. Along a length, the padding must count for
// nothing.
#include "pipeshard/compiler/import/torch/padding/padded.h"

namespace pipeshard::aten {
namespace {

bool GrowsInLast(const Padded& tensor, int count) {
  return tensor.growing() >> std::max(tensor.rank() - count, 0) != 0;
}

bool OnlyFirstGrows(const PaddedCall& call) {
  return std::all_of(call.call.arguments.begin() + 1, call.call.arguments.end(),
                     [&](const NamedArgument& argument) {
                       const Padded* tensor = call.Tensor(argument.value);
                       return tensor == nullptr || tensor->growing() == 0;
                     });
}

MaybePadded Linear(const PaddedCall& call) {
  PaddedAxes axes = call.Self().axes();
  if (GrowsInLast(call.Self(), 1) || !OnlyFirstGrows(call) || std::ssize(axes) != call.rank()) {
    return std::nullopt;
  }
  axes.back() = call.axes.back();
  return Padded(axes);
}

MaybePadded Product(const PaddedCall& call) {
  const bool has_addend = call.call.op == "addmm";
  PaddedAxes left = call.Tensor(call.call.arguments.at(has_addend ? 1 : 0).value)->axes();
  PaddedAxes right = call.Tensor(call.call.arguments.at(has_addend ? 2 : 1).value)->axes();
  if (left.size() < 2 || right.size() < 2 || left.back().grows()) return std::nullopt;
  if (right[right.size() - 2].grows()) return std::nullopt;
  left.back() = right[right.size() - 2] = {};
  std::optional<PaddedAxes> axes = BroadcastAxes(left, right);
  if (axes && has_addend) axes = BroadcastAxes(*axes, call.Self().axes());
  return axes ? MaybePadded(Padded(*axes)) : std::nullopt;
}

MaybePadded Normalized(const PaddedCall& call) {
  const auto count = static_cast<int>(call.Ints("normalized_shape").size());
  if (GrowsInLast(call.Self(), count) || call.Number("eps", 1) <= 0) return std::nullopt;
  return Padded(call.Self().axes());
}

MaybePadded Softmaxed(const PaddedCall& call) {
  const Padded& self = call.Self();
  if ((self.growing() & Beyond(call.Axis("dim", self.rank()))) != 0) return std::nullopt;
  return Padded(self.axes());
}

MaybePadded Accumulated(const PaddedCall& call) {
  const Padded& self = call.Self();
  if (self.rank() == 0) return self;
  const int axis = call.Axis("dim", self.rank());
  if (!self.axes()[axis].is_plain()) return std::nullopt;
  const Bounds terms = {1, static_cast<double>(self.axes()[axis].size())};
  return Padded(self.axes(), [&](Region region) {
    return terms * (self.At(region) | self.At(region & ~Beyond(axis)));
  });
}

// The real elements along the reduced axes. `is_neutral` is asked of the padding along them, which
// the result's real elements also take in.
MaybePadded RealTerms(const PaddedCall& call, const std::function<bool(Bounds)>& is_neutral) {
  const Padded& self = call.Self();
  Region reduced = call.Ints("dim").empty() ? ~Region{0} : 0;
  for (const int axis : call.Ints("dim")) {
    reduced |= Beyond(axis < 0 ? axis + std::max(self.rank(), 1) : axis);
  }
  if ((reduced & self.growing()) != 0 && !self.AllPadding(is_neutral)) return std::nullopt;
  PaddedAxes axes;
  std::vector<int> sources;
  for (int axis = 0; axis < self.rank(); ++axis) {
    const bool stays = (reduced & Beyond(axis)) == 0;
    if (!stays && call.Number("keepdim") == 0) continue;
    axes.push_back(stays ? self.axes()[axis] : PaddedAxis{});
    sources.push_back(stays ? axis : -1);
  }
  return self.Rearranged(axes, sources);
}

MaybePadded Summed(const PaddedCall& call) {
  const MaybePadded terms = RealTerms(call, [](Bounds each) { return each.Is(0); });
  if (!terms) return std::nullopt;
  return Padded(terms->axes(), [&](Region region) {
    return terms->At(region) * Bounds{1, HUGE_VAL};
  });
}

// The first of equal elements wins, and padding comes last.
MaybePadded PlaceOfLargest(const PaddedCall& call) {
  const Padded& self = call.Self();
  if (call.Find("dim") == nullptr || self.rank() == 0) return std::nullopt;
  const PaddedAxis& along = self.axes()[call.Axis("dim", self.rank())];
  const MaybePadded terms =
      RealTerms(call, [&](Bounds each) { return each.high <= self.At(0).low; });
  if (!terms || !along.is_plain()) return std::nullopt;
  return Padded(terms->axes(), [&](Region region) {
    return Bounds{0, static_cast<double>((region == 0 ? along.real : along.padded) - 1)};
  });
}

// A query that sees no key gives zeros, so only a mask of truths hides a key for certain.
MaybePadded Attended(const PaddedCall& call) {
  const Padded& query = call.Self();
  const Padded& key = *call.Tensor("key");
  const Padded& value = *call.Tensor("value");
  const int rank = query.rank();
  if (key.rank() != rank || value.rank() != rank) return std::nullopt;
  const Region length = Beyond(rank - 2);
  if (((query.growing() | key.growing() | value.growing()) & ~length) != 0) return std::nullopt;
  PaddedAxes scores = query.axes();
  const PaddedAxis queries = scores[rank - 2];
  const PaddedAxis keys = scores.back() = key.axes()[rank - 2];
  if (keys != value.axes()[rank - 2] || !keys.is_plain() || !queries.is_plain())
    return std::nullopt;
  const Padded* mask = call.Tensor("attn_mask");
  if (mask != nullptr && BroadcastAxes(scores, mask->axes()) != scores) return std::nullopt;
  const bool is_masked = mask != nullptr && call.TypeOf("attn_mask") == DType::kBool &&
                         mask->At(Beyond(rank - 1), rank).Is(0);
  const bool is_later = call.Number("is_causal") != 0 && queries.real <= keys.real;
  if (keys.grows() && !is_masked && !is_later) return std::nullopt;
  return Padded(call.axes);
}

MaybePadded ClassLoss(const PaddedCall& call) {
  const Padded& target = *call.Tensor("target");
  PaddedAxes rows = call.Self().axes();
  if (rows.size() < 2 || rows[1].grows()) return std::nullopt;
  const int64_t classes = rows[1].size();
  rows.erase(rows.begin() + 1);
  if (rows != target.axes()) return std::nullopt;
  const double ignored = call.Number("ignore_index");
  const bool reduces = call.Number("reduction") != 0;
  if (target.AllPadding([&](Bounds each) { return each.Is(ignored); })) {
    return Padded(reduces ? PaddedAxes() : rows,
                  [](Region region) { return region == 0 ? Bounds{} : Bounds::Of(0); });
  }
  const bool are_classes = target.AllPadding([&](Bounds each) { return each.IsIndexOf(classes); });
  return are_classes && !reduces ? MaybePadded(Padded(rows)) : std::nullopt;
}

}  // namespace

PaddingRules LayerPaddingRules() {
  PaddingRules rules = {
      {"linear", Linear},
      {"cumsum", Accumulated},
      {"sum", Summed},
      {"mean",
       [](const PaddedCall& call) { return RealTerms(call, [](Bounds) { return false; }); }},
      {"argmax", PlaceOfLargest},
      {"scaled_dot_product_attention", Attended}};
  const auto add = [&](std::initializer_list<const char*> names, const PaddingRule& rule) {
    for (const char* name : names) rules.emplace(name, rule);
  };
  add({"matmul", "mm", "bmm", "addmm"}, Product);
  add({"layer_norm", "rms_norm"}, Normalized);
  add({"softmax", "_softmax", "log_softmax", "_log_softmax"}, Softmaxed);
  add({"cross_entropy_loss", "nll_loss_nd", "nll_loss"}, ClassLoss);
  return rules;
}

}  // namespace pipeshard::aten
