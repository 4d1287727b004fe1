#include "pipeshard/plan/cost/instruction_cost.h"

#include <algorithm>
#include <set>

#include "pipeshard/plan/cost/kernel_cost.h"
#include "pipeshard/plan/cost/link_cost.h"
#include "pipeshard/plan/query/overlap.h"

namespace pipeshard {
namespace {

// A core moves messages at least this fast. On a slower link, it is free for some of the time.
constexpr double kCoreBytesPerSecond = 1e9;

enum Way { kOut, kIn };
enum MeshResource { kLinksOut = kOut, kLinksIn = kIn, kDevices, kMeshResources };

template <typename Key>
double Largest(const std::map<Key, double>& amounts) {
  double largest = 0;
  for (const auto& [key, amount] : amounts) largest = std::max(largest, amount);
  return largest;
}

}  // namespace

// Adds up an instruction's parts, which follow each other.
class InstructionCosts::Demand {
 public:
  explicit Demand(const InstructionCosts& costs) : costs_(costs), cluster_(costs.cluster_) {}

  void AddCompute(MeshId mesh, double seconds) {
    busy_[mesh.value() * kMeshResources + kDevices] += seconds;
    seconds_ += seconds;
  }

  // `bytes` counts the whole tensor once for each gathering and each scattering.
  void AddCollectives(absl::Span<const MeshId> meshes, const CollectiveTraffic& traffic,
                      double bytes, int phases) {
    for (Way way : {kOut, kIn}) {
      for (const auto& [host, share] : traffic.of_hosts) UseHost(host, way, bytes * share);
      for (MeshId mesh : meshes) {
        UseMesh(mesh, way, bytes * traffic.inside, bytes * traffic.FromBusiestHost());
      }
    }
    const double seconds =
        phases * CollectiveSeconds(traffic.link, proto::Collective::ALL_GATHER, bytes / phases);
    seconds_ += seconds;
    collective_seconds_ += seconds;
  }

  void HideSeconds(double seconds) {
    if (seconds > 0) HideCollectives(std::min(seconds / collective_seconds_, 1.0));
  }

  void HideCollectives(double share) {
    seconds_ -= share * collective_seconds_;
    collective_seconds_ *= 1 - share;
  }

  void AddTransfer(const TransferTraffic& traffic) {
    seconds_ += TransferSeconds(cluster_, traffic);
  }

  void UseHost(int host, Way way, double bytes) {
    busy_[costs_.plan_.meshes_size() * kMeshResources + 2 * host + way] +=
        bytes / cluster_.between_hosts.bytes_per_second;
  }

  // A link's rate holds for both ways at once, so each way takes half of a CPU's core.
  void UseMesh(MeshId mesh, Way way, double inside_bytes, double between_bytes) {
    const double inside_rate = cluster_.inside_host.bytes_per_second;
    busy_[mesh.value() * kMeshResources + way] += inside_bytes / inside_rate;
    if (!costs_.DeviceAt(mesh, 0).is_cpu()) return;
    const double between_rate = cluster_.between_hosts.bytes_per_second;
    busy_[mesh.value() * kMeshResources + kDevices] +=
        (inside_bytes / std::max(inside_rate, kCoreBytesPerSecond) +
         between_bytes / std::max(between_rate, kCoreBytesPerSecond)) /
        2;
  }

  // It also takes as long as its busiest resource.
  InstructionCost Finish() const {
    InstructionCost cost = {.seconds = std::max(seconds_, Largest(busy_))};
    if (cost.seconds == 0) return cost;
    cost.collective_share = collective_seconds_ / cost.seconds;
    for (const auto& [resource, seconds] : busy_) {
      if (seconds > 0) cost.uses.push_back({resource, seconds / cost.seconds});
    }
    return cost;
  }

