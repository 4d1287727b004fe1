#include "pipeshard/compiler/search/schedule.h"

#include <map>
#include <random>
#include <set>
#include <tuple>

#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using enum Direction;
using enum Schedule;
using testing::ElementsAre;

std::string Text(const std::vector<Pass>& passes) {
  std::string text;
  for (const Pass& pass : passes) {
    text += "FBW"[static_cast<int>(pass.direction)];
    absl::StrAppend(&text, pass.microbatch);
  }
  return text;
}

std::string Text(const PipelineShape& shape) {
  return absl::StrCat(NameOf(shape.schedule), ": meshes ", shape.meshes, ", stages ", shape.stages,
                      ", microbatches ", shape.microbatches);
}

std::vector<PipelineShape> ManyShapes() {
  std::vector<PipelineShape> shapes;
  for (Schedule schedule : {kGPipe, k1F1B, kInterleaved, kZeroBubbleH1, kZeroBubbleV}) {
    for (int meshes : {1, 2, 3, 4, 7}) {
      for (int each = 1; each <= (SharesMeshes(schedule) ? 4 : 1); ++each) {
        for (int microbatches : {1, 2, 3, 5, 8, 13, 21}) {
          shapes.push_back({schedule, meshes, meshes * each, microbatches});
        }
      }
    }
  }
  return shapes;
}

// A mesh's forward passes take 1 for a microbatch, and its backward passes 2, of which 1 can wait.
double EvenSeconds(const PipelineShape& shape, double transfer = 0) {
  const double share = 1.0 * shape.meshes / shape.stages;
  const StageTimes times = {share, 2 * share, share, transfer};
  return PipelineSeconds(shape, OrderPasses(shape), std::vector(shape.stages, times));
}

// In microbatches of all of a mesh's stages.
double MostHeld(const PipelineShape& shape) {
  const std::vector<Holding> held = HoldingsOf(shape, OrderPasses(shape));
  std::vector<double> of_mesh(shape.meshes);
  for (int stage = 0; stage < shape.stages; ++stage)
    of_mesh[shape.MeshOf(stage).value()] += held[stage].forward_to_last;
  return std::ranges::max(of_mesh) * shape.meshes / shape.stages;
}

// The same at one moment. An interleaved mesh's stages are not all at their fullest together.
double MostHeldAtOnce(const PipelineShape& shape) {
  int most = 0;
  for (const std::vector<Pass>& order : OrderPasses(shape)) {
    int held = 0;
    for (const Pass& pass : order) {
      held += pass.direction == kForward ? 1 : -1;
      most = std::max(most, held);
    }
  }
  return 1.0 * most * shape.meshes / shape.stages;
}

TEST(Schedule, SimpleOrdersAreThePublishedOnes) {
  EXPECT_EQ(Text(OrderPasses({kGPipe, 2, 2, 3})[MeshId(1)]), "F0F1F2B0B1B2");
  const PassOrders orders = OrderPasses({k1F1B, 3, 3, 4});
  EXPECT_EQ(Text(orders[MeshId(0)]), "F0F1F2B0F3B1B2B3");
  EXPECT_EQ(Text(orders[MeshId(1)]), "F0F1B0F2B1F3B2B3");
  EXPECT_EQ(Text(orders[MeshId(2)]), "F0B0F1B1F2B2F3B3");
  EXPECT_EQ(Text(OrderPasses({kZeroBubbleH1, 2, 2, 3})[MeshId(1)]), "F0B0F1B1W0F2B2W1W2");
}

TEST(Schedule, StagesGoRoundOrZigzag) {
  const auto meshes_of = [](const PipelineShape& shape) {
    std::vector<int> meshes(shape.stages);
    for (int stage = 0; stage < shape.stages; ++stage) meshes[stage] = shape.MeshOf(stage).value();
    return meshes;
  };
  EXPECT_THAT(meshes_of({kInterleaved, 3, 6}), ElementsAre(0, 1, 2, 0, 1, 2));
  EXPECT_THAT(meshes_of({kZeroBubbleV, 3, 9}), ElementsAre(0, 1, 2, 2, 1, 0, 0, 1, 2));
}

TEST(Schedule, StepsTakeThePublishedTimes) {
  EXPECT_EQ(EvenSeconds({kGPipe, 4, 4, 8}), 33);
  EXPECT_EQ(EvenSeconds({k1F1B, 4, 4, 8}), 33);
  EXPECT_EQ(EvenSeconds({kInterleaved, 4, 8, 8}), 28.5);
  EXPECT_EQ(EvenSeconds({kZeroBubbleH1, 4, 4, 8}), 27);
  EXPECT_EQ(EvenSeconds({kZeroBubbleV, 4, 8, 8}), 25.5);
}

