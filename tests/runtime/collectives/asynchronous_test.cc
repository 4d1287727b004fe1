// Ranks whose work moves by itself, and that several threads use. tests/distributed/ has the rest.
#include <gtest/gtest.h>

#include <thread>

#include "pipeshard/runtime/collectives/process_group.h"
#include "tests/support/status_matchers.h"

namespace pipeshard::collectives::internal {
namespace {

class InProcessAsynchronous : public testing::Test {
 protected:
  InProcessAsynchronous() {
    for (const int own : {0, 1}) {
      ranks_[own] = std::make_shared<Rank>(Links{.local = &transport_, .is_asynchronous = true});
      groups_[own] = ranks_[own]->AddGroup({0, {{DeviceId(0)}, {DeviceId(1)}}, own});
    }
  }

  ~InProcessAsynchronous() override {
    for (const int own : {0, 1}) ranks_[own]->RemoveGroup(std::move(groups_[own]), 1);
  }

  Pending Post(int own, bool is_sent, int64_t tag, std::vector<int64_t>& values) {
    const auto ticket = std::make_shared<Ticket>();
    const absl::Span<std::byte> bytes(reinterpret_cast<std::byte*>(values.data()),
                                      values.size() * sizeof(int64_t));
    ranks_[own]->Post(*groups_[own], {is_sent, 1 - own, tag, DType::kInt64, bytes, ticket});
    return {ranks_[own], ticket};
  }

  static absl::Status Finish(const Pending& pending) {
    pending.Await(kNoDeadline, /*is_urgent=*/true);
    return pending.status();
  }

  LocalTransport transport_;
  std::array<std::shared_ptr<Rank>, 2> ranks_;
  std::array<std::shared_ptr<Group>, 2> groups_;
};

TEST_F(InProcessAsynchronous, ACollectiveMovesWithoutAWait) {
  std::array values = {std::vector<float>(400'000, 1), std::vector<float>(400'000, 2)};
  std::array<std::shared_ptr<Ticket>, 2> tickets;
  for (const int own : {0, 1}) {
    auto* const bytes = reinterpret_cast<std::byte*>(values[own].data());
    const Collective sum = {
        Collective::Kind::kAllReduce, DType::kFloat32, ReduceOp::kSum, bytes, bytes,
        std::ssize(values[own])};
    tickets[own] = ranks_[own]->Issue(*groups_[own], {sum}, /*is_awaited=*/false);
  }
  for (const int own : {0, 1}) {
    ASSERT_OK(Finish({ranks_[own], tickets[own]}));
    EXPECT_EQ(values[own], std::vector<float>(400'000, 3));
  }
}

TEST_F(InProcessAsynchronous, ThreadsExchangeLettersByTheirTags) {
  std::vector<std::jthread> threads;
  for (const int64_t count : {0, 3, 5000, 600'000}) {
    for (const int own : {0, 1}) {
      threads.emplace_back([=, this] {
        for (int round = 0; round < (count > 5000 ? 2 : 40); ++round) {
          std::vector<int64_t> sent(count, 2 * round + own);
          std::vector<int64_t> received(count);
          const Pending receive = Post(own, /*is_sent=*/false, /*tag=*/count, received);
          EXPECT_OK(Finish(Post(own, /*is_sent=*/true, /*tag=*/count, sent)));
          EXPECT_OK(Finish(receive));
          EXPECT_EQ(received, std::vector<int64_t>(count, 2 * round + 1 - own));
        }
      });
    }
  }
}

TEST_F(InProcessAsynchronous, AnAbortEndsTheLettersOfBothRanks) {
  std::vector<int64_t> values(5000);
  const Pending send = Post(0, /*is_sent=*/true, /*tag=*/1, values);
  const Pending receive = Post(1, /*is_sent=*/false, /*tag=*/2, values);
  groups_[0]->Abort("a test");
  EXPECT_TRUE(absl::IsAborted(Finish(send)));
  EXPECT_TRUE(absl::IsAborted(Finish(receive)));
  EXPECT_TRUE(absl::IsAborted(Finish(Post(1, /*is_sent=*/true, /*tag=*/3, values))));
}

}  // namespace
}  // namespace pipeshard::collectives::internal
