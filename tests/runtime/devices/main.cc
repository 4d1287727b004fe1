// Without arguments of its own, the program starts itself as the ranks of each back end.
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <set>
#include <thread>

#include "pipeshard/runtime/loader/cuda_module.h"
#include "tests/runtime/devices/rank.h"
#include "tests/support/scratch_folder.h"

namespace pipeshard::devices {
namespace {

constexpr char kRankWord[] = "rank";
constexpr char kRankSuites[] = "Rank*";
constexpr std::chrono::minutes kDeadline(3);

struct Job {
  const char* name;
  int ranks;
  bool on_gpus;
};

void PrintTo(const Job& job, std::ostream* out) { *out << job.name; }

// Ranks that share a GPU must look like different hosts to NCCL.
void SetNcclEnvironment(int rank, bool shares_gpu) {
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/1);
  if (!shares_gpu) return;
  setenv("NCCL_HOSTID", absl::StrCat("rank-", rank).c_str(), /*replace=*/1);
  setenv("NCCL_NET", "Socket", /*replace=*/1);
}

// The words are: the rank, the number of ranks, the number of GPUs and the folder.
int RunRank(char** words) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  RankOptions options = {.rank = std::stoi(words[0]), .size = std::stoi(words[1])};
  options.folder = words[3];
  if (const int gpus = std::stoi(words[2]); gpus > 0) {
    options.gpu = options.rank % gpus;
    SetNcclEnvironment(options.rank, gpus < options.size);
  }
  if (const absl::Status started = StartRank(options); !started.ok()) {
    std::cerr << started << "\n";
    return 1;
  }
  GTEST_FLAG_SET(filter, kRankSuites);
  // After a failure the ranks are out of step.
  GTEST_FLAG_SET(fail_fast, true);
  GTEST_FLAG_SET(output, "");
  const int result = RUN_ALL_TESTS();
  StopRank();
  return result;
}

pid_t Start(std::vector<std::string> words) {
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  pid_t id = 0;
  PIPESHARD_CHECK(posix_spawn(&id, arguments[0], nullptr, nullptr, arguments.data(), environ) == 0);
  return id;
}

// Stops at the first that fails, since the others would wait for it.
void AwaitSuccess(std::set<pid_t> running) {
  const auto deadline = std::chrono::steady_clock::now() + kDeadline;
  while (!running.empty() && !testing::Test::HasFailure()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::erase_if(running, [](pid_t id) {
      int status = 0;
      const bool has_ended = waitpid(id, &status, WNOHANG) == id;
      EXPECT_EQ(status, 0) << "a rank failed";
      return has_ended;
    });
    if (std::chrono::steady_clock::now() > deadline) ADD_FAILURE() << "the ranks did not finish";
  }
  for (const pid_t id : running) {
    kill(id, SIGKILL);
    waitpid(id, nullptr, 0);
  }
}

absl::StatusOr<size_t> CountGpus() {
  ASSIGN_OR_RETURN(const CudaModule* module, LoadCudaModule());
  ASSIGN_OR_RETURN(const std::vector<GpuDescription> gpus, module->ListGpus());
  return gpus.size();
}

using ConformanceTest = testing::TestWithParam<Job>;

TEST_P(ConformanceTest, EveryRankPasses) {
  const Job& job = GetParam();
  const absl::StatusOr<size_t> gpus = job.on_gpus ? CountGpus() : size_t{0};
  if (!gpus.ok()) {
    // A module that was asked for by name must work.
    ASSERT_EQ(std::getenv("PIPESHARD_CUDA_MODULE"), nullptr) << gpus.status();
    GTEST_SKIP() << gpus.status().message();
  }
  const ScratchFolder folder;
  std::set<pid_t> ranks;
  for (int rank = 0; rank < job.ranks; ++rank) {
    const bool is_brief = rank > 0 || GTEST_FLAG_GET(brief);
    ranks.insert(Start({"/proc/self/exe", kRankWord, absl::StrCat(rank), absl::StrCat(job.ranks),
                        absl::StrCat(*gpus), folder.Path(""),
                        absl::StrCat("--gtest_brief=", is_brief ? 1 : 0)}));
  }
  AwaitSuccess(std::move(ranks));
}

std::string NameOfJob(const testing::TestParamInfo<Job>& job) { return job.param.name; }

INSTANTIATE_TEST_SUITE_P(Alone, ConformanceTest,
                         testing::Values(Job{"Cpu", 1, false}, Job{"Cuda", 1, true}), NameOfJob);
INSTANTIATE_TEST_SUITE_P(Three, ConformanceTest,
                         testing::Values(Job{"Cpu", 3, false}, Job{"Cuda", 3, true}), NameOfJob);

}  // namespace
}  // namespace pipeshard::devices

int main(int count, char** words) {
  using namespace pipeshard::devices;
  testing::InitGoogleMock(&count, words);
  if (count == 6 && words[1] == std::string(kRankWord)) return RunRank(words + 2);
  const std::string filter = GTEST_FLAG_GET(filter);
  GTEST_FLAG_SET(filter,
                 filter + (filter.find('-') == std::string::npos ? "-" : ":") + kRankSuites);
  return RUN_ALL_TESTS();
}
