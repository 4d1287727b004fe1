#include "pipeshard/compiler/search/pipeline.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/query/axis_names.h"

namespace pipeshard {

Interval BlocksOf(const Chain& chain, Interval links) {
  const std::vector<Interval>& blocks = chain.blocks;
  const int64_t first =
      std::ranges::upper_bound(blocks, links.begin, {}, &Interval::end) - blocks.begin();
  if (links.size() <= 0) return {first, first};
  return {first,
          std::ranges::lower_bound(blocks, links.end, {}, &Interval::begin) - blocks.begin()};
}

const char* NameOf(StateSharding state) {
  return std::array{"none", "zero1", "zero3"}[static_cast<int>(state)];
}

int Pipeline::StageOf(int link) const {
  const auto end_of = [](const StageChoice& stage) { return stage.links.end; };
  return static_cast<int>(std::ranges::upper_bound(stages, link, {}, end_of) - stages.begin());
}

int64_t Pipeline::RecomputedBlocks(const Chain& chain) const {
  int64_t count = 0;
  int64_t counted_end = 0;
  for (const StageChoice& stage : stages) {
    const Interval own = BlocksOf(chain, {stage.links.begin, stage.recomputed_end});
    if (own.size() > 0) count += own.end - std::max(own.begin, std::exchange(counted_end, own.end));
  }
  return count;
}

int Pipeline::CountDevices() const {
  int devices = 0;
  for (const MeshChoice& mesh : meshes) devices += mesh.devices.size();
  return devices;
}

std::string Pipeline::Describe(const Chain& chain) const {
  std::vector<std::pair<std::string, int>> runs;
  for (const MeshChoice& mesh : meshes) {
    const MeshSetting& setting = mesh.setting();
    std::string text = AxesText(mesh.sharding->axis_names, setting.shape());
    if (setting.state != StateSharding::kNone)
      absl::StrAppend(&text, " with ", NameOf(setting.state));
    if (runs.empty() || runs.back().first != text) runs.emplace_back(std::move(text), 0);
    ++runs.back().second;
  }
  const int64_t recomputed = RecomputedBlocks(chain);
  const std::string mesh_text = absl::StrJoin(runs, ", ", [](std::string* text, const auto& run) {
    absl::StrAppend(text, Plural(run.second, "mesh", "es"), " of ", run.first);
  });
  return absl::StrCat(Plural(shape.stages, "stage"), " on ", mesh_text, "; ",
                      Plural(shape.microbatches, "microbatch", "es"), "; ", NameOf(shape.schedule),
                      recomputed > 0 ? absl::StrCat("; ", recomputed, " of ", chain.blocks.size(),
                                                    " layers recomputed")
                                     : "");
}

}  // namespace pipeshard
