#include "pipeshard/compiler/search/schedule.h"

#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

std::string Text(const std::vector<Pass>& passes) {
  std::string text;
  for (const Pass& pass : passes) {
    absl::StrAppend(&text, pass.direction == Direction::kForward ? "F" : "B", pass.microbatch);
  }
  return text;
}

TEST(Schedule, OneForwardOneBackwardWarmsUpByDepth) {
  const PassOrders orders = OrderPasses(Schedule::k1F1B, 3, 4);
  EXPECT_EQ(Text(orders[0]), "F0F1F2B0F3B1B2B3");
  EXPECT_EQ(Text(orders[1]), "F0F1B0F2B1F3B2B3");
  EXPECT_EQ(Text(orders[2]), "F0B0F1B1F2B2F3B3");
}

TEST(Schedule, GPipeRunsAllForwardPassesFirst) {
  EXPECT_EQ(Text(OrderPasses(Schedule::kGPipe, 2, 3)[1]), "F0F1F2B0B1B2");
}

TEST(Schedule, EqualStagesIdleForOneMicrobatchEach) {
  for (Schedule schedule : {Schedule::kGPipe, Schedule::k1F1B}) {
    for (int stages = 1; stages <= 5; ++stages) {
      for (int microbatches = 1; microbatches <= 9; ++microbatches) {
        const std::vector<StageTimes> times(stages, {.forward = 1, .backward = 2});
        EXPECT_EQ(Simulate(OrderPasses(schedule, stages, microbatches), times).back().time,
                  3 * (microbatches + stages - 1));
      }
    }
  }
}

}  // namespace
}  // namespace pipeshard
