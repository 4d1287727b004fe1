// Files, dimensions and initializers.
#include <filesystem>
#include <fstream>

#include "pipeshard/base/file.h"
#include "tests/compiler/import/onnx/support.h"

namespace pipeshard {
namespace {

constexpr char kKindKey[] = "pkg.torch.export.graph_signature.InputSpec.kind";

using Pairs = google::protobuf::RepeatedPtrField<onnx::StringPair>;

void AddPair(Pairs* pairs, const std::string& key, const std::string& value) {
  pairs->Add()->set_key(key);
  pairs->rbegin()->set_value(value);
}

absl::StatusOr<Graph> ImportBytes(const std::string& bytes) {
  const std::string path = ScratchPath("bytes.onnx");
  RETURN_IF_ERROR(WriteFileAtomically(path, bytes));
  return ImportOnnx(path);
}

// y = x * w, with x all ones and w = [2, 3].
class ScaleModel : public testing::Test {
 protected:
  ScaleModel() { model_.Input("x", Tensor::Floats({1, 2}, {1, 1})).Node("y = Mul(x, w)"); }

  void ExpectScaled() const {
    ASSERT_OK_AND_ASSIGN(const Array result, model_.Run());
    EXPECT_THAT(result.values, testing::ElementsAre(2, 3));
  }
  void MakeExternal(const std::string& location, const std::string& offset) {
    weight_.clear_raw_data();
    weight_.set_data_location(1);
    weight_.clear_external_data();
    AddPair(weight_.mutable_external_data(), "location", location);
    AddPair(weight_.mutable_external_data(), "offset", offset);
  }

