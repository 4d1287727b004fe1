// Which kernels a plan has. The tests of training check their numbers.
#include <random>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/ir/strided.h"
#include "pipeshard/compiler/onnx.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/compiler/plans.h"

namespace pipeshard {
namespace {

using proto::Kernel;

proto::Plan ForGpus(const Training& training, int gpus = 1,
                    const Parallelism& parallelism = {1, 1}) {
  return MessageOf(Compile(training,
                           VirtualMesh::Create(PresetCluster("h100-80gb", 1, gpus).value()).value(),
                           parallelism));
}

Training OddGpt() {
  const GptConfig config = {.layers = 2, .hidden = 64, .heads = 4, .seq = 8, .vocab = 1001};
  return {.model = BuildGpt(config, 4).value(), .precision = Precision::kBFloat16};
}

template <typename Predicate>
int CountKernels(const proto::Plan& plan, const std::string& task_set, Predicate counts) {
  for (const proto::TaskSet& set : plan.task_sets()) {
    if (set.name() != task_set) continue;
    return static_cast<int>(std::ranges::count_if(plan.tasks(set.tasks(0)).kernels(), counts));
  }
  return -1;
}

TEST(MergingTest, ProductsAndNormsAddTheResiduals) {
  const proto::Plan plan = ForGpus(OddGpt());
  EXPECT_EQ(
      CountKernels(plan, "forward",
                   [](const Kernel& k) { return k.has_matmul() && ProductAddend(k) != nullptr; }),
      4);
  EXPECT_EQ(CountKernels(plan, "backward",
                         [](const Kernel& k) {
                           return k.has_norm_input_gradient() && k.inputs_size() == 5 &&
                                  k.outputs_size() == 3;
                         }),
            4);
  EXPECT_EQ(CountKernels(plan, "backward", &Kernel::has_norm_scale_gradient), 0);
  EXPECT_EQ(CountKernels(plan, "gradient norm", &Kernel::has_reduce), 1);
}

TEST(MergingTest, OneMicrobatchOverwritesTheGradients) {
  const auto adds = [](const Kernel& k) { return k.has_matmul() && k.accumulate(); };
  EXPECT_EQ(CountKernels(ForGpus(OddGpt()), "backward", adds), 0);
  EXPECT_EQ(CountKernels(ForGpus(OddGpt(), 1, {1, 2}), "backward", adds), 9);
}

TEST(MergingTest, TheOptimizerHasNoMoreKernelsForMoreLayers) {
  const auto kernels = [](int layers, int microbatches) {
    const GptConfig config = {.layers = layers, .hidden = 64, .heads = 4, .seq = 8, .vocab = 1024};
    const Training training = {.model = BuildGpt(config, 4).value(),
                               .precision = Precision::kBFloat16};
    return CountKernels(ForGpus(training, 1, {1, microbatches}), "update",
                        [](const Kernel&) { return true; });
  };
  for (const int microbatches : {1, 2}) {
    EXPECT_EQ(kernels(6, microbatches), kernels(2, microbatches));
    EXPECT_LE(kernels(6, microbatches), 8);
  }
}

TEST(MergingTest, AnOddVocabularyHasAlignedRows) {
  const auto is_aligned = [](const Kernel& k) {
    return k.has_log_sum_exp() && k.inputs(0).shape(1) == 1001 && RowStride(k.inputs(0)) % 8 == 0;
  };
  EXPECT_EQ(CountKernels(ForGpus(OddGpt()), "forward", is_aligned), 1);
}

TEST(MergingTest, TheGradientOfTheLogitsTakesTheirPlace) {
  const auto is_in_place = [](const Kernel& k) {
    return k.has_cross_entropy_gradient() && k.inputs(1).slot() == k.outputs(0).slot() &&
           k.inputs(1).offset() == k.outputs(0).offset();
  };
  EXPECT_EQ(CountKernels(ForGpus(OddGpt()), "backward", is_in_place), 1);
  EXPECT_EQ(CountKernels(ForGpus(OddGpt(), 1, {1, 2}), "backward", is_in_place), 1);
}

TEST(MergingTest, RecomputedLogitsNeverExistWhole) {
  const GptConfig config = {.layers = 1, .hidden = 16, .heads = 2, .seq = 2048, .vocab = 4096};
  const proto::Plan plan = MessageOf(Compile({BuildGpt(config, 2).value(), NextToken{}}, Mesh(1, 1),
                                             {.microbatches = 1, .recompute = Recompute::kAll}));
  EXPECT_EQ(CountKernels(plan, "forward", &Kernel::has_cross_entropy), 8);
  EXPECT_EQ(CountKernels(plan, "backward", &Kernel::has_cross_entropy_gradient), 8);
  EXPECT_LT(ArenaBytes(plan.meshes(0)), 2 * config.seq * config.vocab * 4 / 3);
}

TEST(MergingTest, WithOneMicrobatchActivationsLieInTheGradients) {
  const GptConfig config = {.layers = 8, .hidden = 256, .heads = 4, .seq = 16, .vocab = 64};
  const auto saved_bytes = [&](int microbatches) {
    const Training training = {BuildGpt(config, microbatches).value()};
    return BytesOf(MessageOf(Compile(training, Mesh(1, 1), {1, microbatches})).meshes(0),
                   proto::Buffer::ACTIVATION);
  };
  EXPECT_LT(6 * saved_bytes(1), saved_bytes(2));
}

TEST(MergingTest, ActivationsAlsoLieWhereGradientsAreScatteredTo) {
  const GptConfig config = {.layers = 8, .hidden = 256, .heads = 4, .seq = 32, .vocab = 64};
  const auto saved_bytes = [&](Sharding sharding) {
    const Parallelism layout = {.stages = 1, .microbatches = 1, .sharding = sharding};
    return BytesOf(MessageOf(Compile({BuildGpt(config, 16).value()}, Mesh(1, 2), layout)).meshes(0),
                   proto::Buffer::ACTIVATION);
  };
  EXPECT_LT(saved_bytes(Sharding::kZero1), 0.85 * saved_bytes(Sharding::kData));
}

// Of a layer's 16 widths, its two norms give 2 and its GELU 4.
TEST(MergingTest, ACpuSavesNoResultOfANormOrAnActivationFunction) {
  constexpr int64_t kWidthBytes = int64_t{4} * 128 * 256;
  const auto saved_bytes = [](int layers) {
    const GptConfig config = {.layers = layers, .hidden = 256, .heads = 4, .seq = 128, .vocab = 64};
    return BytesOf(MessageOf(Compile({BuildGpt(config, 2).value()}, Mesh(1, 1), {1, 2})).meshes(0),
                   proto::Buffer::ACTIVATION);
  };
  EXPECT_EQ((saved_bytes(3) - saved_bytes(2)) / kWidthBytes, 10);
}

TEST(MergingTest, AnAdapterAddsToItsBaseAndOnlyTheSumIsSaved) {
  constexpr int64_t kRows = 64;
  constexpr int64_t kWide = 128;
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {2, kRows, 16}});
  const Value thin = Linear(x, graph.Weight("a", {2, 16}, {}));
  const Value y = Linear(x, graph.Weight("base", {kWide, 16}, {})) +
                  Linear(thin, graph.Weight("b", {kWide, 2}, {})) * 3;
  graph.Output("loss", Sum(Tanh(y), {0, 1, 2}));
  const proto::Plan plan = MessageOf(Compile({graph, ModelLoss{}}, Mesh(1, 1), {1, 2}));
  const auto adds = [](const Kernel& k) { return k.has_matmul() && ProductAddend(k) != nullptr; };
  EXPECT_EQ(CountKernels(plan, "forward", adds), 1);
  EXPECT_EQ(BytesOf(plan.meshes(0), proto::Buffer::ACTIVATION) / (4 * kRows * kWide), 1);
}

