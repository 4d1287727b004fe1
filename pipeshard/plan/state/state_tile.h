// Which elements of a state tensor one device holds. Elements are counted flat, in the tensor's own
// order, so any range of the tensor meets a tile in one range of that tile.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

// Whether a location's factors divide the state's shape, as plan.proto demands.
absl::Status CheckFactors(const proto::State& state, const proto::Location& location);

// The axes along which a location's devices hold different tiles, and those with copies.
MeshAxes SplitAxes(const proto::Location& location);
MeshAxes CopyAxes(const proto::Location& location);

// A dimension is seen as [outer, size, inner], and a tile has the indices `held` of the middle.
struct FactorRange {
  int dim = 0;
  int64_t size = 1;
  int64_t inner = 1;
  Interval held;

  auto operator<=>(const FactorRange&) const = default;
};

// A tile, apart from any mesh. Without ranges, it is the whole tensor.
using TileRanges = std::vector<FactorRange>;
TileRanges RangesOf(const proto::Location& location, const MeshPlace& place);

class StateTile {
 public:
  // The location must have passed CheckFactors.
  StateTile(const proto::State& state, const proto::Location& location, const MeshPlace& place);
  StateTile(const TensorType& type, const TileRanges& ranges);

  int64_t bytes() const { return BytesOf({0, elements_}).end; }
  // The bytes of the tile that hold its share of those elements of the tensor.
  Interval BytesOf(Interval elements) const;

  // Whether both tiles of one tensor hold any one of those elements.
  bool Meets(const StateTile& other, Interval elements) const;

  // `whole` has those elements of the tensor, and `share` has the size of BytesOf(elements).
  void Cut(Interval elements, absl::Span<const std::byte> whole, absl::Span<std::byte> share) const;
  void Paste(Interval elements, absl::Span<const std::byte> share,
             absl::Span<std::byte> whole) const;

 private:
  // A factor of the flat tensor.
  struct Level {
    int64_t inner = 1;
    int64_t size = 1;
    Interval tile;
  };

  int64_t CountBefore(size_t level, int64_t element) const;
  void ForEachRun(size_t level, Interval elements, absl::FunctionRef<void(Interval)> visit) const;

  int64_t elements_;
  int64_t element_bytes_;
  std::vector<Level> levels_;  // The outermost first.
};

}  // namespace pipeshard
