// A plan as one page, which runs no script and loads nothing.

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/explain/charts.h"
#include "pipeshard/plan/explain/markup.h"
#include "pipeshard/plan/explain/overview.h"
#include "pipeshard/plan/explain/style.h"
#include "pipeshard/plan/explain/words.h"
#include "pipeshard/plan/plan.h"

namespace pipeshard {
namespace explain {
namespace {

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
)";

std::string Section(const char* title, const std::string& html) {
  if (html.empty()) return "";
  return absl::StrCat("<section>", Element("h2", title), "\n", html, "</section>\n");
}

std::string Figure(const std::string& value, const std::string& meaning) {
  return absl::StrCat("<div>", Element("strong", value), Escaped(meaning), "</div>\n");
}

std::string KeyFigures(const Facts& facts) {
  const proto::Plan& plan = facts.plan;
  double idle_seconds = 0;
  int devices = 0;
  int fullest = 0;
  for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
    idle_seconds += facts.simulation.meshes[mesh].idle_seconds * plan.meshes(mesh).devices_size();
    devices += plan.meshes(mesh).devices_size();
    if (facts.meshes[mesh].memory.peak > facts.meshes[fullest].memory.peak) fullest = mesh;
  }
  double between_hosts = 0;
  for (const Traffic::Bytes& bytes : facts.traffic.by_kind) between_hosts += bytes.between_hosts;
  const int64_t limit = plan.meshes(fullest).memory_bytes();
  return absl::StrCat(
      "<div class=\"figures\">\n",
      Figure(StepTime(plan.predicted_step_seconds()), "a step (simulated)"),
      Figure(Percent(idle_seconds, facts.simulation.step_seconds * devices),
             "of the meshes' time is idle (simulated)"),
      Figure(FormatBytes(facts.meshes[fullest].memory.peak),
             "on the fullest device" + (limit > 0 ? ", of " + FormatBytes(limit) : "")),
      Figure(FormatBytes(SaturateToInt64(between_hosts)), "between hosts in a step"), "</div>\n");
}

std::string Header(const Facts& facts) {
  const proto::Plan& plan = facts.plan;
  return absl::StrCat(
      "<header>", Element("h1", LayoutPhrase(plan)),
      Element("p", absl::StrCat(WorkPhrase(plan), ", for ", DeviceKinds(facts.cluster))),
      plan.model_path().empty() ? "" : Element("p", plan.model_path()), KeyFigures(facts),
      Element("p", absl::StrCat(StagesPhrase(plan), ": ", SpeedPhrase(facts), " (simulated).")),
      Element("p", absl::StrCat("Its time: ", TimePhrase(facts), ". ", SkippingPhrase(plan), ".")),
      Element("p", absl::StrCat("It assumes ", absl::StrJoin(HardwarePhrases(facts), "; "), ".")),
      "</header>\n");
}

std::string NotesAsHtml(const proto::Plan& plan) {
  std::string items;
  for (const std::string& note : plan.notes()) items += Element("li", note);
  return items.empty() ? "" : "<ul>" + items + "</ul>\n";
}

std::string Page(const Facts& facts) {
  const proto::Plan& plan = facts.plan;
  std::string layout = TableHtml(StageTable(facts));
  for (const Table& table : ShardingTables(plan)) layout += TableHtml(table);
  return absl::StrCat(
      kHead, Element("title", "Pipeshard plan: " + LayoutPhrase(plan)), "\n<style>", kStyleSheet,
      "</style>\n</head>\n<body>\n", Header(facts), Section("Notes", NotesAsHtml(plan)),
      Section("Devices", DeviceMap(facts)), Section("Schedule (simulated)", Timeline(facts)),
      Section("Memory over time (simulated)", MemoryCharts(facts)), Section("Layout", layout),
      Section("Costs", TableHtml(MemoryTable(facts)) + TableHtml(TimeTable(facts)) +
                           TableHtml(TrafficTable(facts)) + TableHtml(GpuKernelTable(plan))),
      Section("What the search passed over", TableHtml(RunnerUpTable(plan))),
      Section("Model", TableHtml(InputTable(plan)) + TableHtml(OutputTable(plan)) +
                           TableHtml(WeightTable(plan))),
      "</body>\n</html>\n");
}

}  // namespace
}  // namespace explain

std::string Plan::ExplainHtml() const { return explain::Page(explain::Facts(*message_)); }

}  // namespace pipeshard
