#include "pipeshard/plan/cost/instruction_cost.h"

#include <algorithm>
#include <bit>
#include <set>

#include "pipeshard/plan/cost/kernel_cost.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

// A core moves messages at least this fast. On a slower link, it is free for some of the time.
constexpr double kCoreBytesPerSecond = 1e9;

enum Way { kOut, kIn };
enum MeshResource { kLinksOut = kOut, kLinksIn = kIn, kDevices, kMeshResources };

// Of the exchanges that reach all of `ranks`.
int Rounds(size_t ranks) { return static_cast<int>(std::bit_width(ranks - 1)); }

template <typename Key>
double Largest(const std::map<Key, double>& amounts) {
  double largest = 0;
  for (const auto& [key, amount] : amounts) largest = std::max(largest, amount);
  return largest;
}

}  // namespace

// What one all-gather or reduce-scatter in each of some groups sends, for each byte of the whole
// tensor. A group exchanges inside its hosts, and sends each byte to another host only once.
struct InstructionCosts::Spread {
  double inside = 0;               // From the busiest device.
  std::map<int, double> of_hosts;  // From each host, for all of its groups.
  double latency_seconds = 0;
};

// Adds up an instruction's parts, which follow each other.
class InstructionCosts::Demand {
 public:
  explicit Demand(const InstructionCosts& costs) : costs_(costs), cluster_(costs.cluster_) {}

  void AddCompute(int mesh, double seconds) {
    busy_[mesh * kMeshResources + kDevices] += seconds;
    seconds_ += seconds;
  }

  // `bytes` counts the whole tensor once for each gathering and each scattering.
  void AddCollectives(absl::Span<const int> meshes, const Spread& spread, double bytes,
                      double latencies) {
    const double between = bytes * Largest(spread.of_hosts);
    for (Way way : {kOut, kIn}) {
      for (const auto& [host, share] : spread.of_hosts) UseHost(host, way, bytes * share);
      for (int mesh : meshes) UseMesh(mesh, way, bytes * spread.inside, between);
    }
    const double seconds = latencies * spread.latency_seconds +
                           bytes * spread.inside / cluster_.inside_host.bytes_per_second +
                           between / cluster_.between_hosts.bytes_per_second;
    seconds_ += seconds;
    collective_seconds_ += seconds;
  }

  void UseHost(int host, Way way, double bytes) {
    busy_[costs_.plan_.meshes_size() * kMeshResources + 2 * host + way] +=
        bytes / cluster_.between_hosts.bytes_per_second;
  }

  // A link's rate holds for both ways at once, so each way takes half of a CPU's core.
  void UseMesh(int mesh, Way way, double inside_bytes, double between_bytes) {
    const double inside_rate = cluster_.inside_host.bytes_per_second;
    busy_[mesh * kMeshResources + way] += inside_bytes / inside_rate;
    if (!costs_.DeviceAt(mesh, 0).is_cpu()) return;
    const double between_rate = cluster_.between_hosts.bytes_per_second;
    busy_[mesh * kMeshResources + kDevices] +=
        (inside_bytes / std::max(inside_rate, kCoreBytesPerSecond) +
         between_bytes / std::max(between_rate, kCoreBytesPerSecond)) /
        2;
  }

