// The tables of memory, time and traffic.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/explain/folding.h"
#include "pipeshard/plan/explain/tables.h"
#include "pipeshard/plan/explain/words.h"

namespace pipeshard::explain {
namespace {

constexpr int kMostMeshRows = 16;

std::vector<Run> MeshRuns(const Facts& facts) {
  return FoldRuns(facts.plan.meshes_size(), kMostMeshRows, [&](int number) {
    const proto::Mesh& mesh = facts.plan.meshes(number);
    return absl::StrCat(ShapeText(mesh), " ", mesh.memory_bytes(), " ",
                        facts.meshes[number].memory.by_use[MeshMemory::kWeights]);
  });
}

std::vector<Table::Column> FigureColumns(const char* first, const std::vector<std::string>& rest) {
  std::vector<Table::Column> columns = {{first}};
  for (const std::string& name : rest) columns.push_back({name, Table::kRight});
  return columns;
}

// Of all the stages of a mesh, for one microbatch.
std::string PassSeconds(const Facts& facts, int mesh, Activity pass) {
  double seconds = 0;
  for (int stage : facts.meshes[mesh].stages) seconds += facts.stages[stage].pass_seconds[pass];
  return seconds > 0 ? FormatSeconds(seconds) : "-";
}

std::string PassOrder(const MeshFacts& mesh) {
  constexpr size_t kMostPasses = 24;
  std::vector<std::string> passes;
  for (const Block& block : mesh.blocks) {
    if (block.activity >= kPassKinds) continue;
    if (passes.size() == kMostPasses) return absl::StrJoin(passes, " ") + " ...";
    passes.push_back(absl::StrFormat("%c%d", kPassLetters[block.activity], block.microbatch));
    if (mesh.stages.size() > 1) absl::StrAppend(&passes.back(), "@", block.stage);
  }
  return absl::StrJoin(passes, " ");
}

std::string TrafficText(double bytes) {
  return bytes > 0 ? FormatBytes(SaturateToInt64(std::round(bytes))) : "-";
}

}  // namespace

Table MemoryTable(const Facts& facts) {
  std::vector<std::string> names = {"peak", "limit", "used"};
  names.insert(names.end(), MeshMemory::kNames.begin(), MeshMemory::kNames.end());
  Table table = {"Memory of a device", FigureColumns("mesh", names)};
  table.footnote = "Gradients include the gathered or 16-bit copies of weights that last a step.";
  int64_t snapshot = 0;
  for (const auto& mesh : facts.meshes) snapshot = std::max(snapshot, mesh.memory.snapshot);
  if (snapshot > 0) {
    absl::StrAppend(&table.footnote, " A checkpoint's snapshot adds up to ", FormatBytes(snapshot),
                    " in the host's memory.");
  }
  const std::vector<Run> runs = MeshRuns(facts);
  if (runs.size() < facts.meshes.size()) {
    table.footnote += " A row of several meshes shows the fullest.";
  }
  for (const Run& run : runs) {
    const int fullest =
        std::ranges::max(run, {}, [&](int mesh) { return facts.meshes[mesh].memory.peak; });
    const MeshMemory& memory = facts.meshes[fullest].memory;
    const int64_t limit = facts.plan.meshes(fullest).memory_bytes();
    std::vector<std::string> row = {
        NumberList(run), FormatBytes(memory.peak), limit > 0 ? FormatBytes(limit) : "none",
        limit > 0 ? Percent(static_cast<double>(memory.peak), static_cast<double>(limit)) : "-"};
    for (int64_t bytes : memory.by_use) row.push_back(FormatBytes(bytes));
    table.rows.push_back(std::move(row));
  }
  return table;
}

Table TimeTable(const Facts& facts) {
  Table table = {"Time (simulated)",
                 FigureColumns("mesh", {"compute", "collectives", "idle", "idle share", "one F",
                                        "one B", "one W"})};
  table.footnote = "F, B and W are a microbatch's forward, backward and weight-gradient passes.";
  const std::vector<Run> runs = MeshRuns(facts);
  if (runs.size() < facts.meshes.size()) {
    table.footnote += " A row of several meshes shows the busiest.";
  }
  for (const Run& run : runs) {
    const int busiest = std::ranges::min(
        run, {}, [&](int mesh) { return facts.simulation.meshes[mesh].idle_seconds; });
    const Simulation::MeshTimes& times = facts.simulation.meshes[busiest];
    table.rows.push_back(
        {NumberList(run), StepTime(times.compute_seconds), StepTime(times.collective_seconds),
         StepTime(times.idle_seconds), Percent(times.idle_seconds, facts.simulation.step_seconds),
         PassSeconds(facts, busiest, kForward), PassSeconds(facts, busiest, kBackward),
         PassSeconds(facts, busiest, kWeightGradient)});
  }
  return table;
}

Table PassOrderTable(const Facts& facts) {
  constexpr int kMostRows = 4;
  const bool shares = facts.plan.stages_size() > facts.plan.meshes_size();
  Table table = {"Schedule", {{"mesh"}, {shares ? "passes, as microbatch@stage" : "passes"}}};
  for (int mesh : Sample(facts.plan.meshes_size(), kMostRows)) {
    table.rows.push_back({absl::StrCat(mesh), PassOrder(facts.meshes[mesh])});
  }
  return table;
}

Table TrafficTable(const Facts& facts) {
  constexpr std::array<const char*, Traffic::kKinds> kNames = {
      "collectives over the first axis", "collectives over a later axis",
      "collectives over several axes", "between stages", "gradients"};
  Table table = {"Traffic in a step, of all devices",
                 FigureColumns("kind", {"inside hosts", "between hosts"})};
  for (int kind = 0; kind < Traffic::kKinds; ++kind) {
    const auto& [inside, between] = facts.traffic.by_kind[kind];
    if (inside + between == 0) continue;
    table.rows.push_back({kNames[kind], TrafficText(inside), TrafficText(between)});
  }
  return table;
}

Table GpuKernelTable(const proto::Plan& plan) {
  const GpuKernels kernels = CountGpuKernels(plan);
  Table table = {.title = "GPU kernels in a step, of one device in each mesh",
                 .columns = FigureColumns("path", {"kernels"}),
                 .footnote = absl::StrCat("With the light ones, ", kernels.count,
                                          " kernels read and write ", FormatBytes(kernels.bytes),
                                          ". A launch notes where a library declines one.")};
  for (const auto& [path, count] : kernels.heavy) {
    table.rows.push_back({path, absl::StrCat(count)});
  }
  return table;
}

Table RunnerUpTable(const proto::Plan& plan) {
  Table table = {"Runners-up",
                 {{"step", Table::kRight},
                  {"against this", Table::kRight},
                  {"prediction"},
                  {"why it lost"},
                  {"plan"}}};
  for (const proto::RunnerUp& other : plan.runners_up()) {
    const double ratio = other.predicted_step_seconds() / plan.predicted_step_seconds();
    table.rows.push_back(
        {StepTime(other.predicted_step_seconds()), absl::StrFormat("%+.1f%%", 100 * (ratio - 1)),
         other.simulated() ? "simulated" : "estimated", other.reason(), other.description()});
  }
  return Capped(std::move(table));
}

}  // namespace pipeshard::explain
