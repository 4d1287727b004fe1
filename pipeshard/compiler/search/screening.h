// Quick estimates of every layout, which tell the search where to look first. They shard one
// replica of a mesh, add what the replicas exchange, and take each stage to be the average one.
#pragma once

#include <map>
#include <vector>

#include "pipeshard/compiler/search/mesh_assignments.h"

namespace pipeshard {

inline constexpr int kMostChosenMicrobatches = 4096;
inline constexpr std::array kMemoryPrices = {0.0, 0.05, 0.5, 20.0};

// What an assignment lacks of a candidate, and its quick estimate, which errs on the hopeful side.
struct Sketch {
  std::pair<double, double> rank() const { return {std::max(fullness, 1.0), seconds}; }
  Candidate On(const MeshAssignment& assignment) const;

  Scheduling scheduling;
  int microbatches = 1;
  StateSharding state = StateSharding::kNone;
  double memory_price = 0;
  double seconds = 0;
  double fullness = 0;
  bool saves_memory = false;
};

class Screener {
 public:
  // All arguments must outlive it.
  Screener(const VirtualMesh& mesh, const Request& request, const MeshAssignments& assignments,
           ShardingSearch& search);

  // No step on these devices beats its products at their full rate.
  double ProductBound(const MeshAssignment& division) const;
  // Nor one with these grids its passes and their least bubble. Infinite if they cannot be sharded.
  double PassBound(const MeshAssignment& assignment);
  // The best for each scheduling and sharding of state, if memory is `memory_scale` times as
  // scarce.
  std::vector<Sketch> SketchesOf(const MeshAssignment& assignment, double memory_scale);

 private:
  // A mesh without its leading data axis.
  struct Replica {
    Grid grid;
    DeviceSpec device;
    auto operator<=>(const Replica&) const = default;
  };

  // A replica's shardings for ever more rows, up to where more gain nothing.
  struct Ladder {
    const ShardedChain* For(int64_t rows) const;

    std::vector<const ShardedChain*> steps;
    double row_seconds = INFINITY;  // The least.
  };

  class Model;

  const Ladder& LadderOf(const MeshRun& run, double memory_price);
  double ImbalanceOf(int stages);
  std::vector<int> MicrobatchCounts(const MeshAssignment& assignment) const;
  void AddSketches(const MeshAssignment& assignment, double memory_price, double memory_scale,
                   std::vector<Sketch>& best);

  const VirtualMesh& mesh_;
  const Request& request_;
  const MeshAssignments& assignments_;
  ShardingSearch& search_;
  const int per_host_;
  double tied_bytes_ = 0;  // Of the gradients of weights that both ends of the chain read.
  std::map<std::pair<Replica, double>, Ladder> ladders_;  // By the price of memory too.
  std::map<int, double> imbalances_;
};

}  // namespace pipeshard
