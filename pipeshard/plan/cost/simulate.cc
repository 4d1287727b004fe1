// Each stream runs its instructions in turn. A transfer or a sum begins when all partners have come
// to it. Where running instructions together need more than all of a resource, they all slow down
// in proportion.
#include "pipeshard/plan/cost/simulate.h"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <queue>
#include <unordered_map>
#include <utility>

#include "pipeshard/plan/cost/instruction_cost.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

constexpr int kNone = -1;

// An instruction, as the simulator needs it.
struct Entry {
  const InstructionCost* cost = nullptr;  // Null for a record or a wait.
  int next = kNone;                       // On its stream.
  int awaited = kNone;                    // The record that a wait is for.
  int group = kNone;
  int span = 0;
  bool is_transfer = false;
  bool is_done = false;
};

struct MeshState {
  std::vector<Entry> entries;
  int working = 0;  // How many tasks and sums are running,
  double working_since = 0;
  double working_seconds = 0;  // and for how long any was.
  double compute_seconds = 0;
  double collective_seconds = 0;
};

// Stream i belongs to mesh i / kMaxStreams.
struct Stream {
  int front = kNone;
  bool waits = true;  // For a record, or for the step to begin.

  // While it runs an instruction, for itself and for the streams in `partners`:
  const InstructionCost* cost = nullptr;
  std::vector<int> partners;
  double begin = 0;
  double end = 0;
  double slowdown = 1;
};

struct Resource {
  double load = 0;
  std::vector<int> streams;
};

class Simulator {
 public:
  Simulator(const proto::Plan& plan, const Cluster& cluster)
      : plan_(plan),
        costs_(plan, cluster),
        meshes_(plan.meshes_size()),
        streams_(meshes_.size() * kMaxStreams),
        arrived_(plan.groups_size()),
        resources_(costs_.resources()),
        now_(cluster.step_overhead_seconds) {
    result_.meshes.resize(meshes_.size());
  }

  Simulation Run(const proto::Program& program) && {
    std::vector<std::pair<double, int>> starts;
    for (int mesh = 0; mesh < plan_.meshes_size(); ++mesh) {
      Load(mesh, program.meshes(mesh));
      starts.emplace_back(now_ + costs_.FeedSeconds(MeshId(mesh), program.meshes(mesh)), mesh);
    }
    std::ranges::sort(starts);
    for (const auto& [time, mesh] : starts) {
      RunUntil(time);
      now_ = time;
      Wake(mesh);
      AdvanceReady();
    }
    RunUntil(std::numeric_limits<double>::infinity());
    Summarize();
    return std::move(result_);
  }

 private:
  using Ending = std::pair<double, int>;  // Stale if the stream's end has moved since.

  void Load(int mesh, const proto::MeshProgram& program) {
    std::vector<Entry>& entries = meshes_[mesh].entries;
    std::vector<Simulation::Span>& spans = result_.meshes[mesh].spans;
    entries.resize(program.instructions_size());
    std::array<int*, kMaxStreams> links;
    for (int i = 0; i < kMaxStreams; ++i) links[i] = &streams_[mesh * kMaxStreams + i].front;
    std::unordered_map<int, int> records;
    for (int index = 0; index < program.instructions_size(); ++index) {
      const proto::Instruction& instruction = program.instructions(index);
      Entry& entry = entries[index];
      *std::exchange(links[instruction.stream()], &entry.next) = index;
      if (instruction.has_record()) {
        records[instruction.record()] = index;
      } else if (instruction.has_wait()) {
        entry.awaited = records.at(instruction.wait());
      } else {
        entry.cost = &costs_.Of(MeshId(mesh), instruction);
        entry.is_transfer = instruction.has_send() || instruction.has_receive();
        if (instruction.has_send()) entry.group = instruction.send().group();
        if (instruction.has_receive()) entry.group = instruction.receive().group();
        if (instruction.has_all_reduce()) entry.group = instruction.all_reduce().group();
        entry.span = static_cast<int>(spans.size());
        spans.push_back({.instruction = index});
      }
    }
  }

  MeshState& MeshOf(int stream) { return meshes_[stream / kMaxStreams]; }
  Entry& FrontOf(int stream) { return MeshOf(stream).entries[streams_[stream].front]; }

  void RunUntil(double time) {
    while (!endings_.empty() && endings_.top().first <= time) {
      const auto [end, stream] = endings_.top();
      endings_.pop();
      if (streams_[stream].cost == nullptr || streams_[stream].end != end) continue;
      now_ = end;
      Finish(stream);
      AdvanceReady();
    }
  }

  void Wake(int mesh) {
    for (int stream = mesh * kMaxStreams; stream < (mesh + 1) * kMaxStreams; ++stream) {
      if (std::exchange(streams_[stream].waits, false)) ready_.push_back(stream);
    }
  }

