// A compiled pipeline must not rely on a transport that buffers.
#include <future>

#include "pipeshard/base/file.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/executor/executor.h"
#include "pipeshard/runtime/transport/local_transport.h"
#include "tests/support/status_matchers.h"
#include "tests/support/strict_transport.h"

namespace pipeshard {
namespace {

using Fetches = std::map<std::string, float>;

// One host's part of creating the state and of two steps. Returns what the last one fetches.
absl::StatusOr<Fetches> Train(const Plan& plan, int host, const InputValues& values,
                              Transport& network) {
  const proto::Plan& message = PlanAccess::Message(plan);
  const auto backend = CreateCpuBackend({.network = &network, .cores_are_shared = true});
  FirstError error;
  ASSIGN_OR_RETURN(const auto executor,
                   Executor::Load(plan, *backend, error, {.host = host, .timeout_seconds = 20}));
  Fetches fetches;
  for (const absl::string_view name : {kCreateStateProgram, kTrainProgram, kTrainProgram}) {
    std::map<int, proto::RunProgramRequest> requests;
    for (int stage = 0; stage < message.meshes_size(); ++stage) {
      PhysicalMesh(message, MeshId(stage), DevicePlaces(message))
          .AddFeeds(message, *FindProgram(message, name), values, requests);
    }
    std::vector<DeviceFeeds> feeds;
    for (const auto& each : requests[host].feeds()) {
      feeds.push_back({DeviceId(each.device()), AsBytes(each.data())});
    }
    ASSIGN_OR_RETURN(const auto fetched,
                     executor->Run(name, feeds, [] { return absl::OkStatus(); }));
    for (const Fetched& each : fetched) fetches[std::string(each.name)] = each.value;
  }
  return fetches;
}

Fetches TrainOnEveryHost(const Plan& plan, Transport& network) {
  const proto::Plan& message = PlanAccess::Message(plan);
  InputValues values = SettingValues(message, CompleteSettings(message, {}));
  const Tensor tokens(TensorType{DType::kInt64, {16, 8}});
  EXPECT_OK(AddBatch(message, {{"input_ids", tokens}}, values));
  std::vector<std::future<absl::StatusOr<Fetches>>> hosts(message.devices_per_host_size());
  for (int host = 0; host < std::ssize(hosts); ++host) {
    hosts[host] = std::async([&, host] { return Train(plan, host, values, network); });
  }
  Fetches all;
  for (auto& host : hosts) {
    const absl::StatusOr<Fetches> fetches = host.get();
    EXPECT_OK(fetches);
    all.merge(fetches.value_or(Fetches()));
  }
  return all;
}

TEST(StrictPipeline, TrainsAsItDoesWithBuffering) {
  const Training training = {
      BuildGpt({.layers = 3, .hidden = 16, .heads = 2, .seq = 8, .vocab = 20}, 16).value(),
      NextToken{}};
  // With two stages on each of two meshes, forward and backward messages of several shapes share a
  // channel.
  for (const auto& [schedule, stages] : {std::pair(Schedule::k1F1B, 3),
                                         {Schedule::kGPipe, 3},
                                         {Schedule::kInterleaved, 4},
                                         {Schedule::kZeroBubbleV, 4}}) {
    ASSERT_OK_AND_ASSIGN(const Plan plan,
                         Compile(training, VirtualMesh::Local({6, 1}).value(),
                                 {.stages = stages, .microbatches = 4, .schedule = schedule}));
    LocalTransport buffering;
    LocalTransport inner;
    StrictTransport strict(inner);
    const Fetches fetches = TrainOnEveryHost(plan, strict);
    EXPECT_GT(fetches.at("loss"), 0);
    EXPECT_EQ(fetches, TrainOnEveryHost(plan, buffering));
  }
}

}  // namespace
}  // namespace pipeshard
