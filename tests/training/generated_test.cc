// Every op of the table, and seeded random graphs, train as their unsplit reference does.
#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/passes/split_batch.h"
#include "pipeshard/compiler/passes/training.h"
#include "pipeshard/compiler/search/schedule.h"
#include "tests/support/op_cases.h"
#include "tests/support/status_matchers.h"
#include "tests/training/oracle.h"

namespace pipeshard {
namespace {

TestLayout LoweredForGpus(TestLayout layout) {
  layout.is_lowered_for_gpus = true;
  return layout;
}

class CompiledOpTest : public testing::TestWithParam<OpCase> {};

TEST_P(CompiledOpTest, TrainsAsTheReferenceDoes) {
  Graph graph;
  const int64_t batch = GetParam().operands[0][0];
  std::vector<Value> operands;
  for (Shape shape : GetParam().operands) {
    const std::string name = absl::StrCat(operands.size());
    const bool has_rows = shape[0] == batch && shape.size() > 1;
    const Value rows = has_rows ? graph.Input("x" + name, {DType::kFloat32, shape}) : Value();
    if (has_rows) shape[0] = 1;
    const Value weight = graph.Weight("w" + name, shape, {});
    operands.push_back(has_rows ? rows * weight : weight);
  }
  graph.Output("y", GetParam().build(operands));
  const Training training = {graph, MeanSquaredError{}, Sgd{.lr = 0.01}};
  ASSERT_OK_AND_ASSIGN(const Module step, BuildTrainingStep(training));
  const int microbatches = SplitBatch(step, batch).ok() ? 2 : 1;
  ExpectAsUnsplit({training},
                  {{{1, 2}, {2, microbatches}},
                   {{1, 4}, {.microbatches = microbatches, .meshes = {{2, 2}}}, 0, /*scramble=*/1},
                   {{1, 3}, {1, microbatches}, 0, /*scramble=*/2},
                   LoweredForGpus({{1, 1}, {1, 1}})});
}

INSTANTIATE_TEST_SUITE_P(Table, CompiledOpTest, testing::ValuesIn(OpCases()),
                         testing::PrintToStringParamName());

// Layers over [batch, length, width] that read any earlier layers, and often reuse a weight.
class RandomModel {
 public:
  explicit RandomModel(unsigned seed) : random_(seed), batch_(3 + Pick(6)) {
    values_.push_back(graph_.Input("x", {DType::kFloat32, {batch_, kLength, kWidth}}));
    ids_ = graph_.Input("ids", {DType::kInt64, {batch_, kLength}});
    Value last = Linear(values_[0], Weight({kWidth, kWidth}));
    for (int layers = 4 + Pick(8); layers > 0; --layers) {
      values_.push_back(last);
      last = Tanh(Layer(Pick(3) == 0 ? Earlier() + last : last));
    }
    graph_.Output("y", Linear(last, Weight({kWidth, kWidth})));
  }

  Training MakeTraining() {
    const std::array<Loss, 3> losses = {CrossEntropy{}, NextToken{}, MeanSquaredError{}};
    return {graph_, losses[Pick(3)], Sgd{.lr = 0.1, .weight_decay = 0.1 * Pick(2)},
            /*clip_norm=*/0.5 * Pick(2),
            /*freeze=*/Pick(4) == 0 && weight_count_ > 3 ? "^w0$" : ""};
  }

  TestLayout MakeLayout() {
    TestLayout layout = MakePipeline({1 + Pick(2), 1 + Pick(3)});
    const bool has_rows = batch_ >= layout.mesh.hosts * layout.mesh.devices_per_host;
    if (Pick(3) > 0)
      layout.parallelism.sharding = has_rows ? static_cast<Sharding>(Pick(4)) : Sharding::kTensor;
    return layout;
  }

  TestLayout MakeScrambledLayout() {
    TestLayout layout = MakePipeline({1 + Pick(2), 2 + Pick(5)});
    layout.scramble = random_();
    return layout;
  }

 private:
  static constexpr int64_t kLength = 3;
  static constexpr int64_t kWidth = 4;

  int Pick(int64_t choices) { return static_cast<int>(random_() % choices); }

  TestLayout MakePipeline(VirtualMesh::LocalShape mesh) {
    const auto schedule = static_cast<Schedule>(Pick(5));
    const int meshes = 1 + Pick(std::min(mesh.hosts * mesh.devices_per_host, 3));
    return {mesh,
            {.stages = SharesMeshes(schedule) ? 2 * meshes : meshes,
             .microbatches = 1 + Pick(batch_),
             .schedule = schedule,
             .recompute = static_cast<Recompute>(Pick(2))}};
  }

