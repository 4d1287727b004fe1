#include <chrono>
#include <latch>
#include <thread>

#include "tests/runtime/collectives/world.h"

namespace pipeshard::collectives {
namespace {

using testing::ElementsAre;
using Floats = std::vector<float>;

class OrderingTest : public testing::TestWithParam<Medium> {};
INSTANTIATE_TEST_SUITE_P(Media, OrderingTest, testing::ValuesIn(AllMedia()),
                         testing::PrintToStringParamName());

TEST_P(OrderingTest, StreamsWaitForEachOtherWhileTheHostGoesOn) {
  std::latch enqueued(1);
  RunWorld({GetParam(), {0, 1}}, [&](Communicator& world) {
    // Rank 0 must get through all of its calls before rank 1 makes any.
    if (world.rank() == 1) enqueued.wait();
    Floats value = {0};
    float seen = 0;
    Stream compute = world.CreateStream();
    compute.Enqueue([&] { value[0] = static_cast<float>(world.rank() + 1); });
    compute.Record().Wait(world.stream());
    world.AllReduce(value, value).Wait(compute);
    compute.Enqueue([&] { seen = value[0]; });
    if (world.rank() == 0) enqueued.count_down();
    ASSERT_OK(compute.Record().Synchronize());
    EXPECT_EQ(seen, 3);
  });
}

TEST_P(OrderingTest, ASmallReductionPassesALargeOneThatIsHeldBack) {
  std::latch passed(1);
  RunWorld({GetParam(), {0, 1}}, [&](Communicator& world) {
    ASSERT_OK_AND_ASSIGN(Communicator other, world.Duplicate());
    Floats large(1 << 21, 1);
    Floats small = {1};
    std::optional<Work> held;
    if (world.rank() == 0) held = world.AllReduce(large, large);
    EXPECT_OK(other.AllReduce(small, small).Synchronize());
    EXPECT_THAT(small, ElementsAre(2));
    if (world.rank() == 0) {
      EXPECT_THAT(held->Synchronize(0),
                  FailsWith(absl::StatusCode::kDeadlineExceeded, testing::HasSubstr("rank 1")));
      passed.count_down();
    } else {
      passed.wait();
      held = world.AllReduce(large, large);
    }
    ASSERT_OK(held->Synchronize());
    EXPECT_EQ(std::ranges::count(large, 2), std::ssize(large));
  });
}

TEST_P(OrderingTest, SplitOrdersByKeyAndCanBeSplitAgain) {
  RunWorld({GetParam(), {0, 0, 1, 1, 1}}, [](Communicator& world) {
    ASSERT_OK_AND_ASSIGN(Communicator half, world.Split(world.rank() % 2, -world.rank()));
    if (world.rank() % 2 == 0) {
      ASSERT_OK_AND_ASSIGN(half, half.Duplicate());
    }
    ASSERT_OK_AND_ASSIGN(Communicator copy, world.Duplicate());
    const std::vector<int32_t> own = {world.rank()};
    std::vector<int32_t> members(half.size());
    ASSERT_OK(half.AllGather(own, members).Synchronize());
    EXPECT_EQ(members, (world.rank() % 2 == 0 ? std::vector{4, 2, 0} : std::vector{3, 1}));
    EXPECT_OK(copy.Barrier());
  });
}

TEST_P(OrderingTest, ABarrierWaitsForTheLastRank) {
  std::atomic<int> arrived = 0;
  RunWorld({GetParam(), {0, 1, 1, 0, 1}}, [&](Communicator& world) {
    if (world.rank() == 3) std::this_thread::sleep_for(std::chrono::milliseconds(30));
    ++arrived;
    ASSERT_OK(world.Barrier());
    EXPECT_EQ(arrived, 5);
  });
}

TEST_P(OrderingTest, MessagesMatchHoweverTheyAreBatchedAndOutliveTheirSender) {
  RunWorld({GetParam(), {0, 1}}, [](Communicator& world) {
    Floats first = {1};
    Floats second = {2, 3};
    if (world.rank() == 0) {
      const Work work = world.Coalesce([&] {
        std::ignore = world.Send(first, 1);
        std::ignore = world.Send(second, 1);
      });
      ASSERT_OK(work.Synchronize());
      return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(120));
    first = {0};
    second = {0, 0};
    ASSERT_OK(world.Receive(first, 0).Synchronize());
    ASSERT_OK(world.Receive(second, 0).Synchronize());
    EXPECT_THAT(first, ElementsAre(1));
    EXPECT_THAT(second, ElementsAre(2, 3));
  });
}

}  // namespace
}  // namespace pipeshard::collectives
