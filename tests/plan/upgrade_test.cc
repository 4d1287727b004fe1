#include "pipeshard/plan/upgrade.h"

#include "pipeshard/compiler/ops.h"
#include "tests/compiler/plans.h"

namespace pipeshard {
namespace {

// As format 3 stored it, which had a note in place of the field.
bool NeedsWholeBatchesAfterUpgrade(proto::Plan plan) {
  plan.add_notes(plan.needs_whole_batches() ? "There is one microbatch, since rows are summed."
                                            : "There is one stage.");
  plan.clear_needs_whole_batches();
  std::string bytes = PlanAccess::Serialize(plan);
  bytes[std::string_view("PSHDPLAN").size()] = 3;
  return MessageOf(PlanAccess::Parse(bytes)).needs_whole_batches();
}

Graph LinearThen(const std::function<Value(Value)>& finish) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {4, 3}});
  graph.Output("y", finish(Linear(x, graph.Weight("w", {3, 3}, {}))));
  return graph;
}

TEST(UpgradeFrom3, KnowsAgainWhetherRowsDependOnEachOther) {
  const Graph plain = LinearThen([](Value y) { return y; });
  const Graph centered = LinearThen([](Value y) { return y - Mean(y, {0}); });
  for (const auto& [model, needs] : {std::pair(plain, false), std::pair(centered, true)}) {
    const Training training = {model, MeanSquaredError{}};
    EXPECT_EQ(NeedsWholeBatchesAfterUpgrade(MessageOf(Compile(training, Mesh(1, 1)))), needs);
    EXPECT_EQ(NeedsWholeBatchesAfterUpgrade(MessageOf(CompileInference({model}, Mesh(1, 1)))),
              needs);
  }
}

}  // namespace
}  // namespace pipeshard
