// ONNX's element types and tensors as ours.
#pragma once

#include "absl/status/statusor.h"
#include "pipeshard/base/tensor.h"
#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/proto/onnx.pb.h"

namespace pipeshard::onnx {

absl::StatusOr<DType> DTypeOf(int64_t element_type);
absl::StatusOr<TensorType> TypeOf(const TensorProto& tensor);

bool IsExternal(const TensorProto& tensor);

// Where the elements of an external or inline tensor of this type lie. No file is opened.
absl::StatusOr<proto::State::FileRange> RangeOf(const TensorProto& tensor, const TensorType& type);

// The elements of a tensor that is not external. `file` is the model that inline_offset counts in.
absl::StatusOr<Tensor> ReadTensor(const TensorProto& tensor, absl::string_view file = {});

// A constant; or, if a large tensor only repeats one element, a broadcast of it.
Value ConstantOf(Module& module, const Tensor& tensor);

}  // namespace pipeshard::onnx
