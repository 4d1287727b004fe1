#include "pipeshard/compiler/sharding/search.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "pipeshard/base/numeric.h"

namespace pipeshard {
namespace {

// An elimination over four links with 20 options each is still exact.
constexpr int64_t kMostWork = 200'000;
// Far more than any real cost, but finite, since some weights are too small to split.
constexpr double kDisobedienceSeconds = 1e4;
// When memory has a price: how many microbatches' activations count beside the state.
constexpr double kHeldMicrobatches = 2;
constexpr int kNoPath = -1;

}  // namespace

// The structure of the sum, which all settings with the same axes share. Links that are alike have
// one kind, and so do edges; each kind has one table.
class ShardingSearch::Problem {
 public:
  struct LinkKind {
    int link = 0;
    std::optional<FactorRule::Part> batch;
    std::vector<Option> options;
  };
  struct EdgeKind {
    int value = 0;
    std::vector<std::pair<int, int>> paths;  // Forward and backward, for each pair of options.
  };
  struct Edge {
    int from = 0;
    int to = 0;
    int kind = 0;
  };
  // Everything that depends on the setting.
  struct Prices {
    std::vector<std::vector<Price>> options;   // By kind of link.
    std::vector<std::vector<double>> seconds;  // By kind of edge, and by path.
    std::vector<Elimination::Table> tables;
  };

  Problem(const ShardingSearch& search, int axes) : search_(search) {
    FindLinkKinds(axes);
    if (std::ranges::any_of(link_kinds_, [](const LinkKind& kind) { return kind.options.empty(); }))
      return;
    FindEdges();
    std::vector<Elimination::Term> terms;
    terms.reserve(kind_of_.size() + edges_.size());
    for (int link = 0; link < std::ssize(kind_of_); ++link)
      terms.push_back({kind_of_[link], {link}});
    for (const Edge& edge : edges_) terms.push_back({TableOf(edge), {edge.from, edge.to}});
    elimination_.emplace(OptionCounts(), std::move(terms), link_kinds_.size() + edge_kinds_.size(),
                         kMostWork);
  }

  bool exact() const { return !elimination_ || elimination_->exact(); }
  const std::vector<Option>& OptionsOf(int link) const {
    return link_kinds_[kind_of_[link]].options;
  }

  std::vector<int> OptionCounts() const {
    std::vector<int> counts;
    counts.reserve(kind_of_.size());
    for (int kind : kind_of_) counts.push_back(static_cast<int>(link_kinds_[kind].options.size()));
    return counts;
  }

  std::optional<ShardedChain> Solve(const MeshSetting& setting) const {
    if (!elimination_) return std::nullopt;
    const Prices prices = PricesFor(setting);
    ShardedChain solution = {setting, elimination_->Minimize(prices.tables)};
    if (std::isinf(CostOf(prices, solution.options))) return std::nullopt;
    AddTotals(prices, solution);
    return solution;
  }

  double CostOf(const Prices& prices, const std::vector<int>& options) const {
    double cost = 0;
    for (size_t link = 0; link < options.size(); ++link)
      cost += prices.tables[kind_of_[link]][options[link]];
    for (const Edge& edge : edges_) cost += prices.tables[TableOf(edge)][EntryOf(edge, options)];
    return cost;
  }

  Prices PricesFor(const MeshSetting& setting) const {
    const Pricer pricer(search_.module_, search_.step_, setting);
    Prices prices;
    for (const LinkKind& kind : link_kinds_) {
      prices.options.push_back(pricer.PricesOf(NodeOf(kind.link), search_.facts_[kind.link],
                                               kind.options, search_.finder_, kind.batch));
    }
    AddLinkTables(pricer, setting, prices);
    for (const EdgeKind& kind : edge_kinds_) {
      const double bytes = pricer.Bytes(kind.value, {});
      std::vector<double>& seconds = prices.seconds.emplace_back();
      for (const std::vector<PathStep>& path : paths_)
        seconds.push_back(pricer.Seconds(path, bytes));
      Elimination::Table& table = prices.tables.emplace_back();
      table.reserve(kind.paths.size());
      for (const auto& [forward, backward] : kind.paths) {
        table.push_back(backward == kNoPath ? INFINITY : seconds[forward] + seconds[backward]);
      }
    }
    return prices;
  }

