#include "pipeshard/mesh/layout.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace pipeshard {
namespace {

void AppendAxis(std::string* text, const AxisLayout& axis) {
  if (const auto* split = std::get_if<Split>(&axis)) {
    const DimFactor& factor = split->factor;
    absl::StrAppend(text, "split ", factor.dim, ":", factor.size);
    if (factor.inner != 1) absl::StrAppend(text, "x", factor.inner);
  } else if (const auto* partial = std::get_if<Partial>(&axis)) {
    absl::StrAppend(text, std::array{"sum", "max", "log-sum-exp"}[static_cast<int>(partial->kind)]);
  } else {
    absl::StrAppend(text, "replicated");
  }
}

}  // namespace

Interval EvenPart(Interval whole, int64_t parts, int64_t part) {
  const int64_t share = whole.size() / parts;
  const int64_t extra = whole.size() % parts;
  const int64_t begin = whole.begin + part * share + std::min(part, extra);
  return {begin, begin + share + (part < extra ? 1 : 0)};
}

std::vector<Interval> SplitEvenly(int64_t size, int64_t parts) {
  std::vector<Interval> intervals(parts);
  for (int64_t part = 0; part < parts; ++part) intervals[part] = EvenPart({0, size}, parts, part);
  return intervals;
}

bool Layout::IsReplicated() const {
  return std::ranges::all_of(
      axes_, [](const AxisLayout& axis) { return std::holds_alternative<Replicated>(axis); });
}

Interval Layout::Tile(const DimFactor& factor, absl::Span<const int64_t> grid,
                      absl::Span<const int64_t> position) const {
  Interval tile = {0, factor.size};
  for (size_t i = 0; i < axes_.size(); ++i) {
    if (axes_[i] == AxisLayout(Split{factor})) tile = EvenPart(tile, grid[i], position[i]);
  }
  return tile;
}

std::set<DimFactor> Layout::SplitFactors() const {
  std::set<DimFactor> factors;
  for (const AxisLayout& axis : axes_) {
    if (const auto* split = std::get_if<Split>(&axis)) factors.insert(split->factor);
  }
  return factors;
}

Shape Layout::TileShape(const Shape& whole, absl::Span<const int64_t> grid,
                        absl::Span<const int64_t> position) const {
  Shape shape = whole;
  for (const DimFactor& factor : SplitFactors()) {
    shape[factor.dim] = shape[factor.dim] / factor.size * Tile(factor, grid, position).size();
  }
  return shape;
}

Shape Layout::TileAround(const Shape& whole, const DimFactor& factor,
                         absl::Span<const int64_t> grid, absl::Span<const int64_t> position) const {
  const int64_t inner = factor.inner * DenseStrides(whole)[factor.dim];
  Shape around = {NumElements(whole) / std::max<int64_t>(factor.size * inner, 1), factor.size,
                  inner};
  for (const DimFactor& split : SplitFactors()) {
    const bool is_outside =
        split.dim < factor.dim || (split.dim == factor.dim && split.inner > factor.inner);
    int64_t& size = around[split == factor ? 1 : (is_outside ? 0 : 2)];
    size = size / split.size * Tile(split, grid, position).size();
  }
  return around;
}

std::string Layout::ToString() const {
  return absl::StrCat("{", absl::StrJoin(axes_, ", ", AppendAxis), "}");
}

}  // namespace pipeshard
