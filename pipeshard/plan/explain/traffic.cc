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
  if (collective.tiles().axes() == proto::ROW_AXIS) return Traffic::kRows;
  return collective.tiles().axes() == proto::COLUMN_AXIS ? Traffic::kColumns : Traffic::kBothAxes;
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

  void AddCollectives(const proto::Mesh& mesh, const proto::TaskSet& set, bool for_microbatch,
                      int times) {
    for (int position = 0; position < mesh.devices_size(); ++position) {
      const MeshPlace place = PlaceIn(mesh, position);
      for (const proto::Kernel& kernel : plan_.tasks(TaskAt(set, position)).kernels()) {
        const proto::Collective& collective = kernel.collective();
        const proto::MeshAxes axes = collective.tiles().axes();
        if (!kernel.has_collective() || place.Rank(axes) != 0) continue;
        const bool gathers = collective.kind() == proto::Collective::ALL_GATHER;
        const int64_t bytes = TypeOf(gathers ? kernel.outputs(0) : kernel.inputs(0)).bytes();
        const double phases = PhasesOf(collective.kind());
        AddExchange(KindOf(collective, for_microbatch), DevicesAlong(mesh, position, axes),
                    times * phases * static_cast<double>(bytes));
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
