#include "pipeshard/launcher/control/worker_check.h"

#include "pipeshard/rpc/version.h"
#include "tests/runtime/support/failure.h"
#include "tests/runtime/support/plan_builder.h"

namespace pipeshard {
namespace {

using ::testing::ElementsAre;

// Two hosts of two devices, whose workers are on one machine of four cores and four GPUs.
class WorkerCheckTest : public ::testing::Test {
 protected:
  static constexpr int64_t kPlenty = int64_t{1} << 30;

  WorkerCheckTest() {
    proto::WorkerStatus status;
    status.set_version(ReleaseVersion());
    status.set_protocol(kProtocol);
    status.set_machine("one");
    status.set_cores(4);
    status.set_free_bytes(kPlenty);
    for (const char* uuid : {"a", "b", "c", "d"}) {
      proto::WorkerStatus::Gpu& gpu = *status.add_gpus();
      gpu.set_uuid(uuid);
      gpu.set_architecture(90);
      gpu.set_free_bytes(kPlenty);
    }
    answers_ = {{"first:1", absl::OkStatus(), status}, {"second:1", absl::OkStatus(), status}};
  }

  proto::WorkerStatus& status(int host) { return *answers_[host].status; }
  void PlanForGpus() { plan_.set_cluster(R"(hosts { count: 2 devices: 2 kind: "cuda" })"); }
  absl::StatusOr<std::vector<HostSettings>> Check() const { return CheckWorkers(plan_, answers_); }

  proto::Plan plan_ = PlanBuilder({2, 2}, {{0, 1}, {2, 3}}, /*floats=*/1024).message();
  std::vector<WorkerAnswer> answers_;
};

TEST_F(WorkerCheckTest, NamesEveryMismatchOfEveryHost) {
  status(0).set_version("0.0.9");
  status(0).set_free_bytes(10);
  status(1).set_protocol(kProtocol + 1);
  EXPECT_TRUE(Fails(Check(), absl::StatusCode::kInvalidArgument,
                    {"host 0 (first:1): it runs version 0.0.9", "it has 10 B free",
                     "host 1 (second:1): it runs version"}));
  answers_[1].status = absl::UnavailableError("it does not answer");
  EXPECT_TRUE(Fails(Check(), absl::StatusCode::kUnavailable, {"0.0.9", "does not answer"}));
}

TEST_F(WorkerCheckTest, WorkersOfOneMachineShareItsCoresAndMemory) {
  EXPECT_FALSE(Check().value()[0].cores_are_shared);
  for (const int host : {0, 1}) status(host).set_cores(3);
  EXPECT_TRUE(Check().value()[0].cores_are_shared);
  for (const int host : {0, 1}) status(host).set_free_bytes(3 * ArenaBytes(plan_.meshes(0)));
  EXPECT_TRUE(IsRefused(Check(), "hosts 0, 1 share a machine"));
  status(1).set_machine("two");
  EXPECT_FALSE(Check().value()[0].cores_are_shared);
}

TEST_F(WorkerCheckTest, WorkersThatSeeTheSameGpusTakeDifferentOnes) {
  PlanForGpus();
  ASSERT_OK_AND_ASSIGN(const std::vector<HostSettings> settings, Check());
  EXPECT_THAT(settings[0].gpus, ElementsAre(0, 1));
  EXPECT_THAT(settings[1].gpus, ElementsAre(2, 3));
}

TEST_F(WorkerCheckTest, GpusMustBeEnoughAndHaveRoom) {
  PlanForGpus();
  status(0).mutable_gpus(1)->set_free_bytes(10);
  for (const int gpu : {0, 1, 2}) status(1).mutable_gpus(gpu)->set_architecture(70);
  EXPECT_TRUE(Fails(Check(), absl::StatusCode::kInvalidArgument,
                    {"on GPU 1", "10 B free", "needs 2 GPUs of sm_80 or later, and it has 1"}));
}

}  // namespace
}  // namespace pipeshard
