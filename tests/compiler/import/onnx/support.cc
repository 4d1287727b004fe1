#include "tests/compiler/import/onnx/support.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "pipeshard/base/check.h"
#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/state/state_reader.h"
#include "tests/support/scratch_folder.h"

namespace pipeshard {
namespace {

int ElementType(DType dtype) {
  const std::map<DType, int> types = {{DType::kFloat32, 1},  {DType::kInt32, 6},
                                      {DType::kInt64, 7},    {DType::kBool, 9},
                                      {DType::kFloat16, 10}, {DType::kBFloat16, 16}};
  return types.at(dtype);
}

void Fill(const Tensor& tensor, onnx::TensorProto& proto) {
  proto.set_data_type(ElementType(tensor.dtype()));
  proto.mutable_dims()->Assign(tensor.shape().begin(), tensor.shape().end());
  proto.set_raw_data(std::string(AsText(tensor.bytes())));
}

std::vector<std::string> Words(absl::string_view text, const char* separators) {
  return absl::StrSplit(text, absl::ByAnyChar(separators), absl::SkipEmpty());
}

std::vector<int64_t> IntegerList(const std::string& text) {
  std::vector<int64_t> integers;
  for (const std::string& word : Words(text, "[], ")) integers.push_back(std::stoll(word));
  return integers;
}

void AddAttribute(const std::string& text, onnx::NodeProto& node) {
  const std::vector<std::string> pair = Words(text, "=");
  onnx::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(pair[0]);
  int64_t integer = 0;
  float number = 0;
  if (absl::SimpleAtoi(pair[1], &integer)) {
    attribute.set_i(integer);
  } else if (absl::SimpleAtof(pair[1], &number)) {
    attribute.set_f(number);
  } else if (pair[1][0] == '[') {
    for (int64_t entry : IntegerList(pair[1])) attribute.add_ints(entry);
  } else {
    attribute.set_s(pair[1]);
  }
}

}  // namespace

absl::StatusOr<Array> Forward(const Module& module, const NamedTensors& inputs, int output) {
  const ModuleTables& tables = module.tables();
  StateReader reader(tables.model_path);
  const auto source = [&](const Node& node) -> absl::StatusOr<Array> {
    if (const auto* input = node.As<InputSource>()) {
      const std::string& name = tables.inputs[input->index].description.name();
      return Array(name == kTrainingSetting && !inputs.contains(name) ? Tensor::Floats({}, {1})
                                                                      : inputs.at(name));
    }
    const proto::State& state = tables.state[node.As<StateSource>()->index].description;
    if (inputs.contains(state.name())) return Array(inputs.at(state.name()));
    ASSIGN_OR_RETURN(const Tensor flat, reader.Read(state, {0, NumElements(state.shape())}));
    Array array(flat);
    array.type = module.value(node.results[0]).type;
    return array;
  };
  return Evaluator(module, source, Evaluator::Precision::kDevice)
      .Evaluate(tables.outputs[output].value);
}

int CountOps(const Module& module, const std::string& prefix) {
  int count = 0;
  for (const NodeId id : module.node_ids()) {
    count += absl::StartsWith(module.node(id).op->ToString(), prefix) ? 1 : 0;
  }
  return count;
}

testing::AssertionResult RowsAreIndependent(const Module& module) {
  std::map<int, DimFactor> rows;
  for (const InputEntry& input : module.tables().inputs) {
    rows[input.value] = {.dim = 0, .size = input.description.shape(0)};
  }
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (!rows.contains(node.operands[i])) continue;
      const FactorRule rule = node.op->Factors(module.TypesOf(node));
      const auto part = rule.PartAt(rule.operands[i], rows.at(node.operands[i]));
      const auto place = part ? rule.PlaceOf(rule.results[0], *part) : std::nullopt;
      if (!place || !(rows.emplace(node.results[0], *place).first->second == *place)) {
        return testing::AssertionFailure() << node.op->ToString() << " of " << node.origin.name;
      }
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult AreClose(const Array& actual, const Array& expected, double tolerance) {
  if (actual.type != expected.type) {
    return testing::AssertionFailure()
           << actual.type.ToString() << " is not " << expected.type.ToString();
  }
  for (int64_t i = 0; i < actual.size(); ++i) {
    if (actual[i] != expected[i] && !(std::abs(actual[i] - expected[i]) <= tolerance)) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

const proto::State& StateNamed(const Graph& graph, const std::string& name) {
  const std::vector<StateEntry>& state = ModuleOf(graph).tables().state;
  const auto found = std::ranges::find_if(
      state, [&](const StateEntry& entry) { return entry.description.name() == name; });
  PIPESHARD_CHECK(found != state.end());
  return found->description;
}

std::string ScratchPath(const std::string& name) {
  static const ScratchFolder kFolder;
  return kFolder.Path(name);
}

ModelBuilder::ModelBuilder(int opset) {
  model_.set_ir_version(10);
  model_.add_opset_import()->set_version(opset);
  model_.mutable_graph()->add_output()->set_name("y");
}

ModelBuilder& ModelBuilder::Input(const std::string& name, DType dtype,
                                  const std::vector<std::string>& dims) {
  onnx::ValueInfoProto& input = *model_.mutable_graph()->add_input();
  input.set_name(name);
  onnx::TypeProto::Tensor& type = *input.mutable_type()->mutable_tensor_type();
  type.set_elem_type(ElementType(dtype));
  for (const std::string& text : dims) {
    onnx::TypeProto::Dimension& dim = *type.mutable_shape()->add_dim();
    int64_t size = 0;
    if (absl::SimpleAtoi(text, &size)) {
      dim.set_dim_value(size);
    } else {
      dim.set_dim_param(text);
    }
  }
  return *this;
}

ModelBuilder& ModelBuilder::Input(const std::string& name, const Tensor& data) {
  data_[name] = data;
  return Input(name, data.dtype(), Words(ShapeToString(data.shape()), "[],"));
}

onnx::TensorProto& ModelBuilder::Initializer(const std::string& name, const Tensor& tensor) {
  onnx::TensorProto& proto = *model_.mutable_graph()->add_initializer();
  proto.set_name(name);
  Fill(tensor, proto);
  return proto;
}

std::string ModelBuilder::AddLiteral(const std::string& text) {
  Tensor tensor;
  if (text[0] == '[') {
    tensor = Tensor::Integers({std::ssize(IntegerList(text))}, IntegerList(text));
  } else if (absl::StrContains(text, '.')) {
    tensor = Tensor::Floats({}, {std::stof(text)});
  } else {
    tensor = Tensor::Integers({}, IntegerList(text));
  }
  onnx::NodeProto& node = *model_.mutable_graph()->add_node();
  node.set_op_type("Constant");
  node.add_output(absl::StrCat("literal_", model_.graph().node_size()));
  node.add_attribute()->set_name("value");
  Fill(tensor, *node.mutable_attribute(0)->mutable_t());
  return node.output(0);
}

ModelBuilder& ModelBuilder::Node(const std::string& text) {
  const std::vector<std::string> parts = absl::StrSplit(text, absl::ByAnyChar("()"));
  std::vector<std::string> names = Words(parts[0], ", =");
  onnx::NodeProto node;
  node.set_op_type(names.back());
  names.pop_back();
  for (const std::string& name : names) node.add_output(name);
  for (std::string input : Words(parts[1], ",")) {
    absl::StripAsciiWhitespace(&input);
    node.add_input(input.empty() || absl::ascii_isalpha(input[0]) ? input : AddLiteral(input));
  }
  for (const std::string& attribute : Words(parts[2], " ")) AddAttribute(attribute, node);
  *model_.mutable_graph()->add_node() = node;
  return *this;
}

std::string ModelBuilder::Save() const {
  std::string path = ScratchPath("model.onnx");
  EXPECT_OK(WriteFileAtomically(path, model_.SerializeAsString()));
  return path;
}

absl::StatusOr<Graph> ModelBuilder::Import(const OnnxOptions& options) const {
  return ImportOnnx(Save(), options);
}

absl::StatusOr<Array> ModelBuilder::Run() const {
  ASSIGN_OR_RETURN(const Graph graph, Import());
  return Forward(ModuleOf(graph), data_);
}

}  // namespace pipeshard