TEST(MergingTest, ACopyThatTwoKernelsNeedIsMadeOnce) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {2, 8, 4, 16}});
  const Value normed =
      RmsNorm(Linear(x, graph.Weight("w", {16, 16}, {})), graph.Weight("scale", {16}, {}), 1e-5);
  const Value heads = Transpose(normed, {0, 2, 1, 3});
  graph.Output("loss", Sum(Tanh(heads), {0, 1, 2, 3}));
  const proto::Plan plan = MessageOf(Compile({graph, ModelLoss{}}, Mesh(1, 1), {1, 1}));
  EXPECT_EQ(CountKernels(plan, "backward", &Kernel::has_norm_input_gradient), 1);
  EXPECT_EQ(CountKernels(plan, "backward", &Kernel::has_norm_scale_gradient), 0);
}

TEST(MergingTest, Zero1KeepsNoCopyOfItsNarrowShards) {
  const GptConfig config = {.layers = 8, .hidden = 256, .heads = 4, .seq = 16, .vocab = 64};
  const auto step_bytes = [&](Precision precision) {
    const Training training = {.model = BuildGpt(config, 4).value(), .precision = precision};
    const proto::Plan plan =
        ForGpus(training, 2, {.stages = 1, .microbatches = 2, .sharding = Sharding::kZero1});
    return static_cast<double>(BytesOf(plan.meshes(0), proto::Buffer::STEP));
  };
  // For each weight: its gradient, half of the sum, and its gathered copy.
  EXPECT_NEAR(step_bytes(Precision::kBFloat16) / step_bytes(Precision::kFloat32),
              (4 + 2 + 2.0) / (4 + 2 + 4), 0.01);
}