TEST(Schedule, IdleTimeFollowsTheFormulas) {
  for (const PipelineShape& shape : ManyShapes()) {
    SCOPED_TRACE(Text(shape));
    const auto [schedule, meshes, stages, microbatches, joins] = shape;
    const double idle = EvenSeconds(shape) - 3 * microbatches;
    const double start_up = (meshes - 1.0) * meshes / stages;
    if (schedule == kGPipe || schedule == k1F1B ||
        (schedule == kInterleaved && microbatches >= meshes)) {
      EXPECT_NEAR(idle, 3 * start_up, 1e-9);
    } else if ((schedule == kZeroBubbleH1 && microbatches >= meshes) ||
               (schedule == kZeroBubbleV && stages == 2 * meshes && microbatches >= stages)) {
      EXPECT_NEAR(idle, start_up, 1e-9);
    }
  }
}

TEST(Schedule, HeldActivationsDoNotGrowWithTheMicrobatches) {
  for (const PipelineShape& shape : ManyShapes()) {
    SCOPED_TRACE(Text(shape));
    if (shape.schedule == kGPipe) {
      EXPECT_EQ(MostHeld(shape), shape.microbatches);
    } else if (shape.schedule == kInterleaved) {
      const double megatron = shape.meshes + (shape.meshes - 1.0) * shape.meshes / shape.stages;
      const bool divides = shape.microbatches % shape.meshes == 0;
      EXPECT_LE(MostHeldAtOnce(shape), divides ? megatron + 1e-9 : 2 * shape.meshes);
    } else if (shape.schedule == kZeroBubbleV) {
      EXPECT_LE(MostHeld(shape), shape.meshes);
    } else {
      EXPECT_EQ(MostHeld(shape), std::min(shape.meshes, shape.microbatches));
    }
  }
}

TEST(Schedule, EachStageTakesEveryMicrobatchInOrder) {
  for (const PipelineShape& shape : ManyShapes()) {
    SCOPED_TRACE(Text(shape));
    const PassOrders orders = OrderPasses(shape);
    std::map<std::pair<Direction, int>, int> next;
    for (int mesh = 0; mesh < shape.meshes; ++mesh) {
      for (const Pass& pass : orders.at(mesh)) {
        ASSERT_EQ(shape.MeshOf(pass.stage), MeshId(mesh));
        ASSERT_EQ(pass.microbatch, (next[{pass.direction, pass.stage}]++));
      }
    }
    EXPECT_EQ(next.size(), shape.stages * (SplitsBackward(shape.schedule) ? 3 : 2));
    for (const auto& [key, count] : next) EXPECT_EQ(count, shape.microbatches);
  }
}

// Half of the times are zero.
TEST(Schedule, APassStartsAfterWhatItNeedsHasEnded) {
  std::mt19937 random(1);
  const auto draw = [&] { return static_cast<double>(random() % 2 * (random() % 4)); };
  for (const PipelineShape& shape : ManyShapes()) {
    SCOPED_TRACE(Text(shape));
    std::vector<StageTimes> times(shape.stages);
    for (StageTimes& stage : times) {
      const double can_wait = draw();
      stage = {draw(), draw() + can_wait, can_wait, draw()};
    }
    const PassOrders orders = OrderPasses(shape);
    const std::vector<PassEvent> events = PlayPasses(shape, orders, times);
    ASSERT_EQ(events.size(), 2 * orders.size() * orders[MeshId(0)].size());
    ASSERT_TRUE(std::ranges::is_sorted(events, {}, &PassEvent::time));
    EXPECT_EQ(events.back().time, PipelineSeconds(shape, orders, times));
    std::set<std::tuple<Direction, int, int>> ended;
    std::vector<int> is_busy(shape.meshes);
    for (const auto& [time, is_start, pass] : events) {
      const auto [direction, stage, microbatch] = pass;
      ASSERT_NE(std::exchange(is_busy[shape.MeshOf(stage).value()], is_start), is_start);
      const auto has_ended = [&, index = microbatch](Direction other, int of) {
        return of < 0 || of == shape.stages || ended.contains({other, of, index});
      };
      if (!is_start) {
        ended.emplace(direction, stage, microbatch);
      } else if (direction == kForward) {
        ASSERT_TRUE(has_ended(kForward, stage - 1));
      } else if (direction == kBackward) {
        ASSERT_TRUE(has_ended(kForward, stage) && has_ended(kBackward, stage + 1));
      } else {
        ASSERT_TRUE(has_ended(kBackward, stage));
      }
    }
  }
}

TEST(Schedule, OnlyTransfersBetweenMeshesTakeTime) {
  EXPECT_EQ(EvenSeconds({kInterleaved, 1, 4, 3}, 10), 9);
  EXPECT_EQ(EvenSeconds({k1F1B, 3, 3, 1}, 10), 9 + 40);
  EXPECT_EQ(EvenSeconds({kZeroBubbleV, 2, 4, 1}, 10), 4.5 + 40);
}

}  // namespace
}  // namespace pipeshard
