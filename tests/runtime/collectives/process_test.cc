// Ranks as processes that meet at an address on loopback.
#include <fcntl.h>
#include <netinet/in.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <deque>
#include <future>

#include "pipeshard/base/check.h"
#include "tests/runtime/collectives/world.h"

namespace pipeshard::collectives {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

// A port that nothing else can take, but that a server which reuses addresses can listen on.
class ReservedPort {
 public:
  ReservedPort() : socket_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int on = 1;
    setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    sockaddr_in place = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(place);
    PIPESHARD_CHECK(bind(socket_, reinterpret_cast<sockaddr*>(&place), size) == 0);
    getsockname(socket_, reinterpret_cast<sockaddr*>(&place), &size);
    address_ = absl::StrCat("127.0.0.1:", ntohs(place.sin_port));
  }
  ~ReservedPort() { close(socket_); }

  const std::string& address() const { return address_; }

 private:
  int socket_;
  std::string address_;
};

class Process {
 public:
  explicit Process(std::vector<std::string> words) {
    std::array<int, 2> ends = {};
    PIPESHARD_CHECK(pipe2(ends.data(), O_CLOEXEC) == 0);
    std::vector<char*> arguments(words.size() + 1);
    for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    PIPESHARD_CHECK(posix_spawn(&id_, arguments[0], &actions, nullptr, arguments.data(), environ) ==
                    0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    output_ = ends[0];
  }
  ~Process() {
    Signal(SIGKILL);
    waitpid(id_, nullptr, 0);
    close(output_);
  }

  void Signal(int signal) const { kill(id_, signal); }

  std::string ReadLine() const {
    std::string line;
    for (char next = 0; read(output_, &next, 1) == 1 && next != '\n';) line += next;
    return line;
  }

  // Leaves the process for the destructor to reap, so that its id stays its own.
  bool EndsWell() const {
    siginfo_t end = {};
    return waitid(P_PID, id_, &end, WEXITED | WNOWAIT) == 0 && end.si_code == CLD_EXITED &&
           end.si_status == 0;
  }

 private:
  pid_t id_ = 0;
  int output_ = -1;
};

class ProcessTest : public testing::TestWithParam<TransportKind> {
 protected:
  void Start(const std::string& role, const std::string& timeout) {
    for (int rank = 0; rank < 4; ++rank) {
      ranks_.emplace_back(
          std::vector<std::string>{RANK_PROGRAM, port_.address(), absl::StrCat(rank), "4",
                                   absl::StrCat(static_cast<int>(GetParam())), timeout, role});
    }
  }

  void ExpectOthersToReport(int victim, int signal, const testing::Matcher<std::string>& report) {
    for (const Process& rank : ranks_) ASSERT_EQ(rank.ReadLine(), "running");
    ranks_[victim].Signal(signal);
    for (int rank = 0; rank < 4; ++rank) {
      if (rank == victim) continue;
      EXPECT_THAT(ranks_[rank].ReadLine(), report) << "rank " << rank;
      EXPECT_TRUE(ranks_[rank].EndsWell()) << "rank " << rank;
    }
  }

  ReservedPort port_;
  std::deque<Process> ranks_;
};

constexpr std::array kTransportNames = {"Automatic", "Tcp", "Grpc"};
INSTANTIATE_TEST_SUITE_P(Transports, ProcessTest,
                         testing::Values(TransportKind::kAutomatic, TransportKind::kTcp,
                                         TransportKind::kGrpc),
                         [](const auto& test) { return kTransportNames[test.index]; });

TEST_P(ProcessTest, RanksMeetReduceSplitAndLeave) {
  Start("once", "30");
  for (const Process& rank : ranks_) {
    EXPECT_EQ(rank.ReadLine(), "OK");
    EXPECT_TRUE(rank.EndsWell());
  }
}

TEST_P(ProcessTest, AKilledRankIsNamed) {
  Start("for-ever", "5");
  ExpectOthersToReport(0, SIGKILL, HasSubstr("rank 0 (device 0 on host 0)"));
}

TEST_P(ProcessTest, AStoppedRankIsNamed) {
  Start("for-ever", "2");
  ExpectOthersToReport(2, SIGSTOP,
                       AllOf(StartsWith("DEADLINE_EXCEEDED"),
                             HasSubstr("waits for rank 2 (device 2 on host 2), which")));
}

std::vector<absl::Status> Meet(std::vector<ProcessOptions> ranks) {
  const ReservedPort port;
  std::vector<std::future<absl::Status>> calls;
  for (ProcessOptions& options : ranks) {
    options.address = port.address();
    options.timeout_seconds = 1;
    options.transport = TransportKind::kGrpc;
    calls.push_back(
        std::async(std::launch::async, [&] { return Communicator::Connect(options).status(); }));
  }
  std::vector<absl::Status> outcomes(calls.size());
  for (size_t i = 0; i < calls.size(); ++i) outcomes[i] = calls[i].get();
  return outcomes;
}

TEST(RendezvousTest, OneRankNeedsNobody) { EXPECT_OK(Meet({{}})[0]); }

TEST(RendezvousTest, NamesARankThatDoesNotCome) {
  EXPECT_THAT(Meet({{.rank = 0, .size = 3}, {.rank = 2, .size = 3}}),
              testing::Each(FailsWith(StatusCode::kDeadlineExceeded, HasSubstr("rank 1 did not"))));
  EXPECT_THAT(Meet({{.rank = 1, .size = 2}})[0],
              FailsWith(StatusCode::kDeadlineExceeded, HasSubstr("rank 0 did not")));
}

TEST(RendezvousTest, RefusesRanksThatDoNotFit) {
  for (const absl::Status& status : Meet({{.rank = 0, .size = 2}, {.rank = 1, .size = 3}})) {
    EXPECT_TRUE(IsRefused(status, "rank 0 expects 2 ranks, but rank 1 expects 3"));
  }
  EXPECT_TRUE(IsRefused(Meet({{.size = 3}, {.rank = 1, .size = 3}, {.rank = 1, .size = 3}})[0],
                        "two processes say that they are rank 1"));
  EXPECT_THAT(Meet({{.size = 2, .token = "one"}, {.rank = 1, .size = 2, .token = "other"}})[1],
              FailsWith(StatusCode::kUnauthenticated, HasSubstr("token")));
}

TEST(RendezvousTest, RefusesBadOptions) {
  EXPECT_TRUE(IsRefused(Communicator::Connect({.address = "localhost"}), "give HOST:PORT"));
  EXPECT_TRUE(IsRefused(Communicator::Connect({.address = "localhost:0", .size = 2}), "above 0"));
  EXPECT_TRUE(IsRefused(Communicator::Connect({.address = "localhost:0", .rank = 1}), "no rank 1"));
  EXPECT_TRUE(IsRefused(Communicator::Connect({.address = "0.0.0.0:0"}), "give it a token"));
}

}  // namespace
}  // namespace pipeshard::collectives