  Value Earlier() { return values_[Pick(std::ssize(values_))]; }

  Value Weight(const Shape& shape) {
    std::vector<Value>& same_shape = weights_[shape];
    if (!same_shape.empty() && Pick(3) == 0) return same_shape[Pick(std::ssize(same_shape))];
    return same_shape.emplace_back(graph_.Weight(absl::StrCat("w", weight_count_++), shape, {}));
  }

  static Value Heads(Value x) { return SwapAxes(Reshape(x, {x.dim(0), kLength, 2, -1}), 1, 2); }

  static Value PackedAttention(Value packed) {
    const auto part = [&](int i) { return Heads(Slice(packed, 2, i * kWidth, (i + 1) * kWidth)); };
    return Reshape(SwapAxes(Attention(part(0), part(1), part(2)), 1, 2), {-1, kLength, kWidth});
  }

  Value Layer(Value x) {
    const Value other = Earlier();
    const Value vector = Weight({kWidth});
    const Value matrix = Weight({kWidth, kWidth});
    const Value row_index = Cast(Iota(ModuleOf(graph_), {batch_, 1, 1}), DType::kFloat32);
    switch (Pick(18)) {
      case 0:
        return Linear(x, matrix, vector);
      case 1:  // A value that depends only on weights.
        return MatMul(x, Tanh(MatMul(matrix, Weight({kWidth, kWidth}))) + matrix);
      case 2:
        return LayerNorm(x, vector, Weight({kWidth}), 0.1) * other;
      case 3:
        return Concat({Slice(x, 2, 1, kWidth), Slice(other, 2, 0, 1)}, 2);
      case 4:
        return Reshape(
            SwapAxes(Attention(Heads(x), Heads(other), Heads(x * vector), {.causal = true}), 1, 2),
            x.shape());
      case 5:
        return x + Embedding(matrix, ids_);
      case 6:  // The batch is not the first dimension.
        return SwapAxes(Softmax(Linear(SwapAxes(x, 0, 1), matrix)) + SwapAxes(other, 0, 1), 0, 1);
      case 7:  // A class token.
        return Concat({Broadcast(vector, {batch_, 1, kWidth}), Slice(x, 1, 1, kLength)}, 1);
      case 8:  // Two weight-free sums over rows, one after the other.
        return x * Mean(Abs(values_[0] - Mean(values_[0], {0})), {0, 1});
      case 9:
        return x + Sin(row_index) * vector;
      case 10:
        return x * graph_.Constant(RandomArray(x.type(), random_).ToTensor()) + other;
      case 11:  // Values without a gradient that may cross stages.
        return Select(Less(other, ScalarLike(x, 0.125)), x, x * 0.5);
      case 12:
        return CumSum(x, 1, /*reverse=*/false) - Mean(other, {2});
      case 13:  // A rotary embedding.
        return x * Cos(vector) +
               Concat({-Slice(x, 2, 2, kWidth), Slice(x, 2, 0, 2)}, 2) * Sin(vector);
      case 14:  // Norms and products around a residual.
        return x + Linear(RmsNorm(x, vector, 0.1), matrix) +
               Linear(LayerNorm(other, vector, vector, 0.1), matrix, vector);
      case 15:
        return x + PackedAttention(Linear(x, Weight({3 * kWidth, kWidth})));
      case 16:  // A gate, whose two gradients read the same tensors.
        return Sigmoid(Linear(x, matrix)) * Linear(other, Weight({kWidth, kWidth}));
      default:
        return Gelu(x * vector) + MatMul(MatMul(x, SwapAxes(other, 1, 2)), x) * 0.25;
    }
  }

