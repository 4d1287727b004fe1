// What the planner chooses, and what its flags do, as read from the plan.
#include <algorithm>
#include <map>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/llama.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/cost/simulate.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/compiler/plans.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

using proto::Buffer;

Training Gpt(int64_t batch = 8) {
  return {
      BuildGpt({.layers = 8, .hidden = 256, .heads = 8, .seq = 64, .vocab = 512}, batch).value()};
}

VirtualMesh Gpus(int hosts, int devices) {
  return VirtualMesh::Create(PresetCluster("v100-16gb", hosts, devices).value()).value();
}

// What a device handles in the collectives of one run of a pass. A sum for all counts twice.
int64_t CollectiveBytes(const proto::Plan& plan, const std::string& pass) {
  int64_t bytes = 0;
  const auto set = std::ranges::find(plan.task_sets(), pass, &proto::TaskSet::name);
  for (const proto::Kernel& kernel : plan.tasks(set->tasks(0)).kernels()) {
    if (!kernel.has_collective()) continue;
    const int times = kernel.collective().kind() == proto::Collective::ALL_REDUCE ? 2 : 1;
    bytes += times * std::max(TypeOf(kernel.inputs(0)).bytes(), TypeOf(kernel.outputs(0)).bytes());
  }
  return bytes;
}

const proto::Location& LocationOf(const proto::Plan& plan, const std::string& name) {
  return std::ranges::find(plan.state(), name, &proto::State::name)->locations(0);
}

Training Mlp(int64_t batch, int64_t width) {
  Graph graph;
  Value x = graph.Input("x", {DType::kFloat32, {batch, width}});
  for (const std::string name : {"a", "b", "c", "d"})
    x = graph.Name("after " + name, Tanh(Linear(x, graph.Weight(name, {width, width}, {}))));
  graph.Output("y", x);
  return {graph, MeanSquaredError{}};
}

TEST(Flags, TensorAndZeroCutEachDevicesState) {
  const auto state_bytes = [](Sharding sharding) {
    Training training = Gpt();
    training.optimizer = Sgd{};  // So that the state is the weights.
    return BytesOf(MessageOf(Compile(training, Mesh(1, 4), {1, 1, {}, sharding})).meshes(0),
                   Buffer::STATE);
  };
  const int64_t whole = state_bytes(Sharding::kData);
  EXPECT_LT(state_bytes(Sharding::kTensor), 0.27 * whole);
  EXPECT_LT(state_bytes(Sharding::kZero3), 0.27 * whole);
}

TEST(Flags, EachZeroStageNeedsLessThanTheOneBefore) {
  const auto bytes = [](Sharding sharding) {
    return ArenaBytes(MessageOf(Compile(Gpt(), Mesh(1, 8), {1, 1, {}, sharding})).meshes(0));
  };
  EXPECT_LT(bytes(Sharding::kZero1), 0.7 * bytes(Sharding::kData));
  EXPECT_LT(bytes(Sharding::kZero3), 0.5 * bytes(Sharding::kZero1));
}

TEST(Flags, RecomputationCutsActivations) {
  const auto bytes = [](const VirtualMesh& devices, Recompute recompute) {
    const proto::Mesh mesh =
        MessageOf(Compile(Gpt(), devices, {.microbatches = 1, .recompute = recompute})).meshes(0);
    return BytesOf(mesh, Buffer::ACTIVATION) + BytesOf(mesh, Buffer::TEMPORARY);
  };
  const int64_t all_saved = bytes(Gpus(1, 1), Recompute::kNone);  // A CPU always remakes some.
  EXPECT_LT(bytes(Gpus(1, 1), Recompute::kAll), 0.35 * all_saved);
  EXPECT_LT(bytes(Mesh(1, 1), Recompute::kAll), 0.35 * all_saved);
}

TEST(Flags, ZeroBubbleAndInterleavedSchedulesIdleLess) {
  const auto idle = [](Schedule schedule, int stages) {
    const VirtualMesh mesh = Mesh(1, 4);
    double seconds = 0;
    for (const auto& times :
         Simulate(MessageOf(Compile(Gpt(), mesh, {stages, 8, schedule})), mesh.cluster()).meshes)
      seconds += times.idle_seconds;
    return seconds;
  };
  const double plain = idle(Schedule::k1F1B, 4);
  EXPECT_LT(idle(Schedule::kZeroBubbleH1, 4), 0.7 * plain);
  EXPECT_LT(idle(Schedule::kInterleaved, 8), 0.8 * plain);
  EXPECT_LT(idle(Schedule::kZeroBubbleV, 8), 0.7 * plain);
}

