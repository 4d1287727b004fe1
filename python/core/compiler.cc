// Programs, graphs and plans.
#include "pipeshard/base/system/free_memory.h"
#include "pipeshard/cli/common/hardware.h"
#include "pipeshard/cli/job_flags.h"
#include "pipeshard/compiler/import/torch/padding/proof.h"
#include "pipeshard/compiler/import/torch/program.h"
#include "pipeshard/launcher/providers/gpus.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"
#include "python/core/bindings.h"

namespace pipeshard::python {
namespace {

using namespace nb::literals;

// None, a text, a list, an int for a number's index, or a tuple of one for a tensor's.
aten::Argument ArgumentFrom(nb::handle given) {
  using enum aten::Argument::Kind;
  if (given.is_none()) return {};
  if (nb::isinstance<nb::str>(given)) return {.kind = kText, .text = nb::cast<std::string>(given)};
  if (nb::isinstance<nb::tuple>(given)) return {kTensor, nb::cast<int>(given[0])};
  if (!nb::isinstance<nb::list>(given)) return {kNumber, nb::cast<int>(given)};
  aten::Argument list = {kList};
  for (const nb::handle each : given) list.list.push_back(ArgumentFrom(each));
  return list;
}

template <typename T>
T Field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

aten::Call CallFrom(nb::handle given) {
  aten::Call call = {.op = Field<std::string>(given, "op"),
                     .has_gradients = Field<bool>(given, "has_gradients"),
                     .writes = Field<bool>(given, "writes"),
                     .aliases = Field<bool>(given, "aliases"),
                     .module = Field<std::string>(given, "module"),
                     .source = Field<std::string>(given, "source"),
                     .refusal = Field<std::string>(given, "refusal")};
  for (const nb::handle each : given.attr("arguments")) {
    call.arguments.push_back(
        {nb::cast<std::string>(each[0]), ArgumentFrom(each[1]), nb::cast<bool>(each[2])});
  }
  for (const nb::handle each : given.attr("results")) {
    call.results.push_back(
        {DTypeNamed(nb::cast<std::string>(each[0])), nb::cast<std::vector<int>>(each[1])});
  }
  return call;
}

void BindProgram(nb::module_& module) {
  nb::enum_<aten::State::Kind>(module, "StateKind")
      .value("TRAINED", aten::State::Kind::kTrained)
      .value("FROZEN", aten::State::Kind::kFrozen)
      .value("BUFFER", aten::State::Kind::kBuffer);
  nb::class_<Graph>(module, "Graph")
      .def("__str__", &Graph::ToString)
      .def(
          "variant",
          [](const Graph& graph, bool trains) {
            return VariantHandle{trains ? TrainingVariant(graph) : InferenceVariant(graph)};
          },
          "trains"_a);
  nb::class_<VariantHandle>(module, "Variant");
  using aten::Program;
  nb::class_<Program>(module, "Program")
      .def(nb::init<std::string>())
      .def("add_state",
           [](Program& program, std::string name, const std::string& dtype, Shape shape,
              aten::State::Kind kind, bool is_saved) {
             program.state.push_back(
                 {std::move(name), {DTypeNamed(dtype), std::move(shape)}, kind, is_saved});
           })
      .def("add_constant",
           [](Program& program, const std::string& name, const GivenArray& values) {
             program.constants[name] = ToTensor(values);
           })
      .def("add_call",
           [](Program& program, nb::handle call) { program.calls.push_back(CallFrom(call)); })
      .def("add_output", [](Program& program, const std::string& name,
                            int tensor) { program.outputs.emplace_back(name, tensor); })
      .def("harmless_fills", aten::FindHarmlessFills, WithoutGil())
      .def(
          "graph",
          [](const Program& program, const std::vector<double>& numbers) {
            return Check(aten::Import(program, numbers));
          },
          WithoutGil());
  module.def("is_known_op", aten::IsKnownOp);
}

void BindGroups(nb::module_& module) {
  nb::class_<Sgd>(module, "Sgd")
      .def(nb::init<double, double, double, double, bool, bool>(), "lr"_a, "weight_decay"_a,
           "momentum"_a, "dampening"_a, "nesterov"_a, "maximize"_a);
  nb::class_<AdamW>(module, "Adam")
      .def(nb::init<double, double, double, double, double, bool, bool, bool>(), "lr"_a,
           "weight_decay"_a, "beta1"_a, "beta2"_a, "epsilon"_a, "decoupled"_a, "amsgrad"_a,
           "maximize"_a);
  nb::class_<Muon>(module, "Muon")
      .def(nb::init<double, double, double, bool, bool, std::array<double, 3>, int, double,
                    std::optional<AdamW>>(),
           "lr"_a, "weight_decay"_a, "momentum"_a, "nesterov"_a, "matches_adamw"_a,
           "coefficients"_a, "steps"_a, "epsilon"_a, "others"_a = nb::none());
}

using GivenGroup = std::tuple<std::variant<Sgd, AdamW, Muon>, std::vector<std::string>, int64_t>;

Training TrainingOf(const Graph& model, const std::vector<GivenGroup>& groups, double clip_norm,
                    const cli::CompileFlags& flags) {
  Training training = {.model = model,
                       .loss = ModelLoss{},
                       .clip_norm = clip_norm,
                       .precision = flags.model.precision,
                       .deterministic = flags.deterministic,
                       .reports_metrics = true,
                       .adds_batches = true,
                       .reports_expert_load = flags.expert_load};
  for (const auto& [kind, names, extra_steps] : groups) {
    const Optimizer optimizer =
        std::visit([](const auto& each) -> Optimizer { return each; }, kind);
    training.groups.push_back({.optimizer = optimizer, .names = names, .extra_steps = extra_steps});
  }
  training.optimizer = training.groups.front().optimizer;
  training.groups.erase(training.groups.begin());
  return training;
}

// With `local_program`, which finds the GPUs, the plan is for what this machine has free.
Plan CompileGraph(const Graph& model, const std::vector<GivenGroup>& groups, double clip_norm,
                  const std::vector<std::string>& words,
                  const std::optional<std::string>& local_program) {
  const cli::CompileFlags flags = Check(cli::ParseJobFlags(words)).compile;
  const cli::HardwareFlags& hardware = flags.model.hardware;
  Cluster cluster =
      Check(local_program ? cli::DescribeLocalCluster(hardware, *local_program,
                                                      {LaunchOptions().timeout_seconds})
                          : cli::DescribeCluster(hardware));
  if (local_program) cli::ShareThisMachine(cluster);
  const VirtualMesh mesh = Check(VirtualMesh::Create(std::move(cluster)));
  const Parallelism& layout = flags.model.parallelism;
  return Check(groups.empty() ? CompileInference({model, flags.model.precision}, mesh, layout)
                              : Compile(TrainingOf(model, groups, clip_norm, flags), mesh, layout));
}

// The shapes of the weights and buffers that steps change, and of the optimizer's state.
std::map<std::string, Shape> ChangingState(const Plan& plan) {
  std::map<std::string, Shape> shapes;
  for (const proto::State& state : PlanAccess::Message(plan).state()) {
    if (!ChangesInSteps(state) || state.kind() == proto::State::SCALING) continue;
    shapes[state.name()].assign(state.shape().begin(), state.shape().end());
  }
  return shapes;
}

std::vector<std::string> NarrowState(const Plan& plan) {
  std::vector<std::string> names;
  for (const proto::State& state : PlanAccess::Message(plan).state()) {
    if (state.type() == proto::BFLOAT16) names.push_back(state.name());
  }
  return names;
}

std::vector<std::string> UnusedState(const Plan& plan) {
  std::vector<std::string> names;
  for (const proto::State& state : PlanAccess::Message(plan).state()) {
    if (state.locations().empty()) names.push_back(state.name());
  }
  return names;
}

}  // namespace

void BindCompiler(nb::module_& module) {
  BindProgram(module);
  BindGroups(module);
  nb::class_<Plan>(module, "Plan")
      .def("summary", &Plan::Summary)
      .def("explain", &Plan::Explain, WithoutGil())
      .def("explain_json", &Plan::ExplainJson, WithoutGil())
      .def("explain_html", &Plan::ExplainHtml, WithoutGil())
      .def(
          "save", [](const Plan& plan, const std::string& path) { Check(plan.Save(path)); },
          WithoutGil())
      .def("changing_state", ChangingState)
      .def("narrow_state", NarrowState)
      .def("unused_state", UnusedState);
  module.def("compile", CompileGraph, "model"_a, "groups"_a, "clip_norm"_a, "flags"_a,
             "local_program"_a.none(), WithoutGil());
  module.def("has_gpus", [](const std::vector<std::string>& words) {
    return HasGpus(
        Check(cli::DescribeCluster(Check(cli::ParseJobFlags(words)).compile.model.hardware)));
  });
  module.def("free_memory", [] { return FindFreeMemory().bytes; });
}

}  // namespace pipeshard::python
