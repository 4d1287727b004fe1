// The arithmetic behind `explain`, on messages small enough to work out by hand.
#include <random>

#include "gmock/gmock.h"
#include "google/protobuf/text_format.h"
#include "gtest/gtest.h"
#include "pipeshard/plan/explain/folding.h"
#include "pipeshard/plan/explain/memory.h"
#include "pipeshard/plan/explain/traffic.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard::explain {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;

proto::Plan Message(const std::string& text) {
  proto::Plan plan;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &plan));
  return plan;
}

TEST(ExplainTest, CollectivesCrossBetweenHostsOnlyWhereTheirAxesDo) {
  // Each row of the mesh is a host. Task 0 reduces 400 bytes, and task 1 gathers 800.
  const Traffic traffic = TrafficOf(Message(R"(
      devices_per_host: [ 2, 2 ]
      meshes { devices: [ 0, 1, 2, 3 ] shape: [ 2, 2 ] }
      tasks { kernels { inputs { shape: [ 100, 1 ] } collective { tiles { axes: 2 size: 100 } } } }
      tasks {
        kernels {
          inputs { type: BFLOAT16 shape: [ 25, 4 ] }
          collective { kind: ALL_GATHER tiles { axes: 3 size: 100 } }
        }
        kernels {
          inputs { shape: [ 10, 1 ] }
          collective { kind: REDUCE_SCATTER tiles { axes: 1 size: 10 } }
        }
      }
      task_sets { tasks: 0 }
      task_sets { tasks: 1 }
      programs {
        name: "train"
        meshes {
          instructions { microbatch: 0 run { task_set: 0 } }
          instructions { microbatch: 1 run { task_set: 0 } }
          instructions { run { task_set: 1 } }
        }
      })"));
  EXPECT_THAT(traffic.by_kind[Traffic::kLaterAxis], FieldsAre(2 * 4 * 400, 0));
  EXPECT_THAT(traffic.by_kind[Traffic::kSeveralAxes], FieldsAre(2 * 800, 800));
  EXPECT_THAT(traffic.by_kind[Traffic::kGradients], FieldsAre(0, 4 * 20));
  EXPECT_THAT(traffic.by_kind[Traffic::kFirstAxis], FieldsAre(0, 0));
}

TEST(ExplainTest, TransfersAndSumsCountOnce) {
  const Traffic traffic = TrafficOf(Message(R"(
      devices_per_host: [ 2, 1 ]
      meshes { devices: 0 shape: 1 }
      meshes { devices: [ 1, 2 ] shape: 2 }
      groups { meshes: [ 0, 1 ] }
      routes { pieces { bytes: 8 repeats: 2 } pieces { target_device: 1 bytes: 100 } }
      programs {
        name: "train"
        meshes {
          instructions { microbatch: 0 send { parts {} } }
          instructions { all_reduce { count: 3 } }
        }
        meshes {
          instructions { microbatch: 0 receive { parts {} } }
          instructions { all_reduce { count: 3 } }
        }
      })"));
  EXPECT_THAT(traffic.by_kind[Traffic::kBetweenStages], FieldsAre(24, 100));
  EXPECT_THAT(traffic.by_kind[Traffic::kGradients], FieldsAre(24, 24));
  EXPECT_THAT(traffic.sent_by_mesh, ElementsAre(124, 0));
}

TEST(ExplainTest, MemoryIsThatOfTheLargestTiles) {
  const std::vector<MeshMemory> memory = MemoryOf(Message(R"(
      meshes {
        devices: [ 0, 1, 2, 3, 4, 5 ]
        shape: [ 2, 3 ]
        buffers { kind: STATE bytes: 1024 }
        buffers { kind: ACTIVATION offset: 1024 bytes: 100 }
        scratch_bytes: 64
      }
      state {
        shape: [ 5, 14 ]
        locations {
          factors { dim: 0 inner: 1 tiles { axes: 1 size: 5 } }
          factors { dim: 1 inner: 1 tiles { axes: 2 size: 7 } }
        }
      }
      state { kind: OPTIMIZER shape: 10 locations {} })"));
  EXPECT_EQ(memory[0].peak, 1024 + 128 + 64);
  const int weights = 3 * (2 * 3) * 4;
  EXPECT_THAT(memory[0].by_use, ElementsAre(weights, 40, 0, 1024 - weights - 40 + 28, 64, 100));
}

TEST(ExplainTest, ABufferLivesFromItsFirstUseToItsLastForEachMicrobatch) {
  const proto::Plan plan = Message(R"(
      meshes {
        buffers { kind: ACTIVATION bytes: 100 }
        buffers { kind: ACTIVATION bytes: 1 }
        buffers { kind: STEP bytes: 5000 }
      }
      programs {
        name: "train"
        meshes {
          instructions { microbatch: 0 run { buffers: [ 0, -1, 2 ] } }
          instructions { microbatch: 0 run { buffers: [ 0, 1, 2 ] } }
          instructions { microbatch: 0 send { parts { buffer: 1 } } }
          instructions { microbatch: 1 run { buffers: [ 0, -1, 2 ] } }
        }
      })");
  const Simulation simulation = {
      .step_seconds = 8, .meshes = {{.spans = {{0, 0, 1}, {1, 2, 3}, {2, 3, 4}, {3, 5, 6.5}}}}};
  EXPECT_THAT(LiveActivations(plan, simulation, 0, 8),
              ElementsAre(100, 100, 101, 1, 0, 100, 100, 0));
  EXPECT_THAT(LiveActivations(plan, simulation, 0, 2), ElementsAre(101, 100));
}

TEST(ExplainTest, OnlyTextThatShowsItselfIsKept) {
  EXPECT_EQ(Printable("größe 层 🙂 <b>\\"), "größe 层 🙂 <b>\\");
  EXPECT_EQ(Printable(std::string("a\0\n\033[2J\177", 8)), R"(a\x00\x0a\x1b[2J\x7f)");
  EXPECT_EQ(Printable("\u009b"), R"(\xc2\x9b)");
  EXPECT_EQ(Printable(std::string({'\xe2', '\x80', '\xae'})), R"(\xe2\x80\xae)");
  EXPECT_EQ(Printable("\xc0\xbc \xed\xa0\x80 \xff \xe5\xb1"),
            R"(\xc0\xbc \xed\xa0\x80 \xff \xe5\xb1)");
}

TEST(ExplainTest, ALongNameIsCutBetweenCharacters) {
  std::string name = "x";
  for (int i = 0; i < 100; ++i) name += "层";
  const std::string shortened = Shortened(name + "y");
  EXPECT_THAT(shortened, ::testing::MatchesRegex("x(层)+\\.\\.\\.(层)+y"));
  EXPECT_LE(shortened.size(), 64);
}

TEST(ExplainTest, ListsOfNumbersStayShort) {
  EXPECT_EQ(NumberList({0, 1, 2, 5, 7, 8}), "0-2, 5, 7-8");
  EXPECT_EQ(NumberList({1, 3, 5, 7, 9, 10}), "1, 3, ... 9-10");
}

TEST(ExplainTest, FoldingKeepsEveryNumberInOrder) {
  const auto key = [](int number) { return number < 4 ? "a" : "b"; };
  EXPECT_THAT(FoldRuns(6, 5, key), ElementsAre(ElementsAre(0, 1, 2, 3), ElementsAre(4, 5)));
  EXPECT_EQ(FoldRuns(6, 6, key).size(), 6);
  std::mt19937 random(1);
  for (int count = 1; count < 200; ++count) {
    const auto runs = FoldRuns(count, 16, [&](int) { return random() % 8 == 0 ? "a" : "b"; });
    EXPECT_LE(runs.size(), 16);
    int next = 0;
    for (const auto& run : runs) {
      ASSERT_FALSE(run.empty());
      for (int number : run) ASSERT_EQ(number, next++);
    }
    EXPECT_EQ(next, count);
  }
}

}  // namespace
}  // namespace pipeshard::explain
