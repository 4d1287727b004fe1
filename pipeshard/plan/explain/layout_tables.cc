// The tables of what lies where.
#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeshard/base/units.h"
#include "pipeshard/plan/explain/folding.h"
#include "pipeshard/plan/explain/tables.h"
#include "pipeshard/plan/explain/words.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::explain {
namespace {

constexpr int kMostStageRows = 16;

// What `numbers_of` gives for all stages of a run, ascending.
template <typename NumbersOf>
std::string ListOver(const proto::Plan& plan, const Run& run, NumbersOf numbers_of) {
  std::set<int> numbers;
  for (int stage : run) {
    for (int number : numbers_of(plan.stages(stage))) numbers.insert(number);
  }
  return NumberList({numbers.begin(), numbers.end()});
}

// The few different texts of a run's stages.
template <typename TextOf>
std::string TextsOver(const proto::Plan& plan, const Run& run, TextOf text_of) {
  constexpr size_t kMostTexts = 3;
  std::set<std::string> texts;
  for (int stage : run) texts.insert(text_of(plan.stages(stage)));
  return texts.size() > kMostTexts ? "various" : absl::StrJoin(texts, ", ");
}

std::string RecomputedText(const proto::Stage& stage) {
  if (stage.recomputed_layers() == 0) return "none";
  if (stage.recomputed_layers() == stage.layers()) return "all";
  return absl::StrCat(stage.recomputed_layers(), " of ", stage.layers());
}

std::string LayersText(const proto::Stage& first, const proto::Stage& last) {
  const int64_t last_layer = int64_t{last.first_layer()} + last.layers() - 1;
  if (last_layer < first.first_layer()) return "-";
  if (last_layer == first.first_layer()) return absl::StrCat(first.first_layer());
  return absl::StrCat(first.first_layer(), "-", last_layer);
}

std::string ShardingKey(const proto::Plan& plan, const proto::Stage& stage) {
  std::set<std::string> splits;
  for (const proto::Stage::Sharding& ops : stage.shardings()) {
    splits.insert(absl::StrCat(ops.op(), "\n", absl::StrJoin(ops.splits(), "\n")));
  }
  return absl::StrCat(AxesOf(plan, stage), "\n", absl::StrJoin(splits, "\n"));
}

Table ShardingTable(const proto::Plan& plan, const std::vector<int>& stages) {
  const proto::Stage& first = plan.stages(stages.front());
  Table table = {
      absl::StrCat("Shardings of ", Numbered("stage", stages), ", on ", AxesOf(plan, first),
                   stages.size() > 1 ? absl::StrCat(" (ops of stage ", stages.front(), ")") : ""),
      {{"ops", Table::kRight}, {"kind"}}};
  const AxisSizes shape = SizesOf(plan.meshes(first.mesh()));
  std::vector<int> axes;
  for (int axis = 0; axis < std::min<int64_t>(first.axes_size(), std::ssize(shape)); ++axis) {
    if (shape[axis] == 1) continue;
    axes.push_back(axis);
    table.columns.push_back({first.axes(axis) + " splits"});
  }
  table.columns.push_back({"such as"});
  for (const proto::Stage::Sharding& ops : first.shardings()) {
    std::vector<std::string> row = {absl::StrCat(ops.count()), ops.op()};
    for (const int axis : axes)
      row.push_back(axis < ops.splits_size() && !ops.splits(axis).empty() ? ops.splits(axis) : "-");
    row.push_back(ModuleName(ops.example()));
    table.rows.push_back(std::move(row));
  }
  return Capped(std::move(table));
}

std::string SplitText(const proto::Plan& plan, const proto::Location& location) {
  const auto stage = std::ranges::find(plan.stages(), location.mesh(), &proto::Stage::mesh);
  std::vector<std::string> factors;
  for (const proto::Location::Factor& factor : location.factors()) {
    std::vector<std::string> axes;
    for (int axis = 0; axis < kMaxMeshAxes; ++axis) {
      if (!HasAxis(factor.tiles().axes(), axis)) continue;
      const bool has_name = stage != plan.stages().end() && axis < stage->axes_size();
      axes.push_back(has_name ? stage->axes(axis) : absl::StrCat("axis ", axis));
    }
    factors.push_back(absl::StrCat("dim ", factor.dim(), " over ", absl::StrJoin(axes, " and ")));
  }
  return factors.empty() ? "-" : absl::StrJoin(factors, ", ");
}

std::vector<std::string> WeightRow(const proto::Plan& plan, const std::vector<int>& alike) {
  const proto::State& first = plan.state(alike.front());
  std::set<int> meshes;
  std::set<std::string> splits;
  for (int state : alike) {
    for (const proto::Location& location : plan.state(state).locations()) {
      meshes.insert(location.mesh());
      splits.insert(SplitText(plan, location));
    }
  }
  std::string place = NumberList({meshes.begin(), meshes.end()});
  if (first.locations_size() > 1) place += " (tied)";
  if (first.locations().empty()) place = "unused";
  return {Shortened(alike.size() == 1 ? first.name() : WithoutNumbers(first.name())),
          absl::StrCat(alike.size()),
          ShapeToString(first.shape()),
          Trains(plan) && first.kind() == proto::State::TRAINED_WEIGHT ? "yes" : "no",
          place,
          splits.size() > 1 ? "by mesh" : absl::StrJoin(splits, "")};
}

}  // namespace

