#include "pipeshard/base/system/cores.h"

#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

TEST(CpuQuota, IsTheLeastOfAGroupAndThoseAbove) {
  const ScratchFolder root;
  root.Write("proc/self/cgroup", "0::/pods/one/worker\n");
  root.Write("sys/fs/cgroup/pods/one/worker/cpu.max", "max 100000\n");
  EXPECT_EQ(FindCpuQuota(root.Path("")), std::nullopt);
  root.Write("sys/fs/cgroup/pods/one/cpu.max", "250000 100000\n");
  root.Write("sys/fs/cgroup/pods/cpu.max", "400000 50000\n");
  EXPECT_EQ(FindCpuQuota(root.Path("")), 2.5);
}

TEST(CpuQuota, OfAVersion1ContainerLiesAtTheTop) {
  const ScratchFolder root;
  root.Write("proc/self/cgroup", "5:cpuset:/docker/1\n4:cpu,cpuacct:/docker/1\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(FindCpuQuota(root.Path("")), std::nullopt);
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(FindCpuQuota(root.Path("")), 3);
}

}  // namespace
}  // namespace pipeshard
