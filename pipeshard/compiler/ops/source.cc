// Inputs, state, constants and accumulations: values that lie in memory before a task starts.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "pipeshard/base/check.h"
#include "pipeshard/base/file.h"
#include "pipeshard/compiler/ops/emit.h"
#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/internal.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

template <typename Attributes>
class SourceOp : public OpWith<Attributes> {
 public:
  SourceOp(Attributes attributes, std::string text)
      : OpWith<Attributes>(std::move(attributes)), text_(std::move(text)) {}

  std::string ToString() const override { return text_; }
  FactorRule Factors(const OpTypes& types) const override {
    FactorRule rule;
    for (const TensorType& type : types.operands) rule.operands.emplace_back(type.shape.size());
    rule.results.emplace_back(types.results[0].shape.size());
    return rule;
  }
  Value Gradient(const GradientRequest& /*request*/, int /*operand*/) const override { return {}; }

  absl::Status Evaluate(const Operands& operands, std::vector<Array>& results) const override {
    if constexpr (std::is_same_v<Attributes, ConstantSource>) {
      results[0] = this->attributes().array;
    }
    for (const Array* part : operands) {
      for (int64_t i = 0; i < part->size(); ++i) results[0][i] += (*part)[i];
    }
    return absl::OkStatus();
  }

  void Lower(Emitter& /*emitter*/) const override {
    CheckFailed("the stage to bind its sources", __FILE__, __LINE__);
  }

 private:
  std::string text_;
};

template <typename Attributes>
Value AddSource(Module& module, Attributes attributes, const std::string& text,
                const TensorType& type) {
  if (const absl::Status status = CheckShape(type.shape); !status.ok()) {
    return module.Fail(text, ": ", status.message());
  }
  auto op = std::make_shared<SourceOp<Attributes>>(std::move(attributes), text);
  return module.Handle(module.AppendOnce(std::move(op), {}, {type}).results[0]);
}

template <typename Entry>
const Entry* FindEntry(const std::vector<Entry>& entries, const std::string& name) {
  const auto entry = std::ranges::find_if(
      entries, [&](const Entry& candidate) { return candidate.description.name() == name; });
  return entry == entries.end() ? nullptr : &*entry;
}

// Adds a source node and its entry in `entries`.
template <typename Source, typename Entry>
Value AddEntry(Module& module, std::vector<Entry>& entries, const char* noun,
               const std::string& name, const TensorType& type) {
  if (FindEntry(entries, name) != nullptr) return module.Fail(noun, " '", name, "' exists twice");
  const Value value = AddSource(module, Source{static_cast<int>(entries.size())},
                                absl::StrCat(noun, " ", name), type);
  if (!value.valid()) return {};
  Entry& entry = entries.emplace_back();
  entry.value = Module::IdOf(value);
  entry.description.set_name(name);
  entry.description.set_type(ToProto(type.dtype));
  entry.description.mutable_shape()->Assign(type.shape.begin(), type.shape.end());
  return value;
}

}  // namespace

Value AddInput(Module& module, const std::string& name, const TensorType& type) {
  return AddEntry<InputSource>(module, module.tables().inputs, "input", name, type);
}

Value AddSetting(Module& module, const std::string& name, DType dtype) {
  const InputEntry* existing = FindEntry(module.tables().inputs, name);
  if (existing != nullptr && existing->description.is_setting()) {
    return module.Handle(existing->value);
  }
  const Value setting = AddInput(module, name, {dtype, {}});
  if (setting.valid()) module.tables().inputs.back().description.set_is_setting(true);
  return setting;
}

Value AddState(Module& module, const std::string& name, proto::State::Kind kind,
               const TensorType& type) {
  const Value state = AddEntry<StateSource>(module, module.tables().state, "state", name, type);
  if (!state.valid()) return {};
  EntryOf(state).description.set_kind(kind);
  EntryOf(state).description.set_stored_type(std::string(CodeOf(type.dtype)));
  return state;
}

StateEntry& EntryOf(Value state) {
  return Module::Of(state).tables().state[Match<StateSource>(state)->index];
}

Value AddConstant(Module& module, Array array) {
  RoundToType(array);
  const absl::string_view bytes(reinterpret_cast<const char*>(array.values.data()),
                                array.values.size() * sizeof(double));
  const std::string text = array.size() == 1 ? absl::StrFormat("constant %.17g", array[0])
                                             : absl::StrFormat("constant #%x", Fingerprint(bytes));
  const TensorType type = array.type;
  return AddSource(module, ConstantSource{std::move(array)}, text, type);
}

Value Scalar(Module& module, DType dtype, double value) {
  Array array(TensorType{dtype, {}});
  array[0] = value;
  return AddConstant(module, dtype == DType::kFloat32 ? array : Array(array.ToTensor()));
}

Value ScalarLike(Value like, double value) {
  return like.valid() ? Scalar(Module::Of(like), like.dtype(), value) : Value();
}

Value Zeros(Module& module, const TensorType& type) {
  return Broadcast(Scalar(module, type.dtype, 0), type.shape);
}

std::optional<double> ScalarOf(Value value) {
  const auto* constant = Match<ConstantSource>(WithoutBroadcast(value));
  if (constant == nullptr || constant->array.size() != 1) return std::nullopt;
  return constant->array[0];
}

std::shared_ptr<const Op> AccumulationOp() {
  return std::make_shared<SourceOp<Accumulation>>(Accumulation{}, "accumulate");
}

std::shared_ptr<const Op> ArrivalOp() {
  return std::make_shared<SourceOp<Arrival>>(Arrival{}, "receive");
}

Value Accumulate(const std::vector<Value>& parts, const Shape& shape) {
  if (!Usable(parts)) return {};
  std::vector<int> ids(parts.size());
  std::ranges::transform(parts, ids.begin(), Module::IdOf);
  Module& module = Module::Of(parts[0]);
  return module.Handle(module.Append(AccumulationOp(), ids, {{DType::kFloat32, shape}}).results[0]);
}

bool IsSource(const Node& node) {
  return node.As<InputSource>() != nullptr || node.As<StateSource>() != nullptr ||
         node.As<ConstantSource>() != nullptr || node.As<Accumulation>() != nullptr ||
         node.As<Arrival>() != nullptr;
}

}  // namespace pipeshard
