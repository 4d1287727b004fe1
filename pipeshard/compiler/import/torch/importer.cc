// Walks a program and translates its calls in order.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/import/torch/translation.h"
#include "pipeshard/compiler/ops/custom_gradient.h"
#include "pipeshard/compiler/rebuild/rebuild.h"

namespace pipeshard::aten {
namespace {

Value TranslateWithGradients(Translation& call) {
  const std::vector<Value> results = call.Tensors("results");
  std::vector<Value> coming = call.Tensors("coming");
  for (Value& gradient : coming) {  // Reading has detached it.
    if (Match<Detaching>(gradient) != nullptr) gradient = OperandOf(gradient);
  }
  const std::vector<Value> inputs = call.Tensors("inputs");
  const std::vector<Value> made = WithGradients(results, coming, inputs, call.Tensors("gradients"));
  for (size_t i = 1; i < made.size(); ++i) call.AddResult(made[i]);
  return made[0];
}

const OpTable& AllOps() {
  static const OpTable* const table = [] {
    auto* all = new OpTable{
        {"coming_gradient", [](Translation& call) { return ComingGradient(call.Self()); }},
        {"with_gradients", TranslateWithGradients}};
    for (const auto family :
         {PointwiseOps, CreationOps, ReductionOps, IndexOps, ScatterOps, LayerOps, ImageOps}) {
      all->merge(family());
    }
    return all;
  }();
  return *table;
}

template <typename Visit>
void ForEachTensor(const Argument& argument, const Visit& visit) {
  if (argument.kind == Argument::Kind::kTensor) visit(argument.index);
  for (const Argument& each : argument.list) ForEachTensor(each, visit);
}

Value Conform(Value value, const TensorType& type) {
  const bool fits_any_integer = value.dtype() == DType::kBool;
  value = RoundTo(Cast(value, ComputeType(type.dtype)), type.dtype);
  if (!fits_any_integer) value = WrapTo(value, type.dtype);
  const bool keeps_count = NumElements(value.shape()) == NumElements(type.shape);
  return keeps_count ? Reshape(value, type.shape) : Broadcast(value, type.shape);
}

class Importer {
 public:
  Importer(const Program& program, const std::vector<double>& numbers, Module& module)
      : program_(program), module_(module), trace_{module, numbers} {}

  absl::Status Run() {
    for (const State& state : program_.state) Declare(state);
    RETURN_IF_ERROR(module_.status());
    for (const Call& call : program_.calls) AddCall(call);
    for (const auto& [name, tensor] : program_.outputs) {
      const Contents output = trace_.tensors.at(tensor).Read(/*has_gradients=*/true);
      needed_refusals_.insert(output.refusals.begin(), output.refusals.end());
      module_.tables().outputs.push_back({name, Module::IdOf(output.value)});
    }
    NoteUpdates();
    return needed_refusals_.empty() ? module_.status() : InvalidArgument(DescribeRefusals());
  }

 private:
  struct Refusal {
    const Call* call;
    std::string reason;
  };

  void Declare(const State& state) {
    constexpr std::array kKinds = {proto::State::TRAINED_WEIGHT, proto::State::FIXED_WEIGHT,
                                   proto::State::MODEL_BUFFER};
    module_.set_origin({.name = state.name});
    const Value value = AddState(module_, state.name, kKinds.at(static_cast<int>(state.kind)),
                                 {ComputeType(state.type.dtype), state.type.shape});
    if (!value.valid()) return;
    proto::State& description = EntryOf(value).description;
    description.set_saved(state.is_saved);
    description.set_stored_type(std::string(CodeOf(state.type.dtype)));
    description.set_is_given(true);
    const bool trains = state.kind == State::Kind::kTrained;
    const DType declared = IsFloat(state.type.dtype) && SizeOf(state.type.dtype) == 2
                               ? DType::kFloat32
                               : state.type.dtype;
    state_.try_emplace(state.name, Contents{value, trains ? Flow::kGradients : Flow::kNone},
                       declared,
                       trains ? absl::StrCat("the trained weight '", state.name, "'") : "");
  }

