// What each instruction of a plan takes when it runs alone, and which shared things it keeps busy.
#pragma once

#include <map>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/base/ids.h"
#include "pipeshard/mesh/cluster.h"
#include "pipeshard/plan/cost/link_cost.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct InstructionCost {
  // A resource is a mesh's devices, or one direction of their links or of a host's.
  struct Use {
    int resource = 0;
    double share = 0;  // Of the instruction's time, for which it needs all of the resource.
  };

  double seconds = 0;
  double collective_share = 0;  // Of those.
  std::vector<Use> uses;
};

// A mesh goes at the pace of its slowest device. Instructions that are alike are priced once.
class InstructionCosts {
 public:
  InstructionCosts(const proto::Plan& plan, const Cluster& cluster);

  int resources() const;
  // Of a task, a transfer or a sum. The result lives as long as this object.
  const InstructionCost& Of(MeshId mesh, const proto::Instruction& instruction);
  // What a mesh takes to receive its inputs, before its first instruction.
  double FeedSeconds(MeshId mesh, const proto::MeshProgram& program) const;

 private:
  class Demand;
  using Exchange = std::pair<MeshAxes, bool>;  // With whether it is an all-to-all.

  const DeviceSpec& DeviceAt(MeshId mesh, int position) const;
  int HostAt(MeshId mesh, int position) const;
  std::vector<int> HostsOf(absl::Span<const MeshId> meshes) const;  // By rank.
  const CollectiveTraffic& TrafficOf(MeshId mesh, const Exchange& exchange);
  double OverlappedSeconds(MeshId mesh, const proto::Task& task, std::vector<double> seconds);
  InstructionCost TaskCost(MeshId mesh, const proto::TaskSet& set);
  InstructionCost TransferCost(const proto::Transfer& transfer) const;
  InstructionCost SumCost(const proto::AllReduce& sum) const;

  const proto::Plan& plan_;
  const Cluster& cluster_;
  std::vector<int> host_of_;  // By device.
  std::map<std::vector<int64_t>, InstructionCost> known_;
  std::map<std::pair<MeshId, Exchange>, CollectiveTraffic> traffic_;
  std::vector<int64_t> key_;
};

}  // namespace pipeshard
