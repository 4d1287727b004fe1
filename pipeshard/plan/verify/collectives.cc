#include <array>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <vector>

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
    if (!kernel.collective().joins_previous()) {
      batch.clear();
    } else if (i == 0 || !task.kernels(i - 1).has_collective()) {
      return InvalidArgument("a collective joins a batch that does not exist");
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

// The size that the views of a kernel with tiles give its device's tile. An all-reduce has none.
std::optional<int64_t> TileSizeOf(const Kernel& kernel) {
  if (kernel.has_collective()) {
    const Collective::Kind kind = kernel.collective().kind();
    if (kind == Collective::ALL_REDUCE) return std::nullopt;
    return (kind == Collective::ALL_GATHER ? kernel.inputs(0) : kernel.outputs(0)).shape(0);
  }
  const bool reads_tile = kernel.has_gather() || kernel.has_cross_entropy();
  return (reads_tile ? kernel.inputs(0) : kernel.outputs(0)).shape(1);
}

// All that a task asks of its device's place and partners.
struct Demands {
  // One kernel for each distinct axes, size and size of the tile.
  std::map<std::tuple<int, int64_t, int64_t>, const Kernel*> tiles;
  // Numbers that are equal where the collectives are: in their kinds and order, on which the whole
  // mesh agrees, and for each MeshAxes in their sizes and types, on which a group does.
  int order = 0;
  std::array<int, proto::MeshAxes_ARRAYSIZE> sizes = {};
};

class PlaceChecker {
 public:
  explicit PlaceChecker(const proto::Plan& plan) {
    for (const proto::Task& task : plan.tasks()) demands_.push_back(DemandsOf(task));
  }

  absl::Status Check(const proto::TaskSet& set, const proto::Mesh& mesh) const {
    for (int position = 0; position < mesh.devices_size(); ++position) {
      const MeshPlace place = PlaceIn(mesh, position);
      RETURN_IF_ERROR(CheckPartners(set, mesh, place));
      for (const auto& [key, kernel] : DemandsAt(set, place).tiles) {
        const int64_t size = place.Tile(*TilesOf(*kernel)).size();
        if (size == std::get<2>(key)) continue;
        return InvalidArgument("kernel '", kernel->name(), "' has a tile of ", std::get<2>(key),
                               " on device ", mesh.devices(position), ", whose share of ",
                               std::get<1>(key), " is ", size);
      }
    }
    return absl::OkStatus();
  }

 private:
  using Signature = std::vector<int64_t>;

  Demands DemandsOf(const proto::Task& task) {
    Demands demands;
    Signature order;
    std::array<Signature, proto::MeshAxes_ARRAYSIZE> sizes;
    for (const Kernel& kernel : task.kernels()) {
      const proto::Tiles* tiles = TilesOf(kernel);
      if (tiles == nullptr) continue;
      if (const std::optional<int64_t> size = TileSizeOf(kernel)) {
        demands.tiles.try_emplace({tiles->axes(), tiles->size(), *size}, &kernel);
      }
      if (!kernel.has_collective()) continue;
      const Collective& collective = kernel.collective();
      order.insert(order.end(), {collective.kind(), tiles->axes(), collective.joins_previous(),
                                 collective.takes_max()});
      Signature& own = sizes[tiles->axes()];
      own.insert(own.end(), {tiles->size(), kernel.inputs(0).shape(1), kernel.inputs(0).type()});
    }
    demands.order = Number(std::move(order));
    for (size_t axes = 0; axes < sizes.size(); ++axes) {
      demands.sizes[axes] = Number(std::move(sizes[axes]));
    }
    return demands;
  }

  int Number(Signature signature) {
    return numbers_.emplace(std::move(signature), numbers_.size()).first->second;
  }

  const Demands& DemandsAt(const proto::TaskSet& set, const MeshPlace& place) const {
    return demands_[TaskAt(set, place.position)];
  }

  absl::Status CheckPartners(const proto::TaskSet& set, const proto::Mesh& mesh,
                             const MeshPlace& place) const {
    const Demands& own = DemandsAt(set, place);
    for (const proto::MeshAxes axes : {proto::BOTH_AXES, proto::ROW_AXIS, proto::COLUMN_AXIS}) {
      const MeshPlace first = place.Member(axes, 0);
      const Demands& other = DemandsAt(set, first);
      if (own.order == other.order && own.sizes[axes] == other.sizes[axes]) continue;
      return InvalidArgument("it would deadlock: devices ", mesh.devices(first.position), " and ",
                             mesh.devices(place.position), " disagree on their collectives");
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