TEST(MergingTest, ARotaryEmbeddingIsOneKernel) {
  const Graph model = ImportOnnx(PIPESHARD_CASES_DIR "/llama/model.onnx", {.batch = 2}).value();
  const proto::Plan plan = ForGpus({.model = model, .precision = Precision::kBFloat16});
  const auto rotates = [](const Kernel& k) {
    return k.has_elementwise() && k.outputs(0).shape_size() == 4 && k.outputs_size() == 2;
  };
  const int layers = CountKernels(plan, "forward", &Kernel::has_attention);
  ASSERT_GT(layers, 0);
  EXPECT_EQ(CountKernels(plan, "forward", rotates), 2 * layers);
  const auto has_heads = [](const Kernel& k) {
    return k.has_elementwise() && k.outputs(0).shape_size() == 4;
  };
  EXPECT_EQ(CountKernels(plan, "backward", has_heads), 2 * layers);
}

TEST(MergingTest, ACastToFp8FindsItsAmax) {
  Training training = OddGpt();
  training.precision = Precision::kFloat8;
  const proto::Plan plan = ForGpus(training);
  for (const char* task : {"prepare", "forward", "backward"}) {
    EXPECT_EQ(
        CountKernels(plan, task,
                     [](const Kernel& k) { return k.reduce().kind() == proto::Reduce::MAX_ABS; }),
        0);
    EXPECT_GE(
        CountKernels(plan, task, [](const Kernel& k) { return IsPeak(k, k.outputs_size() - 1); }),
        8);
  }
}

TEST(GpuPlanTest, AttentionKeepsStatisticsAndWhetherItMustRepeat) {
  Training training = OddGpt();
  for (const bool deterministic : {false, true}) {
    training.deterministic = deterministic;
    EXPECT_EQ(CountKernels(ForGpus(training), "backward",
                           [&](const Kernel& k) {
                             return k.has_attention_gradient() && k.inputs_size() == 6 &&
                                    k.attention_gradient().deterministic() == deterministic;
                           }),
              2);
  }
}

TEST(GpuPlanTest, CountsTheMemoryOfCommunicators) {
  EXPECT_EQ(ForGpus(OddGpt()).meshes(0).communicator_bytes(), 0);
  const Parallelism tensor = {.stages = 1, .sharding = Sharding::kTensor};
  EXPECT_GE(ForGpus(OddGpt(), 2, tensor).meshes(0).communicator_bytes(), 240 << 20);
  EXPECT_EQ(MessageOf(Compile(OddGpt(), Mesh(1, 2), tensor)).meshes(0).communicator_bytes(), 0);
}

Strided ShuffledAndSliced(Strided view, std::mt19937& random) {
  std::vector<int> order = {0, 1, 2};
  std::ranges::shuffle(order, random);
  view = view.Transposed(order);
  const auto begin = static_cast<int64_t>(random() % 2);
  return view.Sliced(0, begin, view.shape[0] - (random() % 2 == 0 ? 0 : 1));
}

TEST(StridedTest, FollowingFindsTheSameElementsOrNothing) {
  std::mt19937 random(5);
  const std::vector<Shape> shapes = {{4, 3, 6}, {3, 4, 6}, {6, 4, 3}, {3, 8, 3}};
  const auto any = [&] {
    return ShuffledAndSliced(Strided::Dense({DType::kFloat32, shapes[random() % 4]}), random);
  };
  int found = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const Strided domain = any();
    const Strided part = any();
    Strided source = Strided::Dense({DType::kFloat32, domain.shape}, /*storage=*/1);
    if (trial % 2 == 0) source.strides[random() % 3] = 0;
    const std::optional<Strided> followed = source.Following(domain, part);
    if (!followed) continue;
    ++found;
    const std::vector<int64_t> places = domain.Positions();
    const std::vector<int64_t> sources = source.Positions();
    std::vector<int64_t> expected;
    for (const int64_t place : part.Positions()) {
      expected.push_back(sources.at(std::ranges::find(places, place) - places.begin()));
    }
    ASSERT_EQ(followed->Positions(), expected);
  }
  EXPECT_GT(found, 100);
}

}  // namespace
}  // namespace pipeshard
