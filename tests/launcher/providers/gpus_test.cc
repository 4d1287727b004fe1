#include "pipeshard/launcher/providers/gpus.h"

#include "pipeshard/launcher/process/machine.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/proto/plan.pb.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using ByHost = std::vector<std::vector<int>>;

constexpr const char* kHosts =
    "hosts { devices: 2 kind: 'cuda' } hosts { devices: 5 } hosts { devices: 3 kind: 'a100-80gb' }";

std::vector<LocalGpu> Gpus(int count, int64_t free_bytes = 1000) {
  return std::vector(count, LocalGpu{"Test", 90, free_bytes});
}

absl::StatusOr<GpuAssignment> Assign(const std::vector<LocalGpu>& gpus) {
  return AssignGpus(ParseCluster(kHosts).value(), gpus);
}

// One mesh of all ten devices.
proto::Plan PlanWithArenasOf(int64_t bytes) {
  proto::Plan plan;
  plan.set_cluster(kHosts);
  for (const int devices : {2, 5, 3}) plan.add_devices_per_host(devices);
  proto::Mesh& mesh = *plan.add_meshes();
  mesh.set_scratch_bytes(bytes);
  for (int device = 0; device < 10; ++device) mesh.add_devices(device);
  return plan;
}

TEST(GpusTest, HostsGetGpusOfTheirOwnWhileThereAreEnough) {
  ASSERT_OK_AND_ASSIGN(const GpuAssignment assignment, Assign(Gpus(5)));
  EXPECT_EQ(assignment.by_host, (ByHost{{0, 1}, {}, {2, 3, 4}}));
  EXPECT_FALSE(assignment.is_shared());
}

TEST(GpusTest, OnlyDifferentHostsShareAGpu) {
  ASSERT_OK_AND_ASSIGN(const GpuAssignment assignment, Assign(Gpus(3)));
  EXPECT_EQ(assignment.by_host, (ByHost{{0, 1}, {}, {2, 0, 1}}));
  EXPECT_TRUE(assignment.is_shared());
  EXPECT_TRUE(IsRefused(Assign(Gpus(2)).status(), "host 2 needs 3 GPUs, and this machine shows 2"));
}

TEST(GpusTest, AnOldGpuIsRefusedOnlyIfItIsNeeded) {
  std::vector<LocalGpu> gpus = Gpus(6);
  gpus[5].architecture = 70;
  EXPECT_OK(Assign(gpus).status());
  gpus[4].architecture = 75;
  EXPECT_TRUE(IsRefused(Assign(gpus).status(), "GPU 4 (Test) is sm_75"));
}

TEST(GpusTest, TheArenasOnOneGpuAddUp) {
  ASSERT_OK_AND_ASSIGN(const GpuAssignment assignment, Assign(Gpus(3)));
  EXPECT_OK(CheckFitsGpus(PlanWithArenasOf(500), assignment, Gpus(3)));
  EXPECT_TRUE(IsRefused(CheckFitsGpus(PlanWithArenasOf(501), assignment, Gpus(3)), "on GPU 0"));
}

TEST(GpusTest, OnlyTheArenasOfCpusTakeTheMachinesMemory) {
  const int64_t without = NeedsOf(PlanWithArenasOf(0)).memory_bytes;
  EXPECT_EQ(NeedsOf(PlanWithArenasOf(1000)).memory_bytes - without, 5 * 1000);
}

}  // namespace
}  // namespace pipeshard
