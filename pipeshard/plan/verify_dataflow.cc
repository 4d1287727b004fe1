#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "pipeshard/plan/queries.h"
#include "pipeshard/plan/task_access.h"
#include "pipeshard/plan/verify.h"
#include "pipeshard/plan/verify_support.h"

namespace pipeshard {
namespace {

using proto::Buffer;

// For each stream, how many of its instructions are known to have finished.
using Clock = std::array<int, kMaxStreams>;

bool Covers(const Clock& known, const Clock& needed) {
  return std::equal(known.begin(), known.end(), needed.begin(), std::greater_equal<>());
}

template <typename Message>
std::optional<int> MicrobatchOf(const Message& message) {
  return message.has_microbatch() ? std::optional(message.microbatch()) : std::nullopt;
}

struct BufferState {
  IntervalSet written;
  std::optional<int> microbatch;  // Whose values an input or activation buffer holds.
  Clock last_write = {};
  Clock last_use = {};
};

// Plays the programs of one device, with a vector clock for each stream.
class DeviceChecker {
 public:
  DeviceChecker(const proto::Plan& plan, const std::vector<TaskAccess>& tasks, int mesh,
                int position)
      : plan_(plan), tasks_(tasks), mesh_(mesh), position_(position) {
    buffers_.resize(plan.meshes(mesh).buffers_size());
  }

  absl::Status Check() {
    const proto::Program* create_state = FindProgram(plan_, kCreateStateProgram);
    RETURN_IF_ERROR(Play(*create_state));
    RETURN_IF_ERROR(LoadState());
    for (const proto::Program& program : plan_.programs()) {
      if (&program != create_state) RETURN_IF_ERROR(Play(program));
    }
    return absl::OkStatus();
  }

 private:
  Buffer::Kind KindOf(int buffer) const { return plan_.meshes(mesh_).buffers(buffer).kind(); }

  absl::Status LoadState() {
    for (const proto::State& state : plan_.state()) {
      for (const proto::Location& location : state.locations()) {
        if (location.mesh() != mesh_) continue;
        const Interval bytes = {location.offset(), location.offset() + TypeOf(state).bytes()};
        IntervalSet& written = buffers_[location.buffer()].written;
        if (state.source_case() != proto::State::SOURCE_NOT_SET) written.Add(bytes);
        if (!written.Contains(bytes)) {
          return InvalidArgument("state '", state.name(), "' is never written on stage ", mesh_);
        }
      }
    }
    return absl::OkStatus();
  }

  void Begin(const proto::MeshProgram& code) {
    clocks_ = {};
    events_.clear();
    for (int buffer = 0; buffer < std::ssize(buffers_); ++buffer) {
      BufferState fresh;
      if (KindOf(buffer) == Buffer::STATE) fresh.written = std::move(buffers_[buffer].written);
      buffers_[buffer] = std::move(fresh);
    }
    for (const proto::Feed& feed : code.feeds()) {
      buffers_[feed.buffer()].written.Add({0, FeedBytes(plan_, feed, position_)});
      buffers_[feed.buffer()].microbatch = MicrobatchOf(feed);
    }
  }

