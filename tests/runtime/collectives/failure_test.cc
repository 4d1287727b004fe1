#include <chrono>
#include <latch>
#include <thread>

#include "tests/runtime/collectives/world.h"

namespace pipeshard::collectives {
namespace {

using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using Floats = std::vector<float>;
using Action = std::function<Work(Communicator&, std::byte*)>;

Action AllReduceOf(int64_t count, DType dtype = DType::kFloat32, ReduceOp op = ReduceOp::kSum) {
  return [=](Communicator& world, std::byte* memory) {
    return world.AllReduce({dtype, memory, count}, {dtype, memory, count}, op);
  };
}

Action BroadcastFrom(int root) {
  return [=](Communicator& world, std::byte* memory) {
    return world.Broadcast({DType::kFloat32, memory, 4}, {DType::kFloat32, memory, 4}, root);
  };
}

Action BatchOf(const std::vector<int64_t>& counts) {
  return [=](Communicator& world, std::byte* memory) {
    return world.Coalesce([&] {
      for (const int64_t count : counts) std::ignore = AllReduceOf(count)(world, memory += 64);
    });
  };
}

// The last rank does `odd`, and the others `usual`. Each must hear of it by the next barrier.
void ExpectDisagreement(const WorldOptions& options, const Action& usual,
                        const std::string& usual_text, const Action& odd,
                        const std::string& odd_text) {
  RunWorld(options, [&](Communicator& world) {
    const int last = world.size() - 1;
    std::vector<std::byte> memory(1 << 20);
    absl::Status status = (world.rank() == last ? odd : usual)(world, memory.data()).Synchronize();
    if (status.ok()) status = world.Barrier();
    const std::string odd_side = absl::StrCat("rank ", last, " (device ", last, " on host ",
                                              options.hosts[last], ") calls ", odd_text);
    EXPECT_THAT(status, FailsWith(StatusCode::kFailedPrecondition,
                                  AllOf(HasSubstr(") calls " + usual_text), HasSubstr(odd_side))));
    EXPECT_EQ(world.Barrier(), status);
  });
}

TEST(InProcessFailure, EachKindOfDisagreementNamesBothSides) {
  const std::string usual = "all-reduce (sum) of 4 float32";
  for (const std::vector<int>& hosts : {std::vector{0, 0}, std::vector{0, 0, 0, 0, 0}}) {
    const auto expect = [&](const Action& odd, const std::string& text) {
      ExpectDisagreement({.hosts = hosts}, AllReduceOf(4), usual, odd, text);
    };
    expect(AllReduceOf(0), "all-reduce (sum) of 0 float32");
    expect(AllReduceOf(4, DType::kInt32), "all-reduce (sum) of 4 int32");
    expect(AllReduceOf(4, DType::kFloat32, ReduceOp::kMax), "all-reduce (max) of 4 float32");
    expect(BroadcastFrom(0), "broadcast of 4 float32 with root 0");
    expect(BatchOf({4, 4}), usual + " in a batch of 2");
    ExpectDisagreement({.hosts = hosts}, BroadcastFrom(0), "broadcast of 4 float32 with root 0",
                       BroadcastFrom(1), "broadcast of 4 float32 with root 1");
    ExpectDisagreement({.hosts = hosts}, BatchOf({1, 2, 4}), usual, BatchOf({1, 2, 5}),
                       "all-reduce (sum) of 5 float32");
  }
}

TEST(InProcessFailure, AReceiveMustFitItsSend) {
  ExpectDisagreement(
      {.hosts = {0, 0}},
      [](Communicator& world, std::byte* at) {
        return world.Send({DType::kInt32, at, 2}, 1);
      },
      "send of 2 int32",
      [](Communicator& world, std::byte* at) {
        return world.Receive({DType::kInt64, at, 1}, 0);
      },
      "receive of 1 int64");
}

class FailureTest : public testing::TestWithParam<Medium> {};
INSTANTIATE_TEST_SUITE_P(Media, FailureTest, testing::ValuesIn(AllMedia()),
                         testing::PrintToStringParamName());

TEST_P(FailureTest, RanksThatChoseDifferentAlgorithmsDoNotJustTimeOut) {
  ExpectDisagreement({GetParam(), {0, 1, 2, 3}}, AllReduceOf(4), "all-reduce (sum) of 4 float32",
                     AllReduceOf(200'000), "all-reduce (sum) of 200000 float32");
}

TEST_P(FailureTest, ARankThatNeverCallsIsNamedAlsoByThoseThatWaitForOthers) {
  std::latch failed(4);
  RunWorld({GetParam(), {0, 1, 1, 0}, {}, /*timeout_seconds=*/0.5}, [&](Communicator& world) {
    Floats value = {1};
    if (world.rank() != 2) {
      EXPECT_THAT(world.AllReduce(value, value).Synchronize(),
                  FailsWith(StatusCode::kDeadlineExceeded,
                            HasSubstr("all-reduce waits for rank 2 (device 2 on host 1), which")));
    }
    failed.arrive_and_wait();
  });
}

TEST_P(FailureTest, AbortWakesEveryWaiterAndSparesOtherCommunicators) {
  RunWorld({GetParam(), {0, 1, 1}}, [](Communicator& world) {
    ASSERT_OK_AND_ASSIGN(Communicator doomed, world.Duplicate());
    Floats value = {1};
    Stream stream = world.CreateStream();
    doomed.Receive(value, (world.rank() + 1) % 3).Wait(stream);
    stream.Enqueue([] { ADD_FAILURE() << "ran after a failure"; });
    const std::jthread other([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      if (world.rank() == 1) doomed.Abort("enough");
    });
    EXPECT_EQ(stream.Record().Synchronize(), absl::AbortedError("on rank 1: aborted: enough"));
    EXPECT_OK(world.Barrier());
  });
}

TEST_P(FailureTest, ARankThatLeavesIsNamed) {
  RunWorld({GetParam(), {0, 1}}, [](Communicator& world) {
    if (world.rank() == 1) return;
    EXPECT_THAT(world.Barrier(), FailsWith(StatusCode::kUnavailable, HasSubstr("rank 1")));
  });
}

TEST(InProcessFailure, DestroyingACommunicatorAbortsItsWork) {
  ASSERT_OK_AND_ASSIGN(auto ranks, Communicator::ForThreads(2));
  Floats value = {1};
  const Work work = ranks[1].Receive(value, 0);
  ranks.pop_back();
  EXPECT_THAT(work.Synchronize(), FailsWith(StatusCode::kAborted, HasSubstr("destroyed")));
  EXPECT_EQ(ranks[0].Barrier(), work.Synchronize());
}

TEST(InProcessFailure, BadArgumentsAreRefusedAndIssueNothing) {
  RunWorld({.hosts = {0, 0}}, [](Communicator& world) {
    Floats four(4);
    Floats three(3);
    std::vector<double> doubles(4);
    const auto refused = [](const Work& work, const std::string& text) {
      EXPECT_TRUE(IsRefused(work.Synchronize(), text));
    };
    refused(world.AllReduce(four, three), "all-reduce: the output has 3 elements and needs 4");
    refused(world.AllReduce(four, doubles), "the output must be float32");
    refused(
        world.AllReduce({DType::kFloat32, four.data() + 1, 3}, {DType::kFloat32, four.data(), 3}),
        "overlap");
    refused(world.AllReduce({DType::kUInt16, four.data(), 1}, {DType::kUInt16, four.data(), 1}),
            "cannot reduce uint16");
    refused(world.AllReduce(four, four, ReduceOp::kXor), "cannot combine the bits of float32");
    refused(world.Send({DType::kFloat32, nullptr, 1}, 0), "the input is null");
    refused(world.Broadcast(four, four, 2), "no rank 2 among 2");
    refused(world.AllGather(three, four, {3}), "1 counts for 2 ranks");
    refused(world.AllGather(three, four, {5, -1}), "one is -1");
    refused(world.AllToAll(three, three), "the input has 3 elements and needs 2");
    refused(world.AllToAll(four, four, {2, 2}, {2, 2}), "must not overlap");
    refused(world.Coalesce([&] {
      std::ignore = world.AllReduce(four, four);
      std::ignore = world.Send(four, -1);
    }),
            "no rank -1");
    refused(world.Coalesce([&] { world.Barrier().IgnoreError(); }), "cannot wait for its own");
    EXPECT_OK(world.Barrier());
  });
  EXPECT_TRUE(IsRefused(Communicator::ForThreads(0), "not 0"));
  EXPECT_TRUE(IsRefused(Communicator::ForThreads(2, {.timeout_seconds = 0}), "timeout"));
  EXPECT_TRUE(IsRefused(Communicator::ForThreads(2, {.islands = {0}}), "island labels"));
}

}  // namespace
}  // namespace pipeshard::collectives
