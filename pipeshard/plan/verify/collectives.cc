#include <array>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

#include "pipeshard/plan/kernels/routed_shape.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/verify/support.h"
#include "pipeshard/plan/verify/task_access.h"
#include "pipeshard/plan/verify/verify.h"

namespace pipeshard {
namespace {

using proto::Collective;
using proto::Kernel;

absl::Status CheckInPlace(const Kernel& kernel) {
  const proto::View& input = kernel.inputs(0);
  const proto::View& output = kernel.outputs(0);
  IntervalSet read;
  if (input.slot() == output.slot()) read.Add(ByteRange(input));
  const bool may_share =
      kernel.collective().kind() == Collective::ALL_REDUCE && input.offset() == output.offset();
  if (may_share || !read.Overlaps(ByteRange(output))) return absl::OkStatus();
  return InvalidArgument("collective '", kernel.name(), "' overwrites its own input");
}

// The collectives of a batch run together, so none may touch what another writes.
absl::Status CheckBatches(const proto::Task& task) {
  TaskAccess batch;
  for (int i = 0; i < task.kernels_size(); ++i) {
    const Kernel& kernel = task.kernels(i);
    if (!kernel.has_collective()) continue;
    RETURN_IF_ERROR(CheckInPlace(kernel));
    if (kernel.collective().runs_beside() && IsCounted(kernel.collective())) {
      return InvalidArgument("a counted all-to-all runs beside its task");
    }
    if (!kernel.collective().joins_previous()) {
      batch.clear();
    } else if (i == 0 || !task.kernels(i - 1).has_collective()) {
      return InvalidArgument("a collective joins a batch that does not exist");
    } else if (IsCounted(kernel.collective()) || IsCounted(task.kernels(i - 1).collective())) {
      return InvalidArgument("a counted all-to-all is in a batch");
    } else if (kernel.collective().runs_beside() ||
               task.kernels(i - 1).collective().runs_beside()) {
      return InvalidArgument("a collective that runs beside its task is in a batch");
    } else if (TilesOf(kernel)->axes() != TilesOf(task.kernels(i - 1))->axes()) {
      return InvalidArgument("a collective joins a batch along other axes");
    }
    const proto::View& input = kernel.inputs(0);
    const proto::View& output = kernel.outputs(0);
    if (batch[SlotId(input.slot())].writes.Overlaps(ByteRange(input)) ||
        batch[SlotId(output.slot())].writes.Overlaps(ByteRange(output)) ||
        batch[SlotId(output.slot())].needs.Overlaps(ByteRange(output))) {
      return InvalidArgument("two collectives in one batch overlap");
    }
    batch[SlotId(input.slot())].needs.Add(ByteRange(input));
    batch[SlotId(output.slot())].writes.Add(ByteRange(output));
  }
  return absl::OkStatus();
}

// A size that a kernel's views give its device's tile.
struct TileDemand {
  bool IsMetBy(const MeshPlace& place) const {
    const int64_t own = OwnSize(place);
    return is_multiple && own > 0 ? tile % own == 0 : tile == own;
  }
  int64_t OwnSize(const MeshPlace& place) const {
    proto::Tiles tiles;
    tiles.set_axes(axes);
    tiles.set_size(size);
    return place.Tile(tiles).size();
  }
  auto operator<=>(const TileDemand&) const = default;

  MeshAxes axes = 0;
  int64_t size = 0;
  int64_t tile = 0;
  bool is_multiple = false;  // Attention has a tile of each period.
};

std::vector<TileDemand> TileDemandsOf(const Kernel& kernel, const proto::Tiles& tiles) {
  const auto demand = [&](int64_t tile) { return TileDemand{tiles.axes(), tiles.size(), tile}; };
  if (kernel.has_attention() || kernel.has_attention_gradient()) {
    return {{tiles.axes(), tiles.size(), kernel.inputs(0).shape(2), /*is_multiple=*/true}};
  }
  if (IsRouted(kernel)) return {demand(RoutedShape(kernel).held())};
  if (kernel.has_list_tokens()) return {demand(kernel.outputs(0).shape(1))};
  if (!kernel.has_collective()) {
    const bool reads_tile = kernel.has_gather() || kernel.has_cross_entropy();
    return {demand((reads_tile ? kernel.inputs(0) : kernel.outputs(0)).shape(1))};
  }
  switch (kernel.collective().kind()) {
    case Collective::ALL_GATHER:
      return {demand(kernel.inputs(0).shape(0))};
    case Collective::REDUCE_SCATTER:
      return {demand(kernel.outputs(0).shape(0))};
    case Collective::ALL_TO_ALL:
      return {demand(kernel.outputs(0).shape(1)),
              {tiles.axes(), kernel.collective().gathered(), kernel.inputs(0).shape(1)}};
    default:
      return {};
  }
}

// Null unless the kernel has a count for each rank of its group.
const proto::View* CountsOf(const Kernel& kernel) {
  if (kernel.has_list_tokens()) return &kernel.outputs(2);
  return IsCounted(kernel.collective()) ? &kernel.inputs(1) : nullptr;
}

// All that a task asks of its device's place and partners.
struct Demands {
  std::map<TileDemand, const Kernel*> tiles;  // With the first kernel that has it.
  std::set<std::pair<MeshAxes, int64_t>> group_sizes;
  // Numbers that are equal where the collectives are: in their kinds and order, on which the whole
  // mesh agrees, and for each set of axes in their sizes and types, on which a group does.
  int order = 0;
  std::map<MeshAxes, int> sizes;
};

class PlaceChecker {
 public:
  explicit PlaceChecker(const proto::Plan& plan) {
    for (const proto::Task& task : plan.tasks()) demands_.push_back(DemandsOf(task));
  }

