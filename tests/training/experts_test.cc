// A mixture of experts trains as the unsplit one does.
#include "pipeshard/compiler/llama.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

// Four devices leave one without an expert.
TEST(Experts, AnySplitEqualsUnsplit) {
  using enum Sharding;
  const LlamaConfig config = {
      .layers = 2, .hidden = 8, .heads = 2, .ffn = 6, .seq = 6, .vocab = 11, .experts = 3};
  std::vector<TestLayout> layouts = {
      {{1, 4}, {.stages = 1, .sharding = kExpert}},
      {{2, 2},
       {.stages = 2,
        .microbatches = 3,
        .schedule = Schedule::kZeroBubbleH1,
        .sharding = kExpert,
        .recompute = Recompute::kAll}},
      {{1, 8}, {.microbatches = 1, .axes = {{kZero3, 2}, {kExpert, 2}, {kContext, 2}}}},
      {{1, 4},
       {.microbatches = 2, .axes = {{kExpert, 2}, {kTensor, 2}}},
       0,
       {},
       /*is_lowered_for_gpus=*/true}};
  for (unsigned seed = 0; seed < 6; ++seed)
    layouts.push_back({{1, 4}, {.microbatches = 2, .meshes = {{2, 2}}}, 0, seed});
  ExpectAsUnsplit(
      {{BuildLlama(config, 4).value(), NextToken{}, Sgd{.lr = 0.01}, /*clip_norm=*/0.5}}, layouts);
}

TEST(Experts, ADenseModelHasNoneToSplit) {
  EXPECT_TRUE(
      IsRefused(Train({{BuildLlama({}, 2).value()}}, {{1, 2}, {.sharding = Sharding::kExpert}}),
                "no mixture"));
}

}  // namespace
}  // namespace pipeshard
