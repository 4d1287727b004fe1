// A plan as text for a terminal.
#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/explain/overview.h"
#include "pipeshard/plan/explain/tables.h"
#include "pipeshard/plan/explain/words.h"
#include "pipeshard/plan/plan.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace explain {
namespace {

template <typename... Parts>
std::string Line(const Parts&... parts) {
  return Printable(absl::StrCat(parts...)) + "\n";
}

size_t WidthOf(const std::string& printable) {
  return std::ranges::count_if(printable, [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string TableText(const Table& table) {
  if (table.rows.empty()) return "";
  std::vector<std::vector<std::string>> rows(1);
  for (const Table::Column& column : table.columns) rows[0].push_back(column.name);
  rows.insert(rows.end(), table.rows.begin(), table.rows.end());
  std::vector<size_t> widths(table.columns.size());
  for (std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], WidthOf(row[i]));
    }
  }
  std::string text = "\n" + Line(table.title);
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - WidthOf(row[i]), ' ');
      const bool is_right = table.columns[i].alignment == Table::kRight;
      absl::StrAppend(&line, "  ", is_right ? padding + row[i] : row[i] + padding);
    }
    absl::StrAppend(&text, absl::StripTrailingAsciiWhitespace(line), "\n");
  }
  return table.footnote.empty() ? text : text + Line("  ", table.footnote);
}

std::string Headline(const proto::Plan& plan) {
  return Line("Plan: ", LayoutPhrase(plan)) + Line("  ", StagesPhrase(plan)) +
         Line("  ", WorkPhrase(plan));
}

std::string Notes(const proto::Plan& plan) {
  std::string text;
  for (const std::string& note : plan.notes()) text += Line("  note: ", note);
  return text;
}

std::string StageLine(const proto::Plan& plan, int number) {
  const proto::Stage& stage = plan.stages(number);
  const proto::Mesh& mesh = plan.meshes(stage.mesh());
  std::string text = absl::StrCat("  stage ", number, ": ", Numbered("device", DevicesOf(mesh)));
  if (mesh.devices_size() > 1) absl::StrAppend(&text, " as ", AxesOf(plan, stage));
  absl::StrAppend(&text, ", ", Plural(stage.layers(), "layer"));
  if (stage.recomputed_layers() > 0) {
    absl::StrAppend(&text, " (", stage.recomputed_layers(), " recomputed)");
  }
  if (stage.state_sharding() != "none") absl::StrAppend(&text, ", ", stage.state_sharding());
  return Line(text, ", ", FormatBytes(DeviceBytes(mesh)), " a device");
}

std::string Summary(const proto::Plan& plan) {
  constexpr int kShownStages = 8;
  std::string text = Headline(plan);
  for (int stage = 0; stage < std::min(plan.stages_size(), kShownStages); ++stage) {
    text += StageLine(plan, stage);
  }
  if (plan.stages_size() > kShownStages) {
    text += Line("  and ", plan.stages_size() - kShownStages, " more");
  }
  return text + Notes(plan);
}

std::string Text(const Facts& facts) {
  const proto::Plan& plan = facts.plan;
  std::string text = Headline(plan);
  text += Line("  predicted step: ", SpeedPhrase(facts), " (simulated, on ",
               DeviceKinds(facts.cluster), ")");
  text += Line("  its time: ", TimePhrase(facts));
  text += Line("  ", SkippingPhrase(plan));
  for (const std::string& phrase : HardwarePhrases(facts)) text += Line("  assumes ", phrase);
  if (!plan.model_path().empty()) text += Line("  model: ", plan.model_path());
  text += Notes(plan) + TableText(StageTable(facts));
  for (const Table& table : ShardingTables(plan)) text += TableText(table);
  for (const Table& table : {MemoryTable(facts), TimeTable(facts), PassOrderTable(facts),
                             TrafficTable(facts), GpuKernelTable(plan), RunnerUpTable(plan),
                             InputTable(plan), OutputTable(plan), WeightTable(plan)}) {
    text += TableText(table);
  }
  return text;
}

}  // namespace
}  // namespace explain

std::string Plan::Summary() const { return explain::Summary(*message_); }

std::string Plan::Explain() const { return explain::Text(explain::Facts(*message_)); }

}  // namespace pipeshard
