#include "pipeshard/compiler/nothing_fits.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/passes/optimizer.h"
#include "pipeshard/compiler/passes/precision.h"
#include "pipeshard/compiler/search/request.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

std::string MemoryByKind(const proto::Mesh& mesh) {
  constexpr std::array kNames = {"weights and optimizer state",
                                 "gradients and copies of weights",
                                 "inputs",
                                 "saved activations",
                                 "temporary values",
                                 "outputs"};
  std::vector<std::pair<int64_t, const char*>> kinds;
  for (const char* name : kNames) kinds.emplace_back(0, name);
  kinds[proto::Buffer::TEMPORARY].first = mesh.scratch_bytes();
  for (const proto::Buffer& buffer : mesh.buffers()) kinds[buffer.kind()].first += buffer.bytes();
  kinds.emplace_back(mesh.communicator_bytes(), "NCCL's buffers");
  std::ranges::stable_sort(kinds, std::greater(), &std::pair<int64_t, const char*>::first);
  std::erase_if(kinds, [](const auto& kind) { return kind.first == 0; });
  return absl::StrJoin(kinds, ", ", [](std::string* text, const auto& kind) {
    absl::StrAppend(text, FormatBytes(kind.first), " of ", kind.second);
  });
}

std::vector<std::string> Remedies(const proto::Plan& plan, bool has_cure,
                                  const Parallelism& given) {
  std::vector<std::string> remedies;
  const bool trains = !plan.optimizer().empty();
  if (trains && given.recompute == Recompute::kNone)
    remedies.emplace_back("allowing recomputation");
  const std::set<Sharding> shardings = ShardingsOf(given);
  if (!shardings.empty() && shardings != std::set{Sharding::kZero3})
    remedies.emplace_back("leaving the sharding to the planner");
  if (given.microbatches && *given.microbatches < plan.batch())
    remedies.emplace_back("more microbatches");
  if (given.schedule && given.schedule != Schedule::k1F1B)
    remedies.emplace_back("the 1f1b schedule");
  if (given.stages || !given.meshes.empty())
    remedies.emplace_back("leaving the stages to the planner");
  if (!has_cure && given.meshes.empty() && given.sharding != Sharding::kData)
    remedies.emplace_back("more devices");
  remedies.emplace_back("devices with more memory");
  if (plan.precision() == NameOf(Precision::kFloat32))
    remedies.emplace_back("bf16, which halves the activations");
  if (!trains) return remedies;
  if (plan.optimizer() != NameOf(Sgd{})) remedies.emplace_back("sgd, which keeps no state");
  remedies.emplace_back("freezing weights");
  return remedies;
}

}  // namespace

double FullnessOf(const proto::Mesh& mesh) {
  if (mesh.memory_bytes() == 0) return 0;
  return static_cast<double>(DeviceBytes(mesh)) / static_cast<double>(mesh.memory_bytes());
}

absl::Status NothingFits(const proto::Plan& leanest, const std::string& description,
                         const Parallelism& given, const std::string& cure) {
  const proto::Mesh& fullest = *std::ranges::max_element(leanest.meshes(), {}, FullnessOf);
  return InvalidArgument(
      "no plan fits in memory. With the leanest that was tried (", description, "), device ",
      fullest.devices(0), " needs ", FormatBytes(DeviceBytes(fullest)), ", which is ",
      FormatBytes(DeviceBytes(fullest) - fullest.memory_bytes()), " more than its ",
      FormatBytes(fullest.memory_bytes()), ": ", MemoryByKind(fullest),
      cure.empty() ? ". These would help: " : ". It fits " + cure + ". These would help too: ",
      absl::StrJoin(Remedies(leanest, !cure.empty(), given), "; "));
}

}  // namespace pipeshard
