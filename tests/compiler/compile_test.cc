#include "pipeshard/compiler/compile.h"

#include <algorithm>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/cost/simulate.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/compiler/plans.h"

namespace pipeshard {
namespace {

Training SmallGpt(int64_t batch = 8) {
  return {BuildGpt({.layers = 4, .hidden = 64, .heads = 2, .seq = 16, .vocab = 50}, batch).value()};
}

// A linear model whose output goes through `last`.
Training LinearModel(Value (*last)(Value), int64_t batch = 4) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {batch, 3}});
  graph.Output("y", last(Linear(x, graph.Weight("head", {2, 3}, {0, 1}))));
  return {graph, MeanSquaredError{}, Sgd{}};
}

Value Unchanged(Value y) { return y; }

std::vector<double> ComputeSeconds(const proto::Plan& plan, const VirtualMesh& mesh) {
  std::vector<double> seconds;
  for (const auto& times : Simulate(plan, mesh.cluster()).meshes)
    seconds.push_back(times.compute_seconds);
  return seconds;
}

// Checkpoints hold it. If it has to change, so must its name in step.cc.
TEST(Compile, ABuiltModelKeepsItsFingerprint) {
  const auto fact_of = [](Value (*last)(Value)) {
    const proto::Plan plan = MessageOf(Compile(LinearModel(last), Mesh(1, 1)));
    return absl::StrCat(plan.model_facts(0).name(), ": ", plan.model_facts(0).value());
  };
  const auto every_layer = [](Value y) {
    const Value scale = Broadcast(ScalarLike(y, 1), {2});
    const Value x = Reshape(RmsNorm(LayerNorm(y, scale), scale), {4, 1, 2, 1});
    return Softmax(Mean(Dropout(GeluTanh(Gelu(Silu(Relu(Attention(x, x, x))))), 0.5), {1}));
  };
  EXPECT_EQ(fact_of(every_layer), "the fingerprint (3) of the model's ops: 43aa3064a8f8f577");
  EXPECT_NE(fact_of(Tanh), fact_of(Sigmoid));

  const auto tanh_first = [](Value y) {
    const Value tanh = Tanh(y);
    return tanh / Sigmoid(y);
  };
  const auto sigmoid_first = [](Value y) {
    const Value sigmoid = Sigmoid(y);
    return Tanh(y) / sigmoid;
  };
  EXPECT_EQ(fact_of(tanh_first), fact_of(sigmoid_first));
  EXPECT_NE(fact_of(tanh_first), fact_of([](Value y) { return Sigmoid(y) / Tanh(y); }));
}

TEST(Compile, TheSameInputsGiveTheSameBytes) {
  const Training training = SmallGpt();
  const std::string first = PlanAccess::Serialize(MessageOf(Compile(training, Mesh(2, 2))));
  EXPECT_TRUE(first == PlanAccess::Serialize(MessageOf(Compile(training, Mesh(2, 2)))));
  EXPECT_TRUE(first == PlanAccess::Serialize(MessageOf(Compile(SmallGpt(), Mesh(2, 2)))));
}

int CountProductsWithBias(const proto::Plan& plan) {
  int count = 0;
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) {
      count += kernel.has_matmul() && ProductBias(kernel) != nullptr ? 1 : 0;
    }
  }
  return count;
}

TEST(Compile, AProductAddsItsBiasIfNothingElseReadsIt) {
  // Three of a layer's four. The last joins the program of GELU.
  EXPECT_EQ(CountProductsWithBias(MessageOf(Compile(SmallGpt(), Mesh(1, 1), {.microbatches = 1}))),
            3 * 4);
}

TEST(Compile, APlanForGpusReservesTheirScratch) {
  const VirtualMesh gpu = VirtualMesh::Create(PresetCluster("h100-80gb", 1, 1).value()).value();
  proto::Plan plan = MessageOf(Compile(SmallGpt(), gpu));
  int64_t needed = 0;
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) {
      needed = std::max(needed, CudaScratchBytes(kernel));
    }
  }
  ASSERT_GT(needed, 0);
  EXPECT_EQ(plan.meshes(0).scratch_bytes(), needed + kCudaScratchAlignment);
}

