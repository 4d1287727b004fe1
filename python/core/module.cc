#include <cstring>
#include <stdexcept>

#include "python/core/bindings.h"

namespace pipeshard::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr std::pair<DType, Code> kDlpackCodes[] = {
    {DType::kFloat32, Code::Float}, {DType::kFloat64, Code::Float},
    {DType::kFloat16, Code::Float}, {DType::kBFloat16, Code::Bfloat},
    {DType::kBool, Code::Bool},     {DType::kInt64, Code::Int},
    {DType::kInt32, Code::Int},     {DType::kInt16, Code::Int},
    {DType::kInt8, Code::Int},      {DType::kUInt8, Code::UInt},
    {DType::kUInt16, Code::UInt},   {DType::kUInt32, Code::UInt}};

nb::dlpack::dtype DlpackTypeOf(DType dtype) {
  const Code code = std::ranges::find(kDlpackCodes, dtype, &std::pair<DType, Code>::first)->second;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * SizeOf(dtype)), /*lanes=*/1};
}

template <typename Matches>
DType FindType(const Matches& matches) {
  for (const auto& [dtype, code] : kDlpackCodes) {
    if (matches(dtype)) return dtype;
  }
  throw std::invalid_argument("a tensor's type is not supported");
}

}  // namespace

void Check(const absl::Status& status) {
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(std::string(status.message()));
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

Tensor ToTensor(const GivenArray& array) {
  const DType dtype = FindType([&](DType each) { return DlpackTypeOf(each) == array.dtype(); });
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  Check(CheckShape(shape));
  Tensor tensor(TensorType{dtype, shape});
  std::copy_n(static_cast<const std::byte*>(array.data()), tensor.bytes().size(),
              tensor.bytes().begin());
  return tensor;
}

NamedTensors ToTensors(const GivenArrays& arrays) {
  NamedTensors tensors;
  for (const auto& [name, array] : arrays) tensors.emplace(name, ToTensor(array));
  return tensors;
}

TorchArray ToTorch(Tensor tensor) {
  auto* const kept = new Tensor(std::move(tensor));
  const nb::capsule owner(kept, [](void* own) noexcept { delete static_cast<Tensor*>(own); });
  const std::vector<size_t> shape(kept->shape().begin(), kept->shape().end());
  return {kept->bytes().data(),       shape.size(), shape.data(), owner, /*strides=*/nullptr,
          DlpackTypeOf(kept->dtype())};
}

DType DTypeNamed(const std::string& name) {
  return FindType([&](DType each) { return NameOf(each) == name; });
}

}  // namespace pipeshard::python

NB_MODULE(_core, module) {
  // A job that is still open at the interpreter's end is no leak: its workers end with it.
  nanobind::set_leak_warnings(false);
  pipeshard::python::BindCollectives(module);
  pipeshard::python::BindCompiler(module);
  pipeshard::python::BindJob(module);
}