  void NoteUpdates() {
    for (StateEntry& entry : module_.tables().state) {
      const Contents last = state_.at(entry.description.name()).Peek();
      needed_refusals_.insert(last.refusals.begin(), last.refusals.end());
      if (last.value.valid() && Module::IdOf(last.value) != entry.value)
        entry.updated = Module::IdOf(last.value);
    }
  }

  // A call that is refused gives zeros, so that those after it are still checked.
  void AddCall(const Call& call) {
    module_.set_origin({.name = call.module.empty() ? call.op : call.module + "/" + call.op});
    std::set<int> refusals;
    bool has_operands = true;
    for (const NamedArgument& argument : call.arguments) {
      ForEachTensor(argument.value, [&](int tensor) {
        const Contents operand = trace_.tensors.at(tensor).Peek();
        refusals.insert(operand.refusals.begin(), operand.refusals.end());
        has_operands &= operand.value.valid();
      });
    }
    const size_t first = trace_.tensors.size();
    const absl::StatusOr<std::vector<TensorType>> types = TypesOf(call);
    absl::Status status = call.refusal.empty() ? types.status() : InvalidArgument(call.refusal);
    if (status.ok() && has_operands) status = Translate(call, *types, refusals);
    status.Update(module_.TakeStatus());
    if (status.ok() && has_operands) return;
    if (has_operands) refusals.insert(Refuse(call, status));
    trace_.tensors.erase(trace_.tensors.begin() + static_cast<int64_t>(first),
                         trace_.tensors.end());
    for (size_t i = 0; i < call.results.size(); ++i) {
      const DType dtype = call.results[i].dtype;
      const Value zeros =
          types.ok() ? Zeros(module_, {ComputeType(dtype), (*types)[i].shape}) : Value();
      trace_.tensors.emplace_back(Contents{zeros, Flow::kNone, refusals}, dtype);
    }
    // What it would have changed may be read anywhere.
    if (call.writes) needed_refusals_.insert(refusals.begin(), refusals.end());
  }

  int Refuse(const Call& call, const absl::Status& why) {
    refusals_.push_back({&call, std::string(why.message())});
    return static_cast<int>(refusals_.size()) - 1;
  }

  absl::StatusOr<std::vector<TensorType>> TypesOf(const Call& call) const {
    std::vector<TensorType> types;
    for (const Result& result : call.results) {
      TensorType& type = types.emplace_back(TensorType{result.dtype, {}});
      for (const int size : result.sizes)
        type.shape.push_back(SaturateToInt64(trace_.numbers.at(size)));
      RETURN_IF_ERROR(CheckShape(type.shape));
    }
    if (types.empty()) return InvalidArgument("it has no result");
    return types;
  }

  absl::Status Translate(const Call& call, const std::vector<TensorType>& types,
                         const std::set<int>& refusals) {
    Translation translation(call, trace_, types);
    if (call.op == "input" || call.op == "state" || call.op == "constant") {
      AddSource(translation);
      return absl::OkStatus();
    }
    if (!IsKnownOp(call.op)) return InvalidArgument("this op is not supported");
    if (ViewOps().contains(call.op)) return AddViews(call, translation);
    if (call.aliases && !call.writes) {  // As a cast to the same type does, it gives its argument.
      trace_.tensors.push_back(FirstArgumentOf(call));
      return absl::OkStatus();
    }
    std::vector<Value> values = {AllOps().at(call.op)(translation)};
    RETURN_IF_ERROR(module_.status());
    RETURN_IF_ERROR(translation.CheckAllArgumentsRead());
    for (const auto& [tensor, value] : translation.writes()) {
      const Contents written = {value, std::min(translation.flow(), Flow::kCut), refusals};
      RETURN_IF_ERROR(trace_.tensors.at(tensor).Write(written, /*has_gradients=*/false));
    }
    std::ranges::copy(translation.later_results(), std::back_inserter(values));
    if (values.size() != types.size()) return InvalidArgument("this form of it is not supported");
    for (size_t i = 0; i < values.size(); ++i) {
      const Contents result = {Conform(values[i], types[i]),
                               IsFloat(types[i].dtype) ? translation.flow() : Flow::kNone,
                               refusals};
      if (call.writes) RETURN_IF_ERROR(FirstArgumentOf(call).Write(result, call.has_gradients));
      trace_.tensors.push_back(call.writes ? FirstArgumentOf(call)
                                           : TracedTensor(result, types[i].dtype));
    }
    return absl::OkStatus();
  }

