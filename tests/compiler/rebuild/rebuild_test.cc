#include "pipeshard/compiler/rebuild/rebuild.h"

#include <cmath>
#include <random>

#include "pipeshard/compiler/ops/internal.h"
#include "tests/compiler/import/onnx/support.h"

namespace pipeshard {
namespace {

constexpr double kLowest = -3.4e38;

class RebuildTest : public testing::Test {
 protected:
  Value Random(const std::string& name, const Shape& shape) {
    std::vector<float> values(NumElements(shape));
    for (float& value : values) value = std::normal_distribution<float>()(random_);
    data_[name] = Tensor::Floats(shape, values);
    return graph_.Input(name, {DType::kFloat32, shape});
  }
  Value Number(double number) { return Scalar(ModuleOf(graph_), DType::kFloat32, number); }

  // Whether the key is at most `ahead` positions after the query.
  Value Sees(int64_t queries, int64_t keys, double ahead = 0) {
    Module& module = ModuleOf(graph_);
    return LessEqual(Iota(module, {keys}), Reshape(Iota(module, {queries}), {queries, 1}) + ahead);
  }
  Value Bias(Value seen, double fill) { return Select(seen, Number(0), Number(fill)); }
  // In row 0 the first key is padding, so under a causal mask the first query sees nothing.
  Value Padding() {
    data_["mask"] = Tensor::Integers({2, 1, 1, 5}, {0, 1, 1, 1, 1, 1, 1, 1, 0, 0});
    return Cast(graph_.Input("mask", data_["mask"].type()), DType::kBool);
  }
  Value Scores() { return MatMul(query_, SwapAxes(key_, -1, -2)); }
  Value Attend(Value scores) { return MatMul(Softmax(scores), value_); }

  Module Rebuilt(Value output) {
    ModuleOf(graph_).tables().outputs.clear();
    graph_.Output("y", output);
    EXPECT_OK(graph_.status());
    return Rebuild(ModuleOf(graph_));
  }

  // Checks that the elements stay, and gives the output's op with the shapes of its operands.
  std::string LastOp(Value output) {
    const Module rebuilt = Rebuilt(output);
    EXPECT_OK(rebuilt.status());
    EXPECT_TRUE(AreClose(*Forward(rebuilt, data_), *Forward(ModuleOf(graph_), data_), 1e-5));
    return Describe(rebuilt);
  }

  static std::string Describe(const Module& module) {
    const Node& node = module.producer(module.tables().outputs[0].value);
    std::string text = node.op->ToString();
    for (size_t i = 1; i < node.operands.size(); ++i) {
      absl::StrAppend(&text, " ", ShapeToString(module.value(node.operands[i]).type.shape));
    }
    return text;
  }

