#include <algorithm>
#include <set>

#include "pipeshard/plan/queries.h"
#include "pipeshard/plan/scratch.h"
#include "pipeshard/plan/task_access.h"
#include "pipeshard/plan/verify.h"
#include "pipeshard/plan/verify_support.h"

namespace pipeshard {
namespace {

struct TaskNeeds {
  TaskAccess access;
  int64_t scratch_bytes = 0;
};

class ReferenceChecker {
 public:
  explicit ReferenceChecker(const proto::Plan& plan) : plan_(plan) {
    for (const proto::Task& task : plan.tasks()) {
      TaskNeeds& needs = tasks_.emplace_back(TaskNeeds{AccessOf(task)});
      for (const proto::Kernel& kernel : task.kernels()) {
        needs.scratch_bytes = std::max(needs.scratch_bytes, CpuScratchBytes(kernel));
      }
    }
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
    return absl::OkStatus();
  }

 private:
  absl::Status CheckMesh(const proto::Program& program, int mesh) {
    recorded_events_.clear();
    const proto::MeshProgram& code = program.meshes(mesh);
    for (int i = 0; i < code.instructions_size(); ++i) {
      const absl::Status status = CheckInstruction(code.instructions(i), mesh);
      if (!status.ok()) return At(InstructionPlace(program, mesh, i), status);
    }
    for (const proto::Feed& feed : code.feeds()) {
      if (!IsValidFeed(feed, plan_.meshes(mesh))) {
        return InvalidArgument("stage ", mesh, ": a feed lies outside its input or its buffer");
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
        return CheckRun(instruction.run(), plan_.meshes(mesh));
      case proto::Instruction::kSend:
        return CheckTransfer(instruction.send(), mesh, /*sending=*/true);
      case proto::Instruction::kReceive:
        return CheckTransfer(instruction.receive(), mesh, /*sending=*/false);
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

  absl::Status CheckRun(const proto::RunTask& run, const proto::Mesh& mesh) const {
    if (!HasIndex(plan_.task_sets(), run.task_set())) return InvalidArgument("no such task set");
    const proto::TaskSet& set = plan_.task_sets(run.task_set());
    if ((set.tasks_size() != 1 && set.tasks_size() != mesh.devices_size()) ||
        (!set.tile_offsets().empty() && set.tile_offsets_size() != mesh.devices_size())) {
      return InvalidArgument("the task set is for a mesh of another size");
    }
    for (int i = 0; i < set.tasks_size(); ++i) {
      if (i > 0 && set.tasks(i) == set.tasks(i - 1)) continue;
      if (!HasIndex(tasks_, set.tasks(i))) return InvalidArgument("no such task");
      const TaskNeeds& task = tasks_[set.tasks(i)];
      if (task.scratch_bytes > mesh.scratch_bytes()) return InvalidArgument("too little scratch");
      for (const auto& [slot, access] : task.access) {
        const int64_t end = std::max(access.needs.end(), access.writes.end());
        if (!HasIndex(run.buffers(), slot) || !FitsBuffer(mesh, run.buffers(slot), 0, end)) {
          return InvalidArgument("slot ", slot, " reaches outside its buffer");
        }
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
      for (const proto::Route::Piece& piece : plan_.routes(part.route()).pieces()) {
        if (!HasIndex(plan_.meshes(ends[0]).devices(), piece.source_device()) ||
            !HasIndex(plan_.meshes(ends[1]).devices(), piece.target_device()) ||
            !FitsBuffer(plan_.meshes(mesh), part.buffer(),
                        sending ? piece.source_offset() : piece.target_offset(), piece.bytes())) {
          return InvalidArgument("a piece reaches outside its mesh or its buffer");
        }
      }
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
    if (feed.has_tiling()) {
      if (plan_.inputs(feed.input()).is_setting() || !HasIndex(plan_.tilings(), feed.tiling())) {
        return false;
      }
      const auto& boundaries = plan_.tilings(feed.tiling()).boundaries();
      if (boundaries.size() != mesh.devices_size() + 1 || feed.first_row() < 0 ||
          feed.first_row() > plan_.batch() - *boundaries.rbegin()) {
        return false;
      }
    }
    for (int position = 0; position < mesh.devices_size(); ++position) {
      if (!FitsBuffer(mesh, feed.buffer(), 0, FeedBytes(plan_, feed, position))) return false;
    }
    return true;
  }

  const proto::Plan& plan_;
  std::vector<TaskNeeds> tasks_;
  std::set<int> recorded_events_;
};

}  // namespace

absl::Status VerifyReferences(const proto::Plan& plan) {
  ReferenceChecker checker(plan);
  for (const proto::Program& program : plan.programs()) RETURN_IF_ERROR(checker.Check(program));
  return absl::OkStatus();
}

}  // namespace pipeshard