TEST(Compile, StagesAreBalancedAndCutWhereTheGraphIsNarrow) {
  const Training training = {BuildGpt({8, 512, 8, 128, 256}, 16).value()};
  const proto::Plan plan =
      MessageOf(Compile(training, Mesh(4, 1), {.stages = 4, .microbatches = 8}));
  const std::vector<double> seconds = ComputeSeconds(plan, Mesh(4, 1));
  EXPECT_LT(std::ranges::max(seconds), 1.06 * std::ranges::min(seconds));
  for (const proto::Route& route : plan.routes()) {
    EXPECT_EQ(route.pieces(0).bytes(), 2 * 128 * 512 * 4);
  }
}

TEST(Compile, AStageWithMoreDevicesGetsMoreWork) {
  const proto::Plan plan = MessageOf(Compile({BuildGpt({9, 256, 4, 128, 64}, 16).value()},
                                             Mesh(1, 3), {.stages = 2, .microbatches = 2}));
  ASSERT_EQ(plan.meshes(0).devices_size(), 2);
  const std::vector<double> seconds = ComputeSeconds(plan, Mesh(1, 3));
  EXPECT_NEAR(seconds[0] / seconds[1], 1, 0.1);
}

TEST(Compile, OneForwardOneBackwardHoldsFewerMicrobatchesThanGPipe) {
  const auto held = [](Schedule schedule) {
    return BytesOf(MessageOf(Compile(SmallGpt(16), Mesh(2, 1), {2, 16, schedule})).meshes(0),
                   proto::Buffer::ACTIVATION);
  };
  EXPECT_LT(6 * held(Schedule::k1F1B), held(Schedule::kGPipe));
}

TEST(Compile, GradientsAccumulateInPlaceAndAllWeightsUpdateInTwoKernels) {
  const proto::Plan plan = MessageOf(Compile(SmallGpt(), Mesh(1, 1), {.microbatches = 2}));
  int accumulating_products = 0;
  int updates = 0;
  for (const proto::Task& task : plan.tasks()) {
    for (const proto::Kernel& kernel : task.kernels()) {
      accumulating_products += kernel.has_matmul() && kernel.accumulate() ? 1 : 0;
      updates += kernel.has_elementwise() && kernel.outputs_size() == 3 ? 1 : 0;
    }
  }
  EXPECT_EQ(accumulating_products, 4 * 4 + 1);
  EXPECT_EQ(updates, 2);  // For the matrices, and for the vectors.
}

TEST(Compile, GradientsTravelInBucketsWhileTheLastBackwardPassRuns) {
  const proto::Plan plan = MessageOf(Compile(SmallGpt(), Mesh(1, 2), {1, 2, {}, Sharding::kData}));
  std::vector<std::string> order;
  for (const proto::Instruction& instruction : plan.programs(1).meshes(0).instructions()) {
    if (!instruction.has_run()) continue;
    order.push_back(Describe(plan, instruction));
    if (order.back() != "sum gradients") continue;
    EXPECT_NE(instruction.stream(), 0);
    const proto::Task& bucket = plan.tasks(plan.task_sets(instruction.run().task_set()).tasks(0));
    for (int i = 1; i < bucket.kernels_size(); ++i) {
      EXPECT_TRUE(bucket.kernels(i).collective().joins_previous());
    }
  }
  const auto first = std::ranges::find(order, "backward of stage 0, microbatch 1");
  ASSERT_GE(std::count(first, order.end(), "sum gradients"), 3);
  EXPECT_EQ(first[1], "sum gradients");
  EXPECT_EQ(first[2], first[0]);
}

TEST(Compile, APlanForAThousandDevicesStaysSmall) {
  const Training training = {BuildGpt({48, 8192, 64, 1024, 51200}, 1024).value()};
  const proto::Plan plan =
      MessageOf(Compile(training, Mesh(128, 8), {16, 16, Schedule::k1F1B, Sharding::kData}));
  EXPECT_EQ(plan.meshes(15).devices_size(), 64);
  EXPECT_LT(plan.ByteSizeLong(), 1 << 20);
}

