#include "pipeshard/launcher/control/trace_file.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "absl/strings/str_join.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/overlap.h"
#include "pipeshard/plan/query/programs.h"

namespace pipeshard {
namespace {

using Json = nlohmann::json;
using Span = proto::StepTrace::Span;
using proto::Instruction;

constexpr size_t kFlushBytes = size_t{1} << 20;
constexpr int64_t kNanosecondsInMicrosecond = 1000;

const char* CategoryOf(const Instruction& instruction) {
  if (instruction.has_run()) return "task";
  if (instruction.has_wait()) return "wait";
  return instruction.has_all_reduce() ? "collective" : "transfer";
}

// The name of each instruction. A wait is named after the work that its event follows.
std::vector<std::string> NamesOf(const proto::Plan& plan, const proto::MeshProgram& code) {
  std::vector<std::string> names;
  std::array<const Instruction*, kMaxStreams> latest_work = {};
  std::map<int, const Instruction*> work_before_event;
  for (const Instruction& instruction : code.instructions()) {
    const Instruction* awaited = nullptr;
    if (instruction.has_record()) {
      work_before_event[instruction.record()] = latest_work[instruction.stream()];
    } else if (instruction.has_wait()) {
      awaited = work_before_event[instruction.wait()];
    } else {
      latest_work[instruction.stream()] = &instruction;
    }
    names.push_back(awaited == nullptr ? Describe(plan, instruction)
                                       : "wait for " + Describe(plan, *awaited));
  }
  return names;
}

// A slice for the batch of collectives that begins at that kernel.
Json BatchSlice(const proto::Task& task, int first) {
  constexpr std::array kKinds = {"all-reduce", "all-gather", "reduce-scatter", "all-to-all",
                                 "all-to-all of tokens"};
  static_assert(kKinds.size() == proto::Collective::Kind_ARRAYSIZE);
  int end = first + 1;
  while (end < task.kernels_size() && task.kernels(end).collective().joins_previous()) ++end;
  int64_t bytes = 0;
  for (int i = first; i < end; ++i) {
    bytes += std::max(ByteRange(task.kernels(i).inputs(0)).size(),
                      ByteRange(task.kernels(i).outputs(0)).size());
  }
  const proto::Kernel& kernel = task.kernels(first);
  std::vector<int> axes;
  for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
    if (HasAxis(kernel.collective().tiles().axes(), axis)) axes.push_back(axis);
  }
  return {{"name", kKinds[kernel.collective().kind()]},
          {"cat", "collective"},
          {"args",
           {{"op", kernel.name()}, {"axes", axes}, {"tensors", end - first}, {"bytes", bytes}}}};
}

Json KernelSlice(const proto::Kernel& kernel) {
  const auto types_of = [](const auto& views) {
    return absl::StrJoin(views, " ", [](std::string* text, const proto::View& view) {
      absl::StrAppend(text, TypeOf(view).ToString());
    });
  };
  return {
      {"name", std::string(kernel.GetDescriptor()->FindFieldByNumber(kernel.kind_case())->name())},
      {"cat", "kernel"},
      {"args",
       {{"op", kernel.name()},
        {"inputs", types_of(kernel.inputs())},
        {"outputs", types_of(kernel.outputs())}}}};
}

class TraceWriter {
 public:
  TraceWriter(const proto::Plan& plan, AtomicFile& file, int64_t origin)
      : plan_(plan),
        program_(ProgramOfSteps(plan)),
        places_(DevicePlaces(plan)),
        file_(file),
        origin_(origin) {
    for (const proto::MeshProgram& code : program_.meshes()) names_.push_back(NamesOf(plan, code));
  }

  // The spans of one instruction on one device follow each other.
  absl::Status Add(const proto::StepTrace& part) {
    const auto& spans = part.spans();
    for (int begin = 0, end = 0; begin < spans.size(); begin = end) {
      Span whole = spans[begin];
      for (; end < spans.size() && spans[end].device() == whole.device() &&
             spans[end].instruction() == whole.instruction();
           ++end) {
        whole.set_begin(std::min(whole.begin(), spans[end].begin()));
        whole.set_end(std::max(whole.end(), spans[end].end()));
        whole.set_unfinished(whole.unfinished() || spans[end].unfinished());
      }
      AddInstruction(part.step(), whole);
      for (int i = begin; i < end; ++i) AddKernels(part.step(), spans[i], part.has_each_kernel());
      if (text_.size() >= kFlushBytes) RETURN_IF_ERROR(Flush());
    }
    return absl::OkStatus();
  }

  absl::Status Finish() {
    NameTracks();
    text_ += "\n]}\n";
    RETURN_IF_ERROR(Flush());
    return file_.Commit();
  }