 private:
  const Node& NodeOf(int link) const { return search_.module_.node(search_.chain_.links[link]); }
  int TableOf(const Edge& edge) const { return static_cast<int>(link_kinds_.size()) + edge.kind; }
  size_t EntryOf(const Edge& edge, const std::vector<int>& options) const {
    return options[edge.from] * OptionsOf(edge.to).size() + options[edge.to];
  }

  void FindLinkKinds(int axes) {
    std::map<std::string, int> known;
    const OptionFinder& finder = search_.finder_;
    for (int link = 0; link < search_.chain_.size(); ++link) {
      std::string key = search_.facts_[link].key + finder.KeyOf(link);
      for (int operand : NodeOf(link).operands) key += finder.IsWeightLike(operand) ? 'w' : '-';
      const auto [entry, is_new] = known.emplace(std::move(key), link_kinds_.size());
      if (is_new)
        link_kinds_.push_back({link, finder.BatchPart(link), finder.OptionsOf(link, axes)});
      kind_of_.push_back(entry->second);
    }
  }

  void FindEdges() {
    std::map<std::tuple<int, int, int, int>, int> known;
    for (int to = 0; to < search_.chain_.size(); ++to) {
      const std::vector<int>& operands = NodeOf(to).operands;
      for (int operand = 0; operand < std::ssize(operands); ++operand) {
        const int value = operands[operand];
        const int from = search_.chain_.link_of[search_.module_.value(value).node];
        if (from == Chain::kUnanchored) continue;
        const int result = value - NodeOf(from).results[0];
        const auto [entry, is_new] = known.emplace(
            std::tuple(kind_of_[from], result, kind_of_[to], operand), edge_kinds_.size());
        if (is_new) edge_kinds_.push_back({value, PathsBetween(from, result, to, operand)});
        edges_.push_back({from, to, entry->second});
      }
    }
  }

  std::vector<std::pair<int, int>> PathsBetween(int from, int result, int to, int operand) {
    // A statistic of a value passes no gradient back, though it depends on weights.
    const LinkFacts& facts = search_.facts_[to];
    const bool is_statistic =
        NodeOf(to).As<RowStatistic>() != nullptr && (operand > 0 || facts.backward.launches == 0);
    const bool has_gradient = result == 0 && facts.has_gradient[operand] && !is_statistic;
    std::vector<std::pair<int, int>> paths;
    for (const Option& maker : OptionsOf(from)) {
      for (const Option& user : OptionsOf(to)) {
        paths.emplace_back(PathOf(maker.results[result], user.operands[operand]),
                           has_gradient
                               ? PathOf(user.OperandGradient(operand), maker.ResultGradient())
                               : PathOf({}, {}));
      }
    }
    return paths;
  }

  int PathOf(const MeshLayout& from, const MeshLayout& to) {
    const auto path = ReshardPath(from, to);
    if (!path) return kNoPath;
    const auto [entry, is_new] = path_numbers_.emplace(CostlySteps(*path), paths_.size());
    if (is_new) paths_.push_back(entry->first);
    return entry->second;
  }

  void AddLinkTables(const Pricer& pricer, const MeshSetting& setting, Prices& prices) const {
    const auto bytes_of = [](const Price& price) {
      return price.state_bytes + kHeldMicrobatches * price.saved_bytes;
    };
    double least_seconds = 0;
    double least_bytes = 1;
    for (int kind : setting.memory_price > 0 ? kind_of_ : std::vector<int>()) {
      least_seconds += std::ranges::min(prices.options[kind], {}, &Price::seconds).seconds();
      least_bytes += bytes_of(std::ranges::min(prices.options[kind], {}, bytes_of));
    }
    const double byte_seconds = setting.memory_price * least_seconds / least_bytes;
    const auto microbatches =
        static_cast<double>(CeilDiv(search_.step_.batch, setting.microbatch_rows));
    for (size_t kind = 0; kind < link_kinds_.size(); ++kind) {
      Elimination::Table& table = prices.tables.emplace_back();
      for (const Option& option : link_kinds_[kind].options) {
        const Price& price = prices.options[kind][table.size()];
        table.push_back(!pricer.Allows(option, link_kinds_[kind].batch)
                            ? INFINITY
                            : price.seconds() +
                                  (price.once + price.overlapping / 2) / microbatches +
                                  byte_seconds * bytes_of(price) +
                                  (option.disobeys ? kDisobedienceSeconds : 0));
      }
    }
  }

