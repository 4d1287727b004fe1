// The coarse choices of the search: which devices form which logical meshes, and how many stages
// they take under which schedules.
#pragma once

#include <vector>

#include "pipeshard/compiler/search/estimator.h"

namespace pipeshard {

struct MeshAssignment {
  struct Scheduling {
    Schedule schedule = Schedule::k1F1B;
    int stages = 1;
  };

  ByMesh<Candidate::Mesh> meshes;
  std::vector<Scheduling> schedulings;
};

// All that obey the request, those with more devices first; or why there is none. `places` is the
// most stages that the chain can have.
absl::StatusOr<std::vector<MeshAssignment>> MeshAssignmentsFor(const Request& request,
                                                               const VirtualMesh& mesh, int places);

// The widths that are worth trying for a logical mesh of these devices.
std::vector<int> ColumnChoices(const Request& request, const VirtualMesh& devices);

}  // namespace pipeshard
