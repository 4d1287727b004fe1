// What crosses between islands, counted at the transport.
#include "tests/runtime/collectives/world.h"

namespace pipeshard::collectives {
namespace {

using FloatSpan = absl::Span<float>;

constexpr int64_t kPart = 6000;
constexpr int64_t kPartBytes = kPart * sizeof(float);
constexpr int64_t kWholeBytes = 6 * kPartBytes;

// Over islands of three ranks, two and one.
int64_t BytesThatCross(const std::function<Work(Communicator&, FloatSpan, FloatSpan)>& issue) {
  NetworkUse use;
  const auto body = [&](Communicator& world) {
    std::vector<float> whole(6 * kPart);
    std::vector<float> part(kPart);
    ASSERT_OK(issue(world, absl::MakeSpan(whole), absl::MakeSpan(part)).Synchronize());
  };
  RunWorld({.hosts = {0, 0, 0, 1, 1, 2}}, body, &use);
  return use.bytes;
}

TEST(InProcessTraffic, EachByteCrossesOnceForEachOtherIsland) {
  EXPECT_EQ(BytesThatCross([](auto& world, FloatSpan whole, FloatSpan) {
              return world.Broadcast(whole, whole, 2);
            }),
            2 * kWholeBytes);
  EXPECT_EQ(BytesThatCross([](auto& world, FloatSpan whole, FloatSpan) {
              return world.Reduce(whole, whole, 4);
            }),
            2 * kWholeBytes);
  EXPECT_EQ(BytesThatCross([](auto& world, FloatSpan whole, FloatSpan part) {
              return world.AllGather(part, whole);
            }),
            2 * kWholeBytes);
  EXPECT_EQ(BytesThatCross([](auto& world, FloatSpan whole, FloatSpan part) {
              return world.ReduceScatter(whole, part);
            }),
            2 * kWholeBytes);
}

TEST(InProcessTraffic, AnAllReduceCrossesOnceEachWay) {
  EXPECT_EQ(BytesThatCross([](auto& world, FloatSpan whole, FloatSpan) {
              return world.AllReduce(whole, whole);
            }),
            4 * kWholeBytes);
}

TEST(InProcessTraffic, AScalarTakesLogarithmicRounds) {
  NetworkUse use;
  const auto body = [](Communicator& world) {
    std::vector<float> value = {1};
    ASSERT_OK(world.AllReduce(value, value).Synchronize());
  };
  RunWorld({.hosts = {0, 1, 2, 3, 4, 5, 6, 7}}, body, &use);
  EXPECT_EQ(use.bytes, 8 * 3 * sizeof(float));
}

TEST(InProcessTraffic, CoalescedOperationsShareTheirRounds) {
  NetworkUse use;
  const auto body = [](Communicator& world) {
    std::vector<std::vector<float>> tensors(1000, std::vector<float>(256, 1));
    const Work work = world.Coalesce([&] {
      for (auto& tensor : tensors) std::ignore = world.AllReduce(tensor, tensor);
    });
    ASSERT_OK(work.Synchronize());
    EXPECT_TRUE(tensors == std::vector(1000, std::vector<float>(256, 2)));
  };
  RunWorld({.hosts = {0, 1}}, body, &use);
  EXPECT_EQ(use.batches, 2);
}

}  // namespace
}  // namespace pipeshard::collectives