TEST(Flags, StagesEndAtNamedValues) {
  const proto::Plan plan =
      MessageOf(Compile(Mlp(8, 16), Mesh(1, 3), {.stage_ends = {"after a", "after b"}}));
  for (const auto& [name, mesh] :
       std::map<std::string, int>{{"a", 0}, {"b", 1}, {"c", 2}, {"d", 2}}) {
    EXPECT_EQ(LocationOf(plan, name).mesh(), mesh) << name;
  }
  EXPECT_TRUE(IsRefused(Compile(Mlp(8, 16), Mesh(1, 3), {.stage_ends = {"after b", "after a"}}),
                        "does not come after 'after b'"));
  EXPECT_TRUE(
      IsRefused(Compile(Mlp(8, 16), Mesh(1, 3), {.stage_ends = {"e"}}), "no value has that name"));
}

TEST(Flags, ANamedValueIsShardedAsGiven) {
  Parallelism given = {.meshes = {{2, 2}}, .values = {{"b", {.rows = 1, .columns = 0}}}};
  const proto::Plan plan = MessageOf(Compile(Mlp(64, 16), Mesh(1, 4), given));
  const proto::Location& location = LocationOf(plan, "b");
  ASSERT_EQ(location.factors_size(), 2);
  EXPECT_EQ(location.factors(0).tiles().axes(), kColumnAxis);
  EXPECT_EQ(location.factors(1).tiles().axes(), kRowAxis);
  given.values = {{"after b", {.rows = 2}}};
  EXPECT_TRUE(IsRefused(Compile(Mlp(64, 16), Mesh(1, 4), given), "has no dimension 2"));
}

TEST(Planner, TheCostsChooseBetweenRowsAndWeights) {
  const auto splits_weights = [](int64_t batch, int64_t width) {
    const proto::Plan plan = MessageOf(Compile(Mlp(batch, width), Mesh(1, 4), {1, 1}));
    return CollectiveBytes(plan, "forward") > 0;
  };
  EXPECT_FALSE(splits_weights(8192, 64));
  EXPECT_TRUE(splits_weights(8, 2048));
}

// With one row there is no batch to split. Megatron sums twice in each layer of each pass, and once
// at each end.
TEST(Planner, TensorParallelismTalksNoMoreThanMegatron) {
  constexpr int kDepth = 6;
  const Training training = {BuildGpt({kDepth, 4096, 32, 1024, 51200}, 2).value()};
  const proto::Plan plan =
      MessageOf(Compile(training, Gpus(1, 8),
                        {.microbatches = 2, .sharding = Sharding::kTensor, .meshes = {{8, 1}}}));
  constexpr int64_t kSumBytes = int64_t{2} * 1024 * 4096 * sizeof(float);
  EXPECT_LE(CollectiveBytes(plan, "forward") + CollectiveBytes(plan, "backward"),
            1.01 * (4 * kDepth + 2) * kSumBytes);
  const auto& shardings = plan.stages(0).shardings();
  const auto loss = std::ranges::find(shardings, "cross_entropy", &proto::Stage::Sharding::op);
  ASSERT_NE(loss, shardings.end());
  EXPECT_THAT(loss->splits(0), testing::HasSubstr("51200"));
}

TEST(Planner, HeavyTrafficStaysInsideHosts) {
  Training training = {BuildGpt({16, 4096, 32, 1024, 51200}, 64).value()};
  training.precision = Precision::kBFloat16;
  const proto::Plan plan = MessageOf(Compile(training, Gpus(2, 4)));
  ASSERT_GE(plan.meshes_size(), 2);
  for (const proto::Mesh& mesh : plan.meshes())
    EXPECT_EQ(mesh.devices(0) / 4, *mesh.devices().rbegin() / 4);
  EXPECT_GE(plan.runners_up_size(), 3);
}