  // It also takes as long as its busiest resource, and then `latency_seconds`.
  InstructionCost Finish(double latency_seconds = 0) const {
    InstructionCost cost = {.seconds = std::max(seconds_, Largest(busy_)) + latency_seconds};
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

const InstructionCost& InstructionCosts::Of(int mesh, const proto::Instruction& instruction) {
  const proto::Transfer& transfer =
      instruction.has_send() ? instruction.send() : instruction.receive();
  const proto::AllReduce& sum = instruction.all_reduce();
  if (instruction.has_run()) {
    key_ = {proto::Instruction::kRun, mesh, instruction.run().task_set()};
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
double InstructionCosts::FeedSeconds(int mesh, const proto::MeshProgram& program) const {
  const DeviceSpec& device = DeviceAt(mesh, 0);
  double bytes = 0;
  for (const proto::Feed& feed : program.feeds()) {
    bytes += static_cast<double>(FeedBytes(plan_, feed, 0));
  }
  return bytes / (device.is_cpu() ? kCoreBytesPerSecond : device.memory_bytes_per_second);
}

int InstructionCosts::HostAt(int mesh, int position) const {
  return host_of_[plan_.meshes(mesh).devices(position)];
}

const DeviceSpec& InstructionCosts::DeviceAt(int mesh, int position) const {
  return cluster_.DeviceOf(HostAt(mesh, position));
}

InstructionCosts::Spread InstructionCosts::SpreadOf(
    const std::vector<std::vector<int>>& groups) const {
  Spread spread;
  for (const std::vector<int>& group : groups) {
    std::map<int, double> members;  // By host.
    for (int device : group) ++members[host_of_[device]];
    const double neighbours = Largest(members);
    spread.inside = std::max(spread.inside, 1 - 1 / neighbours);
    for (const auto& [host, count] : members) {
      spread.of_hosts[host] += 1 - 1 / static_cast<double>(members.size());
    }
    spread.latency_seconds =
        std::max(spread.latency_seconds,
                 Rounds(static_cast<size_t>(neighbours)) * cluster_.inside_host.latency_seconds +
                     Rounds(members.size()) * cluster_.between_hosts.latency_seconds);
  }
  return spread;
}

InstructionCosts::Spread InstructionCosts::SpreadAlong(int mesh, int axes) const {
  const auto& devices = plan_.meshes(mesh).devices();
  const int columns = std::max(1, plan_.meshes(mesh).columns());
  std::map<int, std::vector<int>> by_first;
  for (int position = 0; position < devices.size(); ++position) {
    const int row = (axes & proto::ROW_AXIS) != 0 ? 0 : position / columns;
    const int column = (axes & proto::COLUMN_AXIS) != 0 ? 0 : position % columns;
    by_first[row * columns + column].push_back(devices[position]);
  }
  std::vector<std::vector<int>> groups;
  groups.reserve(by_first.size());
  for (auto& [first, group] : by_first) groups.push_back(std::move(group));
  return SpreadOf(groups);
}

InstructionCost InstructionCosts::TaskCost(int mesh, const proto::TaskSet& set) const {
  std::set<std::pair<int, DeviceSpec>> versions;
  for (int position = 0; position < plan_.meshes(mesh).devices_size(); ++position) {
    versions.emplace(TaskAt(set, position), DeviceAt(mesh, position));
  }
  // By axes. The devices have the same collectives, but on tiles that may differ.
  std::map<int, double> bytes;
  std::map<int, double> latencies;
  double compute_seconds = 0;
  for (const auto& [task, device] : versions) {
    compute_seconds = std::max(
        compute_seconds, ComputeSeconds(plan_.tasks(task), device, ArenaBytes(plan_.meshes(mesh))));
    std::map<int, double> own_bytes;
    latencies.clear();
    for (const proto::Kernel& kernel : plan_.tasks(task).kernels()) {
      if (!kernel.has_collective()) continue;
      const int axes = kernel.collective().tiles().axes();
      const int phases = kernel.collective().kind() == proto::Collective::ALL_REDUCE ? 2 : 1;
      own_bytes[axes] += phases * std::max(BytesOf(kernel.inputs(0)), BytesOf(kernel.outputs(0)));
      bytes[axes] = std::max(bytes[axes], own_bytes[axes]);
      if (!kernel.collective().joins_previous()) latencies[axes] += phases;
    }
  }
  Demand demand(*this);
  demand.AddCompute(mesh, compute_seconds);
  for (const auto& [axes, amount] : bytes) {
    demand.AddCollectives({mesh}, SpreadAlong(mesh, axes), amount, latencies[axes]);
  }
  return demand.Finish();
}

InstructionCost InstructionCosts::TransferCost(const proto::Transfer& transfer) const {
  const auto& meshes = plan_.groups(transfer.group()).meshes();
  Demand demand(*this);
  double latency_seconds = 0;
  for (Way way : {kOut, kIn}) {
    std::map<int, double> inside;  // By position.
    std::map<int, double> between;
    for (const proto::Transfer::Part& part : transfer.parts()) {
      for (const proto::Route::Piece& piece : plan_.routes(part.route()).pieces()) {
        const int position = way == kOut ? piece.source_device() : piece.target_device();
        const auto bytes = static_cast<double>(piece.bytes() * (1 + piece.repeats()));
        const bool stays = HostAt(meshes[kOut], piece.source_device()) ==
                           HostAt(meshes[kIn], piece.target_device());
        (stays ? inside : between)[position] += bytes;
        if (!stays) demand.UseHost(HostAt(meshes[way], position), way, bytes);
        const Link& link = stays ? cluster_.inside_host : cluster_.between_hosts;
        latency_seconds = std::max(latency_seconds, link.latency_seconds);
      }
    }
    demand.UseMesh(meshes[way], way, Largest(inside), Largest(between));
  }
  return demand.Finish(latency_seconds);
}

InstructionCost InstructionCosts::SumCost(const proto::AllReduce& sum) const {
  Demand demand(*this);
  demand.AddCollectives(plan_.groups(sum.group()).meshes(),
                        SpreadOf({GroupDevices(plan_, sum.group())}),
                        2 * static_cast<double>(AllReduceBytes(sum)), /*latencies=*/2);
  return demand.Finish();
}

}  // namespace pipeshard
