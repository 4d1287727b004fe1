// A mesh's devices share their instructions and events, so each program is played once for the
// whole mesh. What is written is followed for each device; what is in flight, for the buffer on
// all.
#include <algorithm>
#include <array>
#include <optional>

#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/verify/mesh_access.h"
#include "pipeshard/plan/verify/support.h"
#include "pipeshard/plan/verify/verify.h"

namespace pipeshard {
namespace {

using proto::Buffer;

constexpr Footprint kNothing = {};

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
  Buffer::Kind kind = Buffer::STATE;
  Footprint written = kNothing;
  std::optional<int> microbatch;  // Whose values an input, activation or output buffer holds.
  // Of the last two: the latest write, until something reads the buffer, and its stage.
  Footprint unread = kNothing;
  std::optional<int> stage;
  Clock last_write = {};
  Clock last_use = {};
};

// The instruction that is being played.
struct Occasion {
  int stream = 0;
  std::optional<int> microbatch;
  std::optional<int> stage;
  bool continues = false;
};

// Plays the programs of one mesh, with a vector clock for each stream.
class MeshChecker {
 public:
  MeshChecker(const proto::Plan& plan, const std::vector<TaskAccess>& tasks, int mesh)
      : plan_(plan), mesh_(mesh), access_(plan, tasks, mesh), footprints_(access_.footprints()) {
    for (const Buffer& buffer : plan.meshes(mesh).buffers()) buffers_.push_back({buffer.kind()});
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
  absl::Status LoadState() {
    for (const auto& [buffer, access] : access_.OfState()) {
      Footprint& written = buffers_[buffer].written;
      written = footprints_.Union(written, access.writes);
      if (const std::optional<int> position = footprints_.FindLack(written, access.needs)) {
        return InvalidArgument("state '", FindUnwrittenState(buffer, *position),
                               "' is never written on mesh ", mesh_, ", device ",
                               DeviceAt(*position));
      }
    }
    return absl::OkStatus();
  }

  std::string FindUnwrittenState(int buffer, int position) const {
    const IntervalSet& written = footprints_.At(buffers_[buffer].written, position);
    const MeshPlace place = PlaceIn(plan_.meshes(mesh_), position);
    for (const proto::State& state : plan_.state()) {
      for (const proto::Location& at : state.locations()) {
        if (at.mesh() != mesh_ || at.buffer() != buffer) continue;
        if (!written.Contains(TileRange(state, at, place))) return state.name();
      }
    }
    return "";
  }

  absl::Status Begin(const proto::MeshProgram& code) {
    clocks_ = {};
    events_.clear();
    for (BufferState& state : buffers_) {
      state = {state.kind, state.kind == Buffer::STATE ? state.written : kNothing};
    }
    std::vector<bool> is_fed(buffers_.size());
    for (const proto::Feed& feed : code.feeds()) {
      if (is_fed[feed.buffer()]) {
        return InvalidArgument("mesh ", mesh_, ": two feeds fill buffer ", feed.buffer());
      }
      is_fed[feed.buffer()] = true;
      BufferState& state = buffers_[feed.buffer()];
      RETURN_IF_ERROR(CheckMayWrite(feed.buffer()));
      state.written = footprints_.Union(state.written, access_.OfFeed(feed));
      state.microbatch = MicrobatchOf(feed);
    }
    return absl::OkStatus();
  }

  absl::Status Play(const proto::Program& program) {
    const proto::MeshProgram& code = program.meshes(mesh_);
    keeps_state_ = program.name() == kEvaluateProgram || program.name() == kInferProgram;
    RETURN_IF_ERROR(Begin(code));
    for (int i = 0; i < code.instructions_size(); ++i) {
      const absl::Status status = Play(code.instructions(i));
      if (!status.ok()) return At(DescribedPlace(plan_, program, mesh_, i), status);
    }
    for (const proto::Fetch& fetch : program.fetches()) {
      const proto::Location& at = fetch.location();
      const Interval bytes = {at.offset(), at.offset() + int64_t{sizeof(float)}};
      if (at.mesh() == mesh_ && !footprints_.At(buffers_[at.buffer()].written, 0).Contains(bytes)) {
        return InvalidArgument("result '", fetch.name(), "' is never written");
      }
    }
    for (const proto::Yield& yield : code.yields()) RETURN_IF_ERROR(CheckYield(yield));
    return absl::OkStatus();
  }

  absl::Status CheckYield(const proto::Yield& yield) {
    const BufferState& state = buffers_[yield.buffer()];
    const std::string& name = plan_.outputs(yield.output()).name();
    if (const auto position = footprints_.FindLack(state.written, access_.OfYield(yield))) {
      return InvalidArgument("output '", name, "' is never written on device ",
                             DeviceAt(*position));
    }
    if (yield.has_microbatch() && state.microbatch && state.microbatch != yield.microbatch()) {
      return InvalidArgument("microbatch ", yield.microbatch(), " of output '", name,
                             "' lies in a buffer that holds microbatch ", *state.microbatch);
    }
    return absl::OkStatus();
  }

  absl::Status CheckMayWrite(int buffer) const {
    if (!keeps_state_ || buffers_[buffer].kind != Buffer::STATE) return absl::OkStatus();
    return InvalidArgument("only training may write buffer ", buffer, ", which holds state");
  }

  absl::Status Play(const proto::Instruction& instruction) {
    Occasion now = {instruction.stream(), MicrobatchOf(instruction)};
    Clock& clock = clocks_[now.stream];
    ++clock[now.stream];
    if (instruction.has_record()) {
      events_[instruction.record()] = clock;
    } else if (instruction.has_wait()) {
      const Clock& event = events_[instruction.wait()];
      for (int i = 0; i < kMaxStreams; ++i) clock[i] = std::max(clock[i], event[i]);
    } else if (instruction.has_run()) {
      const proto::RunTask& run = instruction.run();
      const proto::TaskSet& set = plan_.task_sets(run.task_set());
      if (set.has_stage()) now.stage = set.stage();
      now.continues = run.continues();
      for (const auto& [slot, access] : access_.OfTaskSet(run.task_set())) {
        RETURN_IF_ERROR(Use(now, run.buffers(slot.value()), access));
      }
    } else if (instruction.has_all_reduce()) {
      const proto::AllReduce& all_reduce = instruction.all_reduce();
      return Use(now, all_reduce.buffer(), access_.OfAllReduce(all_reduce));
    } else {
      for (const proto::Transfer::Part& part : TransferOf(instruction).parts()) {
        RETURN_IF_ERROR(
            Use(now, part.buffer(), access_.OfRoute(part.route(), instruction.has_send())));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Use(const Occasion& now, int buffer, const BufferAccess& access) {
    BufferState& state = buffers_[buffer];
    if (state.kind == Buffer::TEMPORARY && !now.continues) state.written = kNothing;
    if (access.needs != kNothing) RETURN_IF_ERROR(Read(now, buffer, access.needs));
    return access.writes == kNothing ? absl::OkStatus() : Write(now, buffer, access.writes);
  }

  absl::Status Read(const Occasion& now, int buffer, Footprint bytes) {
    BufferState& state = buffers_[buffer];
    const Clock& clock = clocks_[now.stream];
    if (state.microbatch && state.microbatch != now.microbatch) {
      return InvalidArgument("it reads buffer ", buffer, " while that holds microbatch ",
                             *state.microbatch);
    }
    if (const std::optional<int> position = footprints_.FindLack(state.written, bytes)) {
      return InvalidArgument("it reads buffer ", buffer, " before that is written on device ",
                             DeviceAt(*position));
    }
    if (!Covers(clock, state.last_write)) {
      return InvalidArgument("it reads buffer ", buffer,
                             " before that is written by another stream");
    }
    state.last_use[now.stream] = clock[now.stream];
    state.unread = kNothing;
    return absl::OkStatus();
  }

  absl::Status Write(const Occasion& now, int buffer, Footprint bytes) {
    BufferState& state = buffers_[buffer];
    const Clock& clock = clocks_[now.stream];
    if (!Covers(clock, state.last_use)) {
      return InvalidArgument("it overwrites buffer ", buffer, " while that is in flight");
    }
    RETURN_IF_ERROR(CheckMayWrite(buffer));
    if (state.kind == Buffer::OUTPUT && state.written != kNothing &&
        state.microbatch != now.microbatch) {
      return InvalidArgument("it overwrites buffer ", buffer,
                             ", which holds the output of another microbatch");
    }
    state.last_write[now.stream] = state.last_use[now.stream] = clock[now.stream];
    if (state.kind == Buffer::ACTIVATION || state.kind == Buffer::OUTPUT) {
      if (state.microbatch != now.microbatch) {
        state.microbatch = now.microbatch;
        state.written = kNothing;
      } else if (DestroysAnotherStagesValues(now, state, bytes)) {
        return InvalidArgument("it overwrites buffer ", buffer,
                               ", which holds values of its microbatch that nothing has read");
      }
      state.unread = bytes;
      state.stage = now.stage;
    }
    state.written = footprints_.Union(state.written, bytes);
    return absl::OkStatus();
  }

  // The microbatch cannot tell apart the buffers of two stages on one mesh, but a lost value can.
  bool DestroysAnotherStagesValues(const Occasion& now, const BufferState& state, Footprint bytes) {
    const bool is_own = now.continues || (now.stage && now.stage == state.stage);
    return !is_own && footprints_.Overlap(state.unread, bytes);
  }

  int DeviceAt(int position) const { return plan_.meshes(mesh_).devices(position); }

  const proto::Plan& plan_;
  const int mesh_;
  MeshAccess access_;
  Footprints& footprints_;
  std::vector<BufferState> buffers_;
  std::array<Clock, kMaxStreams> clocks_ = {};
  absl::flat_hash_map<int, Clock> events_;
  bool keeps_state_ = false;  // Whether the program that is played must leave state alone.
};

}  // namespace

absl::Status VerifyDataflow(const proto::Plan& plan) {
  std::vector<TaskAccess> tasks;
  for (const proto::Task& task : plan.tasks()) tasks.push_back(AccessOf(task));
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
    RETURN_IF_ERROR(MeshChecker(plan, tasks, mesh).Check());
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
