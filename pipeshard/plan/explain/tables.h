// The tables that the text and the page share. None grows past a few dozen rows with the plan.
#pragma once

#include <string>
#include <vector>

#include "pipeshard/plan/explain/facts.h"

namespace pipeshard::explain {

// Its strings come from the model and the plan as they are, so whoever shows them escapes them.
struct Table {
  enum Alignment { kLeft, kRight };
  struct Column {
    std::string name;
    Alignment alignment = kLeft;
  };

  std::string title;
  std::vector<Column> columns;
  std::vector<std::vector<std::string>> rows = {};
  std::string footnote = {};
};

Table StageTable(const Facts& facts);
// One for each set of stages that are sharded alike; none for stages of one device.
std::vector<Table> ShardingTables(const proto::Plan& plan);
Table MemoryTable(const Facts& facts);
Table TimeTable(const Facts& facts);
Table PassOrderTable(const Facts& facts);
Table TrafficTable(const Facts& facts);
Table GpuKernelTable(const proto::Plan& plan);
Table RunnerUpTable(const proto::Plan& plan);
Table InputTable(const proto::Plan& plan);
Table OutputTable(const proto::Plan& plan);
Table WeightTable(const proto::Plan& plan);

}  // namespace pipeshard::explain