Table StageTable(const Facts& facts) {
  const proto::Plan& plan = facts.plan;
  const auto shape = [&](const proto::Stage& stage) { return AxesOf(plan, stage); };
  const auto key = [&](int number) {
    const proto::Stage& stage = plan.stages(number);
    return absl::StrCat(RecomputedText(stage), stage.state_sharding(), ShardingKey(plan, stage));
  };
  Table table = {"Stages",
                 {{"stage"},
                  {"layers"},
                  {"mesh"},
                  {"devices"},
                  {"axes"},
                  {"sharded state"},
                  {"recomputed"},
                  {"from"},
                  {"to"}}};
  for (const Run& run : FoldRuns(plan.stages_size(), kMostStageRows, key)) {
    const proto::Stage& first = plan.stages(run.front());
    const proto::Stage& last = plan.stages(run.back());
    table.rows.push_back(
        {NumberList(run), LayersText(first, last),
         ListOver(plan, run, [](const proto::Stage& stage) { return std::array{stage.mesh()}; }),
         ListOver(plan, run,
                  [&](const proto::Stage& stage) { return DevicesOf(plan.meshes(stage.mesh())); }),
         TextsOver(plan, run, shape),
         TextsOver(plan, run, [](const proto::Stage& stage) { return stage.state_sharding(); }),
         TextsOver(plan, run, RecomputedText), ModuleName(first.first_op()),
         ModuleName(last.last_op())});
  }
  const std::vector<int> idle = IdleDevices(plan);
  if (!idle.empty()) table.footnote = absl::StrCat("Idle: ", Numbered("device", idle), ".");
  return table;
}

std::vector<Table> ShardingTables(const proto::Plan& plan) {
  constexpr size_t kMostTables = 4;
  std::vector<std::vector<int>> groups = GroupByKey(
      plan.stages_size(), [&](int stage) { return ShardingKey(plan, plan.stages(stage)); });
  std::erase_if(groups, [&](const std::vector<int>& stages) {
    return plan.meshes(plan.stages(stages.front()).mesh()).devices_size() == 1;
  });
  std::ranges::stable_sort(groups, std::greater(), &std::vector<int>::size);
  size_t unshown = 0;
  for (; groups.size() > kMostTables; groups.pop_back()) unshown += groups.back().size();
  std::ranges::sort(groups);
  std::vector<Table> tables;
  tables.reserve(groups.size());
  for (const std::vector<int>& stages : groups) tables.push_back(ShardingTable(plan, stages));
  if (unshown > 0) {
    tables.back().footnote = absl::StrCat("--json has all shardings, with those of ",
                                          Plural(unshown, "other stage"), ".");
  }
  return tables;
}

Table InputTable(const proto::Plan& plan) {
  Table table = {"Inputs", {{"name"}, {"type"}}};
  for (const proto::Input& input : plan.inputs()) {
    if (input.is_setting()) continue;
    table.rows.push_back({Shortened(input.name()), TypeOf(input).ToString()});
  }
  return Capped(std::move(table));
}

Table OutputTable(const proto::Plan& plan) {
  Table table = {"Outputs", {{"name"}, {"type"}}};
  for (const proto::Output& output : plan.outputs()) {
    table.rows.push_back({Shortened(output.name()), TypeOf(output).ToString()});
  }
  return Capped(std::move(table));
}

Table WeightTable(const proto::Plan& plan) {
  const auto key = [&](int number) {
    const proto::State& state = plan.state(number);
    return absl::StrCat(state.kind(), ShapeToString(state.shape()), state.locations_size(), " ",
                        WithoutNumbers(state.name()));
  };
  Table table = {
      "Weights",
      {{"name"}, {"tensors", Table::kRight}, {"shape"}, {"trains"}, {"mesh"}, {"split"}}};
  for (const std::vector<int>& alike : GroupByKey(plan.state_size(), key)) {
    if (IsWeight(plan.state(alike.front()))) table.rows.push_back(WeightRow(plan, alike));
  }
  return Capped(std::move(table));
}

}  // namespace pipeshard::explain