  Graph graph_;
  NamedTensors data_;
  std::mt19937 random_{1};
  const Value query_ = Random("query", {2, 4, 5, 3});
  const Value key_ = Random("key", {2, 4, 5, 3});
  const Value value_ = Random("value", {2, 4, 5, 3});
  const std::string heads_ = " [2,4,5,3] [2,4,5,3]";
};

TEST_F(RebuildTest, ScalesAreGatheredFromEveryPlace) {
  const Value scores = MatMul(query_ * 0.5, SwapAxes(key_ * 4, -1, -2) * 0.5) / Number(4);
  EXPECT_EQ(LastOp(Attend(scores)), "attention(0.25)" + heads_);
  EXPECT_EQ(LastOp(Attend((Scores() + Random("bias", {4, 5, 5})) * 0.5)),
            "attention(0.5)" + heads_ + " [1,4,5,5]");
}

TEST_F(RebuildTest, EveryFormOfACausalMaskBecomesTheFlag) {
  const std::string causal = "attention(1,causal)" + heads_;
  const Value seen = Sees(5, 5);
  EXPECT_EQ(LastOp(Attend(Scores() + Bias(seen, -INFINITY))), causal);
  EXPECT_EQ(LastOp(Attend(Bias(seen, kLowest) + Scores())), causal);
  EXPECT_EQ(LastOp(Attend(Scores() + (Number(1) - Cast(seen, DType::kFloat32)) * kLowest)), causal);
  EXPECT_EQ(LastOp(Attend(Select(seen, Scores(), Number(kLowest)))), causal);
  EXPECT_EQ(LastOp(Attend(Select(Not(seen), Number(-INFINITY), Scores()))), causal);
  EXPECT_EQ(LastOp(Attention(query_, key_, value_, {.scale = 1, .mask = seen})), causal);
}

TEST_F(RebuildTest, OtherMasksStay) {
  const std::string masked = "attention(1)" + heads_ + " [1,1,5,5]";
  EXPECT_EQ(LastOp(Attend(Scores() + Bias(Sees(5, 5, 1), -INFINITY))), masked);
  EXPECT_EQ(LastOp(Attend(Scores() + Bias(Sees(5, 5), -5))), masked);
  EXPECT_EQ(LastOp(Attend(Scores() + Bias(Sees(5, 5, -1), kLowest))), masked);
  EXPECT_EQ(LastOp(Attend(Scores() + Bias(Sees(5, 5, 4), kLowest))), "attention(1)" + heads_);
}

TEST_F(RebuildTest, AQueryThatSeesNoKeyKeepsItsResult) {
  const Value padding = Padding();
  const Value weights = Softmax(Scores() + Bias(Minimum(Sees(5, 5), padding), -INFINITY));
  EXPECT_EQ(LastOp(MatMul(Select(IsNan(weights), Number(0), weights), value_)),
            "attention(1,causal)" + heads_ + " [2,1,5,5]");
  // With finite masks it weighs later keys too.
  EXPECT_EQ(LastOp(Attend(Scores() + Bias(Sees(5, 5), kLowest) + Bias(padding, kLowest))),
            "attention(1)" + heads_ + " [2,1,5,5]");
  EXPECT_EQ(LastOp(Attend(Select(padding, Scores(), Number(kLowest)))),
            "attention(1)" + heads_ + " [2,1,1,5]");
}

TEST_F(RebuildTest, SoftCapsAndSinksJoinTheAttention) {
  const Value capped = Tanh(Scores() * 0.25) * 2;
  EXPECT_EQ(LastOp(Attend(capped + Bias(Sees(5, 5), kLowest))),
            "attention(0.5,causal,cap 2)" + heads_);
  const Value sinks = Broadcast(Random("sinks", {4, 1, 1}), {2, 4, 5, 1});
  const Value weights = Slice(Softmax(Concat({Scores(), sinks}, 3)), 3, 0, 5);
  EXPECT_EQ(LastOp(MatMul(weights, value_)), "attention(1,sinks)" + heads_ + " [1,4,1,1]");
  const Value first = Slice(Softmax(Concat({sinks, Scores()}, 3)), 3, 1, 6);
  EXPECT_EQ(LastOp(MatMul(first, value_)), "attention(1,sinks)" + heads_ + " [1,4,1,1]");
  // A cap after the mask lets hidden keys back in.
  EXPECT_EQ(LastOp(Attend(Tanh(Scores() + Bias(Sees(5, 5), kLowest)))), "matmul(NN) [2,4,5,3]");
}

TEST_F(RebuildTest, TheLengthsMayDiffer) {
  for (int64_t keys : {1, 3, 8}) {
    const Value key = Random(absl::StrCat("key", keys), {2, 4, keys, 3});
    const Value scores = MatMul(query_, SwapAxes(key, -1, -2)) + Bias(Sees(5, keys), -INFINITY);
    EXPECT_THAT(LastOp(MatMul(Softmax(scores), key)), testing::StartsWith("attention(1"));
  }
}

TEST_F(RebuildTest, ALongCausalMaskIsNeverBuilt) {
  constexpr int64_t kLength = 1 << 16;  // The mask would take 32 GiB.
  const Value x = graph_.Input("long", {DType::kFloat32, {1, 2, kLength, 4}});
  const Value scores = MatMul(x, SwapAxes(x, -1, -2)) + Bias(Sees(kLength, kLength), kLowest);
  EXPECT_EQ(Describe(Rebuilt(MatMul(Softmax(scores), x))),
            "attention(1,causal) [1,2,65536,4] [1,2,65536,4]");
}

TEST_F(RebuildTest, RepeatedHeadsBecomeGroups) {
  const auto attend = [&](const Shape& distinct, const Shape& repeated) {
    const Value heads = Random("heads" + ShapeToString(distinct), distinct);
    const Value key = Reshape(Broadcast(heads, repeated), key_.shape());
    return LastOp(MatMul(Softmax(MatMul(query_, SwapAxes(key, -1, -2))), key));
  };
  EXPECT_EQ(attend({2, 2, 1, 5, 3}, {2, 2, 2, 5, 3}), "attention(1) [2,2,5,3] [2,2,5,3]");
  EXPECT_EQ(attend({2, 1, 1, 5, 3}, {2, 1, 4, 5, 3}), "attention(1) [2,1,5,3] [2,1,5,3]");
  // Heads that take turns are no groups.
  EXPECT_EQ(attend({2, 1, 2, 5, 3}, {2, 2, 2, 5, 3}), "attention(1)" + heads_);
}

TEST_F(RebuildTest, AttentionWithoutAHeadAxis) {
  const Value x = Random("x", {2, 5, 3});
  const Value y = MatMul(Softmax(MatMul(x, SwapAxes(x, 1, 2)) + Random("bias", {2, 1, 5})), x);
  EXPECT_EQ(LastOp(y), "reshape");
  EXPECT_EQ(CountOps(Rebuilt(y), "attention"), 1);
}

TEST_F(RebuildTest, Norms) {
  const Value scale = Random("scale", {3});
  const Value bias = Random("bias", {3});
  const auto deviation = [](Value x, int axis) { return Sqrt(Mean(x * x, {axis}) + 0.25); };
  const Value centered = query_ - Mean(query_, {-1});
  EXPECT_EQ(LastOp(scale * (query_ * (Number(1) / deviation(query_, -1)))), "rms_norm(0.25) [3]");
  EXPECT_EQ(LastOp(centered / deviation(centered, -1) * scale + bias), "layer_norm(0.25) [3] [3]");
  EXPECT_EQ(LastOp((centered / deviation(centered, -1) + bias) * scale), "mul [3]");
  EXPECT_EQ(LastOp(query_ / deviation(query_, -1) * scale + bias), "add [3]");
  EXPECT_EQ(LastOp(query_ / deviation(query_, 2)), "div [2,4,1,3]");
  EXPECT_EQ(LastOp(query_ / deviation(key_, -1)), "div [2,4,5,1]");
  EXPECT_EQ(LastOp(query_ / Sqrt(Sum(query_ * query_, {-1}))), "div [2,4,5,1]");
}

TEST_F(RebuildTest, OnlyGpt2sGeluIsRebuilt) {
  const auto gelu = [&](double cubic) {
    const Value inner = (query_ + Pow(query_, Number(3)) * cubic) * 0.7978845608;
    return query_ * 0.5 * (Tanh(inner) + 1);
  };
  EXPECT_EQ(LastOp(gelu(0.044715)), "mul [2,4,5,3]");
  EXPECT_EQ(CountOps(Rebuilt(gelu(0.044715)), "tanh"), 0);
  EXPECT_EQ(CountOps(Rebuilt(gelu(0.0447)), "tanh"), 1);
}

}  // namespace
}  // namespace pipeshard
