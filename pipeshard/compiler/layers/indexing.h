// Slices and lookups. Wherever the indices allow it, an axis is left alone
// rather than indexed, because only then can the batch be split along it.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/compiler/graph.h"

namespace pipeshard {

Shape Joined(Shape first, const Shape& second, const Shape& third = {});

// As Python's x[begin:end:step] along one axis.
Value SliceAxis(Value x, int axis, int64_t begin, int64_t end, int64_t step);
// x with `part` in place of what lies along the axis from `begin` on.
Value WithSlice(Value x, Value part, int axis, int64_t begin);

// As NumPy's take, and PyTorch's gather.
Value TakeAlong(Value table, Value indices, int axis, bool wrap_negative);
Value GatherElements(Value table, Value indices, int axis, bool wrap_negative);
// Whether each element is known to be its own position along `axis`, which has this size.
bool CountsAlong(Value indices, int axis, int64_t size);
// One index into the flattened `sizes`. It is out of range if any coordinate is.
Value FlatIndex(Module& module, absl::Span<const Value> coordinates, const Shape& sizes);
// Looks up `coordinates`, which have the shape `lookups`, in the table's axes that follow the first
// `shared` ones. Those it has in common with the lookups.
Value GatherAt(Value table, absl::Span<const Value> coordinates, const Shape& lookups, int shared);

// For indices [g,i], floats [g,length,1]: how often each place is named in its group.
Value CountPlaces(Value indices, int64_t length);
// True where the position along `axis` is the index, of which there is one along that axis.
Value IsAt(Value indices, int axis, int64_t size);

struct Sorted {
  Value values;
  Value places;
};
// The first `count` along the axis. Of equal elements, the one with the lowest index comes first.
Sorted SortAlong(Value x, int axis, int64_t count, bool descending);

// The mode is "constant", "reflect", "edge" or "wrap". A negative amount cuts elements off.
Value PadAxis(Value x, int axis, int64_t before, int64_t after, const std::string& mode,
              Value fill);

}  // namespace pipeshard
