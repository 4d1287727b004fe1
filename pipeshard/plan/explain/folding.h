// Ways to say less about many stages or meshes.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "pipeshard/plan/explain/tables.h"

namespace pipeshard::explain {

using Run = std::vector<int>;
using KeyOf = std::function<std::string(int)>;

// Divides the numbers below `count` into at most `most` runs: each alone if they are few, or else
// neighbours with the same key together, or else evenly between the first and the last.
std::vector<Run> FoldRuns(int count, int most, const KeyOf& key);

// The numbers below `count` by their key, in the order of the first of each.
std::vector<std::vector<int>> GroupByKey(int count, const KeyOf& key);

// At most `most` of the numbers below `count`, evenly spread, with the first and the last.
std::vector<int> Sample(int count, int most);

// Drops the rows past a limit, and says so in the footnote.
Table Capped(Table table);

}  // namespace pipeshard::explain
