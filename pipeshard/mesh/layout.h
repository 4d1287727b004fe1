// How a value is spread over microbatches and devices.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/base/shape.h"

namespace pipeshard {

// From `begin` up to, and without, `end`.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  auto operator<=>(const Interval&) const = default;
};

// `parts` consecutive intervals that cover 0 to `size`, the larger ones first. Some are empty if
// there are more parts than elements.
std::vector<Interval> SplitEvenly(int64_t size, int64_t parts);
// One of those, of any interval.
Interval EvenPart(Interval whole, int64_t parts, int64_t part);

// Every position along the axis holds the whole value.
struct Replicated {
  auto operator<=>(const Replicated&) const = default;
};

// The value is a reduction of what the positions hold.
struct Partial {
  enum class Kind { kSum, kMax, kLogSumExp };
  Kind kind = Kind::kSum;
  auto operator<=>(const Partial&) const = default;
};

// One factor of a dimension, which is seen as [outer, size, inner]. A reshape keeps factors, so
// the rows of [8,16,32] are still a factor, with an inner size of 16, in [128,32].
struct DimFactor {
  int dim = 0;
  int64_t size = 1;
  int64_t inner = 1;
  auto operator<=>(const DimFactor&) const = default;
};

// Each position holds an interval of the factor, as SplitEvenly cuts it.
struct Split {
  DimFactor factor;
  auto operator<=>(const Split&) const = default;
};

using AxisLayout = std::variant<Replicated, Partial, Split>;

// A value's layout along each axis of a grid. Time, which counts microbatches, is an axis like a
// mesh's own. Where several axes split one factor, each divides the tile of the one before it.
class Layout {
 public:
  Layout() = default;  // Replicated along every axis.
  explicit Layout(std::vector<AxisLayout> axes) : axes_(std::move(axes)) {}

  AxisLayout axis(size_t index) const { return index < axes_.size() ? axes_[index] : Replicated{}; }
  bool IsReplicated() const;
  std::set<DimFactor> SplitFactors() const;

  // The interval of `factor` at `position` of a grid with the sizes `grid`.
  Interval Tile(const DimFactor& factor, absl::Span<const int64_t> grid,
                absl::Span<const int64_t> position) const;
  // The shape of what that position holds of a value with the shape `whole`.
  Shape TileShape(const Shape& whole, absl::Span<const int64_t> grid,
                  absl::Span<const int64_t> position) const;

  // The same tile as [outside the factor, the factor, inside it].
  Shape TileAround(const Shape& whole, const DimFactor& factor, absl::Span<const int64_t> grid,
                   absl::Span<const int64_t> position) const;

  // "{split 0:8x16, sum}".
  std::string ToString() const;

 private:
  std::vector<AxisLayout> axes_;
};

}  // namespace pipeshard
