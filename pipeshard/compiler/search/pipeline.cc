#include "pipeshard/compiler/search/pipeline.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"

namespace pipeshard {

Interval LayersOf(const Chain& chain, Interval links) {
  const int64_t first =
      std::ranges::upper_bound(chain.layers, links.begin) - chain.layers.begin() - 1;
  if (links.size() <= 0) return {first, first};
  return {first, std::ranges::lower_bound(chain.layers, links.end) - chain.layers.begin()};
}

const char* NameOf(StateSharding state) {
  return std::array{"none", "zero1", "zero3"}[static_cast<int>(state)];
}

int Pipeline::StageOf(int link) const {
  const auto end_of = [](const StageChoice& stage) { return stage.links.end; };
  return static_cast<int>(std::ranges::upper_bound(stages, link, {}, end_of) - stages.begin());
}

std::string Pipeline::Describe(const Chain& chain) const {
  std::vector<std::pair<std::string, int>> runs;
  for (const MeshChoice& mesh : meshes) {
    const MeshSetting& setting = mesh.setting();
    std::string text = absl::StrCat(setting.rows, "x", setting.columns);
    if (setting.state != StateSharding::kNone) absl::StrAppend(&text, " ", NameOf(setting.state));
    if (runs.empty() || runs.back().first != text) runs.emplace_back(std::move(text), 0);
    ++runs.back().second;
  }
  int64_t layers = 0;
  int64_t recomputed = 0;
  for (const StageChoice& stage : stages) {
    layers += LayersOf(chain, stage.links).size();
    recomputed += LayersOf(chain, {stage.links.begin, stage.recomputed_end}).size();
  }
  const std::string mesh_text = absl::StrJoin(runs, ", ", [](std::string* text, const auto& run) {
    absl::StrAppend(text, Plural(run.second, "mesh", "es"), " of ", run.first);
  });
  return absl::StrCat(
      Plural(shape.stages, "stage"), " on ", mesh_text, "; ",
      Plural(shape.microbatches, "microbatch", "es"), "; ", NameOf(shape.schedule),
      recomputed > 0 ? absl::StrCat("; ", recomputed, " of ", layers, " layers recomputed") : "");
}

}  // namespace pipeshard
