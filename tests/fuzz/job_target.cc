#include "pipeshard/base/status.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/programs.h"
#include "pipeshard/worker/host_job.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace pipeshard::fuzz {
namespace {

constexpr int64_t kMostArenaBytes = int64_t{16} << 20;
constexpr double kStandstillSeconds = 15;

proto::RunProgramRequest RequestOfZeros(const proto::Plan& plan, const proto::Program& program) {
  proto::RunProgramRequest request;
  request.set_program(program.name());
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
    const proto::MeshProgram& code = program.meshes(mesh);
    for (int position = 0; position < plan.meshes(mesh).devices_size(); ++position) {
      auto& feeds = *request.add_feeds();
      feeds.set_device(plan.meshes(mesh).devices(position));
      for (const proto::Feed& feed : code.feeds()) {
        feeds.mutable_data()->append(FeedBytes(plan, feed, position), '\0');
      }
      if (&program != &ProgramOfSteps(plan)) continue;
      for (int yield = 0; yield < code.yields_size(); ++yield) {
        auto& read = *request.add_reads();
        read.set_device(feeds.device());
        read.set_yield(yield);
      }
    }
  }
  return request;
}

absl::Status LoadAndRun(const Plan& plan) {
  const proto::Plan& message = PlanAccess::Message(plan);
  const auto is_large = [](const proto::Mesh& mesh) { return ArenaBytes(mesh) > kMostArenaBytes; };
  if (std::ranges::any_of(message.meshes(), is_large)) return absl::OkStatus();
  for (const proto::Task& task : message.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) {
      if (CpuScratchBytes(kernel) > kMostArenaBytes) return absl::OkStatus();
    }
  }
  ASSIGN_OR_RETURN(
      const auto job,
      HostJob::Load(plan, {.timeout_seconds = kStandstillSeconds, .traced_spans = 64},
                    /*cores_are_shared=*/true, /*gpus=*/{}, {.kind = TransportKind::kGrpc}));
  if (message.devices_per_host_size() > 1) return absl::OkStatus();
  ++executed_inputs;
  for (int index = 0; index < message.programs_size(); ++index) {
    proto::RunProgramRequest request = RequestOfZeros(message, message.programs(index));
    request.set_sequence(index);
    proto::RunProgramResponse response;
    const auto never = [] { return false; };
    RETURN_IF_ERROR(job->Run(request, never, response));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status FuzzJob(absl::string_view input) {
  proto::Plan message;
  if (!Parse(input, message)) return InvalidArgument("no message");
  ASSIGN_OR_RETURN(const Plan plan, PlanAccess::Create(std::move(message)));
  return LoadAndRun(plan);
}

}  // namespace pipeshard::fuzz
