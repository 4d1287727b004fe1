#include "pipeshard/launcher/program_cache.h"

#include <algorithm>
#include <set>

#include "pipeshard/base/status.h"
#include "pipeshard/launcher/control/physical_mesh.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/plan/query/memory_regions.h"

namespace pipeshard {
namespace {

BatchForm OwnForm(const proto::Plan& plan) {
  const bool loss_adds_labels = !plan.loss().empty() && plan.loss() != "model";
  BatchForm form;
  for (const proto::Input& input : plan.inputs()) {
    if (!IsInBatch(input) || (loss_adds_labels && input.name() == kLabelsInput)) continue;
    form.shapes[input.name()] = ShapeOf(input);
  }
  return form;
}

absl::StatusOr<SharedPrograms> ProgramsOf(const Plan& plan, int number) {
  RETURN_IF_ERROR(CheckFeedSizes(PlanAccess::Message(plan)));
  ASSIGN_OR_RETURN(OutputReads outputs, OutputReads::Create(PlanAccess::Message(plan)));
  return std::make_shared<const Programs>(Programs{plan, std::move(outputs), number});
}

}  // namespace

BatchForm FormOf(const proto::Plan& plan, const NamedTensors& batch, const Variant& variant) {
  if (variant != nullptr) {
    BatchForm form = {.variant = variant};
    for (const auto& [name, tensor] : batch) form.shapes[name] = tensor.shape();
    return form;
  }
  BatchForm form = OwnForm(plan);
  std::set<int64_t> rows;
  for (const proto::Input& input : plan.inputs()) {
    if (!form.shapes.contains(input.name())) continue;
    const auto given = batch.find(input.name());
    if (given == batch.end() || std::ssize(given->second.shape()) != input.shape_size() ||
        given->second.bytes().empty()) {
      return OwnForm(plan);
    }
    form.shapes[input.name()] = given->second.shape();
    if (!input.is_setting()) rows.insert(given->second.shape()[0]);
  }
  return rows.size() > 1 ? OwnForm(plan) : form;
}

absl::StatusOr<ProgramCache> ProgramCache::Create(const Plan& first) {
  ASSIGN_OR_RETURN(SharedPrograms programs, ProgramsOf(first, /*number=*/0));
  return ProgramCache(std::move(programs));
}

ProgramCache::ProgramCache(SharedPrograms first) : first_(std::move(first)) {
  for (const proto::Mesh& mesh : first_->plan().meshes()) {
    workspace_bytes_.push_back(WorkspaceBytes(mesh, mesh));
  }
}

absl::StatusOr<SharedPrograms> ProgramCache::Find(const BatchForm& form) {
  if (form == OwnForm(first_->plan())) return first_;
  const auto known = std::ranges::find(lowered_, form, &decltype(lowered_)::value_type::first);
  if (known != lowered_.end()) {
    lowered_.splice(lowered_.begin(), lowered_, known);
  } else {
    lowered_.emplace_front(form, Lower(form));
    if (lowered_.size() > Job::kMaxShapes) lowered_.pop_back();
  }
  return lowered_.front().second;
}

absl::StatusOr<SharedPrograms> ProgramCache::Lower(const BatchForm& form) {
  const PlanSource* source = PlanAccess::Source(first_->owner);
  if (source == nullptr) {
    return InvalidArgument("a plan from a file takes one batch of its own shape in a step");
  }
  ASSIGN_OR_RETURN(const Plan plan, source->LowerFor(first_->plan(), form));
  return ProgramsOf(plan, ++last_number_);
}

std::vector<int64_t> ProgramCache::WorkspacesFor(const Programs& programs) const {
  std::vector<int64_t> bytes = workspace_bytes_;
  for (int mesh = 0; mesh < std::ssize(bytes); ++mesh) {
    bytes[mesh] = std::max(
        bytes[mesh], WorkspaceBytes(programs.plan().meshes(mesh), first_->plan().meshes(mesh)));
  }
  return bytes;
}

bool ProgramCache::HasRoomFor(const Programs& programs) const {
  return std::ranges::count(loaded_, programs.number) > 0 ||
         WorkspacesFor(programs) == workspace_bytes_;
}

bool ProgramCache::Touch(const Programs& programs) {
  const auto place = std::ranges::find(loaded_, programs.number);
  if (place == loaded_.end()) return false;
  loaded_.splice(loaded_.begin(), loaded_, place);
  return true;
}

absl::StatusOr<std::string> ProgramCache::MakeRoomFor(const Programs& programs,
                                                      PhysicalMeshGroup& group) {
  loaded_.clear();
  const std::vector<int64_t> wanted = WorkspacesFor(programs);
  ASSIGN_OR_RETURN(std::string refusal, group.ResizeWorkspace(wanted));
  if (refusal.empty()) {
    workspace_bytes_ = wanted;
    return refusal;
  }
  ASSIGN_OR_RETURN(const std::string loss, group.ResizeWorkspace(workspace_bytes_));
  if (!loss.empty()) return absl::ResourceExhaustedError(loss);
  return refusal;
}

absl::Status ProgramCache::Load(const Programs& programs, PhysicalMeshGroup& group) {
  proto::LoadProgramsRequest request;
  request.set_number(programs.number);
  if (programs.number > 0) request.set_plan(PlanAccess::Serialize(programs.plan()));
  loaded_.push_front(programs.number);
  if (loaded_.size() > Job::kMaxShapes) {
    request.add_dropped(loaded_.back());
    loaded_.pop_back();
  }
  return group.LoadPrograms(request);
}

}  // namespace pipeshard
