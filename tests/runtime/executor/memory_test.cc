#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/runtime/cpu/arena.h"
#include "tests/runtime/support/failure.h"

namespace pipeshard {
namespace {

class FreeMemoryTest : public testing::Test {
 protected:
  void SetUp() override { Write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   500 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name) << text;
  }

  const std::filesystem::path root_ = absl::StrCat(testing::TempDir(), "free_memory_", getpid());
};

TEST_F(FreeMemoryTest, IsTheMachinesWithoutALimit) {
  Write("proc/self/cgroup", "0::/job\n");
  Write("sys/fs/cgroup/job/memory.max", "max\n");
  EXPECT_THAT(FindFreeMemory(root_), testing::FieldsAre(500 * 1024, "this machine"));
}

TEST_F(FreeMemoryTest, FollowsTheTightestAncestor) {
  Write("proc/self/cgroup", "0::/job/step\n");
  Write("sys/fs/cgroup/job/step/memory.max", "8000\n");
  Write("sys/fs/cgroup/job/memory.max", "9000\n");
  Write("sys/fs/cgroup/job/memory.stat", "file 4000\nanon 2000\n");
  EXPECT_THAT(FindFreeMemory(root_), testing::FieldsAre(7000, "cgroup /job"));
}

TEST_F(FreeMemoryTest, ReadsTheFirstVersionOfCgroups) {
  Write("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n0::/\n");
  Write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9000\n");
  Write("sys/fs/cgroup/memory/job/memory.stat", "rss 5\ntotal_rss 1000\n");
  EXPECT_THAT(FindFreeMemory(root_), testing::FieldsAre(8000, "cgroup /job"));
}

TEST_F(FreeMemoryTest, FindsTheLimitOfAContainerAtTheTop) {
  Write("proc/self/cgroup", "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  EXPECT_THAT(FindFreeMemory(root_), testing::FieldsAre(4096, "cgroup /"));
}

TEST(ArenaTest, RefusesWhatCannotFit) {
  EXPECT_TRUE(Fails(ReserveArena(int64_t{1} << 46), absl::StatusCode::kResourceExhausted,
                    {"cannot reserve 64", " free; use more hosts"}));
}

}  // namespace
}  // namespace pipeshard
