#include "pipeshard/plan/verify/mesh_access.h"

#include <set>

#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/state/state_tile.h"
#include "pipeshard/plan/verify/route_access.h"
#include "pipeshard/plan/verify/support.h"

namespace pipeshard {
namespace {

using AccessByBuffer = std::map<int, SlotAccess>;
using HeldState = std::vector<std::pair<const proto::State*, const proto::Location*>>;

// Gives each position the access of its kind. Keys are slots or buffers.
template <typename Key>
std::map<Key, BufferAccess> Spread(const std::map<int, const std::map<Key, SlotAccess>*>& kinds,
                                   absl::Span<const int> kind_by_position, Footprints& footprints) {
  std::map<Key, std::map<int, std::pair<ByteSet, ByteSet>>> sets;  // By key, then by kind.
  for (const auto& [kind, accesses] : kinds) {
    for (const auto& [key, access] : *accesses) {
      sets[key][kind] = {footprints.Add(access.needs), footprints.Add(access.writes)};
    }
  }
  std::map<Key, BufferAccess> result;
  for (auto& [key, by_kind] : sets) {
    std::vector<ByteSet> needs;
    std::vector<ByteSet> writes;
    for (const int kind : kind_by_position) {
      needs.push_back(by_kind[kind].first);
      writes.push_back(by_kind[kind].second);
    }
    result[key] = {footprints.Add(std::move(needs)), footprints.Add(std::move(writes))};
  }
  return result;
}

// For each position, the first one whose tiles all have the same sizes.
std::vector<int> FirstAlike(const proto::Mesh& mesh, const HeldState& held) {
  std::map<std::pair<int, int64_t>, const proto::Tiles*> splits;
  for (const auto& [state, location] : held) {
    for (const proto::Location::Factor& factor : location->factors()) {
      splits[{factor.tiles().axes(), factor.tiles().size()}] = &factor.tiles();
    }
  }
  std::map<std::vector<int64_t>, int> first_with_sizes;
  std::vector<int> firsts(mesh.devices_size());
  for (int position = 0; position < mesh.devices_size(); ++position) {
    std::vector<int64_t> sizes;
    sizes.reserve(splits.size());
    for (const auto& [key, tiles] : splits)
      sizes.push_back(PlaceIn(mesh, position).Tile(*tiles).size());
    firsts[position] = first_with_sizes.emplace(std::move(sizes), position).first->second;
  }
  return firsts;
}

AccessByBuffer StateAt(const MeshPlace& place, const HeldState& held) {
  AccessByBuffer access;
  for (const auto& [state, location] : held) {
    const Interval bytes = TileRange(*state, *location, place);
    access[location->buffer()].needs.Add(bytes);
    if (HasSource(*state)) access[location->buffer()].writes.Add(bytes);
  }
  return access;
}

}  // namespace

const MeshAccess::BySlot& MeshAccess::OfTaskSet(int task_set) {
  return Remembered(task_sets_, task_set, [&] { return FindTaskSet(plan_.task_sets(task_set)); });
}

MeshAccess::BySlot MeshAccess::FindTaskSet(const proto::TaskSet& set) {
  std::map<int, const TaskAccess*> kinds;
  for (const int task : set.tasks()) kinds[task] = &tasks_[task];
  const std::map<SlotId, BufferAccess> slots = Spread(kinds, set.tasks(), footprints_);
  return {slots.begin(), slots.end()};
}

BufferAccess MeshAccess::OfRoute(int route, bool sending) {
  const Footprint bytes = Remembered(routes_, {route, sending}, [&] {
    const RouteAccess access = AccessOf(plan_.routes(route)).value();
    std::vector<ByteSet> sets(devices());
    for (const auto& [position, set] : access.side(sending)) sets[position] = footprints_.Add(set);
    return footprints_.Add(std::move(sets));
  });
  return sending ? BufferAccess{.needs = bytes} : BufferAccess{.writes = bytes};
}

BufferAccess MeshAccess::OfAllReduce(const proto::AllReduce& all_reduce) {
  const Footprint bytes =
      footprints_.Add(std::vector{footprints_.Add(Interval{0, AllReduceBytes(all_reduce)})});
  return {bytes, bytes};
}

Footprint MeshAccess::OfFeed(const proto::Feed& feed) {
  return Remembered(feeds_, {feed.input(), feed.has_tiling() ? feed.tiling() : -1}, [&] {
    return FirstBytes(feed.has_tiling(), [&](int at) { return FeedBytes(plan_, feed, at); });
  });
}

Footprint MeshAccess::OfYield(const proto::Yield& yield) {
  return Remembered(yields_, {yield.output(), yield.has_tiling() ? yield.tiling() : -1}, [&] {
    return FirstBytes(yield.has_tiling(), [&](int at) { return YieldBytes(plan_, yield, at); });
  });
}

Footprint MeshAccess::FirstBytes(bool is_tiled, absl::FunctionRef<int64_t(int)> bytes) {
  std::vector<ByteSet> sets(is_tiled ? devices() : 1);
  for (int position = 0; position < std::ssize(sets); ++position) {
    sets[position] = footprints_.Add(Interval{0, bytes(position)});
  }
  return footprints_.Add(std::move(sets));
}

std::map<int, BufferAccess> MeshAccess::OfState() {
  HeldState held;
  for (const proto::State& state : plan_.state()) {
    for (const proto::Location& location : state.locations()) {
      if (location.mesh() == mesh_) held.emplace_back(&state, &location);
    }
  }
  const proto::Mesh& mesh = plan_.meshes(mesh_);
  const std::vector<int> firsts = FirstAlike(mesh, held);
  std::map<int, AccessByBuffer> accesses;
  std::map<int, const AccessByBuffer*> kinds;
  for (const int position : std::set(firsts.begin(), firsts.end())) {
    accesses[position] = StateAt(PlaceIn(mesh, position), held);
    kinds[position] = &accesses[position];
  }
  return Spread(kinds, firsts, footprints_);
}

}  // namespace pipeshard
