#include "pipeshard/launcher/machine.h"

#include "pipeshard/proto/plan.pb.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using ::testing::HasSubstr;

MemoryLimit LimitUnder(const ScratchFolder& root) {
  root.Write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable:    8000 kB\n");
  return FindMemoryLimit(root.Path("")).value_or(MemoryLimit());
}

TEST(MachineTest, AvailableMemoryCountsWhereNoGroupHasALimit) {
  const ScratchFolder root;
  root.Write("proc/self/cgroup", "0::/job\n");
  root.Write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_EQ(LimitUnder(root).bytes, 8000 * 1024);
}

TEST(MachineTest, FindsTheLimitOfAGroupAbove) {
  const ScratchFolder root;
  root.Write("proc/self/cgroup", "0::/user/job\n");
  root.Write("sys/fs/cgroup/user/job/memory.max", "7000\n");
  root.Write("sys/fs/cgroup/user/memory.max", "5000\n");
  EXPECT_EQ(LimitUnder(root).bytes, 5000);
  EXPECT_THAT(LimitUnder(root).source, HasSubstr("user/memory.max"));
}

TEST(MachineTest, FindsTheLimitOfAVersion1Container) {
  const ScratchFolder root;
  root.Write("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n");
  root.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  EXPECT_EQ(LimitUnder(root).bytes, 4096);
}

TEST(MachineTest, RefusesWhatDoesNotFit) {
  EXPECT_OK(CheckFitsThisMachine({.hosts = 2, .devices = 4, .memory_bytes = 1000}));
  EXPECT_TRUE(IsRefused(CheckFitsThisMachine({.hosts = 129, .devices = 129}), "at most 128 hosts"));
  EXPECT_TRUE(IsRefused(CheckFitsThisMachine({.hosts = 1, .devices = 1025}), "1024 devices"));
}

TEST(MachineTest, TheSumOfHugeArenasDoesNotOverflow) {
  proto::Plan plan;
  plan.add_devices_per_host(256);
  proto::Mesh& mesh = *plan.add_meshes();
  mesh.set_scratch_bytes(int64_t{1} << 56);
  for (int device = 0; device < 256; ++device) mesh.add_devices(device);
  EXPECT_TRUE(IsRefused(CheckFitsThisMachine(NeedsOf(plan)), "of memory"));
}

}  // namespace
}  // namespace pipeshard
