// For tests that read compiled plans.
#pragma once

#include "pipeshard/compiler/compile.h"
#include "pipeshard/plan/query/plan_access.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {

inline VirtualMesh Mesh(int hosts, int devices) {
  return VirtualMesh::Local({hosts, devices}).value();
}

// Throws if there is none, which ends the test.
inline proto::Plan MessageOf(const absl::StatusOr<Plan>& plan) {
  return PlanAccess::Message(plan.value());
}

inline int64_t BytesOf(const proto::Mesh& mesh, proto::Buffer::Kind kind) {
  int64_t bytes = 0;
  for (const proto::Buffer& buffer : mesh.buffers()) {
    if (buffer.kind() == kind) bytes += buffer.bytes();
  }
  return bytes;
}

}  // namespace pipeshard