  std::mt19937 random_;
  int64_t batch_;
  Graph graph_;
  Value ids_;
  std::vector<Value> values_;
  std::map<Shape, std::vector<Value>> weights_;
  int weight_count_ = 0;
};

class RandomGraphTest : public testing::TestWithParam<unsigned> {};

TEST_P(RandomGraphTest, SplitEqualsUnsplit) {
  RandomModel model(GetParam());
  const TrainingCase training_case = {.training = model.MakeTraining(), .seed = GetParam()};
  ExpectAsUnsplit(training_case,
                  {model.MakeLayout(), model.MakeScrambledLayout(), model.MakeScrambledLayout()});
}

TEST_P(RandomGraphTest, MergedKernelsEqualUnsplit) {
  RandomModel model(GetParam());
  const TrainingCase training_case = {.training = model.MakeTraining(), .seed = GetParam()};
  ExpectAsUnsplit(
      training_case,
      {LoweredForGpus({{1, 1}, {1, 1}}),
       LoweredForGpus(GetParam() % 2 == 0 ? model.MakeLayout() : model.MakeScrambledLayout())});
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomGraphTest, testing::Range(0U, 100U));

TEST(ShardedLoss, AWholeRowOfDevicesMayHaveNoClass) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {2, 3}});
  graph.Output("y", Linear(x, graph.Weight("w", {2, 3}, {})));
  std::vector<TestLayout> layouts;
  for (unsigned seed = 0; seed < 12; ++seed) {
    layouts.push_back({{1, 6}, {.microbatches = 1, .meshes = {{3, 2}}}, 0, seed});
  }
  ExpectAsUnsplit({{graph, CrossEntropy{}, Sgd{.lr = 0.1}}}, layouts);
}

Training SmallGpt(int64_t hidden, int64_t batch) {
  return {
      BuildGpt({.layers = 4, .hidden = hidden, .heads = 4, .seq = 5, .vocab = 11}, batch).value(),
      CrossEntropy{}, Sgd{.lr = 0.01}};
}

TEST(ShardedGpt, AnyShardingEqualsUnsplit) {
  std::vector<TestLayout> layouts;
  for (unsigned seed = 0; seed < 8; ++seed) layouts.push_back({{2, 3}, {1 + seed % 2, 2}, 0, seed});
  for (const Sharding sharding : {Sharding::kTensor, Sharding::kZero1, Sharding::kZero3}) {
    layouts.push_back(
        LoweredForGpus({{1, 2}, {.stages = 1, .microbatches = 1, .sharding = sharding}}));
  }
  ExpectAsUnsplit({SmallGpt(8, 5)}, layouts);
}

// With a vocabulary whose tiles need gaps. In fp8, the second step has the scales that the first
// found.
TEST(ShardedGpt, MergedKernelsFollowThePlainOnesInNarrowFloats) {
  const Graph model =
      BuildGpt({.layers = 2, .hidden = 16, .heads = 2, .seq = 5, .vocab = 1003}, 4).value();
  const std::vector<TestLayout> layouts = {
      {{1, 1}, {1, 1}},
      {{1, 2}, {.stages = 1, .microbatches = 1, .sharding = Sharding::kTensor}},
      {{1, 2}, {.stages = 1, .microbatches = 2, .sharding = Sharding::kZero3}},
      {{2, 1},
       {.stages = 2,
        .microbatches = 3,
        .schedule = Schedule::kZeroBubbleH1,
        .recompute = Recompute::kAll}}};
  for (const auto& [precision, error] :
       {std::pair(Precision::kBFloat16, 0x1p-8), {Precision::kFloat8, 0x1p-6}}) {
    const TrainingCase training_case = {
        {.model = model, .optimizer = Sgd{.lr = 0.01}, .precision = precision}};
    for (const TestLayout& layout : layouts) {
      SCOPED_TRACE(layout.ToString());
      ASSERT_OK_AND_ASSIGN(const Outcome want, Train(training_case, layout));
      ASSERT_OK_AND_ASSIGN(const Outcome got, Train(training_case, LoweredForGpus(layout)));
      for (size_t i = 0; i < want.steps.size(); ++i) {
        EXPECT_NEAR(got.steps[i].loss / want.steps[i].loss, 1, error);
        EXPECT_NEAR(got.steps[i].grad_norm / want.steps[i].grad_norm, 1, error);
      }
    }
  }
}

TEST(ShardedGpt, StateThatExceedsOneDeviceTrainsOnFour) {
  const TrainingCase training_case = {SmallGpt(96, 2)};
  constexpr int64_t kWeightBytes = int64_t{4} * 12 * 96 * 96 * sizeof(float);
  EXPECT_TRUE(IsRefused(Train(training_case, {{1, 1}, {}, kWeightBytes}), "no plan fits"));
  ExpectAsUnsplit(training_case, {{{2, 2}, {}, kWeightBytes}});
}

}  // namespace
}  // namespace pipeshard