  void AdvanceReady() {
    while (!ready_.empty()) {
      const int stream = ready_.back();
      ready_.pop_back();
      Advance(stream);
    }
  }

  // Up to the next instruction that takes time.
  void Advance(int index) {
    for (Stream& stream = streams_[index]; stream.front != kNone;) {
      Entry& entry = FrontOf(index);
      if (entry.cost != nullptr) return Arrive(index, entry);
      stream.waits = entry.awaited != kNone && !MeshOf(index).entries[entry.awaited].is_done;
      if (stream.waits) return;
      entry.is_done = true;
      stream.front = entry.next;
      if (entry.awaited == kNone) Wake(index / kMaxStreams);
    }
  }

  // A group's instructions share one stream on each mesh, so they meet in order.
  void Arrive(int index, const Entry& entry) {
    Stream& stream = streams_[index];
    if (entry.group != kNone) {
      std::vector<int>& arrived = arrived_[entry.group];
      if (std::ssize(arrived) + 1 < plan_.groups(entry.group).meshes_size()) {
        return arrived.push_back(index);
      }
      stream.partners.swap(arrived);
    }
    stream.partners.push_back(index);
    for (int partner : stream.partners) {
      MeshState& mesh = MeshOf(partner);
      if (!entry.is_transfer && mesh.working++ == 0) mesh.working_since = now_;
    }
    stream.cost = entry.cost;
    stream.begin = now_;
    stream.end = now_ + entry.cost->seconds;
    stream.slowdown = 1;
    endings_.emplace(stream.end, index);
    for (const auto& use : entry.cost->uses) resources_[use.resource].streams.push_back(index);
    ChangeLoads(*entry.cost, 1);
  }

  void Finish(int index) {
    Stream& stream = streams_[index];
    const InstructionCost& cost = *std::exchange(stream.cost, nullptr);
    for (const auto& use : cost.uses) std::erase(resources_[use.resource].streams, index);
    ChangeLoads(cost, -1);
    for (int partner : stream.partners) {
      const Entry& entry = FrontOf(partner);
      Simulation::Span& span = result_.meshes[partner / kMaxStreams].spans[entry.span];
      span.begin = stream.begin;
      span.end = now_;
      streams_[partner].front = entry.next;
      ready_.push_back(partner);
      if (entry.is_transfer) continue;
      MeshState& mesh = MeshOf(partner);
      mesh.compute_seconds += cost.seconds * (1 - cost.collective_share);
      mesh.collective_seconds += (now_ - stream.begin) * cost.collective_share;
      if (--mesh.working == 0) mesh.working_seconds += now_ - mesh.working_since;
    }
    stream.partners.clear();
  }

  void ChangeLoads(const InstructionCost& cost, double sign) {
    for (const auto& [index, share] : cost.uses) {
      Resource& resource = resources_[index];
      const double before = resource.load;
      resource.load = resource.streams.empty() ? 0 : before + sign * share;
      if (std::max(before, resource.load) <= 1) continue;
      affected_.insert(affected_.end(), resource.streams.begin(), resource.streams.end());
    }
    std::ranges::sort(affected_);
    affected_.erase(std::unique(affected_.begin(), affected_.end()), affected_.end());
    for (int stream : affected_) Retime(stream);
    affected_.clear();
  }

  void Retime(int index) {
    Stream& stream = streams_[index];
    double slowdown = 1;
    for (const auto& use : stream.cost->uses) {
      slowdown = std::max(slowdown, resources_[use.resource].load);
    }
    if (slowdown == stream.slowdown) return;
    stream.end = now_ + (stream.end - now_) * slowdown / std::exchange(stream.slowdown, slowdown);
    endings_.emplace(stream.end, index);
  }

  void Summarize() {
    result_.step_seconds = now_;
    for (size_t i = 0; i < meshes_.size(); ++i) {
      const MeshState& mesh = meshes_[i];
      Simulation::MeshTimes& times = result_.meshes[i];
      const double exposed = std::max(0.0, mesh.working_seconds - mesh.compute_seconds);
      times.collective_seconds = std::min(mesh.collective_seconds, exposed);
      times.compute_seconds = mesh.working_seconds - times.collective_seconds;
      times.idle_seconds = std::max(0.0, now_ - mesh.working_seconds);
    }
  }

  const proto::Plan& plan_;
  InstructionCosts costs_;
  std::vector<MeshState> meshes_;
  std::vector<Stream> streams_;
  std::vector<std::vector<int>> arrived_;  // By group: the streams that wait for their partners.
  std::vector<Resource> resources_;
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> endings_;
  std::vector<int> ready_;
  std::vector<int> affected_;
  double now_;
  Simulation result_;
};

}  // namespace

Simulation Simulate(const proto::Plan& plan, const Cluster& cluster) {
  return Simulator(plan, cluster).Run(ProgramOfSteps(plan));
}

}  // namespace pipeshard
