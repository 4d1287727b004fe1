#include "pipeshard/compiler/import/onnx/inputs.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "pipeshard/compiler/import/onnx/file/tensors.h"
#include "pipeshard/compiler/import/onnx/initializers.h"

namespace pipeshard::onnx {
namespace {

using Inputs = std::vector<const ValueInfoProto*>;
using Sizes = std::map<std::string, int64_t>;

const auto& DimsOf(const ValueInfoProto& input) { return input.type().tensor_type().shape().dim(); }

// Some exporters write -1 or 0 for a dynamic dimension.
bool IsFixed(const TypeProto::Dimension& dim) { return dim.dim_value() > 0; }

// A dynamic dimension without a name goes by its place, as in "input_ids.1". Some exporters give
// all such dimensions one placeholder, which does not make them equal.
std::string DimName(const ValueInfoProto& input, int axis) {
  const std::string& name = DimsOf(input)[axis].dim_param();
  const bool is_placeholder = name == "None" || std::ranges::none_of(name, absl::ascii_isalpha);
  return is_placeholder ? absl::StrCat(input.name(), ".", axis) : name;
}

bool IsWeight(const ValueInfoProto& input) {
  const absl::string_view kind = KindOf(input);
  if (!kind.empty()) return kind != "USER_INPUT";
  return absl::EndsWith(input.name(), ".weight") || absl::EndsWith(input.name(), ".bias");
}

absl::StatusOr<Inputs> DataInputs(const GraphProto& graph) {
  std::set<std::string> initialized;
  for (const TensorProto& tensor : graph.initializer()) initialized.insert(tensor.name());
  Inputs inputs;
  for (const ValueInfoProto& input : graph.input()) {
    if (initialized.contains(input.name())) continue;
    if (IsWeight(input)) {
      return InvalidArgument("the weight '", input.name(), "' is an input and has no value; ",
                             "export with export_params=True");
    }
    if (DimsOf(input).empty()) {
      return InvalidArgument("input '", input.name(), "' must be a tensor of known rank whose ",
                             "first dimension counts the rows of a batch");
    }
    inputs.push_back(&input);
  }
  if (inputs.empty()) return InvalidArgument("the model has no input");
  return inputs;
}

absl::Status CheckGivenDims(const Inputs& inputs, const Sizes& given) {
  std::set<std::string> names;
  for (const ValueInfoProto* input : inputs) {
    for (int axis = 0; axis < DimsOf(*input).size(); ++axis) {
      if (!IsFixed(DimsOf(*input)[axis])) names.insert(DimName(*input, axis));
    }
  }
  for (const auto& [name, size] : given) {
    if (!names.contains(name)) {
      return InvalidArgument("the model has no dynamic dimension '", name, "'; it has ",
                             names.empty() ? "none" : absl::StrJoin(names, ", "));
    }
    if (size < 1) return InvalidArgument("dimension '", name, "' must be at least 1, not ", size);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> BatchSize(const Inputs& inputs, const OnnxOptions& options) {
  std::optional<int64_t> batch = options.batch;
  if (batch && *batch < 1) return InvalidArgument("the batch must be at least 1, not ", *batch);
  for (const ValueInfoProto* input : inputs) {
    const TypeProto::Dimension& rows = DimsOf(*input)[0];
    const auto given = options.dims.find(DimName(*input, 0));
    if (IsFixed(rows)) {
      if (batch.value_or(rows.dim_value()) != rows.dim_value()) {
        return InvalidArgument("input '", input->name(), "' has a fixed batch of ",
                               rows.dim_value(), ", not ", *batch,
                               "; use that batch, or export with a dynamic one");
      }
      batch = rows.dim_value();
    } else if (given != options.dims.end()) {
      if (batch.value_or(given->second) != given->second) {
        return InvalidArgument("dimension '", given->first, "' is the batch, so it cannot be both ",
                               given->second, " and ", *batch);
      }
      batch = given->second;
    }
  }
  if (!batch) return InvalidArgument("the model's batch size is dynamic; give --batch");
  return *batch;
}

// Adds the sizes that the data has for the dimensions that are still open.
absl::Status AddDataSizes(const ValueInfoProto& input, const Shape& data, Sizes& sizes) {
  if (std::ssize(data) != DimsOf(input).size()) {
    return InvalidArgument("input '", input.name(), "' has ", DimsOf(input).size(),
                           " dimensions, but its data has the shape ", ShapeToString(data));
  }
  for (int axis = 1; axis < std::ssize(data); ++axis) {
    if (IsFixed(DimsOf(input)[axis])) continue;
    if (data[axis] < 1) return InvalidArgument("the data for input '", input.name(), "' is empty");
    sizes.emplace(DimName(input, axis), data[axis]);
  }
  return absl::OkStatus();
}

// Data binds every dimension of an input that it has, so if there is data, it lacks this input.
absl::Status UnboundDim(const std::string& name, const OnnxOptions& options) {
  const std::string text =
      absl::StrCat("dimension '", name, "' is dynamic; give --dim ", name, "=N");
  if (options.data_shapes.empty()) return InvalidArgument(text);
  const auto describe = [](std::string* list, const auto& tensor) {
    absl::StrAppend(list, "'", tensor.first, "' ", ShapeToString(tensor.second));
  };
  return InvalidArgument(text, ", or data with a tensor for that input; found ",
                         absl::StrJoin(options.data_shapes, ", ", describe));
}

absl::StatusOr<TensorType> BoundType(const ValueInfoProto& input, const Sizes& sizes,
                                     const OnnxOptions& options) {
  ASSIGN_OR_RETURN(const DType dtype, DTypeOf(input.type().tensor_type().elem_type()));
  TensorType type = {dtype, {}};
  for (int axis = 0; axis < DimsOf(input).size(); ++axis) {
    const std::string name = DimName(input, axis);
    if (IsFixed(DimsOf(input)[axis])) {
      type.shape.push_back(DimsOf(input)[axis].dim_value());
    } else if (sizes.contains(name)) {
      type.shape.push_back(sizes.at(name));
    } else {
      return UnboundDim(name, options);
    }
  }
  RETURN_IF_ERROR(CheckShape(type.shape));
  return type;
}

}  // namespace

absl::StatusOr<std::vector<BoundInput>> BindInputs(const GraphProto& graph,
                                                   const OnnxOptions& options) {
  ASSIGN_OR_RETURN(const Inputs inputs, DataInputs(graph));
  RETURN_IF_ERROR(CheckGivenDims(inputs, options.dims));
  ASSIGN_OR_RETURN(const int64_t batch, BatchSize(inputs, options));
  Sizes sizes = options.dims;
  for (const ValueInfoProto* input : inputs) {
    sizes[DimName(*input, 0)] = batch;
    auto data = options.data_shapes.find(input->name());
    if (data == options.data_shapes.end()) data = options.data_shapes.find("");
    if (data == options.data_shapes.end()) continue;
    RETURN_IF_ERROR(AddDataSizes(*input, data->second, sizes));
  }
  std::vector<BoundInput> bound;
  for (const ValueInfoProto* input : inputs) {
    ASSIGN_OR_RETURN(TensorType type, At(absl::StrCat("input '", input->name(), "'"),
                                         BoundType(*input, sizes, options)));
    bound.push_back({input->name(), std::move(type)});
  }
  return bound;
}

}  // namespace pipeshard::onnx
