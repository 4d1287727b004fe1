// Real exports against PyTorch's results.
#include <map>

#include "pipeshard/base/safetensors.h"
#include "tests/compiler/import/onnx/support.h"
#include "tests/support/whole_safetensors.h"

namespace pipeshard {
namespace {

std::string CasePath(const std::string& file) { return PIPESHARD_CASES_DIR "/" + file; }

Tensor FirstRows(const Tensor& tensor, int64_t rows) {
  TensorType type = tensor.type();
  type.shape[0] = rows;
  Tensor first(type);
  std::ranges::copy(tensor.bytes().first(type.bytes()), first.bytes().begin());
  return first;
}

struct Case {
  std::string folder;
  std::string model;
  std::map<std::string, int> ops;
};

void PrintTo(const Case& given, std::ostream* out) { *out << given.folder << "/" << given.model; }

class CaseTest : public testing::TestWithParam<Case> {
 protected:
  static std::string Path(const std::string& file) {
    return CasePath(GetParam().folder + "/" + file);
  }
  static absl::StatusOr<Graph> Import(int64_t batch) {
    return ImportOnnx(Path(GetParam().model), {.batch = batch});
  }
};

// 4 is also the number of heads, and 16 the length.
TEST_P(CaseTest, GivesPyTorchsOutput) {
  ASSERT_OK_AND_ASSIGN(const NamedTensors data, ReadSafetensors(Path("data.safetensors")));
  ASSERT_OK_AND_ASSIGN(const NamedTensors expected, ReadSafetensors(Path("output.safetensors")));
  for (int64_t batch : {1, 4, 16}) {
    ASSERT_OK_AND_ASSIGN(const Graph graph, Import(batch));
    NamedTensors rows;
    for (const auto& [name, tensor] : data) rows[name] = FirstRows(tensor, batch);
    ASSERT_OK_AND_ASSIGN(const Array output, Forward(ModuleOf(graph), rows));
    EXPECT_TRUE(AreClose(output, Array(FirstRows(expected.at("output"), batch)), 2e-5)) << batch;
  }
}

TEST_P(CaseTest, HasWholeOpsAndIndependentRowsAtEveryBatchSize) {
  for (int64_t batch : {1, 2, 4, 12, 16, 300, 1 << 20}) {
    SCOPED_TRACE(batch);
    ASSERT_OK_AND_ASSIGN(const Graph graph, Import(batch));
    for (const auto& [op, count] : GetParam().ops) {
      EXPECT_EQ(CountOps(ModuleOf(graph), op), count) << op;
    }
    EXPECT_EQ(CountOps(ModuleOf(graph), "softmax"), 0);
    EXPECT_TRUE(batch == 1 || RowsAreIndependent(ModuleOf(graph)));
  }
}

std::vector<Case> Cases() {
  const std::string causal = "attention(0.353553";
  const std::map<std::string, int> gpt2 = {{causal, 4},   {"layer_norm", 9}, {"tanh", 0},
                                           {"select", 0}, {"cumsum", 0},     {"gather", 1}};
  const std::map<std::string, int> llama = {
      {causal, 4}, {"rms_norm", 9}, {"reduce", 0}, {"select", 0}, {"broadcast", 0}};
  return {
      {"mlp", "model.onnx", {{"matmul(NT)", 5}, {"transpose", 0}}},
      {"tangle", "model.onnx", {{"matmul", 7}}},
      {"gpt2", "model.onnx", gpt2},
      {"gpt2", "folded.onnx", gpt2},
      {"llama", "model.onnx", llama},
      {"llama_padded", "model.onnx", llama},
      {"bert", "model.onnx", {{"attention", 4}, {"layer_norm", 9}}},
      {"t5", "model.onnx", {{"attention(1)", 4}, {"attention(1,causal)", 2}, {"rms_norm", 12}}},
  };
}

INSTANTIATE_TEST_SUITE_P(Exports, CaseTest, testing::ValuesIn(Cases()));

TEST(Cases, TheWeightsThatTrainArePyTorchs) {
  for (const std::string name : {"mlp", "tangle", "gpt2", "llama"}) {
    ASSERT_OK_AND_ASSIGN(const Graph graph,
                         ImportOnnx(CasePath(name + "/model.onnx"), {.batch = 8}));
    ASSERT_OK_AND_ASSIGN(NamedTensors weights,
                         ReadSafetensors(CasePath(name + "/weights_after_sgd.safetensors")));
    EXPECT_OK(ModuleOf(graph).tables().trainable);
    EXPECT_THAT(graph.warnings(), testing::IsEmpty());
    for (const StateEntry& entry : ModuleOf(graph).tables().state) {
      const proto::State& state = entry.description;
      const bool trains = weights.erase(state.name()) == 1;
      EXPECT_EQ(state.kind(), trains ? proto::State::TRAINED_WEIGHT : proto::State::MODEL_BUFFER);
      EXPECT_EQ(state.saved(), trains || state.name() == "offset") << state.name();
      EXPECT_TRUE(state.has_file_range());
    }
    EXPECT_TRUE(weights.empty());
  }
}

TEST(Cases, AFoldedExportMustNotTrain) {
  ASSERT_OK_AND_ASSIGN(const Graph graph, ImportOnnx(CasePath("gpt2/folded.onnx"), {.batch = 8}));
  EXPECT_TRUE(IsRefused(ModuleOf(graph).tables().trainable, "optimize=False"));
}

TEST(Cases, NodesGoByTheirModules) {
  ASSERT_OK_AND_ASSIGN(const Graph graph, ImportOnnx(CasePath("llama/model.onnx"), {.batch = 8}));
  const Module& module = ModuleOf(graph);
  std::vector<std::string> names;
  for (const NodeId id : module.node_ids()) names.push_back(module.node(id).origin.name);
  EXPECT_THAT(names, testing::Contains("model.model.layers.0.mlp.up_proj/linear_5"));
}

}  // namespace
}  // namespace pipeshard