 private:
  const Instruction& InstructionOf(const Span& span) const {
    return MeshOf(program_, places_[span.device()].mesh).instructions(span.instruction());
  }

  // Perfetto takes 0 for the system's idle process, and wants each thread's number to be unique.
  static int ProcessOf(int device) { return device + 1; }
  int64_t ThreadOf(int device, int stream) const {
    return std::ssize(places_) + 1 + int64_t{device} * kMaxStreams + stream;
  }

  void AddInstruction(int64_t step, const Span& span) {
    const Instruction& instruction = InstructionOf(span);
    Json slice = {{"name", names_[places_[span.device()].mesh][span.instruction()]},
                  {"cat", CategoryOf(instruction)}};
    if (instruction.has_run()) {
      const proto::TaskSet& set = plan_.task_sets(instruction.run().task_set());
      slice["args"]["task"] = set.name();
      if (set.has_stage()) slice["args"]["stage"] = set.stage();
    }
    if (instruction.has_microbatch()) slice["args"]["microbatch"] = instruction.microbatch();
    AddSlice(std::move(slice), step, span, instruction.stream());
  }

  void AddKernels(int64_t step, const Span& span, bool has_each_kernel) {
    const Instruction& instruction = InstructionOf(span);
    if (!instruction.has_run()) return;
    const proto::Task& task = plan_.tasks(
        TaskAt(plan_.task_sets(instruction.run().task_set()), places_[span.device()].position));
    const int first = span.first_kernel();
    if (first >= task.kernels_size()) return;
    const int stream = StreamOf(task.kernels(first), instruction.stream());
    if (task.kernels(first).has_collective()) {
      AddSlice(BatchSlice(task, first), step, span, stream);
    } else if (has_each_kernel) {
      AddSlice(KernelSlice(task.kernels(first)), step, span, stream);
    }
  }

  // Both ends are rounded alike, so that slices stay nested.
  void AddSlice(Json slice, int64_t step, const Span& span, int stream) {
    tracks_[span.device()].insert(stream);
    const int64_t begin = (span.begin() - origin_) / kNanosecondsInMicrosecond;
    const int64_t end = (span.end() - origin_) / kNanosecondsInMicrosecond;
    slice["ph"] = "X";
    slice["pid"] = ProcessOf(span.device());
    slice["tid"] = ThreadOf(span.device(), stream);
    slice["ts"] = begin;
    slice["dur"] = end - begin;
    slice["args"]["step"] = step;
    if (span.unfinished()) slice["args"]["unfinished"] = true;
    Append(slice);
  }

  void NameTracks() {
    for (const auto& [device, streams] : tracks_) {
      const DevicePlace& place = places_[device];
      const std::string name = absl::StrCat("device ", device, " (mesh ", place.mesh.value(),
                                            ", host ", place.host, ")");
      Json event = {{"ph", "M"}, {"name", "process_name"}, {"pid", ProcessOf(device)}};
      event["args"]["name"] = name;
      Append(event);
      event["name"] = "thread_name";
      for (const int stream : streams) {
        event["tid"] = ThreadOf(device, stream);
        event["args"]["name"] = absl::StrCat("stream ", stream);
        Append(event);
      }
    }
  }

  void Append(const Json& event) {
    absl::StrAppend(&text_, std::exchange(separator_, ",\n"),
                    event.dump(-1, ' ', false, Json::error_handler_t::replace));
  }

  absl::Status Flush() {
    RETURN_IF_ERROR(file_.Write(written_, AsBytes(text_)));
    written_ += std::ssize(text_);
    text_.clear();
    return absl::OkStatus();
  }

  const proto::Plan& plan_;
  const proto::Program& program_;
  const std::vector<DevicePlace> places_;
  AtomicFile& file_;
  const int64_t origin_;
  ByMesh<std::vector<std::string>> names_;  // By mesh and instruction.
  std::map<int, std::set<int>> tracks_;     // The streams of each device.
  std::string text_ = R"({"traceEvents":[)";
  const char* separator_ = "\n";
  int64_t written_ = 0;
};

}  // namespace

absl::Status WriteTraceFile(const std::string& path, const proto::Plan& plan,
                            absl::Span<const proto::StepTrace* const> parts) {
  int64_t origin = INT64_MAX;
  for (const proto::StepTrace* part : parts) {
    for (const Span& span : part->spans()) origin = std::min(origin, span.begin());
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, AtomicFile::Create(path, 0));
  TraceWriter writer(plan, *file, origin);
  for (const proto::StepTrace* part : parts) RETURN_IF_ERROR(writer.Add(*part));
  return writer.Finish();
}

}  // namespace pipeshard
