#include "pipeshard/plan/verify/verify.h"

#include "pipeshard/base/status.h"
#include "pipeshard/plan/query/planned_cluster.h"

namespace pipeshard {

absl::Status Verify(const proto::Plan& plan) {
  RETURN_IF_ERROR(VerifyTables(plan));
  RETURN_IF_ERROR(VerifyLimits(plan));
  RETURN_IF_ERROR(PlannedCluster(plan).status());
  RETURN_IF_ERROR(VerifyReferences(plan));
  RETURN_IF_ERROR(VerifyOrder(plan));
  RETURN_IF_ERROR(VerifyCollectives(plan));
  return VerifyDataflow(plan);
}

}  // namespace pipeshard
