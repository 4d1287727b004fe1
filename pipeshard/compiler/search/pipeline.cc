#include "pipeshard/compiler/search/pipeline.h"

#include <algorithm>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/search/stage_cuts.h"

namespace pipeshard {
namespace {

constexpr int64_t kMaxPasses = int64_t{1} << 20;  // Stages times microbatches.
constexpr int kMaxChosenMicrobatches = 256;
constexpr int kMaxChosenStages = 64;
// Smaller microbatches need less memory, which is worth this much time.
constexpr double kSlackForMemory = 1.02;
// How often the gradients' bytes cross the memory bus in the norm and the update.
constexpr double kUpdateMemoryPasses = 8;

double AllReduceSeconds(const VirtualMesh& mesh, double bytes) {
  const double size = mesh.size();
  return 2 * (size - 1) * TransferSeconds(mesh.LinkTo(mesh), bytes / size);
}

class Search {
 public:
  Search(const ChainCosts& costs, int64_t batch, const absl::Status& splittable,
         const VirtualMesh& mesh, const Parallelism& given)
      : costs_(costs),
        batch_(batch),
        splittable_(splittable),
        most_parts_(splittable.ok() ? batch : 1),
        mesh_(mesh),
        given_(given) {}

  absl::StatusOr<Pipeline> Run() const {
    RETURN_IF_ERROR(CheckMicrobatches());
    std::optional<Pipeline> best;
    absl::Status refusal;
    for (int stages : StageCounts()) {
      const absl::StatusOr<std::vector<VirtualMesh>> meshes = MeshesFor(stages);
      refusal.Update(meshes.status());
      if (!meshes.ok()) continue;
      Pipeline candidate = BestOn(*meshes);
      if (!best || candidate.predicted_seconds < best->predicted_seconds) {
        best = std::move(candidate);
      }
    }
    if (!best) return refusal;
    return *std::move(best);
  }

 private:
  absl::Status CannotSplit(const std::string& how) const {
    const bool too_few = splittable_.ok() || batch_ == 1;
    return InvalidArgument(
        "cannot split the batch ", how, ": ",
        too_few ? "it has " + Plural(batch_, "row") : std::string(splittable_.message()));
  }

  absl::Status CheckMicrobatches() const {
    const int microbatches = given_.microbatches.value_or(1);
    if (microbatches < 1) return InvalidArgument("there must be at least 1 microbatch");
    if (microbatches > most_parts_) {
      return CannotSplit("into " + Plural(microbatches, "microbatch", "es"));
    }
    return absl::OkStatus();
  }

  std::vector<int> StageCounts() const {
    if (given_.stages) return {*given_.stages};
    // Asked to shard, each stage gets at least two devices to shard over.
    const int most = std::min({given_.sharding ? std::max(mesh_.size() / 2, 1) : mesh_.size(),
                               costs_.size(), kMaxChosenStages});
    std::vector<int> counts = {1};
    for (int stages = 2; stages <= most; ++stages) {
      if (mesh_.size() % stages == 0 || stages == most) counts.push_back(stages);
    }
    return counts;
  }

  absl::StatusOr<std::vector<VirtualMesh>> MeshesFor(int stages) const {
    if (stages < 1) return InvalidArgument("there must be at least 1 stage");
    if (stages > mesh_.size()) {
      return InvalidArgument(stages, " stages need as many devices, and the mesh has ",
                             mesh_.size());
    }
    if (stages > costs_.size()) {
      return InvalidArgument("cannot cut ", Plural(stages, "stage"),
                             ": the model and its loss have ", Plural(costs_.size(), "op"),
                             " on both data and weights");
    }
    if (int64_t{stages} * given_.microbatches.value_or(1) > kMaxPasses) {
      return InvalidArgument("stages times microbatches may be at most ", kMaxPasses);
    }
    const auto parts =
        static_cast<int>(std::max<int64_t>(stages, CeilDiv(mesh_.size(), most_parts_)));
    if (parts > stages && (given_.stages || given_.sharding)) {
      return CannotSplit(
          absl::StrCat("over a stage's ", CeilDiv(mesh_.size(), stages), " devices"));
    }
    ASSIGN_OR_RETURN(std::vector<VirtualMesh> meshes, mesh_.Split(parts));
    meshes.erase(meshes.begin() + stages, meshes.end());
    return meshes;
  }

  Pipeline BestOn(const std::vector<VirtualMesh>& meshes) const {
    Pipeline best = Predict(meshes, given_.microbatches.value_or(1));
    if (given_.microbatches) return best;
    double fastest = best.predicted_seconds;
    const int64_t most =
        std::min<int64_t>({most_parts_, kMaxChosenMicrobatches, kMaxPasses / std::ssize(meshes)});
    for (int microbatches = 2; microbatches <= most; microbatches *= 2) {
      Pipeline candidate = Predict(meshes, microbatches);
      fastest = std::min(fastest, candidate.predicted_seconds);
      if (candidate.predicted_seconds <= fastest * kSlackForMemory) best = std::move(candidate);
    }
    return best;
  }

  Pipeline Predict(const std::vector<VirtualMesh>& meshes, int microbatches) const {
    Pipeline pipeline = {batch_, microbatches, given_.schedule.value_or(Schedule::k1F1B), meshes};
    std::vector<StageSlot> slots;
    for (size_t stage = 0; stage < meshes.size(); ++stage) {
      slots.push_back({CeilDiv(CeilDiv(batch_, microbatches), meshes[stage].size()),
                       meshes[stage].LinkTo(meshes[stage == 0 ? 0 : stage - 1])});
    }
    pipeline.links = CutStages(costs_, slots);
    double update_seconds = 0;
    for (size_t stage = 0; stage < meshes.size(); ++stage) {
      const Interval links = pipeline.links[stage];
      const auto [rows, link] = slots[stage];
      pipeline.times.push_back(
          {costs_.ForwardSeconds(links, rows), costs_.BackwardSeconds(links, rows),
           TransferSeconds(link, costs_.CrossingBytes(static_cast<int>(links.begin), rows))});
      const double bytes = costs_.GradientBytes(links);
      const double memory_rate = mesh_.cluster().device.memory_bytes_per_second;
      update_seconds = std::max(update_seconds, AllReduceSeconds(meshes[stage], bytes) +
                                                    kUpdateMemoryPasses * bytes / memory_rate);
    }
    pipeline.events =
        Simulate(OrderPasses(pipeline.schedule, static_cast<int>(meshes.size()), microbatches),
                 pipeline.times);
    pipeline.predicted_seconds = pipeline.events.back().time + update_seconds;
    return pipeline;
  }

  const ChainCosts& costs_;
  int64_t batch_;
  const absl::Status& splittable_;
  int64_t most_parts_;
  const VirtualMesh& mesh_;
  const Parallelism& given_;
};

}  // namespace

absl::StatusOr<Pipeline> ChoosePipeline(const ChainCosts& costs, int64_t batch,
                                        const absl::Status& splittable, const VirtualMesh& mesh,
                                        const Parallelism& given) {
  return Search(costs, batch, splittable, mesh, given).Run();
}

}  // namespace pipeshard
