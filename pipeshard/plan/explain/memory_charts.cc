// What a device of each mesh holds over the simulated step.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/explain/charts.h"
#include "pipeshard/plan/explain/folding.h"
#include "pipeshard/plan/explain/markup.h"

namespace pipeshard::explain {
namespace {

constexpr int kMostCharts = 8;
constexpr int kMemorySlices = 240;
constexpr Box kPlot = {.x = 16, .y = 16, .width = 240, .height = 120};
// A limit further above the peak would flatten the chart.
constexpr int64_t kMostHeadroom = 2;

std::string Level(int64_t bytes, int64_t top, const char* style, const char* name) {
  const double y =
      kPlot.bottom() - kPlot.height * static_cast<double>(bytes) / static_cast<double>(top);
  return Rectangle({kPlot.x, y - 0.5, kPlot.width, 1}, style,
                   absl::StrCat(name, ": ", FormatBytes(bytes)));
}

std::string Chart(const Facts& facts, int mesh, int64_t top) {
  const MeshMemory& memory = facts.meshes[mesh].memory;
  const auto share = [top](int64_t bytes) {
    return static_cast<double>(bytes) / static_cast<double>(top);
  };
  // From the top down, each layer in front of the one above it.
  int64_t below = memory.peak - memory.by_use[MeshMemory::kActivations];
  std::vector<double> shares;
  for (int64_t live : LiveActivations(facts.plan, facts.simulation, mesh, kMemorySlices)) {
    shares.push_back(share(below + live));
  }
  std::string shapes = TimeAxis(kPlot, 0, facts.simulation.step_seconds, /*most_ticks=*/5);
  shapes += Columns(kPlot, MeshMemory::kNames[MeshMemory::kActivations], shares);
  for (int use = MeshMemory::kActivations - 1; use >= 0; --use) {
    shapes += Columns(kPlot, MeshMemory::kNames[use], {share(below)});
    below -= memory.by_use[use];
  }
  shapes += Level(memory.peak, top, "reserved", "reserved");
  const int64_t limit = facts.plan.meshes(mesh).memory_bytes();
  if (limit > 0 && limit <= top) shapes += Level(limit, top, "limit", "limit");
  std::string caption = absl::StrCat("mesh ", mesh, ": ", FormatBytes(memory.peak));
  if (limit > 0) absl::StrAppend(&caption, " of ", FormatBytes(limit));
  shapes += Label(kPlot.x, kPlot.y - 6, "caption", caption);
  return Svg(kPlot.right() + kPlot.x, kPlot.bottom() + 20, "Memory over time of " + caption,
             shapes);
}

}  // namespace

std::string MemoryCharts(const Facts& facts) {
  const std::vector<int> meshes = Sample(facts.plan.meshes_size(), kMostCharts);
  int64_t peak = 1;
  int64_t limit = 0;
  for (int mesh : meshes) {
    peak = std::max(peak, facts.meshes[mesh].memory.peak);
    limit = std::max(limit, facts.plan.meshes(mesh).memory_bytes());
  }
  const bool shows_limit = limit > 0 && limit <= kMostHeadroom * peak;
  const int64_t top = shows_limit ? std::max(limit, peak) : peak;

  std::vector<std::pair<std::string, std::string>> entries;
  entries.reserve(MeshMemory::kUses);
  for (const char* name : MeshMemory::kNames) entries.emplace_back(name, name);
  entries[MeshMemory::kGradients].second = "gradients and copies of weights";
  entries[MeshMemory::kActivations].second = "live activations";
  entries.emplace_back("reserved line", "reserved");
  if (shows_limit) entries.emplace_back("limit line", "limit");
  std::string html = Legend(entries) + "<div class=\"charts\">\n";
  for (int mesh : meshes) html += Chart(facts, mesh, top);
  std::string hint = absl::StrCat("Each chart is one device, from 0 to ", FormatBytes(top), ".");
  if (meshes.size() < facts.meshes.size()) {
    absl::StrAppend(&hint, " These are ", meshes.size(), " of ", facts.meshes.size(), " meshes.");
  }
  return html + "</div>\n" + Element("p", hint, "hint");
}

}  // namespace pipeshard::explain
