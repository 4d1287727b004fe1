#include "pipeshard/launcher/providers/local_workers.h"

#include <filesystem>

#include "pipeshard/proto/plan.pb.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using ::testing::HasSubstr;

// Starts two copies of a shell script in place of workers.
absl::StatusOr<std::unique_ptr<WorkerLease>> StartScript(const std::string& script,
                                                         double timeout_seconds = 60) {
  const ScratchFolder folder;
  const std::string program = folder.Write("a $worker; program", "#!/bin/sh\n" + script + "\n");
  std::filesystem::permissions(program, std::filesystem::perms::owner_all);
  proto::Plan plan;
  plan.add_devices_per_host(1);
  plan.add_devices_per_host(1);
  return LocalWorkerProvider(program).Acquire(plan, {timeout_seconds});
}

TEST(LocalWorkersTest, EachJobGetsANewTokenInItsEnvironment) {
  const std::string script = R"(echo "listening on $* $PIPESHARD_TOKEN"; read -r line)";
  ASSERT_OK_AND_ASSIGN(const auto first, StartScript(script));
  ASSERT_OK_AND_ASSIGN(const auto second, StartScript(script));
  const Endpoint endpoint = first->endpoints().at(1);
  EXPECT_EQ(endpoint.address, "worker --listen 127.0.0.1:0 " + endpoint.secrets.token);
  EXPECT_EQ(endpoint.secrets.token.size(), 32);
  EXPECT_NE(endpoint.secrets.token, second->endpoints().at(1).secrets.token);
}

TEST(LocalWorkersTest, WorkersEndWithTheirLease) {
  ASSERT_OK_AND_ASSIGN(auto lease, StartScript("echo listening on /proc/$$; exec sleep 600"));
  const std::string process = lease->endpoints().at(1).address;
  EXPECT_TRUE(std::filesystem::exists(process));
  EXPECT_FALSE(lease->FindFault(1).has_value());
  lease.reset();
  EXPECT_FALSE(std::filesystem::exists(process));
}

TEST(LocalWorkersTest, SaysWhyAWorkerDidNotStart) {
  EXPECT_THAT(StartScript("exit 3").status().ToString(),
              HasSubstr("the worker of host 0 did not start: it exited with status 3"));
  EXPECT_THAT(StartScript("kill -USR1 $$").status().ToString(), HasSubstr("was ended by signal"));
  EXPECT_THAT(StartScript("kill -STOP $$").status().ToString(), HasSubstr("was suspended"));
  EXPECT_THAT(StartScript("echo hello").status().ToString(), HasSubstr("printed 'hello'"));
  EXPECT_TRUE(absl::IsDeadlineExceeded(StartScript("read -r line", 0.1).status()));
}

}  // namespace
}  // namespace pipeshard
