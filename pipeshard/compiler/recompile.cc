#include "pipeshard/compiler/recompile.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "pipeshard/base/units.h"
#include "pipeshard/compiler/nothing_fits.h"
#include "pipeshard/compiler/placed_state.h"
#include "pipeshard/compiler/plan_selector.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

struct VariantModel {
  Graph model;
  bool trains = false;
};

namespace {

// One that later changes to `model` do not reach.
Graph CopyOfGraph(const Graph& model) {
  Graph copy;
  ModuleOf(copy) = ModuleOf(model);
  return copy;
}

using Shapes = std::map<std::string, Shape>;

Shapes InputShapesOf(const Graph& model) {
  Shapes shapes;
  for (const InputEntry& input : ModuleOf(model).tables().inputs) {
    if (!IsInBatch(input.description)) continue;
    shapes[input.description.name()] = ShapeOf(input.description);
  }
  return shapes;
}

double CountElements(const Shapes& shapes) {
  double count = 0;
  for (const auto& [name, shape] : shapes) count += static_cast<double>(NumElements(shape));
  return count;
}

absl::StatusOr<Graph> ModelFor(const Graph& model, const Shapes& shapes) {
  if (shapes == InputShapesOf(model)) return model;
  const ModuleTables& tables = ModuleOf(model).tables();
  if (!tables.builder)
    return InvalidArgument("the model takes one shape; for others, see Graph::ForOtherShapes");
  ASSIGN_OR_RETURN(const Graph other, tables.builder(shapes));
  RETURN_IF_ERROR(other.status());
  if (ModuleOf(other).tables().model_fingerprint != tables.model_fingerprint) {
    return InvalidArgument(tables.model_path, " has changed since the plan was compiled");
  }
  if (InputShapesOf(other) != shapes)
    return InvalidArgument(
        "the model, built again for this batch, has other inputs than the batch");
  return other;
}

// As many as give microbatches of the first plan's size, its own number, and ever more.
std::set<int> MicrobatchCounts(const Candidate& first, double growth, int64_t rows) {
  const int64_t most = std::min(rows, kMaxPasses / first.stages);
  const double alike = std::min(std::ceil(first.microbatches * growth), static_cast<double>(most));
  std::set<int> counts = {static_cast<int>(most)};
  for (auto count = std::max<int64_t>(std::llround(alike), 1); count < most; count *= 2) {
    counts.insert(static_cast<int>(count));
  }
  if (growth < 1) counts.insert(static_cast<int>(std::min<int64_t>(first.microbatches, most)));
  return counts;
}

std::vector<OptionFinder::LinkHome> HomesOfLinks(const Chain& chain, const std::vector<int>& cuts,
                                                 const Candidate& chosen) {
  std::vector<OptionFinder::LinkHome> homes;
  for (int link = 0; link < chain.size(); ++link) {
    const auto stage = static_cast<int>(std::ranges::upper_bound(cuts, link) - cuts.begin());
    const MeshId mesh = chosen.shape().MeshOf(stage);
    homes.push_back({mesh, chosen.meshes[mesh].state != StateSharding::kNone});
  }
  return homes;
}

// Scales for fp8 come only from training steps.
Inference InferenceOf(const Workload& workload) {
  return std::visit(
      [](const auto& kind) {
        return Inference{kind.model, std::min(kind.precision, Precision::kBFloat16)};
      },
      workload);
}

class Source final : public PlanSource {
 public:
  explicit Source(Compilation compilation) : first_(std::move(compilation)) {
    ModelOf(first_.workload) = CopyOfGraph(ModelOf(first_.workload));
  }

  absl::StatusOr<Plan> LowerFor(const proto::Plan& first, const BatchForm& form) const override {
    Workload workload = first_.workload;
    Graph& model = ModelOf(workload);
    const double growth = CountElements(form.shapes) / CountElements(InputShapesOf(model));
    ASSIGN_OR_RETURN(model, ModelFor(form.variant ? form.variant->model : model, form.shapes));
    if (form.variant && !form.variant->trains) workload = InferenceOf(workload);
    const bool trains = std::holds_alternative<Training>(workload);
    if (form.variant && form.variant->trains && !trains) {
      return InvalidArgument("the plan cannot train: it was compiled for inference");
    }
    ASSIGN_OR_RETURN(Step step,
                     BuildStep(workload, first_.mesh, {first_.given, form.accumulates, &first}));
    RETURN_IF_ERROR(PlaceState(first, trains, step.module.tables()));
    const std::optional<std::vector<int>> cuts = CutsThatKeepState(step.module, step.chain, first);
    if (!cuts) return InvalidArgument("for this shape, no stages suit the weights where they lie");
    FindPlaces(step.module, first.stages_size(), *cuts, step.chain);
    ASSIGN_OR_RETURN(proto::Plan plan, LowerStep(step, trains, *cuts, growth));
    RETURN_IF_ERROR(CheckStateStayed(step.module.tables(), plan));
    return PlanAccess::Create(std::move(plan));
  }

