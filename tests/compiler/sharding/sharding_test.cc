#include <cmath>
#include <functional>
#include <random>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/compiler/search/device_groups.h"
#include "tests/support/planning.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

double BruteForce(const std::vector<int>& counts,
                  const std::function<double(const std::vector<int>&)>& cost_of) {
  double least = INFINITY;
  std::vector<int> values(counts.size());
  for (size_t carry = 0; carry < counts.size();) {
    least = std::min(least, cost_of(values));
    for (carry = 0; carry < counts.size() && ++values[carry] == counts[carry]; ++carry)
      values[carry] = 0;
  }
  return least;
}

struct RandomSum {
  RandomSum(std::mt19937& random, int variables, int pairs) {
    for (int i = 0; i < variables; ++i) counts.push_back(1 + static_cast<int>(random() % 4));
    for (int i = 0; i < pairs; ++i) {
      const int a = static_cast<int>(random() % variables);
      const int b = (a + 1 + static_cast<int>(random() % (variables - 1))) % variables;
      terms.push_back({i, {a, b}});
      tables.emplace_back(counts[a] * counts[b]);
      for (double& cost : tables.back()) cost = static_cast<double>(random() % 100);
    }
  }

  double operator()(const std::vector<int>& values) const {
    double sum = 0;
    for (const auto& [table, ends] : terms)
      sum += tables[table][values[ends[0]] * counts[ends[1]] + values[ends[1]]];
    return sum;
  }

  std::vector<int> counts;
  std::vector<Elimination::Term> terms;
  std::vector<Elimination::Table> tables;
};

TEST(Elimination, EqualsBruteForceOrSaysThatItWasBounded) {
  std::mt19937 random(1);
  int bounded = 0;
  for (int trial = 0; trial < 60; ++trial) {
    const RandomSum sum(random, 7, 12);
    const Elimination elimination(sum.counts, sum.terms, 12,
                                  /*most_work=*/trial % 2 == 0 ? 20 : 1 << 20);
    const double found = sum(elimination.Minimize(sum.tables));
    bounded += elimination.exact() ? 0 : 1;
    if (elimination.exact()) {
      EXPECT_EQ(found, BruteForce(sum.counts, sum));
    }
  }
  EXPECT_GT(bounded, 0);
  EXPECT_LE(bounded, 30);
}

TEST(ShardingSearch, EqualsBruteForceOnSmallGraphs) {
  std::mt19937 random(2);
  const auto size = [&] { return int64_t{4} << (random() % 9); };
  for (int trial = 0; trial < 8; ++trial) {
    const bool is_grid = trial == 0;
    const int64_t batch = size();
    const int64_t width = size();
    Graph graph;
    Value y = Linear(graph.Input("x", {DType::kFloat32, {batch, width}}),
                     graph.Weight("a", {size(), width}, {}));
    if (!is_grid) y = y + Linear(y, graph.Weight("b", {y.dim(1), y.dim(1)}, {}));
    graph.Output("y", y);
    const VirtualMesh mesh = VirtualMesh::Local({2, 2}).value();
    Planning planning({graph, MeanSquaredError{}}, mesh, {});
    const AxisSizes shape = is_grid ? AxisSizes{2, 2} : AxisSizes{4};
    const MeshSetting setting = {.grid = {shape, std::vector(shape.size(), AxisKind::kAny)},
                                 .microbatch_rows = batch / 2,
                                 .state = static_cast<StateSharding>(trial % 3),
                                 .memory_price = 0.5 * (trial % 2),
                                 .links = LinksOf(mesh, shape)};
    ShardingSearch& search = planning.search();
    const auto cost_of = search.CostFunction(setting);
    const double least = BruteForce(search.OptionCounts(setting), cost_of);
    EXPECT_NEAR(cost_of(search.Solve(setting)->options), least, 1e-12 * least) << "trial " << trial;
    EXPECT_TRUE(search.exact());
  }
}

TEST(Resharding, EveryPathArrivesThroughCoherentLayouts) {
  const std::vector<AxisLayout> layouts = {
      Replicated{},   Partial{},        Partial{Partial::Kind::kMax},
      Split{{0, 12}}, Split{{0, 3, 4}}, Split{{1, 5}}};
  constexpr int kAxes = 3;
  std::vector<MeshLayout> all;
  for (int i = 0; i < 6 * 6 * 6; ++i) {
    const MeshLayout layout = {layouts[i % 6], layouts[i / 6 % 6], layouts[i / 36]};
    if (AreCoherent(layout, layout)) all.push_back(layout);
  }
  ASSERT_GT(all.size(), 100);
  for (const MeshLayout& from : all) {
    for (const MeshLayout& to : all) {
      if (to != Completed(to)) continue;
      MeshLayout now = from;
      const std::vector<ReshardStep> path = ReshardPath(from, to).value();
      for (const ReshardStep& step : path) {
        now = step.after;
        ASSERT_TRUE(AreCoherent(now, now));
      }
      ASSERT_TRUE(now == to);
      ASSERT_LE(path.size(), 2 * kAxes);
    }
  }
}

TEST(Resharding, OneAllToAllMovesASplitToAnotherFactor) {
  const std::vector<ReshardStep> path =
      ReshardPath({Split{{2, 8}}, Split{{0, 12}}}, {Split{{2, 8}}, Split{{1, 5}}}).value();
  ASSERT_EQ(path.size(), 1);
  EXPECT_EQ(path[0].change.kind, Resharding::Kind::kAllToAll);
  EXPECT_EQ(path[0].change.axes, OnlyAxis(1));
}

TEST(DeviceGroups, DivisionsCoverTheDevicesAndFollowHosts) {
  const VirtualMesh mesh = VirtualMesh::Create({{4, 2, 4, 1}}).value();
  for (int parts = 1; parts <= mesh.size(); ++parts) {
    for (const Division& division : Divide(mesh, {0, mesh.size()}, parts)) {
      ASSERT_EQ(division.size(), parts);
      int64_t next = 0;
      for (const Interval& part : division) {
        EXPECT_EQ(part.begin, std::exchange(next, part.end));
        EXPECT_GT(part.size(), 0);
        EXPECT_TRUE(parts < 4 || PartOf(mesh, part).devices_per_host().size() == 1);
      }
      EXPECT_EQ(next, mesh.size());
    }
  }
}

}  // namespace
}  // namespace pipeshard