  absl::Status Check(const proto::TaskSet& set, const proto::Mesh& mesh) const {
    for (MeshPlace place = PlaceIn(mesh, 0); place.position < mesh.devices_size();
         ++place.position) {
      RETURN_IF_ERROR(CheckPartners(set, mesh, place));
      for (const auto& [axes, ranks] : DemandsAt(set, place.position).group_sizes) {
        if (ranks == place.GroupSize(axes)) continue;
        return InvalidArgument("a kernel has counts for ", ranks, " ranks in a group of ",
                               place.GroupSize(axes));
      }
      for (const auto& [demand, kernel] : DemandsAt(set, place.position).tiles) {
        if (demand.IsMetBy(place)) continue;
        return InvalidArgument("kernel '", kernel->name(), "' has a tile of ", demand.tile,
                               " on device ", mesh.devices(place.position), ", whose share of ",
                               demand.size, " is ", demand.OwnSize(place));
      }
    }
    return absl::OkStatus();
  }

 private:
  using Signature = std::vector<int64_t>;

  Demands DemandsOf(const proto::Task& task) {
    Demands demands;
    Signature order;
    std::map<MeshAxes, Signature> sizes;
    for (const Kernel& kernel : task.kernels()) {
      const proto::Tiles* tiles = TilesOf(kernel);
      if (tiles == nullptr) continue;
      for (const TileDemand& demand : TileDemandsOf(kernel, *tiles)) {
        demands.tiles.try_emplace(demand, &kernel);
      }
      if (const proto::View* counts = CountsOf(kernel))
        demands.group_sizes.emplace(tiles->axes(), counts->shape(1));
      if (!kernel.has_collective()) continue;
      const Collective& collective = kernel.collective();
      order.insert(order.end(),
                   {collective.kind(), tiles->axes(), collective.joins_previous(),
                    collective.takes_max(), collective.returns(), collective.runs_beside()});
      Signature& own = sizes[tiles->axes()];
      own.insert(own.end(), {tiles->size(), collective.gathered(),
                             *kernel.inputs(0).shape().rbegin(), kernel.inputs(0).type()});
    }
    demands.order = Number(std::move(order));
    for (auto& [axes, signature] : sizes) demands.sizes[axes] = Number(std::move(signature));
    return demands;
  }

  int Number(Signature signature) {
    return numbers_.emplace(std::move(signature), numbers_.size()).first->second;
  }

  const Demands& DemandsAt(const proto::TaskSet& set, int position) const {
    return demands_[TaskAt(set, position)];
  }

  // Earlier devices have passed, so all that are compared with have the first one's order.
  absl::Status CheckPartners(const proto::TaskSet& set, const proto::Mesh& mesh,
                             const MeshPlace& place) const {
    const auto disagrees_with = [&](int other) {
      return InvalidArgument("it would deadlock: devices ", mesh.devices(other), " and ",
                             mesh.devices(place.position), " disagree on their collectives");
    };
    const Demands& own = DemandsAt(set, place.position);
    if (own.order != DemandsAt(set, 0).order) return disagrees_with(0);
    for (const auto& [axes, sizes] : own.sizes) {
      const int first = place.PositionOf(axes, 0);
      if (DemandsAt(set, first).sizes.at(axes) != sizes) return disagrees_with(first);
    }
    return absl::OkStatus();
  }

  std::map<Signature, int> numbers_;
  std::vector<Demands> demands_;  // By task.
};

std::set<int> TaskSetsOn(const proto::Plan& plan, int mesh) {
  std::set<int> sets;
  for (const proto::Program& program : plan.programs()) {
    for (const proto::Instruction& instruction : program.meshes(mesh).instructions()) {
      if (instruction.has_run()) sets.insert(instruction.run().task_set());
    }
  }
  return sets;
}

}  // namespace

absl::Status VerifyCollectives(const proto::Plan& plan) {
  for (const proto::Task& task : plan.tasks()) RETURN_IF_ERROR(CheckBatches(task));
  const PlaceChecker checker(plan);
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
    for (const int index : TaskSetsOn(plan, mesh)) {
      const proto::TaskSet& set = plan.task_sets(index);
      const absl::Status status = checker.Check(set, plan.meshes(mesh));
      if (!status.ok()) return At(absl::StrCat("mesh ", mesh, ", ", Describe(set)), status);
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
