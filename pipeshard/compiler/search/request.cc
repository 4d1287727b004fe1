#include "pipeshard/compiler/search/request.h"

#include <algorithm>

#include "pipeshard/base/units.h"

namespace pipeshard {
namespace {

absl::StatusOr<std::vector<int>> CutsAfter(const std::vector<std::string>& names,
                                           const Module& module, const Chain& chain) {
  std::vector<int> cuts;
  for (const std::string& name : names) {
    const auto& known = module.tables().names;
    const auto entry = std::ranges::find(known, name, &OutputEntry::name);
    if (entry == known.end())
      return InvalidArgument("cannot end a stage at '", name, "': no value has that name");
    const int link =
        entry->value < 0 ? Chain::kUnanchored : chain.link_of[module.value(entry->value).node];
    if (link == Chain::kUnanchored || link + 1 == chain.size()) {
      return InvalidArgument("cannot end a stage at '", name,
                             "': it is not on the way from weights and data to the loss");
    }
    if (!cuts.empty() && link < cuts.back()) {
      return InvalidArgument("cannot end a stage at '", name, "': it does not come after '",
                             names[cuts.size() - 1], "'");
    }
    cuts.push_back(link + 1);
  }
  return cuts;
}

absl::StatusOr<std::optional<StateSharding>> StateOf(const Parallelism& given) {
  const std::set<Sharding> asked = ShardingsOf(given);
  std::optional<StateSharding> state;
  for (const auto& [sharding, own] : {std::pair(Sharding::kData, StateSharding::kNone),
                                      std::pair(Sharding::kZero1, StateSharding::kZero1),
                                      std::pair(Sharding::kZero3, StateSharding::kZero3)}) {
    if (!asked.contains(sharding) || !std::exchange(state, own)) continue;
    return InvalidArgument(
        "several axes of a mesh split the batch, so they must shard the state alike");
  }
  return state;
}

absl::Status CheckAxes(const Request& request, const VirtualMesh& mesh) {
  const Parallelism& given = request.given;
  if (given.axes.empty()) return absl::OkStatus();
  if (given.sharding || given.column_sharding || !given.values.empty())
    return InvalidArgument(
        "axes with sizes take the place of the other shardings; give one or the other");
  if (std::ssize(given.axes) > kMaxMeshAxes)
    return InvalidArgument("a mesh may have at most ", kMaxMeshAxes, " axes");
  int64_t size = 1;
  for (const MeshAxis& axis : given.axes) {
    if (axis.size < 1) return InvalidArgument("an axis cannot have ", axis.size, " devices");
    size *= axis.size;
    if (size > mesh.size())
      return InvalidArgument("the axes need more than the mesh's ", Plural(mesh.size(), "device"));
  }
  for (const auto& [rows, columns] : given.meshes) {
    if (int64_t{rows} * columns == size) continue;
    return InvalidArgument("the axes make meshes of ", Plural(size, "device"), ", and not of ",
                           rows, "x", columns);
  }
  if (!given.meshes.empty() || mesh.size() % size == 0) return absl::OkStatus();
  return InvalidArgument("the axes make meshes of ", Plural(size, "device"),
                         ", which do not add up to the ", mesh.size(), " that there are");
}

// As given by their shapes or by their axes; 0 if by neither.
int CountGivenMeshes(const Request& request, const VirtualMesh& mesh) {
  const Parallelism& given = request.given;
  if (given.axes.empty() || !given.meshes.empty()) return static_cast<int>(given.meshes.size());
  int count = mesh.size();
  for (const MeshAxis& axis : given.axes) count /= axis.size;
  return count;
}

absl::Status CheckMeshes(const Request& request, const VirtualMesh& mesh) {
  int64_t devices = 0;
  for (const auto& [rows, columns] : request.given.meshes) {
    if (rows < 1 || columns < 1)
      return InvalidArgument("a logical mesh cannot be ", rows, "x", columns);
    devices += int64_t{rows} * columns;
    if (devices > mesh.size())
      return InvalidArgument("the logical meshes need more than the mesh's ",
                             Plural(mesh.size(), "device"));
  }
  const int count = request.meshes;
  if (count == 0 || !request.stages) return absl::OkStatus();
  const std::optional<Schedule>& schedule = request.given.schedule;
  const bool shares = *request.stages > count;
  if (*request.stages % count != 0 || (schedule && SharesMeshes(*schedule) != shares)) {
    return InvalidArgument(
        "cannot put ", Plural(*request.stages, "stage"), " on ", Plural(count, "mesh", "es"),
        ": interleaved and zb-v put equally many on each, at least 2, and the other schedules 1");
  }
  return absl::OkStatus();
}

absl::Status CheckStages(const Request& request, const Chain& chain, const VirtualMesh& mesh) {
  const std::optional<Schedule>& schedule = request.given.schedule;
  const bool shares = schedule && SharesMeshes(*schedule);
  const int least = std::max(request.meshes, 1) * (shares ? 2 : 1);
  const int stages = request.stages.value_or(least);
  if (stages < 1) return InvalidArgument("there must be at least 1 stage");
  if (shares && stages < 2) return InvalidArgument(NameOf(*schedule), " needs at least 2 stages");
  const bool may_share =
      shares || (!schedule && mesh.size() > 1 && (stages % mesh.size() == 0 || request.meshes > 0));
  if (stages > mesh.size() && !may_share) {
    return InvalidArgument(stages, " stages need as many devices, and the mesh has ", mesh.size(),
                           "; only interleaved and zb-v put several stages on a device");
  }
  if (stages > chain.size()) {
    return InvalidArgument("cannot cut ", Plural(stages, "stage"), ": the model and its loss have ",
                           Plural(chain.size(), "op"), " on both data and weights");
  }
  if (int64_t{stages} * request.given.microbatches.value_or(1) > kMaxPasses) {
    return InvalidArgument("stages times microbatches may be at most ", kMaxPasses);
  }
  return absl::OkStatus();
}

}  // namespace

std::set<Sharding> ShardingsOf(const Parallelism& given) {
  std::set<Sharding> all;
  for (const std::optional<Sharding>& sharding : {given.sharding, given.column_sharding}) {
    if (sharding) all.insert(*sharding);
  }
  for (const MeshAxis& axis : given.axes) all.insert(axis.sharding);
  return all;
}

std::optional<Recompute> RecomputationFor(const Parallelism& given, bool joins) {
  constexpr int64_t kMicrobatchesThatFillAStage = 4;
  const int64_t filling = kMicrobatchesThatFillAStage * (int64_t{given.stages.value_or(1)} - 1);
  const bool saves_memory = joins && given.microbatches > std::max<int64_t>(filling, 1);
  return saves_memory ? given.recompute.value_or(Recompute::kAll) : given.recompute;
}

absl::StatusOr<Request> Request::Check(const Parallelism& given, const Module& module,
                                       const Chain& chain, int64_t batch,
                                       const absl::Status& splittable, const VirtualMesh& mesh) {
  Request request = {given, batch, splittable, module.tables().join, given.stages};
  request.given.recompute = RecomputationFor(given, request.joins());
  const int microbatches = given.microbatches.value_or(1);
  if (microbatches < 1) return InvalidArgument("there must be at least 1 microbatch");
  if (microbatches > request.most_microbatches())
    return request.CannotSplit("into " + Plural(microbatches, "microbatch", "es"));
  ASSIGN_OR_RETURN(request.cuts, CutsAfter(given.stage_ends, module, chain));
  if (!request.cuts.empty()) {
    request.stages = request.cuts.size() + 1;
    if (given.stages && given.stages != request.stages) {
      return InvalidArgument("the given ends make ", *request.stages, " stages, and not ",
                             *given.stages);
    }
  }
  ASSIGN_OR_RETURN(const std::optional<StateSharding> state, StateOf(given));
  if (state) request.states = {*state};
  RETURN_IF_ERROR(CheckAxes(request, mesh));
  request.meshes = CountGivenMeshes(request, mesh);
  RETURN_IF_ERROR(CheckStages(request, chain, mesh));
  RETURN_IF_ERROR(CheckMeshes(request, mesh));
  return request;
}

absl::Status Request::CannotSplit(const std::string& how) const {
  const bool too_few = splittable.ok() || batch == 1;
  return InvalidArgument(
      "cannot split the batch ", how, ": ",
      too_few ? "it has " + Plural(batch, "row") : std::string(splittable.message()));
}

}  // namespace pipeshard
