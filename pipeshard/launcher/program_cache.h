// The programs that a job has for each form of batch: those that are lowered, and those of them
// that its workers have loaded.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "pipeshard/launcher/tensors/output_reads.h"
#include "pipeshard/plan/query/plan_access.h"
#include "pipeshard/plan/query/plan_source.h"

namespace pipeshard {

class PhysicalMeshGroup;

struct Programs {
  const proto::Plan& plan() const { return PlanAccess::Message(owner); }

  Plan owner;
  OutputReads outputs;
  int number = 0;  // By which the workers know them; 0 for those of the first plan.
};

using SharedPrograms = std::shared_ptr<const Programs>;

// The shapes of the model's inputs in the batch. Those of the plan, if the batch lacks an input or
// has one that no shape of the model could take. A variant's inputs are all of the batch.
BatchForm FormOf(const proto::Plan& plan, const NamedTensors& batch, const Variant& variant = {});

class ProgramCache {
 public:
  // For workers that have loaded `first`, or will. It calls none.
  static absl::StatusOr<ProgramCache> Create(const Plan& first);

  const SharedPrograms& first() const { return first_; }
  // It lowers them, or remembers why it could not, for the last Job::kMaxShapes forms.
  absl::StatusOr<SharedPrograms> Find(const BatchForm& form);

  bool HasRoomFor(const Programs& programs) const;
  // Whether they are loaded. If so, they are the last to make way for others.
  bool Touch(const Programs& programs);

  // These two need every run to have ended, and their errors are failures of the workers. The first
  // unloads all programs. It returns why the workers have no room, or nothing if they now have.
  absl::StatusOr<std::string> MakeRoomFor(const Programs& programs, PhysicalMeshGroup& group);
  absl::Status Load(const Programs& programs, PhysicalMeshGroup& group);

 private:
  explicit ProgramCache(SharedPrograms first);
  absl::StatusOr<SharedPrograms> Lower(const BatchForm& form);
  std::vector<int64_t> WorkspacesFor(const Programs& programs) const;

  SharedPrograms first_;
  std::vector<int64_t> workspace_bytes_;  // By mesh.
  // In both, the one that was used last comes first.
  std::list<std::pair<BatchForm, absl::StatusOr<SharedPrograms>>> lowered_;
  std::list<int> loaded_ = {0};
  int last_number_ = 0;
};

}  // namespace pipeshard
