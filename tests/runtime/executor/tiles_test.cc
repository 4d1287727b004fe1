// Plans whose devices hold different tiles.
#include <algorithm>
#include <numeric>

#include "pipeshard/base/tensor.h"
#include "tests/runtime/executor/executor_fixture.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

using testing::ElementsAre;
using enum PlanBuilder::Buffer;
using Kind = proto::Collective;

// Four collectives in one batch, each from region 0 of the state to a region of its own.
struct Exchange {
  static constexpr int64_t kRegion = 32;  // Elements.
  static constexpr std::array kKinds = {Kind::ALL_GATHER, Kind::REDUCE_SCATTER, Kind::ALL_REDUCE,
                                        Kind::ALL_REDUCE};
  static constexpr int kTakesMax = 3;

  // Small enough for any sum to be exact in bfloat16.
  static float Value(int position, int64_t index) {
    return static_cast<float>((index * 7 + int64_t{position} * 5) % 23 - 9);
  }

  int64_t InnerAt(const MeshPlace& place) const {  // Differs among the groups, and may be 0.
    return (place.Member(tiles.axes(), 0).position + 2) % 4;
  }

  std::vector<proto::Kernel> KernelsAt(const MeshPlace& place) const {
    const auto region = [&](int index) {
      return DenseView(kState, {}, index * kRegion * SizeOf(ToDType(type)), type);
    };
    std::vector<proto::Kernel> kernels;
    for (int i = 0; i < std::ssize(kKinds); ++i) {
      kernels.push_back(
          CollectiveAt(place, kKinds[i], tiles, InnerAt(place), region(0), region(i + 1)));
      kernels.back().mutable_collective()->set_joins_previous(i > 0);
      kernels.back().mutable_collective()->set_takes_max(i == kTakesMax);
    }
    return kernels;
  }

  std::vector<float> Before(int position) const {
    std::vector<float> values(kRegion * (1 + kKinds.size()));
    for (int64_t i = 0; i < kRegion; ++i) values[i] = Value(position, i);
    return values;
  }

  std::vector<float> After(const MeshPlace& place) const {
    std::vector<float> values = Before(place.position);
    const int64_t inner = InnerAt(place);
    const Interval own = place.Tile(tiles);
    for (int rank = 0; rank < place.GroupSize(tiles.axes()); ++rank) {
      const MeshPlace member = place.Member(tiles.axes(), rank);
      const Interval tile = member.Tile(tiles);
      for (int64_t i = 0; i < tiles.size() * inner; ++i) {
        const float value = Value(member.position, i);
        if (i < tile.size() * inner) values[kRegion + tile.begin * inner + i] = value;
        if (i >= own.begin * inner && i < own.end * inner) {
          values[2 * kRegion + i - own.begin * inner] += value;
        }
        values[3 * kRegion + i] += value;
        values[4 * kRegion + i] = rank == 0 ? value : std::max(values[4 * kRegion + i], value);
      }
    }
    return values;
  }

  proto::Tiles tiles;
  proto::ElementType type;
};

// Device 0 is idle, and the mesh's six lie on two hosts, in reverse.
void ExpectToWork(const Exchange& exchange, int columns, int stream) {
  const auto floats = std::ssize(exchange.Before(0));
  PlanBuilder plan({3, 4}, {{6, 5, 4, 3, 2, 1}}, floats);
  plan.SetColumns(0, columns);
  plan.Run(0, "exchange", std::bind_front(&Exchange::KernelsAt, &exchange), stream);
  InProcessHosts job;
  job.LoadAll(plan);
  const auto host_of = [&](int position) -> Executor& { return job.Host(position < 4 ? 1 : 0); };
  const auto stored = [&](const std::vector<float>& values) {
    return Tensor::Floats({floats}, values).As(ToDType(exchange.type));
  };
  for (int position = 0; position < 6; ++position) {
    ASSERT_OK(host_of(position).WriteState({0, 0, position}, 0,
                                           stored(exchange.Before(position)).bytes()));
  }
  ASSERT_OK(job.StepAll());
  for (int position = 0; position < 6; ++position) {
    Tensor result = stored(exchange.Before(position));
    ASSERT_OK(host_of(position).ReadState({0, 0, position}, 0, result.bytes()));
    EXPECT_THAT(result.As(DType::kFloat32).elements<float>(),
                testing::ElementsAreArray(exchange.After({{6 / columns, columns}, position})))
        << "position " << position;
  }
}