  absl::Status Play(const proto::Program& program) {
    const proto::MeshProgram& code = program.meshes(mesh_);
    Begin(code);
    for (int i = 0; i < code.instructions_size(); ++i) {
      const absl::Status status = Play(code.instructions(i));
      if (!status.ok()) {
        return At(absl::StrCat(InstructionPlace(program, mesh_, i), " (",
                               Describe(plan_, code.instructions(i)), ")"),
                  status);
      }
    }
    for (const proto::Fetch& fetch : program.fetches()) {
      const proto::Location& at = fetch.location();
      const Interval bytes = {at.offset(), at.offset() + int64_t{sizeof(float)}};
      if (at.mesh() == mesh_ && !buffers_[at.buffer()].written.Contains(bytes)) {
        return InvalidArgument("result '", fetch.name(), "' is never written");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Play(const proto::Instruction& instruction) {
    Clock& clock = clocks_[instruction.stream()];
    ++clock[instruction.stream()];
    if (instruction.has_record()) events_[instruction.record()] = clock;
    if (instruction.has_wait()) {
      const Clock& event = events_[instruction.wait()];
      for (int i = 0; i < kMaxStreams; ++i) clock[i] = std::max(clock[i], event[i]);
    }
    if (instruction.has_run()) {
      const proto::RunTask& run = instruction.run();
      for (const auto& [slot, access] :
           tasks_[TaskAt(plan_.task_sets(run.task_set()), position_)]) {
        RETURN_IF_ERROR(Use(instruction, run.buffers(slot), access));
      }
    }
    if (instruction.has_all_reduce()) {
      SlotAccess access;
      access.needs.Add({0, AllReduceBytes(instruction.all_reduce())});
      access.writes = access.needs;
      RETURN_IF_ERROR(Use(instruction, instruction.all_reduce().buffer(), access));
    }
    for (const proto::Transfer::Part& part : instruction.send().parts()) {
      RETURN_IF_ERROR(Use(instruction, part.buffer(), {PiecesOf(part, /*sending=*/true), {}}));
    }
    for (const proto::Transfer::Part& part : instruction.receive().parts()) {
      RETURN_IF_ERROR(Use(instruction, part.buffer(), {{}, PiecesOf(part, /*sending=*/false)}));
    }
    return absl::OkStatus();
  }

  IntervalSet PiecesOf(const proto::Transfer::Part& part, bool sending) const {
    IntervalSet bytes;
    for (const proto::Route::Piece& piece : plan_.routes(part.route()).pieces()) {
      if ((sending ? piece.source_device() : piece.target_device()) != position_) continue;
      const int64_t offset = sending ? piece.source_offset() : piece.target_offset();
      bytes.Add({offset, offset + piece.bytes()});
    }
    return bytes;
  }

  absl::Status Use(const proto::Instruction& instruction, int buffer, const SlotAccess& access) {
    BufferState& state = buffers_[buffer];
    const int stream = instruction.stream();
    const Clock& clock = clocks_[stream];
    if (KindOf(buffer) == Buffer::TEMPORARY && !instruction.run().continues()) state.written = {};
    if (!access.needs.empty()) {
      if (!state.written.Contains(access.needs) || !Covers(clock, state.last_write)) {
        return InvalidArgument("it reads buffer ", buffer, " before that is written");
      }
      if (state.microbatch && state.microbatch != MicrobatchOf(instruction)) {
        return InvalidArgument("it reads buffer ", buffer, " while that holds microbatch ",
                               *state.microbatch);
      }
      state.last_use[stream] = clock[stream];
    }
    if (access.writes.empty()) return absl::OkStatus();
    if (!Covers(clock, state.last_use)) {
      return InvalidArgument("it overwrites buffer ", buffer, " while that is in flight");
    }
    state.last_write[stream] = state.last_use[stream] = clock[stream];
    if (KindOf(buffer) == Buffer::ACTIVATION && state.microbatch != MicrobatchOf(instruction)) {
      state.microbatch = MicrobatchOf(instruction);
      state.written = {};
    }
    state.written.Add(access.writes);
    return absl::OkStatus();
  }

  const proto::Plan& plan_;
  const std::vector<TaskAccess>& tasks_;
  int mesh_;
  int position_;
  std::vector<BufferState> buffers_;
  std::array<Clock, kMaxStreams> clocks_ = {};
  std::map<int, Clock> events_;
};

// The entries of the plan's tables that make a mesh's devices differ.
struct TablesInUse {
  std::set<int> task_sets;
  std::set<int> tilings;
  std::set<std::pair<int, bool>> routes;  // With whether the mesh sends.
};

TablesInUse FindTablesInUse(const proto::Plan& plan, int mesh) {
  TablesInUse tables;
  for (const proto::Program& program : plan.programs()) {
    for (const proto::Instruction& instruction : program.meshes(mesh).instructions()) {
      if (instruction.has_run()) tables.task_sets.insert(instruction.run().task_set());
      for (const auto& part : instruction.send().parts()) tables.routes.emplace(part.route(), true);
      for (const auto& part : instruction.receive().parts()) {
        tables.routes.emplace(part.route(), false);
      }
    }
    for (const proto::Feed& feed : program.meshes(mesh).feeds()) {
      if (feed.has_tiling()) tables.tilings.insert(feed.tiling());
    }
  }
  return tables;
}

// One position for each set of a mesh's devices that touch their memory alike.
std::vector<int> DistinctPositions(const proto::Plan& plan, int mesh) {
  const TablesInUse tables = FindTablesInUse(plan, mesh);
  std::vector<std::vector<int64_t>> traits(plan.meshes(mesh).devices_size());
  for (int i = 0; i < std::ssize(traits); ++i) {
    for (int set : tables.task_sets) traits[i].push_back(TaskAt(plan.task_sets(set), i));
    for (int index : tables.tilings) {
      const proto::Tiling& tiling = plan.tilings(index);
      traits[i].push_back(tiling.boundaries(i + 1) - tiling.boundaries(i));
    }
  }
  for (const auto& [route, sending] : tables.routes) {
    for (const proto::Route::Piece& piece : plan.routes(route).pieces()) {
      std::vector<int64_t>& own = traits[sending ? piece.source_device() : piece.target_device()];
      own.insert(own.end(), {sending ? route : ~route, piece.bytes(),
                             sending ? piece.source_offset() : piece.target_offset()});
    }
  }
  std::vector<int> positions;
  std::set<std::vector<int64_t>> seen;
  for (int i = 0; i < std::ssize(traits); ++i) {
    if (seen.insert(traits[i]).second) positions.push_back(i);
  }
  return positions;
}

}  // namespace

absl::Status VerifyDataflow(const proto::Plan& plan) {
  std::vector<TaskAccess> tasks;
  for (const proto::Task& task : plan.tasks()) tasks.push_back(AccessOf(task));
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
    for (int position : DistinctPositions(plan, mesh)) {
      RETURN_IF_ERROR(DeviceChecker(plan, tasks, mesh, position).Check());
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