  void AddTotals(const Prices& prices, ShardedChain& solution) const {
    const Pricer pricer(search_.module_, search_.step_, solution.setting);
    const std::vector<int>& options = solution.options;
    std::vector<ShardedChain::Totals> changes(options.size() + 1);
    std::vector<int> reach(search_.module_.value_count());  // How far each value is known to live.
    for (const Edge& edge : edges_) {
      const auto [forward, backward] = edge_kinds_[edge.kind].paths[EntryOf(edge, options)];
      changes[edge.to + 1].before.Add(
          {prices.seconds[edge.kind][forward], prices.seconds[edge.kind][backward]});
      const int result = edge_kinds_[edge.kind].value -
                         search_.module_.producer(edge_kinds_[edge.kind].value).results[0];
      const int value = NodeOf(edge.from).results[result];
      const int begin = std::max(std::exchange(reach[value], edge.to), edge.from) + 1;
      const double bytes =
          pricer.Bytes(value, OptionsOf(edge.from)[options[edge.from]].results[result]);
      const double volume = pricer.Bytes(value, {});
      changes[begin].crossing_bytes += bytes;
      changes[begin].crossing_volume += volume;
      changes[edge.to + 1].crossing_bytes -= bytes;
      changes[edge.to + 1].crossing_volume -= volume;
    }
    ShardedChain::Totals totals;
    int link = 0;
    for (int place : search_.chain_.places) {
      for (; link < place; ++link) {
        totals.before.Add(prices.options[kind_of_[link]][options[link]]);
        totals.before.Add(changes[link + 1].before);
        totals.crossing_bytes += changes[link + 1].crossing_bytes;
        totals.crossing_volume += changes[link + 1].crossing_volume;
      }
      solution.places.push_back(totals);
      if (std::ranges::binary_search(search_.chain_.layers, place))
        totals.layer_input_bytes += totals.crossing_bytes;
    }
  }

  const ShardingSearch& search_;
  std::vector<LinkKind> link_kinds_;
  std::vector<int> kind_of_;
  std::vector<EdgeKind> edge_kinds_;
  std::vector<Edge> edges_;  // In the order of their users.
  std::vector<std::vector<PathStep>> paths_;
  std::map<std::vector<PathStep>, int> path_numbers_;
  std::optional<Elimination> elimination_;
};

ShardingSearch::ShardingSearch(const Module& module, const Chain& chain, const OptionFinder& finder,
                               const StepFacts& step)
    : module_(module),
      chain_(chain),
      finder_(finder),
      step_(step),
      facts_(FactsOf(module, chain)),
      tied_weights_(TiedWeightsOf(module, chain)) {}

ShardingSearch::~ShardingSearch() = default;

const ShardingSearch::Problem& ShardingSearch::ProblemFor(const MeshSetting& setting) {
  std::unique_ptr<Problem>& problem = problems_[setting.axes()];
  if (problem == nullptr) problem = std::make_unique<Problem>(*this, setting.axes());
  return *problem;
}

const ShardedChain* ShardingSearch::Solve(const MeshSetting& setting) {
  const auto [entry, is_new] = solutions_.try_emplace(setting);
  if (is_new) entry->second = ProblemFor(setting).Solve(setting);
  return entry->second ? &*entry->second : nullptr;
}

const Option& ShardingSearch::OptionOf(const ShardedChain& solution, int link) const {
  return problems_.at(solution.setting.axes())->OptionsOf(link)[solution.options[link]];
}

double ShardingSearch::ProductSeconds(const DeviceSpec& device) const {
  const auto [entry, is_new] = product_seconds_.try_emplace(device);
  if (!is_new) return entry->second;
  for (const LinkFacts& link : facts_) {
    for (const PassOps* pass : link.passes()) {
      for (const proto::Kernel& kernel : pass->kernels) {
        const KernelWork work = WorkOf(kernel, device);
        entry->second += SecondsOf({.flops = work.flops, .is_narrow = work.is_narrow}, device);
      }
    }
  }
  return entry->second;
}

bool ShardingSearch::exact() const {
  return std::ranges::all_of(problems_, [](const auto& entry) { return entry.second->exact(); });
}

std::function<double(const std::vector<int>&)> ShardingSearch::CostFunction(
    const MeshSetting& setting) {
  const Problem& problem = ProblemFor(setting);
  return [&problem, prices = problem.PricesFor(setting)](const std::vector<int>& options) {
    return problem.CostOf(prices, options);
  };
}

std::vector<int> ShardingSearch::OptionCounts(const MeshSetting& setting) {
  return ProblemFor(setting).OptionCounts();
}

}  // namespace pipeshard