TEST(TilesTest, CollectivesTakeUnequalAndEmptyTilesAlongAnyAxes) {
  int count = 0;
  for (const int columns : {1, 2, 3}) {
    for (const auto axes : {kRowAxis, kColumnAxis, kBothAxes}) {
      for (const auto type : {proto::FLOAT32, proto::BFLOAT16}) {
        for (const int64_t size : {1, 4, 7}) {
          SCOPED_TRACE(
              absl::StrCat("columns ", columns, ", axes ", axes, ", type ", type, ", size ", size));
          ExpectToWork({TilesAlong(axes, size), type}, columns, /*stream=*/count++ % 2 * 5);
        }
      }
    }
  }
}

TEST_F(ExecutorTest, GathersIntegersAndFlags) {
  PlanBuilder plan({3}, {{0, 1, 2}}, 16);
  plan.Run(0, "gather", [](const MeshPlace& place) {
    const auto gather = [&](proto::ElementType type, int64_t from, int64_t to) {
      return CollectiveAt(place, Kind::ALL_GATHER, TilesAlong(kRowAxis, 2), 1,
                          DenseView(kState, {}, from, type), DenseView(kState, {}, to, type));
    };
    return std::vector{gather(proto::INT64, 0, 16), gather(proto::BOOL, 8, 32)};
  });
  Executor& executor = Load(plan);
  for (const int position : {0, 1}) {
    std::vector<int64_t> own = {(int64_t{1} << 40) + position, position};
    ASSERT_OK(executor.WriteState({0, 0, position}, 0, BytesOf(own)));
  }
  ASSERT_OK(Step(executor));
  std::vector<int64_t> numbers(2);
  std::vector<uint8_t> flags(2);
  ASSERT_OK(executor.ReadState({0, 0, 2}, 16, BytesOf(numbers)));
  ASSERT_OK(executor.ReadState({0, 0, 2}, 32, BytesOf(flags)));
  EXPECT_THAT(numbers, ElementsAre(int64_t{1} << 40, (int64_t{1} << 40) + 1));
  EXPECT_THAT(flags, ElementsAre(0, 1));
}

TEST_F(ExecutorTest, AGroupHasACommunicatorForEachStream) {
  PlanBuilder plan({2}, {{0, 1}}, 4);
  const auto sum_of = [](int buffer) {
    return [buffer](const MeshPlace& place) {
      return std::vector{CollectiveAt(place, Kind::ALL_REDUCE, TilesAlong(kRowAxis, 4), 1,
                                      DenseView(buffer, {}), DenseView(buffer, {}))};
    };
  };
  plan.Count(0, kFirst);
  plan.Count(0, kSecond, 100);
  plan.Run(0, "first sum", sum_of(kFirst), /*stream=*/3);
  const int wait = plan.code(0).instructions_size() - 1;
  plan.Run(0, "second sum", sum_of(kSecond));
  plan.code(0).mutable_instructions()->SwapElements(wait, wait + 1);  // Both are open at once.
  plan.Add(0, kFirst, kSecond, kState);
  Executor& executor = Load(plan);
  ASSERT_OK(Step(executor));
  EXPECT_THAT(State(executor, 0, 4, 1), ElementsAre(2200, 2204, 2208, 2212));
}

TEST_F(ExecutorTest, DevicesThatShareATaskTakeTheirOwnTiles) {
  PlanBuilder plan({4}, {{0, 1, 2, 3}}, 8);
  plan.SetColumns(0, 2);
  plan.Run(0, "take", [](const MeshPlace&) {
    proto::Kernel take;
    *take.mutable_take_tile()->mutable_tiles() = TilesAlong(kColumnAxis, 4);
    *take.add_inputs() = DenseView(kFirst, {2, 4, 1});
    *take.add_outputs() = DenseView(kState, {2, 2, 1});
    return std::vector{Counting(DenseView(kFirst, {8})), take};
  });
  ASSERT_EQ(plan.message().tasks_size(), 1);
  Executor& executor = Load(plan);
  ASSERT_OK(Step(executor));
  EXPECT_THAT(State(executor, 0, 4, 2), ElementsAre(0, 1, 4, 5));
  EXPECT_THAT(State(executor, 0, 4, 1), ElementsAre(2, 3, 6, 7));
}

