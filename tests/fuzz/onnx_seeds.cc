// Small models, since a change of one field in a large one rarely meets a given op.
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/check.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "tests/compiler/import/onnx/support.h"
#include "tests/fuzz/seeds.h"
#include "tests/fuzz/support.h"

namespace pipeshard::fuzz {
namespace {

// The nodes of a model, with the inputs and weights of ModelOf. Any other op takes only x.
constexpr const char* kNodesOfModels[] = {
    "y = And(b, b)",
    "y = Or(b, b)",
    "y = Xor(b, b)",
    "y = Not(b)",
    "y = Where(b, m, m)",
    "y = ArgMax(x) axis=1 keepdims=0 select_last_index=1",
    "y = Attention(x, x, x) is_causal=1 scale=0.5",
    "y = Attention(s, s, s) q_num_heads=2 kv_num_heads=2",
    "y = AveragePool(x) kernel_shape=[2,2] pads=[1,0,1,0] ceil_mode=1 count_include_pad=1",
    "y = MaxPool(s) kernel_shape=[2] strides=[2] dilations=[1] auto_pad=SAME_UPPER",
    "y = BatchNormalization(x, v, v, v, v) epsilon=0.001",
    "y = BitShift(i, i) direction=LEFT",
    "y = BitwiseAnd(i, i)",
    "y = BitwiseOr(i, i)",
    "y = BitwiseXor(i, i)",
    "y = Cast(x) to=7",
    "c = Cast([3 -2]) to=3; y = Pow(c, 3)",
    "y = Pow(x, 2.5)",
    "y = Clip(x, 0.5, 1.5)",
    "y = Col2Im(s, [3 3], [2 2])",
    "y = Concat(x, x) axis=1",
    "y = Constant() value_ints=[1,2]",
    "y = ConstantOfShape([2 3])",
    "y = Conv(x, w, v) group=1 strides=[2,1] pads=[1,1,0,0] dilations=[1,2]",
    "y = ConvTranspose(x, w) strides=[2,2] output_padding=[1,0] output_shape=[12,12]",
    "y = CumSum(x, 1) exclusive=1 reverse=1",
    "y = DepthToSpace(x) blocksize=2 mode=CRD",
    "y = SpaceToDepth(x) blocksize=2",
    "y = Dropout(x, 0.5)",
    "y = Einsum(x, x) equation=b...ij,b...kj->b...ik",
    "y = Einsum(x) equation=bcii",
    "y = Expand(v, [3 1 4])",
    "y = EyeLike(m) k=1 dtype=7",
    "y = Flatten(x) axis=2",
    "y = Gather(x, i) axis=1",
    "y = Gather(x, [1 2]) axis=2",
    "y = GatherElements(m, i) axis=1",
    "c = Unsqueeze(i, [2]); y = GatherND(s, c) batch_dims=1",
    "y = GatherND(x, [1 2])",
    "y = Gelu(x) approximate=tanh",
    "y = Gemm(m, m, v) transA=1 alpha=0.5 beta=2.5",
    "c = Slice(x, [0], [2], [3]); y = GridSample(x, c) padding_mode=border",
    "y = GroupNormalization(x, v, v) num_groups=2",
    "y = InstanceNormalization(x, v, v)",
    "y = LayerNormalization(m, v, v) axis=1",
    "y = RMSNormalization(m, v) epsilon=0.01",
    "y = LpNormalization(x) p=1 axis=1",
    "c = Reshape(w, [1 16 4]); y = LSTM(s, c, c) layout=1",
    "c = Reshape(w, [1 16 4]); u = Slice(c, [0], [12], [1]); y = GRU(s, u, u) layout=1",
    "c = Reshape(w, [4 4 4]); u = Slice(c, [0], [2]); y = RNN(s, u, u) direction=bidirectional",
    "y = Mod(i, 3) fmod=0",
    "y = NegativeLogLikelihoodLoss(s, i, v) reduction=sum ignore_index=1",
    "y = SoftmaxCrossEntropyLoss(s, i)",
    "y = OneHot(i, 5, [0 1]) axis=1",
    "y = Pad(m, [0 1 0 2], 0.5)",
    "y = Pad(m, [0 2 0 -1]) mode=reflect",
    "y = Pad(m, [1 2 0 1]) mode=wrap",
    "y = Range(1, 9, 2)",
    "y = ReduceSum(x, [1 -1]) keepdims=0",
    "y = ReduceProd(x) axes=[1] noop_with_empty_axes=1",
    "y = Reshape(x, [0 -1 2]) allowzero=0",
    "n = Shape(x) start=1 end=3; c = Mul(n, n); d = Div(c, n); y = Expand(1.5, d)",
    "e = Constant() value_ints=[]; y = Resize(x, e, e, [3 12]) axes=[2,3] nearest_mode=floor",
    "e = Constant() value_ints=[]; y = Resize(x, e, e, [9]) axes=[3] mode=cubic exclude_outside=1",
    "c = Cast([2]) to=1; y = Resize(x, c, c) axes=[2] mode=linear",
    "c = Slice(s, [0], [2], [2]); y = RotaryEmbedding(s, c, c) num_heads=1 interleaved=1",
    "y = ScatterElements(m, i, m) axis=1 reduction=add",
    "c = Reshape([1 2], [2 1]); u = Slice(v, [0], [2]); y = ScatterND(v, c, u)",
    "q = SplitToSequence(x, 2) axis=1; y = SequenceAt(q, -1)",
    "y = Slice(x, [5 0], [0 3], [2 1], [-2 1])",
    "y = Split(x, [4]) axis=1",
    "c = Unsqueeze(x, [1]); y = Squeeze(c, [1])",
    "y = Tile(m, [1 3])",
    "y = Transpose(x) perm=[0,2,3,1]",
    "y = Trilu(x, 1) upper=0",
};

// Without what the node `last` does not need, and without the notes that the importer ignores.
std::string Pruned(onnx::ModelProto model, const std::string& last) {
  onnx::GraphProto& graph = *model.mutable_graph();
  std::set<std::string> needed = {last};
  const auto keep_if = [](auto& list, const auto& is_kept) {
    list.erase(std::remove_if(list.begin(), list.end(), std::not_fn(is_kept)), list.end());
  };
  const auto is_live = [&](const onnx::NodeProto& node) {
    return std::ranges::any_of(node.output(), [&](auto& name) { return needed.contains(name); });
  };
  for (int i = graph.node_size() - 1; i >= 0; --i) {
    onnx::NodeProto& node = *graph.mutable_node(i);
    if (is_live(node)) needed.insert(node.input().begin(), node.input().end());
    keep_if(*node.mutable_metadata_props(), [](const onnx::StringPair& note) {
      return note.key() == "namespace" || absl::EndsWith(note.key(), "fx_node");
    });
  }
  keep_if(*graph.mutable_node(), is_live);
  const auto is_needed = [&](const auto& entry) { return needed.contains(entry.name()); };
  keep_if(*graph.mutable_initializer(), is_needed);
  keep_if(*graph.mutable_value_info(), is_needed);
  graph.clear_output();
  graph.add_output()->set_name(last);
  for (onnx::ValueInfoProto& input : *graph.mutable_input()) {
    for (auto& dim : *input.mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim()) {
      if (dim.has_dim_param()) dim.set_dim_param(kOpenBatch);
    }
  }
  model.DiscardUnknownFields();
  return model.SerializeAsString();
}

onnx::ModelProto ModelOf(absl::string_view nodes) {
  ModelBuilder builder;
  builder.Input("x", DType::kFloat32, {kOpenBatch, "4", "6", "6"})
      .Input("s", DType::kFloat32, {kOpenBatch, "4", "4"})
      .Input("m", DType::kFloat32, {kOpenBatch, "4"})
      .Input("i", DType::kInt64, {kOpenBatch, "4"})
      .Input("b", DType::kBool, {kOpenBatch, "4"});
  builder.Initializer("v", Tensor::Floats({4}, {1, 2, 3, 4}));
  builder.Initializer("w", Tensor(TensorType{DType::kFloat32, {4, 4, 2, 2}}));
  for (const absl::string_view node : absl::StrSplit(nodes, "; ")) builder.Node(std::string(node));
  return builder.model();
}

void AddEachOp(Seeds& seeds) {
  std::set<std::string> written;
  for (const char* nodes : kNodesOfModels) {
    const onnx::ModelProto model = ModelOf(nodes);
    for (const onnx::NodeProto& node : model.graph().node()) written.insert(node.op_type());
    seeds.push_back(model.SerializeAsString());
  }
  for (const auto& [name, op] : onnx::AllOps()) {
    if (written.contains(name)) continue;
    const std::string inputs = absl::StrJoin(std::vector<std::string>(op.min_inputs, "x"), ", ");
    seeds.push_back(Pruned(ModelOf(absl::StrCat("y = ", name, "(", inputs, ")")), "y"));
  }
}

onnx::ModelProto Exported(const std::string& path) {
  onnx::ModelProto model;
  PIPESHARD_CHECK(Parse(ReadFile(PIPESHARD_CASES_DIR "/" + path), model));
  return model;
}

}  // namespace

Seeds OnnxSeeds() {
  Seeds seeds;
  AddEachOp(seeds);
  const onnx::ModelProto calls = Exported("../aten/calls.onnx");
  for (const onnx::ValueInfoProto& output : calls.graph().output()) {
    seeds.push_back(Pruned(calls, output.name()));
  }
  for (const std::string name : {"tangle", "stopped", "reductions_older", "encoder_older"}) {
    const onnx::ModelProto model = Exported(name + "/model.onnx");
    seeds.push_back(Pruned(model, model.graph().output(0).name()));
  }
  // These as far as their first attention, which the importer rebuilds.
  for (const std::string name : {"gpt2", "llama_padded", "bert"}) {
    const onnx::ModelProto model = Exported(name + "/model.onnx");
    const auto& nodes = model.graph().node();
    const auto weights = std::ranges::find_if(nodes, [](const onnx::NodeProto& node) {
      return node.op_type() == "Softmax" || node.op_type() == "Attention";
    });
    const auto product =
        std::ranges::find(weights, nodes.end(), "MatMul", &onnx::NodeProto::op_type);
    PIPESHARD_CHECK(product != nodes.end());
    seeds.push_back(Pruned(model, product->output(0)));
  }
  return seeds;
}

}  // namespace pipeshard::fuzz
