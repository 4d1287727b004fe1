#include "pipeshard/plan/state/state_tile.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

using Factor = proto::Location::Factor;

bool Divides(const Factor& factor, const proto::State& state) {
  const int64_t size = factor.tiles().size();
  return factor.dim() >= 0 && factor.dim() < state.shape_size() && size >= 1 &&
         factor.inner() >= 1 && factor.inner() <= kMaxElements / size &&
         state.shape(factor.dim()) % (size * factor.inner()) == 0;
}

bool LiesOutside(const Factor& outer, const Factor& inner) {
  return outer.dim() != inner.dim() || outer.inner() % (inner.tiles().size() * inner.inner()) == 0;
}

}  // namespace

absl::Status CheckFactors(const proto::State& state, const proto::Location& location) {
  MeshAxes axes = 0;
  for (const Factor& factor : location.factors()) {
    const MeshAxes own = factor.tiles().axes();
    if (own == 0 || !AreMeshAxes(own) || (axes & own) != 0) {
      return InvalidArgument("each of its factors needs axes of its own");
    }
    axes |= own;
    if (!Divides(factor, state)) return InvalidArgument("a factor does not divide its shape");
    for (const Factor& earlier : location.factors()) {
      if (&earlier == &factor) break;
      if (!LiesOutside(earlier, factor) && !LiesOutside(factor, earlier)) {
        return InvalidArgument("its factors overlap");
      }
    }
  }
  return absl::OkStatus();
}

MeshAxes SplitAxes(const proto::Location& location) {
  MeshAxes axes = 0;
  for (const Factor& factor : location.factors()) axes |= factor.tiles().axes();
  return axes;
}

MeshAxes CopyAxes(const proto::Location& location) { return kAllAxes ^ SplitAxes(location); }

TileRanges RangesOf(const proto::Location& location, const MeshPlace& place) {
  TileRanges ranges;
  for (const Factor& factor : location.factors()) {
    ranges.push_back(
        {factor.dim(), factor.tiles().size(), factor.inner(), place.Tile(factor.tiles())});
  }
  return ranges;
}

StateTile::StateTile(const proto::State& state, const proto::Location& location,
                     const MeshPlace& place)
    : StateTile(TypeOf(state), RangesOf(location, place)) {}

StateTile::StateTile(const TensorType& type, const TileRanges& ranges)
    : elements_(NumElements(type.shape)), element_bytes_(SizeOf(type.dtype)) {
  if (elements_ == 0) return;
  for (const FactorRange& range : ranges) {
    const int64_t stride = NumElements(absl::MakeConstSpan(type.shape).subspan(range.dim + 1));
    levels_.push_back({range.inner * stride, range.size, range.held});
  }
  std::ranges::sort(levels_, std::greater(),
                    [](const Level& level) { return std::pair(level.inner, level.size); });
}

Interval StateTile::BytesOf(Interval elements) const {
  return {CountBefore(0, elements.begin) * element_bytes_,
          CountBefore(0, elements.end) * element_bytes_};
}

bool StateTile::Meets(const StateTile& other, Interval elements) const {
  if (other.BytesOf(elements).size() == 0) return false;
  bool meets = false;
  ForEachRun(0, elements, [&](Interval run) { meets = meets || other.BytesOf(run).size() > 0; });
  return meets;
}

void StateTile::Cut(Interval elements, absl::Span<const std::byte> whole,
                    absl::Span<std::byte> share) const {
  std::byte* next = share.data();
  ForEachRun(0, elements, [&](Interval run) {
    next = std::copy_n(whole.data() + (run.begin - elements.begin) * element_bytes_,
                       run.size() * element_bytes_, next);
  });
}

void StateTile::Paste(Interval elements, absl::Span<const std::byte> share,
                      absl::Span<std::byte> whole) const {
  ForEachRun(0, elements, [&](Interval run) {
    const int64_t bytes = run.size() * element_bytes_;
    std::copy_n(share.data(), bytes, whole.data() + (run.begin - elements.begin) * element_bytes_);
    share.remove_prefix(bytes);
  });
}

// How many of the elements before `element` lie in the tiles of that level and those inside it.
int64_t StateTile::CountBefore(size_t level, int64_t element) const {
  if (level == levels_.size()) return element;
  const auto& [inner, size, tile] = levels_[level];
  const int64_t index = element / inner % size;
  const int64_t whole_indices =
      element / inner / size * tile.size() + std::clamp(index, tile.begin, tile.end) - tile.begin;
  const bool is_held = index >= tile.begin && index < tile.end;
  return whole_indices * CountBefore(level + 1, inner) +
         (is_held ? CountBefore(level + 1, element % inner) : 0);
}

void StateTile::ForEachRun(size_t level, Interval elements,
                           absl::FunctionRef<void(Interval)> visit) const {
  if (level == levels_.size()) return visit(elements);
  const auto& [inner, size, tile] = levels_[level];
  const int64_t period = size * inner;
  for (int64_t base = elements.begin / period * period; base < elements.end; base += period) {
    const Interval run = {std::max(elements.begin, base + tile.begin * inner),
                          std::min(elements.end, base + tile.end * inner)};
    if (run.size() > 0) ForEachRun(level + 1, run, visit);
  }
}

}  // namespace pipeshard