// A [3,5] matrix, split 3/2 by columns, goes whole to one device and as its last two rows to
// another.
TEST_F(ExecutorTest, RepeatedPiecesCrossBetweenAnyDevices) {
  PlanBuilder plan({2, 1, 2}, {{0, 3}, {4, 1}}, 15);  // Host 1 is idle.
  plan.Count(0, kFirst);
  plan.Transfer(0, kFirst, 1, kState,
                {Repeated(Piece(0, 0, 0, 0, 3), 2, 3, 5), Repeated(Piece(1, 0, 0, 3, 2), 2, 2, 5),
                 Repeated(Piece(0, 1, 3, 0, 3), 1, 3, 5), Repeated(Piece(1, 1, 2, 3, 2), 1, 2, 5),
                 Repeated(Piece(1, 1, 1, 10, 1), 2, 2, 1)});
  LoadAll(plan);
  ASSERT_OK(StepAll());
  EXPECT_THAT(State(Host(2), 1, 15, 0),
              ElementsAre(0, 1, 2, 1000, 1001, 3, 4, 5, 1002, 1003, 6, 7, 8, 1004, 1005));
  EXPECT_THAT(State(Host(0), 1, 14, 1),
              ElementsAre(3, 4, 5, 1002, 1003, 6, 7, 8, 1004, 1005, 1001, 1003, 1005, 0));
}

TEST_F(ExecutorTest, RunsInterleavedStagesWithATiedWeight) {
  PlanBuilder plan = InterleavedPlan(/*microbatches=*/3, /*floats=*/2);
  LoadAll(plan);
  ASSERT_OK(StepAll());
  for (const int mesh : {0, 1}) {
    EXPECT_THAT(State(Host(mesh), mesh, 2), ElementsAre(192 * 30, 192 * 33));
  }
}

TEST_F(ExecutorTest, ATileOfStateEndsWhereItsShareDoes) {
  PlanBuilder plan({3}, {{0, 1, 2}}, 6);
  plan.Shard(0, {3, 2}, {Factor(1, kRowAxis, 2)});
  Executor& executor = Load(plan);
  EXPECT_OK(executor.CheckStateRange({0, 0, 1}, 0, 12));
  EXPECT_TRUE(IsRefused(executor.CheckStateRange({0, 0, 1}, 0, 16), "whose tile has 12"));
  EXPECT_TRUE(IsRefused(executor.CheckStateRange({0, 0, 2}, 0, 4), "whose tile has 0"));
  EXPECT_TRUE(IsRefused(executor.CheckStateRange({0, 0, 3}, 0, 4), "no such tile"));
  EXPECT_TRUE(IsRefused(executor.CheckStateRange({0, 1, 0}, 0, 4), "no such tile"));
}

TEST_F(ExecutorTest, TimesEachDevicesShareOfTheLatestStep) {
  PlanBuilder plan({2}, {{0, 1}}, 4);
  for (int i = 0; i < 5; ++i) plan.Count(0, kFirst);
  Executor& executor = Load(plan, {.traced_spans = 6});
  ASSERT_OK(Step(executor));
  const TracedStep first = executor.ReadTrace();
  ASSERT_OK(Step(executor));
  const TracedStep second = executor.ReadTrace();
  EXPECT_EQ(second.step, 2);
  ASSERT_EQ(second.spans.size(), 6);
  for (int i = 0; i < 6; ++i) {
    const TracedSpan& span = second.spans[i];
    EXPECT_EQ(std::pair(span.device.value(), span.instruction), std::pair(i / 3, i % 3));
    EXPECT_GE(span.begin, i % 3 == 0 ? first.spans.back().end : second.spans[i - 1].end);
    EXPECT_GE(span.end, span.begin);
  }
  Executor& untraced = Load(plan);
  ASSERT_OK(Step(untraced));
  EXPECT_TRUE(untraced.ReadTrace().spans.empty());
}

}  // namespace
}  // namespace pipeshard
