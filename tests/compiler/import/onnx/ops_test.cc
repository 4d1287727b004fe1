// The meaning of ONNX's ops and attributes, on small models.
#include <cmath>

#include "absl/strings/str_join.h"
#include "tests/compiler/import/onnx/support.h"

namespace pipeshard {
namespace {

using Nodes = std::vector<std::string>;

// x is [[-2, -0.5, 0], [1, 3, 1.5]], and n is [[7, -7, 0], [1, 2, 2]].
ModelBuilder ModelOf(const Nodes& nodes, int opset = 23) {
  ModelBuilder model(opset);
  model.Input("x", Tensor::Floats({2, 3}, {-2, -0.5, 0, 1, 3, 1.5}));
  model.Input("n", Tensor::Integers({2, 3}, {7, -7, 0, 1, 2, 2}));
  for (const std::string& node : nodes) model.Node(node);
  return model;
}

struct Example {
  Nodes nodes;
  Shape shape;
  std::vector<double> values;
  int opset = 23;
};

void ExpectResults(const std::vector<Example>& examples) {
  for (const Example& example : examples) {
    SCOPED_TRACE(absl::StrJoin(example.nodes, "; "));
    ASSERT_OK_AND_ASSIGN(const Array result, ModelOf(example.nodes, example.opset).Run());
    EXPECT_EQ(result.type.shape, example.shape);
    EXPECT_THAT(result.values, testing::Pointwise(testing::DoubleNear(1e-4), example.values));
  }
}

TEST(OnnxOps, Arithmetic) {
  ExpectResults({
      {{"y = Div(n, 2)"}, {2, 3}, {3, -3, 0, 0, 1, 1}},
      {{"y = Mod(n, 3)"}, {2, 3}, {1, 2, 0, 1, 2, 2}},
      {{"y = Mod(n, -3)"}, {2, 3}, {-2, -1, 0, -2, -1, -1}},
      {{"y = Mod(n, 3) fmod=1"}, {2, 3}, {1, -1, 0, 1, 2, 2}},
      {{"y = Pow(n, 3)"}, {2, 3}, {343, -343, 0, 1, 8, 8}},
      {{"y = Pow(x, 2)"}, {2, 3}, {4, 0.25, 0, 1, 9, 2.25}},
      {{"y = Floor(x)"}, {2, 3}, {-2, -1, 0, 1, 3, 1}},
      {{"y = Ceil(x)"}, {2, 3}, {-2, 0, 0, 1, 3, 2}},
      {{"y = Round(x)"}, {2, 3}, {-2, 0, 0, 1, 3, 2}},
      {{"y = Mod(x, 1.25) fmod=1"}, {2, 3}, {-0.75, -0.5, 0, 1, 0.5, 0.25}},
      {{"y = Sign(x)"}, {2, 3}, {-1, -1, 0, 1, 1, 1}},
      {{"y = Cast(x) to=6"}, {2, 3}, {-2, 0, 0, 1, 3, 1}},
      {{"y = Clip(x, , 1.0)"}, {2, 3}, {-2, -0.5, 0, 1, 1, 1}},
      {{"y = Clip(x, 2.0, 1.0)"}, {2, 3}, {1, 1, 1, 1, 1, 1}},
      {{"y = Mean(x, x, 3.0, 1.0)"}, {2, 3}, {0, 0.75, 1, 1.5, 2.5, 1.75}},
      {{"a = Greater(x, 0.0)", "b = GreaterOrEqual(n, 2)", "y = Xor(a, b)"},
       {2, 3},
       {1, 0, 0, 1, 0, 0}},
      {{"a = Div(1.0, x)", "y = IsInf(a) detect_negative=0"}, {2, 3}, {0, 0, 1, 0, 0, 0}},
      {{"a = Sqrt(x)", "y = IsNaN(a)"}, {2, 3}, {1, 1, 0, 0, 0, 0}},
  });
}

TEST(OnnxOps, Activations) {
  ExpectResults({
      {{"y = LeakyRelu(x) alpha=0.5"}, {2, 3}, {-1, -0.25, 0, 1, 3, 1.5}},
      {{"y = Elu(x) alpha=2.0"}, {2, 3}, {-1.72933, -0.78694, 0, 1, 3, 1.5}},
      {{"y = HardSwish(x)"}, {2, 3}, {-0.33333, -0.20833, 0, 0.66667, 3, 1.125}},
      {{"y = Softplus(x)"}, {2, 3}, {0.12693, 0.47408, 0.69315, 1.31326, 3.04859, 1.70141}},
      {{"y = Gelu(x) approximate=tanh"}, {2, 3}, {-0.0454, -0.15429, 0, 0.84119, 2.99636, 1.39957}},
  });
}

TEST(OnnxOps, Shapes) {
  ExpectResults({
      {{"y = Shape(x) start=-1"}, {1}, {3}},
      {{"y = Size(x)"}, {}, {6}},
      {{"y = Range(10, 3, -3)"}, {3}, {10, 7, 4}},
      {{"y = ConstantOfShape([1 2])"}, {1, 2}, {0, 0}},
      {{"y = Reshape(n, [0 1 -1])"}, {2, 1, 3}, {7, -7, 0, 1, 2, 2}},
      {{"y = Reshape([], [1099511627776 0]) allowzero=1"}, {int64_t{1} << 40, 0}, {}},
      {{"y = Flatten(n) axis=2"}, {6, 1}, {7, -7, 0, 1, 2, 2}},
      {{"a = Unsqueeze(n, [-1 0])", "y = Squeeze(a, [0])"}, {2, 3, 1}, {7, -7, 0, 1, 2, 2}},
      {{"y = Unsqueeze(n) axes=[1]"}, {2, 1, 3}, {7, -7, 0, 1, 2, 2}, 11},
      {{"y = Transpose(n)"}, {3, 2}, {7, 1, -7, 2, 0, 2}},
      {{"y = Expand([4 5], [2 1])"}, {2, 2}, {4, 5, 4, 5}},
      {{"y = Tile(n, [1 2])"}, {2, 6}, {7, -7, 0, 7, -7, 0, 1, 2, 2, 1, 2, 2}},
      {{"y = Pad(n, [0 1 0 -2], 9)"}, {2, 2}, {9, 7, 9, 1}},
      {{"y = Pad([1 2 3], [5 1]) mode=reflect"}, {9}, {2, 1, 2, 3, 2, 1, 2, 3, 2}},
      {{"y = Pad([1 2 3], [-1 2]) mode=edge"}, {4}, {2, 3, 3, 3}},
      {{"y = Pad([1 2 3], [1 4]) mode=wrap"}, {8}, {3, 1, 2, 3, 1, 2, 3, 1}},
      {{"y = Trilu(n, 1)"}, {2, 3}, {0, -7, 0, 0, 0, 2}},
      {{"y = Trilu(n) upper=0"}, {2, 3}, {7, 0, 0, 1, 2, 0}},
  });
}

TEST(OnnxOps, SlicesAndLookups) {
  ExpectResults({
      {{"y = Slice(n, [-2], [99], [1])"}, {2, 2}, {-7, 0, 2, 2}},
      {{"y = Slice(n, [0], [3], [1], [2])"}, {2, 2}, {7, 0, 1, 2}},
      {{"y = Slice(n, [-1], [-99], [1], [-1])"}, {2, 3}, {0, -7, 7, 2, 2, 1}},
      {{"y = Slice(n, [2], [1], [1])"}, {2, 0}, {}},
      {{"a = Concat(x, x) axis=1", "y = Slice(a, [4], [6], [1])"}, {2, 2}, {-0.5, 0, 3, 1.5}},
      {{"a = Concat(x, x) axis=1", "y = Slice(a, [2], [4], [1])"}, {2, 2}, {0, -2, 1.5, 1}},
      {{"a, y = Split(n) axis=1 num_outputs=2"}, {2, 1}, {0, 2}},
      {{"a, y = Split(n, [1 2]) axis=1"}, {2, 2}, {-7, 0, 2, 2}},
      {{"s = SplitToSequence(n) axis=1 keepdims=0", "y = SequenceAt(s, -2)"}, {2}, {-7, 2}},
      {{"i = Reshape([1 1 1 2], [1 2 2])", "u = Reshape([8 9], [1 2])", "y = ScatterND(n, i, u)"},
       {2, 3},
       {7, -7, 0, 1, 8, 9}},
      {{"y = Gather(n, -1) axis=1"}, {2}, {0, 2}},
      {{"y = Gather(n, [-1 0]) axis=1"}, {2, 2}, {0, 7, 2, 1}},
      {{"i = Reshape([1 0 -1], [1 3])", "y = GatherElements(n, i)"}, {1, 3}, {1, -7, 2}},
      {{"i = Reshape([1 0 0 -2], [2 2])", "y = GatherND(n, i)"}, {2}, {1, -7}},
      {{"i = Reshape([1 0], [2 1])", "y = GatherND(n, i) batch_dims=1"}, {2}, {-7, 1}},
      {{"i = Reshape([0 1], [2 1])", "y = GatherND(n, i)"}, {2, 3}, {7, -7, 0, 1, 2, 2}},
  });
}

TEST(OnnxOps, Reductions) {
  ExpectResults({
      {{"y = ReduceSum(n, [1]) keepdims=0"}, {2}, {0, 5}},
      {{"y = ReduceSum(n) noop_with_empty_axes=1"}, {2, 3}, {7, -7, 0, 1, 2, 2}},
      {{"y = ReduceMean(x)"}, {1, 1}, {0.5}},
      {{"y = ReduceMin(x) axes=[-1]"}, {2, 1}, {-2, 1}, 13},
      {{"y = ReduceMax(n, [0])"}, {1, 3}, {7, 2, 2}},
      {{"y = ReduceProd(x, [1])"}, {2, 1}, {0, 4.5}},
      {{"y = ReduceL2(x, [1])"}, {2, 1}, {2.06155, 3.5}},
      {{"y = ReduceLogSumExp(x, [0])"}, {1, 3}, {1.04859, 3.02975, 1.70141}},
      {{"y = LpNormalization(x) p=1"}, {2, 3}, {-0.8, -0.2, 0, 0.18182, 0.54545, 0.27273}},
      {{"y = ArgMax(n) axis=1"}, {2, 1}, {0, 1}},
      {{"y = ArgMax(n) axis=1 select_last_index=1 keepdims=0"}, {2}, {0, 2}},
      {{"y = CumSum(n, 1) exclusive=1 reverse=1"}, {2, 3}, {-7, 0, 0, 4, 2, 0}},
      {{"y = Softmax(x) axis=0"}, {2, 3}, {0.04743, 0.02931, 0.18243, 0.95257, 0.97069, 0.81757}},
      {{"a = Mul(x, 0.0)", "b = Softmax(a) axis=0", "y = ReduceSum(b)"}, {1, 1}, {1}, 11},
      {{"a = Mul(x, 100.0)", "y = LogSoftmax(a)"}, {2, 3}, {-200, -50, 0, -200, 0, -150}},
  });
}

TEST(OnnxOps, Layers) {
  ExpectResults({
      {{"y = Gemm(x, x, 1.0) transB=1 alpha=2.0 beta=0.5"}, {2, 2}, {9, -6.5, -6.5, 25}},
      {{"y = LayerNormalization(x, 2.0, 1.0) axis=0 epsilon=1.5"},
       {2, 3},
       {-1.5, 0, 0.5, 1.5, 3.5, 2}},
      {{"y = RMSNormalization(x, 4.0) axis=0 epsilon=1.25"}, {2, 3}, {-4, -1, 0, 2, 6, 3}},
      {{"c = Cast([1 2 3]) to=1", "v = Expand(3.0, [3])",
        "y = BatchNormalization(x, c, c, c, v) epsilon=1.0"},
       {2, 3},
       {-0.5, -0.5, -1.5, 1, 3, 0.75}},
      {{"y = Einsum(x, x, x) equation=ij,kj,kl->l"}, {3}, {7.25, 25.875, 13.125}},
      {{"y = SoftmaxCrossEntropyLoss(x, [-100 -100])"}, {}, {0}},
      {{"a = Reshape(x, [1 1 6])", "c = Expand(0.0, [1 1 2])", "s = Expand(1.0, [1 1 2])",
        "y = RotaryEmbedding(a, c, s) num_heads=1 rotary_embedding_dim=4"},
       {1, 1, 6},
       {0, -1, -2, -0.5, 3, 1.5}},
      {{"a = Reshape(x, [1 1 1 6])", "c = Expand(0.0, [5 3])", "s = Expand(1.0, [5 3])",
        "p = Reshape([4], [1 1])", "y = RotaryEmbedding(a, c, s, p) interleaved=1"},
       {1, 1, 1, 6},
       {0.5, -2, -1, 0, -1.5, 3}},
      {{"a = Unsqueeze(x, [2])",
        "y = Attention(a, a, a) q_num_heads=1 kv_num_heads=1 scale=0.0 is_causal=1"},
       {2, 3, 1},
       {-2, -1.25, -0.83333, 1, 2, 1.83333}},
  });
}

TEST(OnnxOps, Images) {
  const std::string image = "a = Reshape(x, [1 1 2 3])";
  ExpectResults({
      {{image, "y = Resize(a, , , [1 1 1 5]) mode=linear"},
       {1, 1, 1, 5},
       {-0.5, 0.2, 1.25, 0.95, 0.75}},
      {{image, "y = MaxPool(a) kernel_shape=[1,2] strides=[1,2] ceil_mode=1"},
       {1, 1, 2, 2},
       {-0.5, 0, 3, 1.5}},
      {{"a = Reshape(x, [1 2 3])", "w = Expand(1.0, [2 1 2])",
        "y = ConvTranspose(a, w) strides=[2] pads=[1,0] output_padding=[1] group=2"},
       {1, 2, 6},
       {-2, -0.5, -0.5, 0, 0, 0, 1, 3, 3, 1.5, 1.5, 0}},
  });
}

TEST(OnnxOps, WhatCannotBeComputedIsRefused) {
  const std::vector<std::pair<Nodes, std::string>> refusals = {
      {{"a = Reshape(x, [1 1 1 1 2 3])", "y = Conv(a, a)"}, "only 1-D to 3-D"},
      {{"a = Reshape(x, [1 2 3])", "y = Conv(a, a) group=3"}, "do not divide into 3 groups"},
      {{"a = Reshape(x, [1 2 3])", "y = MaxPool(a) kernel_shape=[4]"}, "larger than the padded"},
      {{"y = Resize(x, , , [2 2]) antialias=1"}, "antialias"},
      {{"y = Relu(x) leak=1"}, "Relu node 'y': its attribute 'leak' is not supported"},
      {{"y = Add(x)"}, "cannot take 1 inputs"},
      {{"y = Add(x, n)"}, "float32[2,3], int64[2,3]"},
      {{"y = Reshape(x, [4 -1])"}, "cannot become [4,-1]"},
      {{"y = Expand(x, n)"}, "input 'n' must be known when compiling"},
      {{"y = Softmax(x) axis=2"}, "no axis 2"},
      {{"y = Cast(x) to=8"}, "element type 8"},
      {{"y = Pad(x, [0 1 0 1]) mode=mirror"}, "mode 'mirror'"},
      {{"y = Dropout(x, 0.1, 1) seed=3"}, "use --seed"},
      {{"y = Einsum(x, x) equation=ij"}, "one term for each input"},
      {{"y = Einsum(x) equation=ijk"}, "does not label a tensor of rank 2"},
      {{"y = Einsum(x) equation=ij->k"}, "distinct labels"},
      {{"y = Einsum(x, x) equation=ij,jk"}, "different sizes"},
      {{"i = Reshape([1 0], [1 2])", "y = ScatterND(x, i, x)"}, "do not fit the indices"},
      {{"y = SoftmaxCrossEntropyLoss(x, n)"}, "do not fit the scores"},
      {{"a, y = LayerNormalization(x, 1.0)"}, "optional output 'y'"},
      {{"a, y = Split(x, [1 1]) axis=1"}, "do not add up to 3"},
      {{"y = SplitToSequence(x)"}, "'y' must be a tensor"},
      {{"y = Range(0, 9007199254740992, 1)"}, "Range node"},
      {{"i = Reshape([0 3], [1 2])", "y = GatherND(n, i)"}, "out of range"},
  };
  for (const auto& [nodes, message] : refusals)
    EXPECT_TRUE(IsRefused(ModelOf(nodes).Run(), message));
}

TEST(OnnxOps, DropoutThatDoesNothingWarnsOnce) {
  ASSERT_OK_AND_ASSIGN(const Graph graph,
                       ModelOf({"a = Dropout(x, 0.1)", "y = Dropout(a, 0.2, 0)"}).Import());
  EXPECT_THAT(graph.warnings(), testing::ElementsAre(testing::HasSubstr("drop nothing")));
  const ModuleTables& tables = ModuleOf(graph).tables();
  EXPECT_EQ(tables.outputs[0].value, tables.inputs[0].value);
}

TEST(OnnxOps, AnEmbeddingDoesNotCountFromTheEnd) {
  ModelBuilder model = ModelOf({"table = Range(0, 8, 1)", "y = Gather(table, n)"});
  EXPECT_OK(model.Run());
  onnx::StringPair& scope =
      *model.model().mutable_graph()->mutable_node()->rbegin()->add_metadata_props();
  scope.set_key("namespace");
  scope.set_value(": Net/embedding: aten.embedding.default");
  EXPECT_TRUE(IsRefused(model.Run(), "index -7 is out of range"));
}

TEST(OnnxOps, IndexingByTheRowsOwnNumberKeepsRowsApart) {
  const auto rows_are_independent = [](const Nodes& nodes) {
    const absl::StatusOr<Graph> graph = ModelOf(nodes).Import();
    EXPECT_OK(graph);
    return graph.ok() && RowsAreIndependent(ModuleOf(*graph));
  };
  const auto pick = [](const std::string& rows) {
    return Nodes{"r = Unsqueeze(" + rows + ", [1])", "c = ArgMax(n) axis=1",
                 "i = Concat(r, c) axis=1", "y = GatherND(x, i)"};
  };
  EXPECT_TRUE(rows_are_independent({"y = Gather(x, [0 1])"}));
  EXPECT_FALSE(rows_are_independent({"y = Gather(x, [1 0])"}));
  EXPECT_TRUE(rows_are_independent(pick("[0 1]")));
  EXPECT_FALSE(rows_are_independent(pick("[1 0]")));
  ExpectResults({{pick("[0 1]"), {2}, {-2, 3}}, {pick("[1 0]"), {2}, {1, -0.5}}});
}

}  // namespace
}  // namespace pipeshard