  TracedTensor FirstArgumentOf(const Call& call) const {
    return trace_.tensors.at(call.arguments.at(0).value.index);
  }

  void AddSource(Translation& call) {
    const std::string name = call.Text("name");
    module_.set_origin({.name = name});
    const DType declared = call.results()[0].dtype;
    if (call.op() == "state") return trace_.tensors.push_back(state_.at(name));
    if (call.op() == "constant") {
      const Value constant =
          AddConstant(module_, Array(program_.constants.at(name).As(call.dtype())));
      trace_.tensors.emplace_back(Contents{constant}, declared, absl::StrCat("'", name, "'"));
      return;
    }
    const Value input = AddInput(module_, name, {call.dtype(), call.shape()});
    if (input.valid() && !call.Flag("counts_rows")) {
      module_.tables().inputs.back().description.set_is_setting(true);
      module_.tables().inputs.back().description.set_is_in_batch(true);
    }
    trace_.tensors.emplace_back(Contents{input}, declared);
  }

  absl::Status AddViews(const Call& call, Translation& translation) {
    const TracedTensor base = FirstArgumentOf(call);
    translation.Ignore(call.arguments[0].name);
    const std::vector<View> views = ViewOps().at(call.op)(translation, base.Peek().value.shape());
    RETURN_IF_ERROR(translation.CheckAllArgumentsRead());
    for (size_t i = 0; i < views.size(); ++i) {
      const TensorType& type = translation.results().at(i);
      if (type.dtype != base.declared())
        return InvalidArgument("bits cannot be read as another type");
      const TracedTensor viewed = base.Viewed(views[i], call.op == "detach" || !call.has_gradients);
      const Contents contents = viewed.Peek();
      RETURN_IF_ERROR(module_.status());
      if (contents.value.shape() != type.shape)
        return InvalidArgument("this form of it is not supported");
      trace_.tensors.push_back(call.aliases ? viewed : TracedTensor(contents, type.dtype));
    }
    return absl::OkStatus();
  }

  // The layers of a model repeat their calls, which are told once.
  std::string DescribeRefusals() const {
    std::vector<std::string> lines;
    std::set<std::string> told;
    for (const int number : needed_refusals_) {
      const auto& [call, reason] = refusals_[number];
      if (!told.insert(absl::StrCat(call->op, reason, call->source)).second) continue;
      const std::string module =
          call->module.empty() ? "" : absl::StrCat(" in '", call->module, "'");
      lines.push_back(absl::StrCat(call->op, module, ": ", reason,
                                   call->source.empty() ? "" : "\n    ", call->source));
    }
    return absl::StrJoin(lines, "\n");
  }

  const Program& program_;
  Module& module_;
  Trace trace_;
  std::map<std::string, TracedTensor> state_;
  std::vector<Refusal> refusals_;
  std::set<int> needed_refusals_;
};

}  // namespace

bool IsKnownOp(const std::string& name) {
  return AllOps().contains(name) || ViewOps().contains(name);
}

absl::StatusOr<Graph> Import(const Program& program, const std::vector<double>& numbers) {
  Module module;
  module.tables().model_facts = {{"the model's class", program.model_name}};
  RETURN_IF_ERROR(Importer(program, numbers, module).Run());
  Graph graph;
  ModuleOf(graph) = Rebuild(module);
  RETURN_IF_ERROR(graph.status());
  return graph;
}

}  // namespace pipeshard::aten