  const Tensor scale_ = Tensor::Floats({2}, {2, 3});
  ModelBuilder model_;
  onnx::TensorProto& weight_ = model_.Initializer("w", scale_);
};

TEST(OnnxFile, WhatIsNoModelIsRefused) {
  EXPECT_TRUE(IsRefused(ImportOnnx(ScratchPath("absent.onnx")), "No such file"));
  EXPECT_TRUE(IsRefused(ImportOnnx(ScratchPath("")), "is a folder"));
  EXPECT_TRUE(IsRefused(ImportBytes(""), "is empty"));
  EXPECT_TRUE(IsRefused(ImportBytes("PK\3\4 a PyTorch checkpoint"), "not an ONNX model"));
  EXPECT_TRUE(IsRefused(ImportBytes("version https://git-lfs.github.com/spec/v1"), "git lfs pull"));
  EXPECT_TRUE(IsRefused(ImportOnnx(PIPESHARD_CASES_DIR "/mlp/data.safetensors"), "not an ONNX"));
  EXPECT_TRUE(IsRefused(ModelBuilder(9).Import(), "opset 9"));
}

TEST_F(ScaleModel, EveryTruncationIsRefused) {
  const std::string bytes = model_.model().SerializeAsString();
  for (size_t size = 1; size < bytes.size(); ++size) {
    EXPECT_TRUE(IsRefused(ImportBytes(bytes.substr(0, size)), "truncated")) << size;
  }
}

TEST_F(ScaleModel, TheGraphRecordsItsFileAndHoldsNoWeight) {
  const std::string path = model_.Save();
  ASSERT_OK_AND_ASSIGN(const Graph graph, ImportOnnx(std::filesystem::relative(path)));
  const std::string bytes = model_.model().SerializeAsString();
  EXPECT_EQ(ModuleOf(graph).tables().model_path, ResolvePath(path));
  EXPECT_EQ(ModuleOf(graph).tables().model_fingerprint, Fingerprint(bytes));
  EXPECT_EQ(StateNamed(graph, "w").file_range().offset(), bytes.find(weight_.raw_data()));
}

TEST_F(ScaleModel, AListOfFloatsStaysInTheFileToo) {
  weight_.clear_raw_data();
  for (float element : scale_.elements<float>()) weight_.add_float_data(element);
  ExpectScaled();
  EXPECT_TRUE(StateNamed(*model_.Import(), "w").has_file_range());
}

TEST_F(ScaleModel, ShortFloatsAreWidenedAndKeepTheirStoredType) {
  const Tensor narrow = scale_.As(DType::kBFloat16);
  weight_.set_data_type(16);
  weight_.set_raw_data(std::string(AsText(narrow.bytes())));
  ExpectScaled();
  weight_.clear_raw_data();
  for (uint16_t bits : narrow.elements<uint16_t>()) weight_.add_int32_data(bits);
  ExpectScaled();
  EXPECT_EQ(StateNamed(*model_.Import(), "w").stored_type(), "BF16");
}

TEST_F(ScaleModel, AWeightOfTheWrongSizeIsRefused) {
  weight_.set_dims(0, 3);
  EXPECT_TRUE(IsRefused(model_.Import(), "initializer 'w': it holds 8 bytes"));
  weight_.set_dims(0, -2);
  EXPECT_TRUE(IsRefused(model_.Import(), "initializer 'w'"));
}

TEST_F(ScaleModel, ExternalDataIsReadOnlyWhenItIsNeeded) {
  MakeExternal("later.data", "3");
  EXPECT_OK(model_.Import());
  ASSERT_OK(
      WriteFileAtomically(ScratchPath("later.data"), absl::StrCat("abc", AsText(scale_.bytes()))));
  ExpectScaled();
}

TEST_F(ScaleModel, ExternalDataMayLiePastFourGibibytes) {
  constexpr int64_t kOffset = int64_t{5} << 30;
  MakeExternal("sparse.data", absl::StrCat(kOffset));
  std::ofstream(ScratchPath("sparse.data")).seekp(kOffset) << AsText(scale_.bytes());
  ExpectScaled();
}

TEST_F(ScaleModel, ExternalDataLiesBesideALinkToTheModel) {
  MakeExternal("linked.data", "0");
  std::filesystem::create_directory(ScratchPath("snapshot"));
  std::filesystem::create_symlink(model_.Save(), ScratchPath("snapshot/model.onnx"));
  ASSERT_OK(WriteFileAtomically(ScratchPath("snapshot/linked.data"), AsText(scale_.bytes())));
  ASSERT_OK_AND_ASSIGN(const Graph graph, ImportOnnx(ScratchPath("snapshot/model.onnx")));
  EXPECT_OK(Forward(ModuleOf(graph), {{"x", Tensor::Floats({1, 2}, {1, 1})}}));
}

TEST_F(ScaleModel, BadExternalDataIsRefused) {
  MakeExternal("../weights.data", "0");
  EXPECT_TRUE(IsRefused(model_.Import(), "outside the model's folder"));
  MakeExternal("weights.data", "-1");
  EXPECT_TRUE(IsRefused(model_.Import(), "offset '-1'"));
  MakeExternal("weights.data", "0");
  AddPair(weight_.mutable_external_data(), "length", "4");
  EXPECT_TRUE(IsRefused(model_.Import(), "it holds 4 bytes"));
}

TEST_F(ScaleModel, AnExportWithoutItsWeightsIsRefused) {
  model_.Input("w", DType::kFloat32, {"2"});
  ExpectScaled();  // An input with an initializer is only a weight.
  onnx::GraphProto& graph = *model_.model().mutable_graph();
  graph.clear_initializer();
  AddPair(graph.mutable_input(1)->mutable_metadata_props(), kKindKey, "PARAMETER");
  EXPECT_TRUE(IsRefused(model_.Import(), "the weight 'w' is an input"));
  graph.mutable_input()->RemoveLast();
  EXPECT_TRUE(IsRefused(model_.Import(), "defines 'w'; if that is a weight, export with"));
}

TEST(OnnxInitializers, WithoutMetadataFloatsTrainButForSettingsAndStatistics) {
  ModelBuilder model;
  model.Input("x", DType::kFloat32, {"4", "2"});
  for (const char* name : {"gain", "shift", "mean", "variance"}) {
    model.Initializer(name, Tensor::Floats({2}, {1, 2}));
  }
  model.Initializer("limit", Tensor::Floats({}, {6}));
  model.Initializer("shape", Tensor::Integers({3}, {4, 2, 1}));
  model.Node("a = BatchNormalization(x, gain, shift, mean, variance)");
  model.Node("b = Clip(a, , limit)").Node("y = Reshape(b, shape)");
  ASSERT_OK_AND_ASSIGN(const Graph graph, model.Import());
  EXPECT_EQ(ModuleOf(graph).tables().state.size(), 4);
  EXPECT_EQ(StateNamed(graph, "shift").kind(), proto::State::TRAINED_WEIGHT);
  EXPECT_EQ(StateNamed(graph, "mean").kind(), proto::State::MODEL_BUFFER);
  EXPECT_TRUE(StateNamed(graph, "mean").saved());
}

// Modules "first" and "second" both read the weight of `owner`.
absl::Status TrainableWithOneWeight(const std::string& owner) {
  ModelBuilder model;
  const std::string weight = owner + ".weight";
  model.Input("x", DType::kFloat32, {"4", "2"}).Initializer(weight, Tensor::Floats({2}, {1, 1}));
  model.Node("a = Mul(x, " + weight + ")").Node("y = Mul(a, " + weight + ")");
  onnx::GraphProto& graph = *model.model().mutable_graph();
  AddPair(graph.mutable_node(0)->mutable_metadata_props(), "namespace", ": Net/first: N/mul: aten");
  AddPair(graph.mutable_node(1)->mutable_metadata_props(), "namespace",
          ": Net/second: N/mul: aten");
  AddPair(graph.mutable_metadata_props(), "pkg.torch.export.ExportedProgram.graph_signature",
          "p_1: PARAMETER target='first.weight'\np_2: PARAMETER target='second.weight'\n");
  graph.add_value_info()->set_name(weight);
  AddPair(graph.mutable_value_info(0)->mutable_metadata_props(), kKindKey, "PARAMETER");
  ASSIGN_OR_RETURN(const Graph imported, model.Import());
  return ModuleOf(imported).tables().trainable;
}

TEST(OnnxInitializers, TiedWeightsTrainAndMergedOnesDoNot) {
  EXPECT_OK(TrainableWithOneWeight("second"));
  EXPECT_TRUE(IsRefused(TrainableWithOneWeight("first"), "'second.weight'; export with optimize"));
}

TEST(OnnxInitializers, TheOlderExportersMergingDrawsAWarning) {
  ModelBuilder model;
  model.Input("x", DType::kFloat32, {"4", "2"}).Initializer("a", Tensor::Floats({2}, {1, 1}));
  ASSERT_OK_AND_ASSIGN(const Graph graph,
                       model.Node("b = Identity(a)").Node("y = Mul(x, b)").Import());
  EXPECT_THAT(graph.warnings(), testing::ElementsAre(testing::HasSubstr("'b'")));
}

TEST(OnnxImport, UnsupportedOpsAreListedAtOnce) {
  ModelBuilder model;
  model.Input("x", DType::kFloat32, {"batch", "2"}).Node("c0 = Det(x)");
  for (int i = 1; i < 5; ++i) model.Node(absl::StrCat("c", i, " = Det(c", i - 1, ")"));
  model.Node("p = NonZero(c4)").Node("y = Relu(p)");
  model.model().mutable_graph()->mutable_node()->rbegin()->set_domain("com.example");
  EXPECT_TRUE(
      IsRefused(model.Import(), "Det: c0, c1, c2 and 2 more\n  NonZero: p\n  com.example.Relu: y"));
}

TEST(OnnxDims, AreBoundByOptionsAndThenByTheData) {
  ModelBuilder model;
  model.Input("x", DType::kFloat32, {"batch", "seq", ""}).Node("y = Relu(x)");
  const auto shape_with = [&](const OnnxOptions& options) {
    const absl::StatusOr<Graph> graph = model.Import(options);
    EXPECT_OK(graph);
    return graph.ok() ? ModuleOf(*graph).value(0).type.shape : Shape();
  };
  EXPECT_EQ(shape_with({.dims = {{"batch", 2}, {"seq", 3}, {"x.2", 4}}}), (Shape{2, 3, 4}));
  EXPECT_EQ(shape_with({.batch = 2, .dims = {{"seq", 3}}, .data_shapes = {{"x", {9, 8, 7}}}}),
            (Shape{2, 3, 7}));
}

TEST(OnnxDims, MistakesAreNamed) {
  ModelBuilder model;
  model.Input("x", DType::kFloat32, {"batch", "seq"}).Node("y = Relu(x)");
  EXPECT_TRUE(IsRefused(model.Import(), "give --batch"));
  EXPECT_TRUE(IsRefused(model.Import({.batch = 0}), "at least 1"));
  EXPECT_TRUE(IsRefused(model.Import({.batch = 2}), "give --dim seq=N"));
  EXPECT_TRUE(IsRefused(model.Import({.batch = 2, .data_shapes = {{"other", {4, 3}}}}),
                        "or data with a tensor for that input; found 'other' [4,3]"));
  EXPECT_TRUE(IsRefused(model.Import({.batch = 2, .dims = {{"len", 3}}}), "it has batch, seq"));
  EXPECT_TRUE(IsRefused(model.Import({.batch = 2, .dims = {{"batch", 3}}}), "both 3 and 2"));
  EXPECT_TRUE(IsRefused(model.Import({.batch = 2, .data_shapes = {{"x", {5}}}}), "shape [5]"));
  EXPECT_TRUE(IsRefused(model.Import({.batch = 1 << 30, .dims = {{"seq", 1 << 30}}}), "input 'x'"));
  model.Input("fixed", DType::kInt32, {"8"});
  EXPECT_OK(model.Import({.dims = {{"seq", 3}}}));
  EXPECT_TRUE(IsRefused(model.Import({.batch = 4}), "fixed batch of 8, not 4"));
  model.Input("scalar", DType::kFloat32, {});
  EXPECT_TRUE(IsRefused(model.Import(), "input 'scalar'"));
}

}  // namespace
}  // namespace pipeshard
