#include "pipeshard/plan/explain/traffic.h"

#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "pipeshard/plan/cost/link_cost.h"
#include "pipeshard/plan/query/mesh_place.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::explain {
namespace {

Traffic::Kind KindOf(const proto::Collective& collective, bool for_microbatch) {
  if (!for_microbatch && collective.kind() != proto::Collective::ALL_GATHER) {
    return Traffic::kGradients;
  }
  const auto axes = static_cast<unsigned>(collective.tiles().axes());
  if (!std::has_single_bit(axes)) return Traffic::kSeveralAxes;
  return axes == 1 ? Traffic::kFirstAxis : Traffic::kLaterAxis;
}

class TrafficCounter {
 public:
  explicit TrafficCounter(const proto::Plan& plan) : plan_(plan), places_(DevicePlaces(plan)) {
    traffic_.sent_by_mesh.resize(plan.meshes_size());
  }

  // A step repeats a few task sets and routes many times, so each is costed once.
  void AddMesh(int mesh, const proto::MeshProgram& program) {
    std::map<std::pair<int, bool>, int> runs;
    std::map<std::tuple<int, int, bool>, int> sends;
    for (const proto::Instruction& instruction : program.instructions()) {
      const bool for_microbatch = instruction.has_microbatch();
      if (instruction.has_run()) ++runs[{instruction.run().task_set(), for_microbatch}];
      if (instruction.has_all_reduce()) AddSum(mesh, instruction.all_reduce());
      for (const proto::Transfer::Part& part : instruction.send().parts()) {
        ++sends[{instruction.send().group(), part.route(), for_microbatch}];
      }
    }
    for (const auto& [run, times] : runs) {
      AddCollectives(plan_.meshes(mesh), plan_.task_sets(run.first), run.second, times);
    }
    for (const auto& [send, times] : sends) {
      const auto& [group, route, for_microbatch] = send;
      AddRoute(plan_.groups(group), plan_.routes(route),
               for_microbatch ? Traffic::kBetweenStages : Traffic::kGradients, times);
    }
  }

  Traffic Take() { return std::move(traffic_); }

 private:
  void Add(Traffic::Kind kind, int source_device, int target_device, double bytes) {
    Traffic::Bytes& total = traffic_.by_kind[kind];
    const bool is_inside = places_[source_device].host == places_[target_device].host;
    (is_inside ? total.inside_hosts : total.between_hosts) += bytes;
  }

  // A gathering or a scattering of `bytes` in all. An all-reduce is one of each.
  void AddExchange(Traffic::Kind kind, const std::vector<DeviceId>& devices, double bytes) {
    std::set<int> hosts;
    for (const DeviceId device : devices) hosts.insert(places_[device.value()].host);
    Traffic::Bytes& total = traffic_.by_kind[kind];
    total.inside_hosts += bytes * static_cast<double>(devices.size() - hosts.size());
    total.between_hosts += bytes * static_cast<double>(hosts.size() - 1);
  }

  // Each device sends each other one its share of `bytes`.
  void AddAllToAll(Traffic::Kind kind, const std::vector<DeviceId>& devices, double bytes) {
    std::map<int, double> members;  // By host.
    for (const DeviceId device : devices) ++members[places_[device.value()].host];
    const auto ranks = static_cast<double>(devices.size());
    for (const auto& [host, count] : members) {
      traffic_.by_kind[kind].inside_hosts += bytes * count * (count - 1) / (ranks * ranks);
      traffic_.by_kind[kind].between_hosts += bytes * count * (ranks - count) / (ranks * ranks);
    }
  }

  void AddCollectives(const proto::Mesh& mesh, const proto::TaskSet& set, bool for_microbatch,
                      int times) {
    // By task: what each of its groups exchanges, by kind, axes and whether that is an all-to-all.
    std::map<int, std::map<std::tuple<Traffic::Kind, MeshAxes, bool>, double>> known;
    for (MeshPlace place = PlaceIn(mesh, 0); place.position < mesh.devices_size();
         ++place.position) {
      const auto [entry, is_new] = known.try_emplace(TaskAt(set, place.position));
      for (int i = 0; is_new && i < plan_.tasks(entry->first).kernels_size(); ++i) {
        const proto::Kernel& kernel = plan_.tasks(entry->first).kernels(i);
        if (!kernel.has_collective()) continue;
        const proto::Collective& collective = kernel.collective();
        entry->second[{KindOf(collective, for_microbatch), collective.tiles().axes(),
                       IsAllToAll(collective)}] +=
            WholeBytesOf(kernel) * times * PhasesOf(collective.kind());
      }
      for (const auto& [key, bytes] : entry->second) {
        const auto [kind, axes, is_all_to_all] = key;
        if (place.Rank(axes) != 0) continue;
        const std::vector<DeviceId> devices = DevicesAlong(mesh, place.position, axes);
        is_all_to_all ? AddAllToAll(kind, devices, bytes) : AddExchange(kind, devices, bytes);
      }
    }
  }

  // Every mesh of the group has this instruction, so only the first one counts it.
  void AddSum(int mesh, const proto::AllReduce& sum) {
    if (plan_.groups(sum.group()).meshes(0) != mesh) return;
    AddExchange(Traffic::kGradients, GroupDevices(plan_, sum.group()),
                2 * static_cast<double>(AllReduceBytes(sum)));
  }

  void AddRoute(const proto::Group& ends, const proto::Route& route, Traffic::Kind kind,
                int times) {
    const proto::Mesh& source = plan_.meshes(ends.meshes(0));
    const proto::Mesh& target = plan_.meshes(ends.meshes(1));
    for (const proto::Route::Piece& piece : route.pieces()) {
      const double bytes = times * static_cast<double>(piece.bytes() * (piece.repeats() + 1));
      Add(kind, source.devices(piece.source_device()), target.devices(piece.target_device()),
          bytes);
      traffic_.sent_by_mesh[ends.meshes(0)] += bytes;
    }
  }

  const proto::Plan& plan_;
  const std::vector<DevicePlace> places_;
  Traffic traffic_;
};

}  // namespace

Traffic TrafficOf(const proto::Plan& plan) {
  TrafficCounter counter(plan);
  const proto::Program& step = ProgramOfSteps(plan);
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) counter.AddMesh(mesh, step.meshes(mesh));
  return counter.Take();
}

}  // namespace pipeshard::explain
