// Hand-built plans with tiles, on real worker processes.
#include <numeric>

#include "pipeshard/base/file.h"
#include "pipeshard/base/safetensors.h"
#include "pipeshard/launcher/job.h"
#include "tests/runtime/support/plan_builder.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/two_axes.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard {
namespace {

using enum PlanBuilder::Buffer;
using testing::ElementsAre;

Tensor Ascending(const Shape& shape) {
  std::vector<float> values(NumElements(shape));
  std::iota(values.begin(), values.end(), 1.0F);
  return Tensor::Floats(shape, values);
}

proto::State& SaveAs(proto::State& state, const Tensor& first) {
  state.set_saved(true);
  state.set_literal(std::string(AsText(first.bytes())));
  return state;
}

// A 2x2 mesh on two hosts, with an idle host between them. Each device adds 1000 times its
// position, and each element's index in the tile, to its tile.
TEST(LaunchTilesTest, EachDeviceGetsItsTileAndGivesItBack) {
  PlanBuilder plan({1, 1, 3}, {{4, 0, 2, 3}}, 16);
  plan.SetColumns(0, 2);
  SaveAs(plan.Shard(0, {3, 6}, {Factor(0, kRowAxis, 3), Factor(1, kColumnAxis, 3)}),
         Ascending({3, 6}));
  plan.Count(0, kFirst);
  plan.Run(0, "add", [](const MeshPlace& place) {
    const Shape shape = {2 - place.Rank(kRowAxis), 4 - 2 * place.Rank(kColumnAxis)};
    return std::vector{
        Sum(DenseView(kState, shape), DenseView(kFirst, shape), DenseView(kState, shape))};
  });
  plan.FetchStepResults();
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan.Build()));
  ASSERT_OK(job.Step({}));
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  EXPECT_THAT(weights.at("w0").elements<float>(), ElementsAre(1, 3, 1003, 6, 8, 1007,      //
                                                              11, 13, 1011, 16, 18, 1015,  //
                                                              2013, 2015, 3015, 2018, 2020, 3019));

  ASSERT_OK_AND_ASSIGN(JobCommunicator all, job.OpenCommunicator({0}));
  EXPECT_TRUE(IsRefused(all.Run({.kind = JobCollective::Kind::kAllReduce, .weight = "w0"}),
                        "holds only a tile of 'w0'"));
}

// Mesh 0 splits by rows and mesh 1 by columns. Both copy their tiles along their other axis.
TEST(LaunchTilesTest, EveryCopyOfATileIsWritten) {
  PlanBuilder plan({3, 3}, {{0, 3}, {1, 2, 4, 5}}, 16);
  plan.SetColumns(1, 2);
  SaveAs(plan.Shard(0, {2, 2}, {Factor(0, kRowAxis, 2)}), Ascending({2, 2}));
  proto::State& result = SaveAs(plan.Shard(1, {8}, {}), Ascending({8}));
  proto::Location& second = *plan.message().mutable_state(0)->add_locations();
  second.set_mesh(1);
  second.set_offset(32);
  *second.add_factors() = Factor(1, kColumnAxis, 2);
  plan.Run(1, "gather", [](const MeshPlace& place) {
    return std::vector{CollectiveAt(place, proto::Collective::ALL_GATHER, TilesAlong(kBothAxes, 4),
                                    2, DenseView(kState, {}, 32), DenseView(kState, {}))};
  });
  plan.FetchStepResults();
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan.Build()));
  ASSERT_OK(job.Step({}));
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  EXPECT_THAT(weights.at(result.name()).elements<float>(), ElementsAre(1, 3, 2, 4, 1, 3, 2, 4));
}

TEST(LaunchTilesTest, StridedTilesOfAFileSurviveManyRounds) {
  const ScratchFolder folder;
  const Tensor first = Ascending({1501, 1503}).As(DType::kFloat64);  // 9 MB on the devices.
  const std::string model = "header" + std::string(AsText(first.bytes()));
  PlanBuilder plan({3, 3}, {{0, 1, 2, 3, 4, 5}}, 400'000);
  plan.SetColumns(0, 3);
  proto::State& state =
      plan.Shard(0, first.shape(), {Factor(0, kColumnAxis, 79, 19), Factor(1, kRowAxis, 167, 3)});
  state.set_saved(true);
  state.set_stored_type("F64");
  state.mutable_file_range()->set_offset(6);
  plan.message().set_model_path(folder.Write("model", model));
  plan.message().set_model_fingerprint(Fingerprint(model));
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan.Build()));
  ASSERT_OK(job.SaveWeights(folder.Path("weights")));
  ASSERT_OK_AND_ASSIGN(const NamedTensors saved, ReadSafetensors(folder.Path("weights")));
  EXPECT_TRUE(AsText(saved.at("w0").bytes()) == AsText(first.bytes()));
}

TEST(LaunchTilesTest, OneInputFillsBuffersInTwoTilings) {
  PlanBuilder plan({1, 2}, {{0, 1, 2}}, 2);
  SaveAs(plan.Shard(0, {3, 2}, {Factor(0, kRowAxis, 3)}), Ascending({3, 2}));
  const int input = plan.AddInput(proto::FLOAT32);
  plan.Feed(0, input, kInput, {{0, 2}, {2, 2}, {2, 3}}, 10);
  plan.Feed(0, input, kFirst, {{1, 3}, {1, 3}, {1, 3}}, 60);
  plan.Run(0, "add", [](const MeshPlace& place) {
    const Shape shape = {std::array{2, 0, 1}[place.position]};
    return std::vector{
        Sum(DenseView(kInput, shape), DenseView(kFirst, shape), DenseView(kState, shape))};
  });
  plan.FetchStepResults();
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan.Build()));
  ASSERT_OK(job.Step({{"x0", Ascending({64})}}));
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  EXPECT_THAT(weights.at("w0").elements<float>(), ElementsAre(11 + 62, 12 + 63, 3, 4, 13 + 62, 6));
}

TEST(LaunchTilesTest, ACommunicatorHasTheDevicesOfSharedMeshesOnce) {
  PlanBuilder plan = InterleavedPlan(/*microbatches=*/1, /*floats=*/1);
  for (const int mesh : {0, 1}) {
    SaveAs(*plan.message().mutable_state(mesh), Tensor::Floats({1}, {0}));
  }
  ASSERT_OK_AND_ASSIGN(Job job, Launch(plan.Build()));
  EXPECT_EQ(job.OpenCommunicator({0, 2}).value().size(), 1);
  EXPECT_EQ(job.OpenCommunicator({3, 2, 1}).value().size(), 2);
}

}  // namespace
}  // namespace pipeshard
