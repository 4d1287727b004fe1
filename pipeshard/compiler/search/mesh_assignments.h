// The coarse choices of the search: which devices form which logical meshes, with which axes, and
// how many stages they take under which schedules.
#pragma once

#include <vector>

#include "pipeshard/compiler/search/estimator.h"

namespace pipeshard {

// Consecutive meshes that are alike.
struct MeshRun {
  Interval first;  // Its positions in the whole mesh.
  int count = 1;
  Grid grid = {};
  auto operator<=>(const MeshRun&) const = default;
};

using MeshAssignment = std::vector<MeshRun>;

int CountMeshes(const MeshAssignment& assignment);
ByMesh<Candidate::Mesh> MeshesOf(const MeshAssignment& assignment);

struct Scheduling {
  Schedule schedule = Schedule::k1F1B;
  int stages = 1;
};

struct ModelLimits {
  int places = 1;  // The most stages that the chain can have.
  // As the option finder has them.
  int64_t most_context = 0;
  int64_t experts = 0;
};

// All that obey a request. A larger cluster has nearly all of a smaller one's among them.
class MeshAssignments {
 public:
  // Or why there is none. The first two must outlive the result.
  static absl::StatusOr<MeshAssignments> Create(const Request& request, const VirtualMesh& mesh,
                                                const ModelLimits& limits);

  // The ways to divide the devices, without grids.
  const std::vector<MeshAssignment>& divisions() const { return divisions_; }
  // One of those, with each choice of grids.
  std::vector<MeshAssignment> Of(const MeshAssignment& division) const;
  std::vector<Scheduling> SchedulingsOf(int meshes) const;

  // Whether the grids are the search's to choose, and all their axes may be of any kind.
  bool are_free() const { return !request_.names_axes() && request_.given.meshes.empty(); }

 private:
  MeshAssignments(const Request& request, const VirtualMesh& mesh, const ModelLimits& limits);

  void AddWholeDivisions(Interval devices, std::set<MeshAssignment>& found) const;
  void AddEvenDivisions(Interval devices, std::set<MeshAssignment>& found) const;
  std::vector<Grid> GridsFor(int devices, bool takes_all) const;
  void AddTypedGrids(int devices, bool takes_all, std::vector<Grid>& grids) const;
  void AddExpertGrids(const Grid& dense, std::vector<Grid>& grids) const;
  std::vector<Grid> NamedGrids(int devices) const;
  std::vector<MeshAssignment> WithGivenShapes() const;
  std::vector<MeshAssignment> AllOf(const MeshAssignment& division) const;

  const Request& request_;
  const VirtualMesh& mesh_;
  int places_;
  int64_t most_context_;
  int64_t experts_;
  int per_host_;
  std::vector<MeshAssignment> divisions_;
};

}  // namespace pipeshard
