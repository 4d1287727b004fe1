#include "pipeshard/plan/group_collective.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <set>

#include "pipeshard/base/reduce_op.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/state/state_tile.h"

namespace pipeshard {
namespace {

using proto::GroupCollective;

bool IsOneOf(const GroupCollective& collective,
             std::initializer_list<GroupCollective::Kind> kinds) {
  return std::ranges::find(kinds, collective.kind()) != kinds.end();
}

bool Reduces(const GroupCollective& collective) {
  return IsOneOf(collective, {GroupCollective::REDUCE, GroupCollective::ALL_REDUCE,
                              GroupCollective::REDUCE_SCATTER});
}

bool Gathers(const GroupCollective& collective) {
  return IsOneOf(collective, {GroupCollective::GATHER, GroupCollective::ALL_GATHER});
}

bool DividesInput(const GroupCollective& collective) {
  return IsOneOf(collective, {GroupCollective::SCATTER, GroupCollective::REDUCE_SCATTER,
                              GroupCollective::ALL_TO_ALL});
}

template <typename Counts>
int64_t Sum(const Counts& counts) {
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

// The size of the part of `source`'s input that is meant for `target`.
int64_t PartCount(const GroupCollective& collective, int source, int target) {
  const int ranks = collective.input_counts_size();
  if (collective.kind() != GroupCollective::ALL_TO_ALL) {
    return collective.counts().empty() ? collective.input_counts(collective.root()) / ranks
                                       : collective.counts(target);
  }
  return collective.counts().empty() ? collective.input_counts(source) / ranks
                                     : collective.counts(source * ranks + target);
}

absl::Status CheckFields(const GroupCollective& collective, int ranks) {
  if (!GroupCollective::Kind_IsValid(collective.kind()))
    return InvalidArgument("its kind is unknown");
  if (collective.op() < 0 || collective.op() > static_cast<int>(ReduceOp::kAverage)) {
    return InvalidArgument("its reduce op is unknown");
  }
  for (const int rank : {collective.root(), collective.target()}) {
    if (rank < 0 || rank >= ranks) return InvalidArgument("there is no rank ", rank, " of ", ranks);
  }
  constexpr std::array kTypes = {DType::kFloat32, DType::kFloat64, DType::kBFloat16,
                                 DType::kFloat16, DType::kInt32,   DType::kInt64,
                                 DType::kUInt8};
  const std::optional<DType> dtype = DTypeFromCode(collective.type());
  if (!dtype || std::ranges::find(kTypes, *dtype) == kTypes.end()) {
    return InvalidArgument(
        "its type must be float32, float64, bfloat16, float16, int32, int64 or "
        "uint8, not ",
        dtype ? NameOf(*dtype) : collective.type());
  }
  if (collective.input_counts_size() != ranks) {
    return InvalidArgument("it has ", Plural(collective.input_counts_size(), "input"), " for ",
                           Plural(ranks, "rank"));
  }
  for (const auto* counts : {&collective.input_counts(), &collective.counts()}) {
    for (const int64_t count : *counts) {
      if (count >= 0 && count <= kMaxHostBatchBytes) continue;
      return InvalidArgument("a count must be from 0 to ", kMaxHostBatchBytes, ", not ", count);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckCounts(const GroupCollective& collective, int ranks) {
  const int64_t rows = collective.kind() == GroupCollective::ALL_TO_ALL ? ranks : 1;
  const int64_t wanted = DividesInput(collective) ? rows * ranks : 0;
  if (!collective.counts().empty() && collective.counts_size() != wanted) {
    return InvalidArgument("it takes ", Plural(wanted, "count"), ", not ",
                           collective.counts_size());
  }
  for (int rank = 0; rank < ranks; ++rank) {
    const int64_t count = collective.input_counts(rank);
    if (Reduces(collective) && count != collective.input_counts(0)) {
      return InvalidArgument("rank 0 has ", Plural(collective.input_counts(0), "element"),
                             " and rank ", rank, " has ", count);
    }
    if (!DividesInput(collective) || !UsesInput(collective, rank)) continue;
    if (Sum(PartCounts(collective, rank)) != count) {
      return InvalidArgument("rank ", rank, " has ", Plural(count, "element"), ", which ",
                             collective.counts().empty() ? "do not form equal parts; give counts"
                                                         : "is not the sum of the counts");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckState(const proto::Plan& plan, absl::Span<const GroupRank> ranks,
                        const GroupCollective& collective) {
  if (collective.state() < 0 || collective.state() >= plan.state_size()) {
    return InvalidArgument("there is no state ", collective.state());
  }
  const proto::State& state = plan.state(collective.state());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (!UsesInput(collective, rank)) continue;
    const DevicePlace& place = ranks[rank].place;
    const auto location =
        std::ranges::find(state.locations(), place.mesh.value(), &proto::Location::mesh);
    if (location == state.locations().end()) {
      return InvalidArgument("mesh ", place.mesh.value(), " has no copy of '", state.name(), "'");
    }
    const StateTile tile(state, *location, PlaceIn(MeshOf(plan, place.mesh), place.position));
    if (tile.bytes() != TypeOf(state).bytes()) {
      return InvalidArgument("rank ", rank, " holds only a tile of '", state.name(),
                             "', which mesh ", place.mesh.value(), " shards");
    }
    if (InputBytes(collective, rank) != TypeOf(state).bytes()) {
      return InvalidArgument("rank ", rank, " must take all of '", state.name(), "'");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckCollective(const proto::Plan& plan, absl::Span<const GroupRank> ranks,
                             const GroupCollective& collective) {
  RETURN_IF_ERROR(CheckFields(collective, static_cast<int>(ranks.size())));
  RETURN_IF_ERROR(CheckCounts(collective, static_cast<int>(ranks.size())));
  return collective.has_state() ? CheckState(plan, ranks, collective) : absl::OkStatus();
}

int64_t OutputCount(const GroupCollective& collective, int rank) {
  if (!HasOutput(collective, rank)) return 0;
  if (Gathers(collective)) return Sum(collective.input_counts());
  if (collective.kind() == GroupCollective::ALL_TO_ALL)
    return Sum(ReceivedCounts(collective, rank));
  if (DividesInput(collective)) return PartCount(collective, collective.root(), rank);
  return collective.input_counts(collective.root());
}

}  // namespace

absl::StatusOr<std::vector<GroupRank>> RanksOfStages(const proto::Plan& plan,
                                                     absl::Span<const int> stages) {
  if (stages.empty()) return InvalidArgument("a communicator needs at least one stage");
  const std::vector<DevicePlace> places = DevicePlaces(plan);
  std::vector<GroupRank> ranks;
  std::set<int> meshes;
  for (const int stage : stages) {
    if (stage < 0 || stage >= plan.stages_size()) {
      return InvalidArgument("there is no stage ", stage, " in a plan of ",
                             Plural(plan.stages_size(), "stage"));
    }
    if (std::ranges::count(stages, stage) > 1)
      return InvalidArgument("stage ", stage, " is named twice");
    const int mesh = plan.stages(stage).mesh();
    if (!meshes.insert(mesh).second) continue;
    for (const int device : plan.meshes(mesh).devices()) ranks.push_back({device, places[device]});
  }
  return ranks;
}

absl::Status CheckBatch(const proto::Plan& plan, absl::Span<const GroupRank> ranks,
                        const GroupCollectives& batch) {
  std::map<int, int64_t> input_bytes;  // Both by host.
  std::map<int, int64_t> output_bytes;
  for (int index = 0; index < batch.size(); ++index) {
    RETURN_IF_ERROR(
        At(absl::StrCat("collective ", index), CheckCollective(plan, ranks, batch[index])));
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      const int host = ranks[rank].place.host;
      input_bytes[host] += InputBytes(batch[index], rank);
      output_bytes[host] += OutputBytes(batch[index], rank);
      if (std::max(input_bytes[host], output_bytes[host]) > kMaxHostBatchBytes) {
        return InvalidArgument("host ", host, " would take or give more than ",
                               FormatBytes(kMaxHostBatchBytes), " in one call; use several");
      }
    }
  }
  return absl::OkStatus();
}

bool UsesInput(const GroupCollective& collective, int rank) {
  if (IsOneOf(collective,
              {GroupCollective::SEND, GroupCollective::BROADCAST, GroupCollective::SCATTER})) {
    return rank == collective.root();
  }
  return collective.kind() != GroupCollective::BARRIER;
}

bool HasOutput(const GroupCollective& collective, int rank) {
  if (collective.kind() == GroupCollective::SEND) return rank == collective.target();
  if (IsOneOf(collective, {GroupCollective::REDUCE, GroupCollective::GATHER})) {
    return rank == collective.root();
  }
  return collective.kind() != GroupCollective::BARRIER;
}

DType ElementTypeOf(const GroupCollective& collective) {
  return DTypeFromCode(collective.type()).value_or(DType::kUInt8);
}

int64_t InputBytes(const GroupCollective& collective, int rank) {
  if (!UsesInput(collective, rank)) return 0;
  return collective.input_counts(rank) * SizeOf(ElementTypeOf(collective));
}

int64_t OutputBytes(const GroupCollective& collective, int rank) {
  return OutputCount(collective, rank) * SizeOf(ElementTypeOf(collective));
}

std::vector<int64_t> PartCounts(const GroupCollective& collective, int rank) {
  std::vector<int64_t> counts(collective.input_counts().begin(), collective.input_counts().end());
  if (Gathers(collective)) return counts;
  for (int target = 0; target < std::ssize(counts); ++target) {
    counts[target] = PartCount(collective, rank, target);
  }
  return counts;
}

std::vector<int64_t> ReceivedCounts(const GroupCollective& collective, int rank) {
  std::vector<int64_t> counts(collective.input_counts_size());
  for (int source = 0; source < std::ssize(counts); ++source) {
    counts[source] = PartCount(collective, source, rank);
  }
  return counts;
}

}  // namespace pipeshard
