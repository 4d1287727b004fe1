#include <algorithm>
#include <map>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/verify/route_access.h"
#include "pipeshard/plan/verify/support.h"
#include "pipeshard/plan/verify/verify.h"

namespace pipeshard {
namespace {

// How far a task, or any task of a set, reaches.
struct TaskReach {
  void Extend(int slot, int64_t end) { ends[slot] = std::max(ends[slot], end); }

  std::map<int, int64_t> ends;  // By slot.
};

// How far a tiling, or one side of a route, reaches on any device.
struct Reach {
  int last_position = -1;
  int64_t end = 0;
  int64_t most_rows = 0;  // Of a tiling.
};

struct RouteReach {
  Reach source;
  Reach target;
};

TaskReach ReachOf(const proto::Task& task) {
  TaskReach reach;
  for (const proto::Kernel& kernel : task.kernels()) {
    for (const proto::View& view : kernel.inputs()) reach.Extend(view.slot(), ByteRange(view).end);
    for (const proto::View& view : kernel.outputs()) reach.Extend(view.slot(), ByteRange(view).end);
  }
  return reach;
}

TaskReach ReachOf(const proto::TaskSet& set, const std::vector<TaskReach>& tasks) {
  TaskReach reach;
  for (const int task : std::set(set.tasks().begin(), set.tasks().end())) {
    for (const auto& [slot, end] : tasks[task].ends) reach.Extend(slot, end);
  }
  return reach;
}

Reach ReachOf(const RouteAccess::ByPosition& side) {
  Reach reach;
  for (const auto& [position, bytes] : side) reach = {position, std::max(reach.end, bytes.end())};
  return reach;
}

Reach ReachOf(const proto::Tiling& tiling) {
  Reach reach;
  for (int i = 0; i < tiling.ends_size(); ++i) {
    reach = {i, std::max(reach.end, tiling.ends(i)),
             std::max(reach.most_rows, tiling.ends(i) - tiling.begins(i))};
  }
  return reach;
}

// Measures each entry of the tables once, so that an instruction costs the same on any mesh.
class ReferenceChecker {
 public:
  explicit ReferenceChecker(const proto::Plan& plan) : plan_(plan) {}

  absl::Status MeasureTables() {
    std::vector<TaskReach> tasks;
    for (const proto::Task& task : plan_.tasks()) tasks.push_back(ReachOf(task));
    for (const proto::TaskSet& set : plan_.task_sets()) task_sets_.push_back(ReachOf(set, tasks));
    for (const proto::Tiling& tiling : plan_.tilings()) tilings_.push_back(ReachOf(tiling));
    for (const proto::Route& route : plan_.routes()) {
      ASSIGN_OR_RETURN(const RouteAccess access,
                       At(absl::StrCat("route ", routes_.size()), Follow(route)));
      routes_.push_back({ReachOf(access.reads), ReachOf(access.writes)});
    }
    return absl::OkStatus();
  }

  absl::Status Check(const proto::Program& program) {
    if (program.meshes_size() != plan_.meshes_size()) {
      return InvalidArgument("program ", program.name(), " does not cover every mesh");
    }
    for (int mesh = 0; mesh < plan_.meshes_size(); ++mesh) {
      RETURN_IF_ERROR(CheckMesh(program, mesh));
    }
    for (const proto::Fetch& fetch : program.fetches()) {
      if (!FitsLocation(plan_, fetch.location(), sizeof(float))) {
        return InvalidArgument("result '", fetch.name(), "' lies outside its buffer");
      }
    }
    return program.name() == kInferProgram ? CheckOutputsAreWhole(program) : absl::OkStatus();
  }

 private:
  // Counts work that the plan's size does not bound.
  absl::Status Spend(int64_t ranges) {
    constexpr int64_t kMaxRanges = int64_t{1} << 24;
    ranges_ += ranges;
    if (ranges_ <= kMaxRanges) return absl::OkStatus();
    return InvalidArgument("the plan's transfers scatter into more than ", kMaxRanges, " ranges");
  }

  absl::StatusOr<RouteAccess> Follow(const proto::Route& route) {
    ASSIGN_OR_RETURN(RouteAccess access, AccessOf(route));
    RETURN_IF_ERROR(Spend(access.scattered));
    return access;
  }

