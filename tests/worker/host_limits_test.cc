#include "pipeshard/worker/host_limits.h"

#include <numeric>

#include "pipeshard/plan/verify/verify.h"
#include "tests/runtime/support/failure.h"
#include "tests/runtime/support/plan_builder.h"

namespace pipeshard {
namespace {

constexpr int64_t kOneGibibyte = int64_t{1} << 30;

PlanBuilder OneMeshOf(int size) {
  std::vector<int> devices(size);
  std::iota(devices.begin(), devices.end(), 0);
  return PlanBuilder({size}, {devices}, 1);
}

TEST(HostLimitsTest, AWorkerHasAtMost1024Devices) {
  EXPECT_OK(CheckHostLimits(OneMeshOf(1024).message(), 0, kOneGibibyte));
  EXPECT_TRUE(IsRefused(CheckHostLimits(OneMeshOf(1025).message(), 0, kOneGibibyte),
                        "1025 devices on host 0; a worker's limit is 1024"));
}

TEST(HostLimitsTest, ASmallPlanCannotFillTheMemoryWithInstructions) {
  PlanBuilder builder = OneMeshOf(64);
  builder.Count(0, PlanBuilder::kFirst);
  proto::Plan& plan = builder.message();
  proto::MeshProgram& code = builder.code(0);
  while (code.instructions_size() < 1000) *code.add_instructions() = code.instructions(0);
  EXPECT_OK(CheckHostLimits(plan, 0, kOneGibibyte));
  plan.mutable_task_sets()->rbegin()->set_name(std::string(1 << 20, 'x'));
  ASSERT_OK(Verify(plan));
  EXPECT_TRUE(Fails(CheckHostLimits(plan, 0, kOneGibibyte), absl::StatusCode::kResourceExhausted,
                    {"instructions alone would take about 62.5 GiB"}));
}

}  // namespace
}  // namespace pipeshard