// Every kernel of attention has its own share of the scores.
TEST(Planner, OneLongRowIsSplitAlongItsSequence) {
  constexpr int64_t kLength = 1 << 16;
  Training training = {
      BuildLlama(
          {.layers = 2, .hidden = 1024, .heads = 8, .kv_heads = 2, .seq = kLength, .mask = 1}, 1)
          .value()};
  training.precision = Precision::kBFloat16;
  const proto::Plan plan = MessageOf(
      Compile(training, VirtualMesh::Create(PresetCluster("h100-80gb", 2, 8).value()).value()));
  ASSERT_EQ(plan.meshes_size(), 1);
  EXPECT_LT(ArenaBytes(plan.meshes(0)), int64_t{2} << 30);
  int kernels = 0;
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) {
      if (!kernel.has_attention()) continue;
      EXPECT_EQ(kernel.inputs(0).shape(1) * kernel.inputs(0).shape(2), 8 * kLength / 16);
      ++kernels;
    }
  }
  EXPECT_GE(kernels, 2);
}

TEST(Planner, ASlowerHostGetsLessWork) {
  DeviceSpec slow;
  slow.flops_per_second /= 3;
  const VirtualMesh mesh =
      VirtualMesh::Create({.devices_per_host = {1, 1}, .device_of_host = {slow, {}}}).value();
  const proto::Plan plan = MessageOf(Compile(Gpt(64), mesh));
  ASSERT_EQ(plan.meshes_size(), 2);
  EXPECT_LT(2 * BytesOf(plan.meshes(0), Buffer::STATE), BytesOf(plan.meshes(1), Buffer::STATE));
}

TEST(Planner, AnyNumberOfDevicesHelps) {
  double before = INFINITY;
  for (int devices : {1, 2, 3, 5, 6, 12}) {
    const double seconds = MessageOf(Compile(Gpt(120), Mesh(1, devices))).predicted_step_seconds();
    EXPECT_LT(seconds, 0.92 * std::exchange(before, seconds)) << devices;
  }
}

TEST(Planner, ItRecomputesOnlyWhatItMust) {
  const Parallelism given = {.microbatches = 1};
  const int64_t plenty = ArenaBytes(MessageOf(Compile(Gpt(32), Mesh(1, 1), given)).meshes(0));
  const VirtualMesh mesh = VirtualMesh::Create({{1}, {.memory_bytes = plenty * 3 / 4}}).value();
  const proto::Plan plan = MessageOf(Compile(Gpt(32), mesh, given));
  EXPECT_GT(plan.stages(0).recomputed_layers(), 0);
  // With one layer fewer it would not fit: a layer saves 10 widths, of which 1 is its input.
  constexpr int64_t kLayerBytes = int64_t{9} * 32 * 64 * 256 * 4;
  EXPECT_GT(DeviceBytes(plan.meshes(0)) + kLayerBytes, plenty * 3 / 4);
}

TEST(Planner, WhenNothingFitsItSaysByHowMuchAndWhatWouldHelp) {
  const VirtualMesh mesh = VirtualMesh::Create({{2}, {.memory_bytes = 20 << 20}}).value();
  for (const char* part :
       {"MiB more than its 20.0 MiB", "of weights and optimizer state", "It fits on "}) {
    EXPECT_TRUE(IsRefused(Compile(Gpt(), mesh), part));
  }
}

TEST(Planner, WhatItSaysWouldMakeAJobFitDoes) {
  const auto compile = [](int hosts, const Parallelism& given) {
    return Compile(Gpt(),
                   VirtualMesh::Create({std::vector(hosts, 2), {.memory_bytes = 40 << 20}}).value(),
                   given);
  };
  EXPECT_TRUE(IsRefused(compile(1, {}), "It fits on 2 such hosts."));
  EXPECT_TRUE(IsRefused(compile(2, {.stages = 1, .sharding = Sharding::kData}),
                        "It fits on these devices if the layout is left to the planner."));
  EXPECT_OK(compile(2, {}));
}

TEST(Planner, BetweenHostsEachByteCrossesOnceAndFromEveryReplica) {
  const proto::Plan plan = MessageOf(
      Compile(Mlp(64, 512), Mesh(2, 4),
              {.microbatches = 1, .sharding = Sharding::kTensor, .stage_ends = {"after b"}}));
  ASSERT_FALSE(plan.routes().empty());
  for (const proto::Route& route : plan.routes()) {
    std::map<int, int64_t> sent;
    for (const auto& piece : route.pieces())
      sent[piece.source_device()] += piece.bytes() * (piece.repeats() + 1);
    EXPECT_THAT(sent, testing::AllOf(testing::SizeIs(4),
                                     testing::Each(testing::Pair(testing::_, 64 * 512 * 4 / 4))));
  }
}

}  // namespace
}  // namespace pipeshard