TEST(Compile, WithoutFlagsDevicesThatCannotHelpStayIdle) {
  const proto::Plan plan = MessageOf(Compile(LinearModel(Unchanged, 2), Mesh(1, 64)));
  EXPECT_GT(std::ranges::count(DevicePlaces(plan), MeshId(), &DevicePlace::mesh), 0);
  EXPECT_THAT(plan.notes(), testing::Contains(testing::HasSubstr("idle")));
}

TEST(Compile, ImpossibleLayoutsAreRefused) {
  const Training model = LinearModel(Unchanged);
  EXPECT_TRUE(IsRefused(Compile(model, Mesh(1, 2), {.stages = 3}), "the mesh has 2"));
  EXPECT_TRUE(
      IsRefused(Compile(model, Mesh(1, 2), {1, {}, Schedule::kZeroBubbleV}), "at least 2 stages"));
  EXPECT_TRUE(
      IsRefused(Compile(model, Mesh(1, 2), {.meshes = {{2, 2}}}), "more than the mesh's 2"));
  EXPECT_TRUE(IsRefused(Compile(model, Mesh(1, 2), {.stages = 3, .meshes = {{}, {}}}),
                        "3 stages on 2 meshes"));
  EXPECT_TRUE(IsRefused(Compile(model, Mesh(1, 2), {.stages = 0}), "at least 1 stage"));
  EXPECT_TRUE(IsRefused(Compile(model, Mesh(1, 40), {.stages = 40}), "cannot cut 40 stages"));
  EXPECT_TRUE(IsRefused(Compile(model, Mesh(1, 1), {.microbatches = 5}), "it has 4 rows"));
  EXPECT_TRUE(IsRefused(Compile(model, Mesh(1, 1), {.microbatches = 0}), "at least 1 microbatch"));
  EXPECT_TRUE(IsRefused(Compile(model, Mesh(1, 5), {.stages = 1, .sharding = Sharding::kData}),
                        "a stage's 5 devices"));
}

TEST(Compile, RowsThatDependOnEachOtherAreJoinedAfterTheLastLayer) {
  const Training centered = LinearModel([](Value y) { return y - Mean(y, {0}); });
  EXPECT_EQ(MessageOf(Compile(centered, Mesh(1, 1), {.microbatches = 2})).microbatches(), 2);
  const Training paired = LinearModel([](Value y) { return MatMul(y, Transpose(y, {1, 0})); });
  EXPECT_OK(Compile(paired, Mesh(1, 2), {.sharding = Sharding::kData}));
}

TEST(Compile, RowsThatDependOnEachOtherBeforeALayerStayInOneMicrobatch) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {4, 3}});
  const Value y = Linear(x, graph.Weight("first", {3, 3}, {}));
  graph.Output("y", Linear(y - Mean(y, {0}), graph.Weight("last", {3, 3}, {})));
  const Training centered = {graph, MeanSquaredError{}};
  EXPECT_TRUE(IsRefused(Compile(centered, Mesh(1, 1), {.microbatches = 2}), "sums over them"));
  EXPECT_EQ(MessageOf(Compile(centered, Mesh(1, 1))).microbatches(), 1);
  EXPECT_OK(Compile(centered, Mesh(1, 2), {.sharding = Sharding::kData}));
}

TEST(Compile, WrongTrainingIsRefused) {
  const auto compile = [](const std::function<void(Training&)>& change) {
    Training training = LinearModel(Unchanged);
    change(training);
    return Compile(training, Mesh(1, 1));
  };
  EXPECT_TRUE(IsRefused(compile([](Training& t) { t.freeze = "tail"; }), "such as 'head'"));
  EXPECT_TRUE(IsRefused(compile([](Training& t) { t.freeze = "("; }), "not a regular expression"));
  EXPECT_TRUE(IsRefused(compile([](Training& t) { t.freeze = "ea"; }), "nothing would train"));
  EXPECT_TRUE(IsRefused(compile([](Training& t) { t.loss = NextToken{}; }), "float32[4,2]"));
  EXPECT_TRUE(IsRefused(compile([](Training& t) { t.optimizer = Sgd{.lr = -1}; }), "lr is -1"));
  EXPECT_TRUE(IsRefused(compile([](Training& t) { t.model = Graph(); }), "no output"));
}

}  // namespace
}  // namespace pipeshard
