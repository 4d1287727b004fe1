#include "pipeshard/launcher/process/machine.h"

#include "pipeshard/proto/plan.pb.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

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
