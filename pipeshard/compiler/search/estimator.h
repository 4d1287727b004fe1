// Completes a candidate with its shardings, cuts and recomputation, and estimates its time and
// memory.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "pipeshard/compiler/search/pipeline.h"
#include "pipeshard/compiler/search/request.h"
#include "pipeshard/compiler/search/stage_costs.h"

namespace pipeshard {

// The choices that the search varies.
struct Candidate {
  struct Mesh {
    Interval devices;
    int columns = 1;
    StateSharding state = StateSharding::kNone;
    double memory_price = 0;  // As in MeshSetting.
    double memory_scale = 1;  // How much more than estimated it has turned out to need.
  };

  PipelineShape shape() const {
    return {schedule, static_cast<int>(meshes.size()), stages, microbatches};
  }

  ByMesh<Mesh> meshes;
  Schedule schedule = Schedule::k1F1B;
  int stages = 1;
  int microbatches = 1;
};

struct Estimate {
  bool fits() const { return fullness <= 1; }
  // Lower is better. Plans that fit come first, by time; the others by how nearly they do.
  std::pair<double, double> rank() const;

  Candidate candidate;
  Pipeline pipeline;
  double fullness = 0;        // The largest share of a device's stated memory that it needs.
  bool saves_memory = false;  // Whether it recomputes anything.
};

// Time, with a slight preference for less memory: half of it is worth under 1% of the time. It is
// rounded, so that of plans that differ only in name the plainest wins.
double Score(double seconds, double bytes);

class Estimator {
 public:
  // All arguments must outlive it.
  Estimator(const Chain& chain, const VirtualMesh& mesh, const Request& request,
            ShardingSearch& search);

  // Nothing if no sharding obeys what was given.
  std::optional<Estimate> Complete(const Candidate& candidate);

 private:
  // A schedule with few enough microbatches to be played quickly.
  struct Sample {
    PipelineShape shape;
    PassOrders orders;
    std::vector<Holding> holdings;  // By stage.
  };

  const Sample& SampleOf(PipelineShape shape, int rounds);
  std::optional<MeshChoice> Shard(const Candidate::Mesh& mesh, int microbatches);
  std::vector<StageSlot> SlotsOf(const Candidate& candidate, const Pipeline& pipeline);
  double PlaceStages(Estimate& estimate);
  double TiedSeconds(const Pipeline& pipeline) const;
  double PassSeconds(const Pipeline& pipeline);

  const Chain& chain_;
  const VirtualMesh& mesh_;
  const Request& request_;
  ShardingSearch& search_;
  StageCosts costs_;
  std::vector<int> given_cuts_;
  std::map<PipelineShape, Sample> samples_;
  // By a mesh's first device, its end and its columns.
  std::map<std::array<int64_t, 3>, std::array<Link, 4>> links_;
};

}  // namespace pipeshard
