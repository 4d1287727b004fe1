#include "pipeshard/plan/verify/route_access.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/verify/support.h"

namespace pipeshard {
namespace {

// Of the repeats in a route that have to be looked at one by one.
constexpr int64_t kMaxScatteredRepeats = int64_t{1} << 22;

// Ranges of equal length at equal distances.
struct Comb {
  int64_t stride = 0;
  int64_t repeats = 0;
  int64_t offset = 0;
  int64_t bytes = 0;

  Interval Hull() const { return {offset, offset + repeats * stride + bytes}; }
  bool HasGaps() const { return repeats > 0 && stride > bytes; }
  auto operator<=>(const Comb&) const = default;
};

Comb SourceOf(const proto::Route::Piece& piece) {
  return {piece.source_stride(), piece.repeats(), piece.source_offset(), piece.bytes()};
}

Comb TargetOf(const proto::Route::Piece& piece) {
  return {piece.target_stride(), piece.repeats(), piece.target_offset(), piece.bytes()};
}

bool IsWellFormed(const Comb& comb) {
  return IsSize(comb.offset) && IsSize(comb.bytes) && IsSize(comb.repeats) && IsSize(comb.stride) &&
         comb.stride <= kMaxArenaBytes / std::max<int64_t>(comb.repeats, 1);
}

// Joins combs whose teeth lie side by side.
std::vector<Comb> Interleave(std::vector<Comb> combs) {
  std::ranges::sort(combs);
  std::vector<Comb> joined;
  for (const Comb& comb : combs) {
    Comb* const last = joined.empty() ? nullptr : &joined.back();
    if (last != nullptr && last->HasGaps() && last->offset + last->bytes == comb.offset &&
        std::tie(last->stride, last->repeats) == std::tie(comb.stride, comb.repeats)) {
      last->bytes += comb.bytes;
    } else {
      joined.push_back(comb);
    }
  }
  return joined;
}

absl::Status AddOnce(const Comb& comb, IntervalSet& written) {
  const bool has_gaps = comb.HasGaps();
  for (int64_t repeat = 0; repeat <= (has_gaps ? comb.repeats : 0); ++repeat) {
    const int64_t begin = comb.offset + repeat * comb.stride;
    const Interval bytes = has_gaps ? Interval{begin, begin + comb.bytes} : comb.Hull();
    if (written.Overlaps(bytes) || (comb.repeats > 0 && comb.stride < comb.bytes)) {
      return InvalidArgument("its pieces overlap where they arrive");
    }
    written.Add(bytes);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<RouteAccess> AccessOf(const proto::Route& route) {
  RouteAccess access;
  std::map<int, std::vector<Comb>> arrivals;
  for (const proto::Route::Piece& piece : route.pieces()) {
    if (piece.source_device() < 0 || piece.target_device() < 0 || !IsWellFormed(SourceOf(piece)) ||
        !IsWellFormed(TargetOf(piece))) {
      return InvalidArgument("a piece is malformed");
    }
    IntervalSet& reads = access.reads[piece.source_device()];
    std::vector<Comb>& combs = arrivals[piece.target_device()];
    if (piece.bytes() == 0) continue;
    reads.Add(SourceOf(piece).Hull());
    combs.push_back(TargetOf(piece));
  }
  for (auto& [position, combs] : arrivals) {
    IntervalSet& written = access.writes[position];
    for (const Comb& comb : Interleave(std::move(combs))) {
      if (comb.HasGaps()) access.scattered += comb.repeats;
      if (access.scattered > kMaxScatteredRepeats) {
        return InvalidArgument("it scatters more than ", kMaxScatteredRepeats, " repeats");
      }
      RETURN_IF_ERROR(AddOnce(comb, written));
    }
  }
  return access;
}

}  // namespace pipeshard
