#include "pipeshard/plan/explain/folding.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "pipeshard/mesh/layout.h"

namespace pipeshard::explain {

std::vector<Run> FoldRuns(int count, int most, const KeyOf& key) {
  std::vector<Run> runs;
  for (int number = 0; number < count; ++number) {
    if (count <= most || number == 0 || key(number) != key(number - 1)) runs.emplace_back();
    runs.back().push_back(number);
  }
  if (std::ssize(runs) <= most) return runs;
  runs = {{0}};
  for (const Interval& part : SplitEvenly(count - 2, most - 2)) {
    Run& run = runs.emplace_back(part.size());
    std::iota(run.begin(), run.end(), static_cast<int>(part.begin) + 1);
  }
  runs.push_back({count - 1});
  return runs;
}

std::vector<std::vector<int>> GroupByKey(int count, const KeyOf& key) {
  std::map<std::string, size_t> group_of_key;
  std::vector<std::vector<int>> groups;
  for (int number = 0; number < count; ++number) {
    const auto [entry, is_new] = group_of_key.try_emplace(key(number), groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(number);
  }
  return groups;
}

std::vector<int> Sample(int count, int most) {
  std::vector<int> numbers(std::min(count, most));
  for (int i = 1; i < std::ssize(numbers); ++i) {
    numbers[i] = i * (count - 1) / (static_cast<int>(numbers.size()) - 1);
  }
  return numbers;
}

Table Capped(Table table) {
  constexpr size_t kMostRows = 20;
  if (table.rows.size() <= kMostRows) return table;
  table.footnote =
      absl::StrCat("And ", table.rows.size() - kMostRows, " more, which --json lists.");
  table.rows.resize(kMostRows);
  return table;
}

}  // namespace pipeshard::explain