  // No choice of layout changes the results. The count of stages is the likeliest not to fit.
  absl::StatusOr<Plan> CompileFor(const Cluster& cluster, const Warn& warn) const override {
    ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Create(cluster));
    Parallelism layout = first_.given;
    absl::StatusOr<Plan> plan = CompileOn(mesh, layout);
    const auto retry = [&](const char* dropped, const Parallelism& looser) {
      if (!absl::IsInvalidArgument(plan.status())) return;
      warn(absl::StrCat("dropping ", dropped, " for ",
                        Plural(std::ssize(cluster.devices_per_host), "host"), ": ",
                        plan.status().message()));
      plan = CompileOn(mesh, looser);
    };
    if (std::exchange(layout.stages, std::nullopt)) retry("--stages", layout);
    if (layout.microbatches || layout.schedule || layout.sharding || layout.recompute ||
        layout.column_sharding || !layout.meshes.empty() || !layout.stage_ends.empty() ||
        !layout.values.empty() || !layout.axes.empty()) {
      retry("the layout flags", {});
    }
    return plan;
  }

 private:
  absl::StatusOr<Plan> CompileOn(const VirtualMesh& mesh, const Parallelism& layout) const {
    const auto* training = std::get_if<Training>(&first_.workload);
    return training != nullptr
               ? Compile(*training, mesh, layout)
               : CompileInference(std::get<Inference>(first_.workload), mesh, layout);
  }

  // The meshes, the stages and the schedule stay. The activations' shardings, the microbatches and
  // the recomputation are chosen again.
  absl::StatusOr<proto::Plan> LowerStep(const Step& step, bool trains, const std::vector<int>& cuts,
                                        double growth) const {
    const std::string& join = step.module.tables().join;
    const Parallelism given = {.recompute = trains ? RecomputationFor(first_.given, !join.empty())
                                                   : Recompute::kNone};
    const Request request = {given, step.facts.batch,     step.splittable,
                             join,  first_.chosen.stages, cuts};
    ASSIGN_OR_RETURN(OptionFinder finder, OptionFinder::Create(step.module, step.chain, given));
    finder.SetHomes(HomesOfLinks(step.chain, cuts, first_.chosen));
    ShardingSearch search(step.module, step.chain, finder, step.facts);
    Estimator estimator(step.chain, first_.mesh, request, search);
    std::vector<Estimate> estimates;
    Candidate candidate = first_.chosen;
    for (const int count : MicrobatchCounts(candidate, growth, request.most_microbatches())) {
      candidate.microbatches = count;
      if (auto estimate = estimator.Complete(candidate)) estimates.push_back(*std::move(estimate));
    }
    if (estimates.empty()) return InvalidArgument("the plan's meshes cannot split this shape");
    std::ranges::stable_sort(estimates, {}, &Estimate::rank);
    proto::Plan job = first_.job;
    if (!trains) job.clear_loss();
    PlanSelector selector(step.module, step.chain, search, estimator, first_.mesh.cluster(), job);
    for (const Estimate& estimate : estimates) {
      selector.Consider({estimate});
      if (selector.best().fullness <= 1) return std::move(selector.best().plan);
    }
    return NothingFits(selector.best().plan, selector.best().estimate.pipeline.Describe(step.chain),
                       given);
  }

  Compilation first_;
};

}  // namespace

Variant TrainingVariant(const Graph& model) {
  return std::make_shared<const VariantModel>(VariantModel{CopyOfGraph(model), /*trains=*/true});
}

Variant InferenceVariant(const Graph& model) {
  return std::make_shared<const VariantModel>(VariantModel{CopyOfGraph(model), /*trains=*/false});
}

std::shared_ptr<const PlanSource> SourceOf(Compilation compilation) {
  return std::make_shared<const Source>(std::move(compilation));
}

}  // namespace pipeshard
