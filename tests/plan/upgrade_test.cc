#include "pipeshard/plan/upgrade.h"

#include "pipeshard/compiler/ops.h"
#include "tests/compiler/plans.h"

namespace pipeshard {
namespace {

// The plan as an older format with rows and columns had it, and then as it opens.
proto::Plan Reopened(proto::Plan plan, char format) {
  for (proto::Mesh& mesh : *plan.mutable_meshes()) {
    mesh.set_old_columns(mesh.shape_size() == 2 ? mesh.shape(1) : 1);
    mesh.clear_shape();
  }
  for (proto::Stage& stage : *plan.mutable_stages()) {
    stage.clear_axes();
    for (proto::Stage::Sharding& ops : *stage.mutable_shardings()) {
      if (ops.splits_size() > 0) ops.set_old_rows(ops.splits(0));
      if (ops.splits_size() > 1) ops.set_old_columns(ops.splits(1));
      ops.clear_splits();
    }
  }
  std::string bytes = PlanAccess::Serialize(plan);
  bytes[std::string_view("PSHDPLAN").size()] = format;
  return MessageOf(PlanAccess::Parse(bytes));
}

// As format 3 stored it, which had a note in place of the field.
bool NeedsWholeBatchesAfterUpgrade(proto::Plan plan) {
  plan.add_notes(plan.needs_whole_batches() ? "There is one microbatch, since rows are summed."
                                            : "There is one stage.");
  plan.clear_needs_whole_batches();
  return Reopened(plan, 3).needs_whole_batches();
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

TEST(UpgradeFrom4, RowsAndColumnsBecomeTwoAxes) {
  const Training training = {LinearThen([](Value y) { return y; }), MeanSquaredError{}};
  const proto::Plan plan = MessageOf(
      Compile(training, Mesh(1, 6), {.axes = {{Sharding::kData, 2}, {Sharding::kTensor, 3}}}));
  ASSERT_THAT(plan.meshes(0).shape(), testing::ElementsAre(2, 3));
  EXPECT_EQ(PlanAccess::Serialize(Reopened(plan, 4)), PlanAccess::Serialize(plan));
}

}  // namespace
}  // namespace pipeshard
