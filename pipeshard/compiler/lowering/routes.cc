#include "pipeshard/compiler/lowering/routes.h"

#include <algorithm>

namespace pipeshard {
namespace {

// A value's memory as [outer, rows, row_bytes].
struct RowLayout {
  int64_t outer = 1;
  int64_t row_bytes = 0;
};

struct DeviceRows {
  int device = 0;
  Interval rows;
};

void AddPieces(RowLayout layout, const DeviceRows& from, const DeviceRows& to,
               proto::Route& route) {
  const Interval shared = {std::max(from.rows.begin, to.rows.begin),
                           std::min(from.rows.end, to.rows.end)};
  if (shared.size() <= 0) return;
  if (from.rows == to.rows) layout = {1, layout.outer * layout.row_bytes};
  for (int64_t outer = 0; outer < layout.outer; ++outer) {
    const auto offset_in = [&](const Interval& tile) {
      return (outer * tile.size() + shared.begin - tile.begin) * layout.row_bytes;
    };
    proto::Route::Piece& piece = *route.add_pieces();
    piece.set_source_device(from.device);
    piece.set_target_device(to.device);
    piece.set_source_offset(offset_in(from.rows));
    piece.set_target_offset(offset_in(to.rows));
    piece.set_bytes(shared.size() * layout.row_bytes);
  }
}

}  // namespace

proto::Route RouteBetween(const ValueInfo& value, int64_t rows, int sources, int targets) {
  proto::Route route;
  const int64_t bytes = value.type.bytes();
  if (bytes == 0) return route;
  const AxisLayout layout = value.layout.axis(0);
  const auto* split = std::get_if<Split>(&layout);
  if (split == nullptr) {  // The batch is whole, and each mesh has one device.
    route.add_pieces()->set_bytes(bytes);
    return route;
  }
  const DimFactor& factor = split->factor;
  const int64_t row_bytes =
      factor.inner * SizeOf(value.type.dtype) *
      NumElements(absl::MakeConstSpan(value.type.shape).subspan(factor.dim + 1));
  const RowLayout row_layout = {bytes / (factor.size * row_bytes), row_bytes};
  const std::vector<Interval> from = SplitEvenly(rows, sources);
  const std::vector<Interval> to = SplitEvenly(rows, targets);
  for (int source = 0, target = 0; source < sources && target < targets;) {
    AddPieces(row_layout, {source, from[source]}, {target, to[target]}, route);
    ++(from[source].end <= to[target].end ? source : target);
  }
  return route;
}

}  // namespace pipeshard
