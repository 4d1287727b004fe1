// What the entries of a plan's tables read and write on all devices of one mesh. Each is worked out
// once, however many instructions use it. The plan must have passed VerifyReferences.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "pipeshard/plan/verify/footprints.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct BufferAccess {
  Footprint needs = {};
  Footprint writes = {};
};

class MeshAccess {
 public:
  using BySlot = std::vector<std::pair<SlotId, BufferAccess>>;

  // `tasks` has AccessOf each task. It and the plan must outlive the result.
  MeshAccess(const proto::Plan& plan, const std::vector<TaskAccess>& tasks, int mesh)
      : plan_(plan), tasks_(tasks), mesh_(mesh) {}

  Footprints& footprints() { return footprints_; }

  const BySlot& OfTaskSet(int task_set);
  BufferAccess OfRoute(int route, bool sending);
  BufferAccess OfAllReduce(const proto::AllReduce& all_reduce);
  Footprint OfFeed(const proto::Feed& feed);
  Footprint OfYield(const proto::Yield& yield);
  // By buffer: all that state needs, and what the launcher writes of it.
  std::map<int, BufferAccess> OfState();

 private:
  int devices() const { return plan_.meshes(mesh_).devices_size(); }
  BySlot FindTaskSet(const proto::TaskSet& set);
  // The first `bytes(position)` of a buffer. Unless it is tiled, all positions have as many.
  Footprint FirstBytes(bool is_tiled, absl::FunctionRef<int64_t(int)> bytes);

  const proto::Plan& plan_;
  const std::vector<TaskAccess>& tasks_;
  const int mesh_;
  Footprints footprints_;
  absl::flat_hash_map<int, BySlot> task_sets_;
  absl::flat_hash_map<std::pair<int, bool>, Footprint> routes_;
  absl::flat_hash_map<std::pair<int, int>, Footprint> feeds_;   // By input and tiling.
  absl::flat_hash_map<std::pair<int, int>, Footprint> yields_;  // By output and tiling.
};

}  // namespace pipeshard
