#include "pipeshard/compiler/lowering/routes.h"

#include <algorithm>
#include <map>

#include "pipeshard/compiler/lowering/device_tile.h"

namespace pipeshard {
namespace {

// A tile, as an interval of each segment.
using Box = std::vector<Interval>;

// The value's elements as a row-major grid in which every factor that either end splits is one
// dimension. Each has its factor, or none for what lies between them.
struct Segment {
  int64_t size = 1;
  std::optional<DimFactor> factor = {};
};

std::vector<Segment> SegmentsOf(const ValueInfo& source, const ValueInfo& target) {
  std::set<DimFactor> distinct = source.layout.SplitFactors();
  distinct.merge(target.layout.SplitFactors());
  const Shape strides = DenseStrides(source.type.shape);
  const auto stride_of = [&](const DimFactor& factor) {
    return factor.inner * strides[factor.dim];
  };
  std::vector<DimFactor> factors(distinct.begin(), distinct.end());
  std::ranges::sort(factors, std::greater(),
                    [&](const DimFactor& f) { return std::pair(stride_of(f), f.size); });
  std::vector<Segment> segments;
  int64_t left = NumElements(source.type.shape);
  for (const DimFactor& factor : factors) {
    segments.push_back({left / (stride_of(factor) * factor.size)});
    segments.push_back({factor.size, factor});
    left = stride_of(factor);
  }
  segments.push_back({left * SizeOf(source.type.dtype)});  // It counts bytes.
  return segments;
}

// Bytes that lie evenly spaced in both tiles.
struct Run {
  int64_t count = 1;
  int64_t source_stride = 1;
  int64_t target_stride = 1;
};

// Adds `piece` once for each combination of the runs.
void AddPieces(proto::Route::Piece piece, absl::Span<const Run> runs, proto::Route& route) {
  if (runs.empty()) {
    *route.add_pieces() = std::move(piece);
    return;
  }
  for (int64_t i = 0; i < runs.back().count; ++i) {
    AddPieces(piece, runs.first(runs.size() - 1), route);
    piece.set_source_offset(piece.source_offset() + runs.back().source_stride);
    piece.set_target_offset(piece.target_offset() + runs.back().target_stride);
  }
}

// `piece` has the devices, and the offsets of their tiles.
void AddOverlap(const Box& from, const Box& to, const Box& overlap, proto::Route::Piece piece,
                proto::Route& route) {
  std::vector<Run> runs = {{}};  // From the inside out. The first is contiguous.
  Run next;
  for (size_t i = overlap.size(); i-- > 0;) {
    piece.set_source_offset(piece.source_offset() +
                            (overlap[i].begin - from[i].begin) * next.source_stride);
    piece.set_target_offset(piece.target_offset() +
                            (overlap[i].begin - to[i].begin) * next.target_stride);
    next.count = overlap[i].size();
    Run& last = runs.back();
    if (next.source_stride == last.count * last.source_stride &&
        next.target_stride == last.count * last.target_stride) {
      last.count *= next.count;
    } else if (next.count > 1) {
      runs.push_back(next);
    }
    next.source_stride *= from[i].size();
    next.target_stride *= to[i].size();
  }
  piece.set_bytes(runs.front().count);
  runs.erase(runs.begin());
  if (const auto longest = std::ranges::max_element(runs, {}, &Run::count); longest != runs.end()) {
    piece.set_repeats(longest->count - 1);
    piece.set_source_stride(longest->source_stride);
    piece.set_target_stride(longest->target_stride);
    runs.erase(longest);
  }
  AddPieces(std::move(piece), runs, route);
}

// The distinct tiles of a mesh, by their interval of each segment in turn.
class TileTree {
 public:
  void Add(absl::Span<const Interval> box, int position) {
    box.empty() ? holders_.push_back(position) : inner_[box[0]].Add(box.subspan(1), position);
  }

  // Calls `visit(tile, holders)` for each that shares bytes with `wanted`.
  template <typename Visit>
  void ForOverlaps(const Box& wanted, Box& tile, const Visit& visit, size_t segment = 0) const {
    if (segment == wanted.size()) return visit(tile, holders_);
    for (const auto& [own, inner] : inner_) {
      if (std::max(own.begin, wanted[segment].begin) >= std::min(own.end, wanted[segment].end))
        continue;
      tile[segment] = own;
      inner.ForOverlaps(wanted, tile, visit, segment + 1);
    }
  }

 private:
  std::map<Interval, TileTree> inner_;
  std::vector<int> holders_;
};

// Returns its bytes.
int64_t Intersect(const Box& a, const Box& b, Box& overlap) {
  int64_t bytes = 1;
  for (size_t i = 0; i < a.size(); ++i) {
    overlap[i] = {std::max(a[i].begin, b[i].begin), std::min(a[i].end, b[i].end)};
    bytes *= overlap[i].size();
  }
  return bytes;
}

}  // namespace

proto::Route RouteBetween(const Pipeline& pipeline, int microbatch, const RouteEnd& source,
                          const RouteEnd& target) {
  proto::Route route;
  if (source.value.type.bytes() == 0) return route;
  const std::vector<Segment> segments = SegmentsOf(source.value, target.value);
  const auto box_of = [&](const RouteEnd& end, int position) {
    const DeviceTile tile = DeviceTile::Of(pipeline, end.mesh, microbatch, position);
    Box box;
    for (const auto& [size, factor] : segments)
      box.push_back(factor ? tile.Of(end.value.layout, *factor) : Interval{0, size});
    return box;
  };
  const VirtualMesh& senders = pipeline.meshes[source.mesh].devices;
  const VirtualMesh& receivers = pipeline.meshes[target.mesh].devices;
  TileTree tiles;
  for (int position = 0; position < senders.size(); ++position)
    tiles.Add(box_of(source, position), position);

  std::vector<int64_t> load(senders.size());
  std::map<int, int64_t> host_load;
  Box tile(segments.size());
  Box overlap(segments.size());
  for (int receiver = 0; receiver < receivers.size(); ++receiver) {
    const Box wanted = box_of(target, receiver);
    tiles.ForOverlaps(wanted, tile, [&](const Box& held, const std::vector<int>& holders) {
      const int64_t bytes = Intersect(held, wanted, overlap);
      const int sender = std::ranges::min(holders, {}, [&](int holder) {
        const int host = senders.host(holder);
        return std::tuple(host != receivers.host(receiver), host_load[host], load[holder]);
      });
      load[sender] += bytes;
      host_load[senders.host(sender)] += bytes;
      proto::Route::Piece piece;
      piece.set_source_device(sender);
      piece.set_target_device(receiver);
      piece.set_source_offset(source.offset);
      piece.set_target_offset(target.offset);
      AddOverlap(held, wanted, overlap, std::move(piece), route);
    });
  }
  return route;
}

}  // namespace pipeshard
