#include "pipeshard/compiler/import/onnx/file/tensors.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/numbers.h"
#include "pipeshard/base/file.h"
#include "pipeshard/compiler/import/onnx/file/reader.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/state/state_reader.h"

namespace pipeshard::onnx {
namespace {

absl::Status CheckBytes(int64_t bytes, const TensorType& type) {
  if (bytes == type.bytes()) return absl::OkStatus();
  return InvalidArgument("it holds ", bytes, " bytes, but ", type.ToString(), " takes ",
                         type.bytes(), "; export the model again");
}

absl::StatusOr<Tensor> FromBytes(absl::string_view bytes, const TensorType& type) {
  RETURN_IF_ERROR(CheckBytes(std::ssize(bytes), type));
  Tensor tensor(type);
  std::ranges::copy(AsBytes(bytes), tensor.bytes().begin());
  return tensor;
}

// A list entry holds an element's bits in its low bytes, also for the 16-bit floats.
template <typename List>
absl::StatusOr<Tensor> FromList(const List& list, const TensorType& type) {
  std::string bytes;
  for (const auto& entry : list) {
    bytes.append(reinterpret_cast<const char*>(&entry),
                 std::min<size_t>(SizeOf(type.dtype), sizeof(entry)));
  }
  return FromBytes(bytes, type);
}

absl::StatusOr<int64_t> ExternalNumber(const TensorProto& tensor, const char* key, int64_t absent) {
  const absl::string_view text = Lookup(tensor.external_data(), key);
  int64_t number = absent;
  if (!text.empty() && (!absl::SimpleAtoi(text, &number) || number < 0)) {
    return InvalidArgument("its external data has the ", key, " '", text, "'");
  }
  return number;
}

}  // namespace

absl::StatusOr<DType> DTypeOf(int64_t element_type) {
  // clang-format off
  switch (element_type) {
    case 1: return DType::kFloat32;
    case 2: return DType::kUInt8;
    case 3: return DType::kInt8;
    case 4: return DType::kUInt16;
    case 5: return DType::kInt16;
    case 6: return DType::kInt32;
    case 7: return DType::kInt64;
    case 9: return DType::kBool;
    case 10: return DType::kFloat16;
    case 11: return DType::kFloat64;
    case 12: return DType::kUInt32;
    case 16: return DType::kBFloat16;
    default: break;
  }
  // clang-format on
  return InvalidArgument("ONNX element type ", element_type, " is not supported; use bools, ",
                         "integers that fit int64, or floats of 16 bits or more");
}

absl::StatusOr<TensorType> TypeOf(const TensorProto& tensor) {
  ASSIGN_OR_RETURN(const DType dtype, DTypeOf(tensor.data_type()));
  RETURN_IF_ERROR(CheckShape(tensor.dims()));
  return TensorType{dtype, {tensor.dims().begin(), tensor.dims().end()}};
}

bool IsExternal(const TensorProto& tensor) { return tensor.data_location() == 1; }

absl::StatusOr<proto::State::FileRange> RangeOf(const TensorProto& tensor, const TensorType& type) {
  proto::State::FileRange range;
  if (!IsExternal(tensor)) {
    RETURN_IF_ERROR(CheckBytes(tensor.inline_bytes(), type));
    range.set_offset(tensor.inline_offset());
    return range;
  }
  range.set_file(std::string(Lookup(tensor.external_data(), "location")));
  if (range.file().empty()) return InvalidArgument("its external data names no file");
  RETURN_IF_ERROR(CheckDataFileName(range.file()));
  ASSIGN_OR_RETURN(const int64_t length, ExternalNumber(tensor, "length", type.bytes()));
  RETURN_IF_ERROR(CheckBytes(length, type));
  ASSIGN_OR_RETURN(const int64_t offset, ExternalNumber(tensor, "offset", 0));
  range.set_offset(offset);
  return range;
}

absl::StatusOr<Tensor> ReadTensor(const TensorProto& tensor, absl::string_view file) {
  ASSIGN_OR_RETURN(const TensorType type, TypeOf(tensor));
  if (IsExternal(tensor)) {
    return InvalidArgument("only initializers may be external data; save the model with ",
                           "convert_attribute=False");
  }
  if (tensor.has_inline_offset() && !file.empty()) {
    return FromBytes(file.substr(tensor.inline_offset(), tensor.inline_bytes()), type);
  }
  if (tensor.has_raw_data()) return FromBytes(tensor.raw_data(), type);
  if (type.dtype == DType::kFloat32) return FromList(tensor.float_data(), type);
  if (type.dtype == DType::kFloat64) return FromList(tensor.double_data(), type);
  if (type.dtype == DType::kInt64) return FromList(tensor.int64_data(), type);
  if (type.dtype == DType::kUInt32) return FromList(tensor.uint64_data(), type);
  return FromList(tensor.int32_data(), type);
}

Value ConstantOf(Module& module, const Tensor& tensor) {
  Array array(tensor);
  // A short one may be a shape, whose arithmetic folds only while it is a constant.
  if (array.size() > kMaxRank && std::ranges::count(array.values, array[0]) == array.size()) {
    return Broadcast(Scalar(module, array.type.dtype, array[0]), tensor.shape());
  }
  return AddConstant(module, std::move(array));
}

}  // namespace pipeshard::onnx