  absl::Status CheckOutputsAreWhole(const proto::Program& program) const {
    std::vector<IntervalSet> rows(plan_.outputs_size());
    for (int mesh = 0; mesh < plan_.meshes_size(); ++mesh) {
      for (const proto::Yield& yield : program.meshes(mesh).yields()) {
        for (int position = 0; position < plan_.meshes(mesh).devices_size(); ++position) {
          rows[yield.output()].Add(YieldRows(plan_, yield, position));
        }
      }
    }
    for (int index = 0; index < plan_.outputs_size(); ++index) {
      const proto::Output& output = plan_.outputs(index);
      const std::vector<Interval> missing = rows[index].Missing({0, OutputRows(output)});
      if (missing.empty()) continue;
      return InvalidArgument("nothing yields row ", missing[0].begin, " of output '", output.name(),
                             "'");
    }
    return absl::OkStatus();
  }

  absl::Status CheckMesh(const proto::Program& program, int mesh) {
    recorded_events_.clear();
    const proto::MeshProgram& code = program.meshes(mesh);
    for (int i = 0; i < code.instructions_size(); ++i) {
      const absl::Status status = CheckInstruction(code.instructions(i), mesh);
      if (!status.ok()) return At(InstructionPlace(program, mesh, i), status);
    }
    for (const proto::Feed& feed : code.feeds()) {
      if (!IsValidFeed(feed, plan_.meshes(mesh))) {
        return InvalidArgument("mesh ", mesh, ": a feed lies outside its input or its buffer");
      }
    }
    for (const proto::Yield& yield : code.yields()) {
      if (!IsValidYield(yield, plan_.meshes(mesh)) ||
          plan_.meshes(mesh).buffers(yield.buffer()).kind() != proto::Buffer::OUTPUT) {
        return InvalidArgument("mesh ", mesh,
                               ": a yield lies outside its output or an output buffer");
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckInstruction(const proto::Instruction& instruction, int mesh) {
    if (instruction.stream() < 0 || instruction.stream() >= kMaxStreams) {
      return InvalidArgument("there is no stream ", instruction.stream());
    }
    switch (instruction.kind_case()) {
      case proto::Instruction::kRun:
        return CheckRun(instruction.run(), mesh);
      case proto::Instruction::kSend:
        return CheckTransfer(instruction.send(), mesh, /*sending=*/true);
      case proto::Instruction::kReceive:
        RETURN_IF_ERROR(CheckTransfer(instruction.receive(), mesh, /*sending=*/false));
        return CheckPartsAreApart(instruction.receive());
      case proto::Instruction::kAllReduce:
        return CheckAllReduce(instruction.all_reduce(), mesh);
      case proto::Instruction::kRecord:
        if (recorded_events_.insert(instruction.record()).second) return absl::OkStatus();
        return InvalidArgument("event ", instruction.record(), " is recorded twice");
      case proto::Instruction::kWait:
        if (recorded_events_.contains(instruction.wait())) return absl::OkStatus();
        return InvalidArgument("event ", instruction.wait(), " is not recorded before its wait");
      case proto::Instruction::KIND_NOT_SET:
        break;
    }
    return InvalidArgument("the instruction is of an unknown kind");
  }

  absl::Status CheckRun(const proto::RunTask& run, int mesh_index) const {
    if (!HasIndex(plan_.task_sets(), run.task_set())) return InvalidArgument("no such task set");
    const proto::Mesh& mesh = plan_.meshes(mesh_index);
    const proto::TaskSet& set = plan_.task_sets(run.task_set());
    if (set.tasks_size() != 1 && set.tasks_size() != mesh.devices_size()) {
      return InvalidArgument("the task set is for a mesh of another size");
    }
    if (set.has_stage() && plan_.stages(set.stage()).mesh() != mesh_index) {
      return InvalidArgument("stage ", set.stage(), " is on another mesh");
    }
    for (const auto& [slot, end] : task_sets_[run.task_set()].ends) {
      if (!HasIndex(run.buffers(), slot) || !FitsBuffer(mesh, run.buffers(slot), 0, end)) {
        return InvalidArgument("slot ", slot, " of ", Describe(set), " reaches outside its buffer");
      }
    }
    return absl::OkStatus();
  }

  absl::Status CheckTransfer(const proto::Transfer& transfer, int mesh, bool sending) const {
    if (!HasIndex(plan_.groups(), transfer.group())) return InvalidArgument("no such group");
    const auto& ends = plan_.groups(transfer.group()).meshes();
    if (ends.size() != 2 || ends[sending ? 0 : 1] != mesh) {
      return InvalidArgument("the transfer belongs to other meshes");
    }
    for (const proto::Transfer::Part& part : transfer.parts()) {
      if (!HasIndex(plan_.routes(), part.route()) ||
          !HasIndex(plan_.meshes(mesh).buffers(), part.buffer())) {
        return InvalidArgument("no such route or buffer");
      }
      const auto& [source, target] = routes_[part.route()];
      if (source.last_position >= plan_.meshes(ends[0]).devices_size() ||
          target.last_position >= plan_.meshes(ends[1]).devices_size() ||
          !FitsBuffer(plan_.meshes(mesh), part.buffer(), 0, (sending ? source : target).end)) {
        return InvalidArgument("a piece reaches outside its mesh or its buffer");
      }
    }
    return absl::OkStatus();
  }

  // The parts of a receive arrive together, so those for one buffer must be sound as one route.
  absl::Status CheckPartsAreApart(const proto::Transfer& receive) {
    if (receive.parts_size() < 2) return absl::OkStatus();
    std::map<int, std::vector<int>> routes_by_buffer;
    for (const auto& part : receive.parts())
      routes_by_buffer[part.buffer()].push_back(part.route());
    for (const auto& [buffer, routes] : routes_by_buffer) {
      if (routes.size() < 2 || !joined_routes_.insert(routes).second) continue;
      for (const int route : routes) RETURN_IF_ERROR(Spend(plan_.routes(route).pieces_size()));
      proto::Route joined;
      for (const int route : routes) joined.MergeFrom(plan_.routes(route));
      RETURN_IF_ERROR(Follow(joined).status());
    }
    return absl::OkStatus();
  }

  absl::Status CheckAllReduce(const proto::AllReduce& all_reduce, int mesh) const {
    if (!HasIndex(plan_.groups(), all_reduce.group())) return InvalidArgument("no such group");
    const auto& members = plan_.groups(all_reduce.group()).meshes();
    if (std::find(members.begin(), members.end(), mesh) == members.end()) {
      return InvalidArgument("the all-reduce belongs to other meshes");
    }
    if (all_reduce.count() < 0 || all_reduce.count() > kMaxElements ||
        !FitsBuffer(plan_.meshes(mesh), all_reduce.buffer(), 0, AllReduceBytes(all_reduce))) {
      return InvalidArgument("the all-reduce reaches outside its buffer");
    }
    return absl::OkStatus();
  }

  bool IsValidFeed(const proto::Feed& feed, const proto::Mesh& mesh) const {
    if (!HasIndex(plan_.inputs(), feed.input())) return false;
    if (!feed.has_tiling()) return FitsBuffer(mesh, feed.buffer(), 0, FeedBytes(plan_, feed, 0));
    const proto::Input& input = plan_.inputs(feed.input());
    return !input.is_setting() && FitsTiling(feed, mesh, plan_.batch(), RowBytes(input));
  }

  bool IsValidYield(const proto::Yield& yield, const proto::Mesh& mesh) const {
    if (!HasIndex(plan_.outputs(), yield.output())) return false;
    if (!yield.has_tiling())
      return FitsBuffer(mesh, yield.buffer(), 0, YieldBytes(plan_, yield, 0));
    const proto::Output& output = plan_.outputs(yield.output());
    return !output.shape().empty() &&
           FitsTiling(yield, mesh, OutputRows(output), OutputRowBytes(output));
  }

  // For a feed or a yield of a tensor with that many rows.
  template <typename Part>
  bool FitsTiling(const Part& part, const proto::Mesh& mesh, int64_t rows,
                  int64_t row_bytes) const {
    if (!HasIndex(tilings_, part.tiling())) return false;
    const Reach& tiling = tilings_[part.tiling()];
    return tiling.last_position + 1 == mesh.devices_size() && part.first_row() >= 0 &&
           part.first_row() <= rows - tiling.end &&
           FitsBuffer(mesh, part.buffer(), 0, tiling.most_rows * row_bytes);
  }

  const proto::Plan& plan_;
  std::vector<TaskReach> task_sets_;
  std::vector<RouteReach> routes_;
  std::vector<Reach> tilings_;
  std::set<std::vector<int>> joined_routes_;
  int64_t ranges_ = 0;
  absl::flat_hash_set<int> recorded_events_;
};

}  // namespace

absl::Status VerifyReferences(const proto::Plan& plan) {
  ReferenceChecker checker(plan);
  RETURN_IF_ERROR(checker.MeasureTables());
  for (const proto::Program& program : plan.programs()) RETURN_IF_ERROR(checker.Check(program));
  return absl::OkStatus();
}

}  // namespace pipeshard
