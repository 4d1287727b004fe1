// Completes a candidate with its shardings, cuts and recomputation, and estimates its time and
// memory.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "pipeshard/compiler/search/pipeline.h"
#include "pipeshard/compiler/search/request.h"
#include "pipeshard/compiler/search/transfers.h"

namespace pipeshard {

// The choices that the search varies.
struct Candidate {
  struct Mesh {
    Interval devices;
    Grid grid;
    StateSharding state = StateSharding::kNone;
    double memory_price = 0;  // As in MeshSetting.
    double memory_scale = 1;  // How much more than estimated it has turned out to need.
    bool operator==(const Mesh&) const = default;
  };

  PipelineShape shape() const {
    return {schedule, static_cast<int>(meshes.size()), stages, microbatches};
  }

  ByMesh<Mesh> meshes;
  Schedule schedule = Schedule::k1F1B;
  int stages = 1;
  int microbatches = 1;
  bool operator==(const Candidate&) const = default;
};

// What the variants of a candidate share: its schedule, its stages, and the shapes of its meshes.
using Outline = std::tuple<Schedule, int, std::vector<AxisSizes>>;
Outline OutlineOf(const Candidate& candidate);

struct Estimate {
  bool fits() const { return fullness <= 1; }
  // Lower is better. Plans that fit come first, by time; the others by how nearly they do.
  std::pair<double, double> rank() const { return RankIf(pipeline.estimated_seconds); }
  std::pair<double, double> RankIf(double seconds) const;

  Candidate candidate;
  Pipeline pipeline;
  double fullness = 0;        // The largest share of a device's stated memory that it needs.
  bool saves_memory = false;  // Whether it recomputes anything.
};

// Time, with a slight preference for less memory: half of it is worth 0.3% of the time. It is
// rounded, so that of plans that differ only in name the plainest wins.
double Score(double seconds, double bytes);

// The rows that a device has of a microbatch on average, if `devices` split them.
double MeanRows(int64_t batch, int64_t microbatches, int64_t devices);

// Between unlike meshes values change their layout, and the stages' estimates err differently. The
// simulator finds passes to take about this many times as long as their estimates add up to.
double Friction(int64_t unlike_neighbours, int meshes);

// What is left of a mesh's work once in a step, when its last backward pass has hidden what it can.
// The second is ShardedChain::LateSeconds.
double ExposedSeconds(const Price& price, double late_seconds);

// Of a device in a pipeline: one for the norm, and one each way for each neighbour.
int CommunicatorsBetween(int meshes);
double CommunicatorBytes(const Cluster& cluster, const DeviceSpec& device, int count);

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
  std::optional<MeshChoice> Shard(const Candidate::Mesh& mesh, const PipelineShape& shape);
  std::vector<StageSlot> SlotsOf(const Candidate& candidate, const Pipeline& pipeline);
  void SetOtherBytes(const Pipeline& pipeline, const std::vector<int>& cuts,
                     std::vector<StageSlot>& slots) const;
  double GradientTileOf(const TiedWeight& weight, const TiedWeight::Use& use,
                        const ShardedChain& sharding) const;
  double PlaceStages(Estimate& estimate);
  double TiedSeconds(const Pipeline& pipeline) const;
  double PassSeconds(const Pipeline& pipeline);

  const Chain& chain_;
  const VirtualMesh& mesh_;
  const Request& request_;
  ShardingSearch& search_;
  StageCosts costs_;
  PlaceCrossings crossings_;
  std::vector<int> given_cuts_;
  std::map<PipelineShape, Sample> samples_;
  // By how many devices a mesh has on each of its hosts, and its shape.
  std::map<std::pair<std::vector<int>, AxisSizes>, std::vector<GroupLinks>> links_;
};

}  // namespace pipeshard