 private:
  const InstructionCosts& costs_;
  const Cluster& cluster_;
  std::map<int, double> busy_;  // By resource, in seconds.
  double seconds_ = 0;
  double collective_seconds_ = 0;
};

InstructionCosts::InstructionCosts(const proto::Plan& plan, const Cluster& cluster)
    : plan_(plan), cluster_(cluster) {
  for (int host = 0; host < plan.devices_per_host_size(); ++host) {
    host_of_.insert(host_of_.end(), plan.devices_per_host(host), host);
  }
}

int InstructionCosts::resources() const {
  return plan_.meshes_size() * kMeshResources + 2 * plan_.devices_per_host_size();
}

const InstructionCost& InstructionCosts::Of(MeshId mesh, const proto::Instruction& instruction) {
  const proto::Transfer& transfer =
      instruction.has_send() ? instruction.send() : instruction.receive();
  const proto::AllReduce& sum = instruction.all_reduce();
  if (instruction.has_run()) {
    key_ = {proto::Instruction::kRun, mesh.value(), instruction.run().task_set()};
  } else if (instruction.has_all_reduce()) {
    key_ = {proto::Instruction::kAllReduce, sum.group(), sum.count()};
  } else {
    key_ = {proto::Instruction::kSend, transfer.group()};
    for (const proto::Transfer::Part& part : transfer.parts()) key_.push_back(part.route());
  }
  const auto [entry, is_new] = known_.try_emplace(key_);
  if (!is_new) return entry->second;
  if (instruction.has_run()) {
    return entry->second = TaskCost(mesh, plan_.task_sets(instruction.run().task_set()));
  }
  return entry->second = instruction.has_all_reduce() ? SumCost(sum) : TransferCost(transfer);
}

// Inputs travel a step ahead, which only a device that is not a core can hide.
double InstructionCosts::FeedSeconds(MeshId mesh, const proto::MeshProgram& program) const {
  const DeviceSpec& device = DeviceAt(mesh, 0);
  double bytes = 0;
  for (const proto::Feed& feed : program.feeds()) {
    bytes += static_cast<double>(FeedBytes(plan_, feed, 0));
  }
  return bytes / (device.is_cpu() ? kCoreBytesPerSecond : device.memory_bytes_per_second);
}

int InstructionCosts::HostAt(MeshId mesh, int position) const {
  return host_of_[MeshOf(plan_, mesh).devices(position)];
}

const DeviceSpec& InstructionCosts::DeviceAt(MeshId mesh, int position) const {
  return cluster_.DeviceOf(HostAt(mesh, position));
}

std::vector<int> InstructionCosts::HostsOf(absl::Span<const MeshId> meshes) const {
  std::vector<int> hosts;
  for (const MeshId mesh : meshes) {
    for (const int device : MeshOf(plan_, mesh).devices()) hosts.push_back(host_of_[device]);
  }
  return hosts;
}

const CollectiveTraffic& InstructionCosts::TrafficOf(MeshId mesh, const Exchange& exchange) {
  const auto& [axes, is_all_to_all] = exchange;
  auto known = traffic_.find({mesh, exchange});
  if (known != traffic_.end()) return known->second;
  const DeviceGroups groups = GroupsAlong(HostsOf({mesh}), SizesOf(MeshOf(plan_, mesh)), axes);
  return traffic_.try_emplace({mesh, exchange}, groups, cluster_, is_all_to_all).first->second;
}

// What the task gains by its collectives that run beside it. `seconds` has those of its other
// kernels.
double InstructionCosts::OverlappedSeconds(MeshId mesh, const proto::Task& task,
                                           std::vector<double> seconds) {
  std::vector<double> earliest(task.kernels_size() + 1);  // By kernel.
  double now = 0;
  double side_is_free = 0;
  double in_turn = 0;
  for (int i = 0; i < task.kernels_size(); ++i) {
    const proto::Collective& collective = task.kernels(i).collective();
    if (task.kernels(i).has_collective()) {
      const Link link = TrafficOf(mesh, {collective.tiles().axes(), IsAllToAll(collective)}).link;
      seconds[i] =
          PhasesOf(collective.kind()) *
          CollectiveSeconds(link, proto::Collective::ALL_GATHER, WholeBytesOf(task.kernels(i)));
    }
    in_turn += seconds[i];
    now = std::max(now, earliest[i]);
    if (collective.runs_beside()) {
      earliest[OverlapEnd(task, i)] = side_is_free = std::max(side_is_free, now) + seconds[i];
    } else {
      now += seconds[i];
    }
  }
  return in_turn - std::max(now, side_is_free);
}

InstructionCost InstructionCosts::TaskCost(MeshId mesh, const proto::TaskSet& set) {
  std::set<std::pair<int, const DeviceSpec*>> versions;
  for (int position = 0; position < MeshOf(plan_, mesh).devices_size(); ++position) {
    const DeviceSpec& device = DeviceAt(mesh, position);
    versions.emplace(TaskAt(set, position),
                     device == DeviceAt(mesh, 0) ? &DeviceAt(mesh, 0) : &device);
  }
  // The devices have the same collectives, but on tiles that may differ.
  std::map<Exchange, double> bytes;
  std::map<Exchange, int> latencies;
  double compute_seconds = 0;
  double overlapped_seconds = 0;
  for (const auto& [task, device] : versions) {
    const proto::Task& code = plan_.tasks(task);
    std::vector<double> each;
    const double own = ComputeSeconds(code, *device, ArenaBytes(MeshOf(plan_, mesh)), &each).all();
    const bool overlaps = std::ranges::any_of(code.kernels(), [](const proto::Kernel& kernel) {
      return kernel.collective().runs_beside();
    });
    // A CPU moves the bytes itself.
    if (own > compute_seconds && overlaps && !device->is_cpu())
      overlapped_seconds = OverlappedSeconds(mesh, code, std::move(each));
    compute_seconds = std::max(compute_seconds, own);
    std::map<Exchange, double> own_bytes;
    latencies.clear();
    for (const proto::Kernel& kernel : code.kernels()) {
      if (!kernel.has_collective()) continue;
      const proto::Collective& collective = kernel.collective();
      const Exchange exchange = {collective.tiles().axes(), IsAllToAll(collective)};
      const int phases = PhasesOf(collective.kind());
      own_bytes[exchange] += phases * WholeBytesOf(kernel);
      bytes[exchange] = std::max(bytes[exchange], own_bytes[exchange]);
      if (!collective.joins_previous()) latencies[exchange] += phases;
    }
  }
  Demand demand(*this);
  demand.AddCompute(mesh, compute_seconds);
  for (const auto& [exchange, amount] : bytes) {
    demand.AddCollectives({mesh}, TrafficOf(mesh, exchange), amount,
                          std::max(latencies[exchange], 1));
  }
  demand.HideSeconds(overlapped_seconds);
  if (set.has_stage()) demand.HideCollectives(DeviceAt(mesh, 0).hidden_collectives_share);
  return demand.Finish();
}

InstructionCost InstructionCosts::TransferCost(const proto::Transfer& transfer) const {
  const std::vector<MeshId> meshes = GroupMeshes(plan_, transfer.group());
  Demand demand(*this);
  TransferTraffic traffic;
  for (Way way : {kOut, kIn}) {
    std::map<int, double> inside;  // By position.
    std::map<int, double> between;
    std::map<int, double> of_hosts;
    for (const proto::Transfer::Part& part : transfer.parts()) {
      for (const proto::Route::Piece& piece : plan_.routes(part.route()).pieces()) {
        const int position = way == kOut ? piece.source_device() : piece.target_device();
        const auto bytes = static_cast<double>(piece.bytes() * (1 + piece.repeats()));
        const bool stays = HostAt(meshes[kOut], piece.source_device()) ==
                           HostAt(meshes[kIn], piece.target_device());
        (stays ? inside : between)[position] += bytes;
        if (!stays) of_hosts[HostAt(meshes[way], position)] += bytes;
      }
    }
    for (const auto& [host, bytes] : of_hosts) demand.UseHost(host, way, bytes);
    demand.UseMesh(meshes[way], way, Largest(inside), Largest(between));
    traffic = {std::max(traffic.inside_bytes, Largest(inside)),
               std::max(traffic.between_bytes, Largest(of_hosts)), !of_hosts.empty()};
  }
  demand.AddTransfer(traffic);
  return demand.Finish();
}

InstructionCost InstructionCosts::SumCost(const proto::AllReduce& sum) const {
  Demand demand(*this);
  const std::vector<MeshId> meshes = GroupMeshes(plan_, sum.group());
  demand.AddCollectives(meshes, {{HostsOf(meshes)}, cluster_},
                        2 * static_cast<double>(AllReduceBytes(sum)), /*phases=*/2);
  return demand.Finish();
}

}  // namespace pipeshard
