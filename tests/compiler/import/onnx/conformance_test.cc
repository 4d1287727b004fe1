// ONNX's own operator tests, through the import and the reference evaluation.
#include <cmath>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "absl/strings/str_split.h"
#include "pipeshard/compiler/import/onnx/file/tensors.h"
#include "pipeshard/compiler/import/onnx/ops/node.h"
#include "tests/compiler/import/onnx/support.h"

namespace pipeshard {
namespace {

namespace fs = std::filesystem;

constexpr int kLeastPassing = 836;
constexpr int kUInt16 = 4;
constexpr int kBFloat16 = 16;

std::string Contents(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

onnx::TensorProto TensorFor(const onnx::ValueInfoProto& info, const fs::path& test,
                            const char* kind, int index) {
  onnx::TensorProto tensor;
  EXPECT_TRUE(tensor.ParseFromString(
      Contents(test / "test_data_set_0" / absl::StrCat(kind, "_", index, ".pb"))));
  tensor.set_name(info.name());
  // NumPy has no bfloat16, so the tests store its bits.
  if (tensor.data_type() == kUInt16 && info.type().tensor_type().elem_type() == kBFloat16) {
    tensor.set_data_type(kBFloat16);
  }
  return tensor;
}

// The tests' inputs have no batch, and many are shapes or axes. So they become buffers, which are
// known when compiling and yet are never folded, beside one input that nothing reads.
void MakeInputsBuffers(const fs::path& test, onnx::GraphProto& graph) {
  std::set<std::string> weights;
  for (const onnx::TensorProto& tensor : graph.initializer()) weights.insert(tensor.name());
  int index = 0;
  for (onnx::ValueInfoProto& input : *graph.mutable_input()) {
    if (!input.type().has_tensor_type()) continue;
    if (!weights.contains(input.name())) {
      *graph.add_initializer() = TensorFor(input, test, "input", index++);
    }
    onnx::StringPair& kind = *input.add_metadata_props();
    kind.set_key("pkg.torch.export.graph_signature.InputSpec.kind");
    kind.set_value("BUFFER");
  }
  ModelBuilder donor;
  *graph.add_input() = donor.Input("unread", DType::kFloat32, {"1"}).model().graph().input(0);
}

// ONNX's own tolerance, or the rounding of bfloat16, which the import leaves out.
void ExpectSame(const Array& actual, const Tensor& tensor) {
  const Array expected(tensor);
  ASSERT_EQ(actual.type.shape, expected.type.shape);
  ASSERT_EQ(actual.type.dtype, ComputeType(tensor.dtype()));
  double tolerance = IsFloat(tensor.dtype()) ? 1e-3 : 0;
  if (tensor.dtype() == DType::kBFloat16) tolerance = 0x1p-7;
  for (int64_t i = 0; i < actual.size(); ++i) {
    ASSERT_TRUE(actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i])) ||
                (std::isfinite(expected[i]) &&
                 std::abs(actual[i] - expected[i]) <= 1e-6 + tolerance * std::abs(expected[i])))
        << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
}

// Returns the import's refusal, if there is one.
absl::Status RunTest(const fs::path& test) {
  ModelBuilder builder;
  onnx::ModelProto& model = builder.model();
  EXPECT_TRUE(model.ParseFromString(Contents(test / "model.onnx")));
  // A test has the opset in which its op last changed. That op is then the same in opset 11.
  for (onnx::OperatorSetIdProto& opset : *model.mutable_opset_import()) {
    opset.set_version(std::max<int64_t>(opset.version(), 11));
  }
  MakeInputsBuffers(test, *model.mutable_graph());
  const std::string path = ScratchPath("conformance.onnx");
  std::ofstream(path, std::ios::binary) << model.SerializeAsString();
  ASSIGN_OR_RETURN(const Graph graph, ImportOnnx(path));
  for (int i = 0; i < model.graph().output_size(); ++i) {
    const absl::StatusOr<Array> actual = Forward(ModuleOf(graph), {}, i);
    const absl::StatusOr<Tensor> expected =
        onnx::ReadTensor(TensorFor(model.graph().output(i), test, "output", i));
    EXPECT_OK(actual);
    EXPECT_OK(expected);
    if (actual.ok() && expected.ok()) ExpectSame(*actual, *expected);
  }
  return absl::OkStatus();
}

TEST(Conformance, EachOfOnnxsTestsPassesOrIsRefusedByName) {
  ASSERT_TRUE(fs::is_directory(ONNX_TESTDATA)) << "install libonnx-testdata";
  const auto names_the_cause = testing::ContainsRegex("(node|input|initializer) '|output: '|:\n  ");
  int passed = 0;
  int refused = 0;
  for (const char* group : {"node", "pytorch-converted"}) {
    for (const fs::directory_entry& test :
         fs::directory_iterator(fs::path(ONNX_TESTDATA) / group)) {
      SCOPED_TRACE(test.path().filename().string());
      const absl::Status status = RunTest(test.path());
      ++(status.ok() ? passed : refused);
      if (status.ok()) continue;
      EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
      EXPECT_THAT(std::string(status.message()), names_the_cause);
      RecordProperty(test.path().filename().string(), std::string(status.message()));
    }
  }
  std::cout << passed << " of ONNX's tests were computed, and " << refused << " refused\n";
  EXPECT_GE(passed, kLeastPassing);
}

TEST(Conformance, TheManualListsExactlyTheSupportedOps) {
  const std::string page = Contents(MODELS_PAGE);
  const size_t begin = page.find("| Family | Ops |");
  ASSERT_NE(begin, std::string::npos);
  const std::vector<std::string> rows =
      absl::StrSplit(page.substr(begin, page.find("\n\n", begin) - begin), '\n');
  std::multiset<std::string> listed;
  for (size_t row = 2; row < rows.size(); ++row) {
    const std::vector<std::string> cells = absl::StrSplit(rows[row], '|');
    for (absl::string_view op : absl::StrSplit(cells.at(2), ' ', absl::SkipEmpty())) {
      listed.emplace(op);
    }
  }
  std::multiset<std::string> supported;
  for (const auto& [op, entry] : onnx::AllOps()) supported.insert(op);
  EXPECT_THAT(listed, testing::ContainerEq(supported));
}

}  // namespace
}  // namespace pipeshard
