#include "pipeshard/compiler/import/torch/translation.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"

namespace pipeshard::aten {
namespace {

using Kind = Argument::Kind;

// Where a result lies, and what the result's shape and type already say.
constexpr absl::string_view kNeedlessArguments[] = {
    "copy",    "cudnn_enable", "cudnn_enabled", "device",       "dtype",      "implicit",
    "keepdim", "layout",       "memory_format", "non_blocking", "pin_memory", "size"};

int ResolveDim(int64_t dim, int rank) {
  return static_cast<int>(dim < 0 ? dim + std::max(rank, 1) : dim);
}

}  // namespace

const Argument& Translation::Find(const char* name) const {
  static const Argument kNone;
  const auto found = std::ranges::find(call_.arguments, name, &NamedArgument::name);
  return found == call_.arguments.end() ? kNone : found->value;
}

const Argument& Translation::Take(const char* name) {
  read_.insert(name);
  return Find(name);
}

bool Translation::Has(const char* name) const { return Find(name).kind != Kind::kNone; }

// Only a cast, or an op under autocast, has a result of 16 bits from a float32 tensor.
Value Translation::Read(const Argument& tensor) {
  if (tensor.kind == Kind::kNone) return {};
  if (tensor.kind != Kind::kTensor) return module().Fail("it has a number in place of a tensor");
  const TracedTensor& traced = trace_.tensors.at(tensor.index);
  const Contents contents = traced.Read(call_.has_gradients);
  flow_ = std::max(flow_, contents.flow);
  const bool is_narrowed = traced.declared() == DType::kFloat32 && contents.value.rank() > 0;
  return is_narrowed ? RoundTo(contents.value, results_[0].dtype) : contents.value;
}

Value Translation::Tensor(const char* name) { return Read(Take(name)); }

std::vector<Value> Translation::Tensors(const char* name) {
  std::vector<Value> values;
  for (const Argument& each : Take(name).list) values.push_back(Read(each));
  return values;
}

Value Translation::As(const char* name, DType dtype) {
  if (!Has(name)) return {};
  return IsTensor(name) ? Cast(Tensor(name), dtype) : Scalar(module(), dtype, Number(name));
}

double Translation::Number(const char* name, double absent) {
  const std::vector<double> numbers = Numbers(name);
  return numbers.empty() ? absent : numbers[0];
}

int64_t Translation::Int(const char* name, int64_t absent) {
  return Has(name) ? SaturateToInt64(Number(name)) : absent;
}

std::vector<double> Translation::Numbers(const char* name) {
  const Argument& given = Take(name);
  if (given.kind == Kind::kNone) return {};
  std::vector<double> numbers;
  for (const Argument& each : given.kind == Kind::kList ? given.list : std::vector{given}) {
    if (each.kind != Kind::kNumber) {
      module().Fail("its '", name, "' must be a plain number");
      return {1};
    }
    numbers.push_back(trace_.numbers.at(each.index));
  }
  return numbers;
}

Shape Translation::Ints(const char* name) {
  Shape integers;
  for (const double number : Numbers(name)) integers.push_back(SaturateToInt64(number));
  return integers;
}

std::string Translation::Text(const char* name, const char* absent) {
  return Find(name).kind == Kind::kText ? Take(name).text : absent;
}

int Translation::Axis(const char* name, int rank) { return ResolveDim(Int(name), rank); }

std::vector<int> Translation::AxesOf(const char* name, int rank) {
  std::vector<int> axes;
  for (const int64_t dim : Ints(name)) axes.push_back(ResolveDim(dim, rank));
  return axes;
}

absl::Status Translation::CheckAllArgumentsRead() const {
  for (const auto& [name, value, is_default] : call_.arguments) {
    if (is_default || value.kind == Kind::kNone || read_.contains(name) ||
        std::ranges::count(kNeedlessArguments, name) > 0) {
      continue;
    }
    return InvalidArgument("its argument '", name, "' is not supported");
  }
  return absl::OkStatus();
}

}  // namespace pipeshard::aten
