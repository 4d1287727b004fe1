#include "pipeshard/compiler/sharding/search.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/query/axis_names.h"

namespace pipeshard {
namespace {

// An elimination over four links with 20 options each is still exact.
constexpr int64_t kMostWork = 200'000;
// Far more than any real cost, but finite, since some weights are too small to split.
constexpr double kDisobedienceSeconds = 1e4;
// When memory has a price: how many microbatches' activations count beside the state.
constexpr double kHeldMicrobatches = 2;
constexpr int kNoPath = -1;

const char* NameOfAxis(AxisKind kind, bool mostly_splits_rows) {
  if (kind == AxisKind::kContext) return kContextAxis;
  if (kind == AxisKind::kExpert) return kExpertAxis;
  return kind == AxisKind::kData || (kind == AxisKind::kAny && mostly_splits_rows) ? kDataAxis
                                                                                   : kTensorAxis;
}

}  // namespace

// The structure of the sum, which all settings with the same axes share. Links that are alike have
// one kind, and so do edges; each kind has one table.
class ShardingSearch::Problem {
 public:
  struct LinkKind {
    int link = 0;
    std::optional<FactorRule::Part> batch;
    std::vector<Option> options;
    int count = 0;
  };
  struct EdgeKind {
    int value = 0;
    int64_t slots = 0;                       // As Pricer::Seconds takes them.
    std::vector<std::pair<int, int>> paths;  // Forward and backward, for each pair of options.
  };
  struct Edge {
    int from = 0;
    int to = 0;
    int operand = 0;
    int kind = 0;
  };
  // Everything that depends on the setting.
  struct Prices {
    std::vector<std::vector<Price>> options;   // By kind of link.
    std::vector<std::vector<double>> seconds;  // By kind of edge, and by path.
    std::vector<Elimination::Table> tables;
  };

  Problem(const ShardingSearch& search, const MeshSetting& setting)
      : search_(search), kind_of_(search.kind_of_) {
    const OptionFinder& finder = search.finder_;
    for (const int link : search.first_of_kind_) {
      link_kinds_.push_back({link, finder.BatchPart(link),
                             finder.OptionsOf(link, setting.grid.kinds, setting.axes())});
    }
    for (const int kind : kind_of_) ++link_kinds_[kind].count;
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
    Prices prices = PricesFor(setting);
    ShardedChain solution = {setting, elimination_->Minimize(prices.tables)};
    if (setting.has_both_ends && PriceTies(solution, prices))
      solution.options = elimination_->Minimize(prices.tables);
    if (std::isinf(CostOf(prices, solution.options))) return std::nullopt;
    AddTotals(prices, solution);
    AddSummary(prices, solution);
    CountCommunicators(solution);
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
        seconds.push_back(pricer.Seconds(path, bytes, kind.slots));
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

  std::pair<int, int> PathsOf(const Edge& edge, const std::vector<int>& options) const {
    return edge_kinds_[edge.kind].paths[EntryOf(edge, options)];
  }

  int64_t SlotsOf(int link) const {
    const Node& node = NodeOf(link);
    return node.As<Routing>() == nullptr ? 0
                                         : search_.module_.value(node.operands[2]).type.shape[1];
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
        if (is_new) {
          edge_kinds_.push_back({value, std::max(SlotsOf(from), operand == 0 ? SlotsOf(to) : 0),
                                 PathsBetween(from, result, to, operand)});
        }
        edges_.push_back({from, to, operand, entry->second});
      }
    }
  }

  std::vector<std::pair<int, int>> PathsBetween(int from, int result, int to, int operand) {
    // A statistic of a value passes no gradient back, though it depends on weights.
    const LinkFacts& facts = search_.facts_[to];
    const bool is_statistic =
        NodeOf(to).As<RowStatistic>() != nullptr && (operand > 0 || facts.backward.launches == 0);
    const bool has_gradient = result == 0 && facts.has_gradient[operand] && !is_statistic;
    std::vector<std::pair<int, int>> wanted;  // Each user's layout, and that of its gradient.
    for (const Option& user : OptionsOf(to))
      wanted.emplace_back(NumberOf(user.operands[operand]),
                          NumberOf(user.OperandGradient(operand)));
    std::vector<std::pair<int, int>> paths;
    for (const Option& maker : OptionsOf(from)) {
      const int made = NumberOf(maker.results[result]);
      const int made_gradient = NumberOf(maker.ResultGradient());
      for (const auto& [used, gradient] : wanted)
        paths.emplace_back(PathOf(made, used),
                           PathOf(has_gradient ? gradient : made_gradient, made_gradient));
    }
    return paths;
  }

  int NumberOf(const MeshLayout& layout) {
    const auto [entry, is_new] = layout_numbers_.emplace(layout, layouts_.size());
    if (is_new) layouts_.push_back(&entry->first);
    return entry->second;
  }

  int PathOf(int from, int to) {
    const auto [known, is_new_pair] = path_between_.try_emplace({from, to}, kNoPath);
    if (!is_new_pair) return known->second;
    const auto path = ReshardPath(*layouts_[from], *layouts_[to]);
    if (!path) return kNoPath;
    const auto [entry, is_new] = path_numbers_.emplace(CostlySteps(*path), paths_.size());
    if (is_new) paths_.push_back(entry->first);
    return known->second = entry->second;
  }

  // A weight that two links want in different layouts is moved in every step, and its gradient
  // back. Charges that to the first of them, given what the last has chosen, and returns whether
  // the first might now choose otherwise. Edges between them would multiply the elimination's work.
  bool PriceTies(const ShardedChain& solution, Prices& prices) const {
    constexpr double kMoves = 1.5;  // The weight itself mostly has 16 bits.
    const OptionFinder& finder = search_.finder_;
    const Pricer pricer = search_.PricerFor(solution.setting);
    bool differs = false;
    for (const auto& [bytes, uses] : search_.tied_weights_) {
      const auto [link, operand] = uses.front();
      const auto [last, last_operand] = uses.back();
      const int kind = kind_of_[link];
      if (link_kinds_[kind].count > 1) continue;
      const auto [weight, wanted] =
          finder.Behind(last, last_operand, OptionsOf(last)[solution.options[last]]);
      for (int option = 0; option < std::ssize(OptionsOf(link)); ++option) {
        const auto [own, layout] = finder.Behind(link, operand, OptionsOf(link)[option]);
        if (own != weight || layout == wanted) continue;
        const double seconds =
            kMoves * std::max(pricer.Seconds(CostlySteps(*ReshardPath(layout, wanted)), bytes),
                              pricer.Seconds(CostlySteps(*ReshardPath(wanted, layout)), bytes));
        prices.options[kind][option].once += seconds;
        prices.tables[kind][option] += seconds / MicrobatchesOf(solution.setting);
        differs |= option == solution.options[link];
      }
    }
    return differs;
  }

  double MicrobatchesOf(const MeshSetting& setting) const {
    return static_cast<double>(CeilDiv(search_.step_.batch, setting.microbatch_rows));
  }

  void AddSummary(const Prices& prices, ShardedChain& solution) const {
    const Pricer pricer = search_.PricerFor(solution.setting);
    std::map<std::pair<int, int>, std::vector<int>> links_of;  // By kind and option.
    for (int link = 0; link < std::ssize(kind_of_); ++link)
      links_of[{kind_of_[link], solution.options[link]}].push_back(link);
    const auto place_after = [&](int link) {
      return std::ranges::upper_bound(search_.chain_.places, link) - search_.chain_.places.begin();
    };
    const Grid& grid = solution.setting.grid;
    std::vector<int> votes_for_rows(grid.shape.size());
    for (const auto& [chosen, links] : links_of) {
      const auto count = static_cast<int>(links.size());
      const LinkKind& kind = link_kinds_[chosen.first];
      const Option& option = kind.options[chosen.second];
      const Node& node = NodeOf(kind.link);
      for (int i = 0; i < std::ssize(node.operands); ++i) {
        if (!search_.finder_.IsWeightLike(node.operands[i])) continue;
        const bool trains = search_.facts_[kind.link].has_gradient[i];
        WeightUse weight = pricer.UseOf(node.operands[i], option, i, trains);
        weight.forward_seconds = prices.options[chosen.first][chosen.second].product_seconds;
        solution.weights[weight] += count;
        if (const double bytes = pricer.CopiedBytes(weight); bytes > 0)
          solution.copyings.push_back(
              {{place_after(links[0]) - 1, place_after(links.back())}, bytes});
      }
      if (!node.op->HasProducts()) continue;
      int devices = 1;
      for (size_t axis = 0; axis < grid.shape.size(); ++axis) {
        const bool splits_rows = kind.batch && option.strategy[axis].part == kind.batch;
        devices *= splits_rows ? grid.shape[axis] : 1;
        votes_for_rows[axis] += splits_rows ? count : -count;
      }
      solution.row_devices = std::max(solution.row_devices, devices);
      solution.splits_only_rows &= devices == grid.devices();
    }
    for (size_t axis = 0; axis < grid.shape.size(); ++axis)
      solution.axis_names.emplace_back(NameOfAxis(grid.kinds[axis], votes_for_rows[axis] >= 0));
    std::ranges::sort(solution.copyings, std::greater(), &ShardedChain::Copying::bytes);
  }

  // One for each set of axes in the passes, beside them, and in buckets.
  void CountCommunicators(ShardedChain& solution) const {
    std::vector<bool> is_used(paths_.size());
    for (const Edge& edge : edges_) {
      const auto [forward, backward] = PathsOf(edge, solution.options);
      is_used[forward] = is_used[backward] = true;
    }
    std::set<MeshAxes> in_passes;
    for (size_t path = 0; path < paths_.size(); ++path) {
      for (const PathStep& step : paths_[path]) {
        if (is_used[path] && step.kind != Resharding::Kind::kTakeTile) in_passes.insert(step.axes);
      }
    }
    std::set<MeshAxes> in_buckets;
    std::set<MeshAxes> beside;
    const MeshSetting& setting = solution.setting;
    for (const auto& [weight, count] : solution.weights) {
      if (weight.is_matrix && setting.state != StateSharding::kNone) {
        (setting.state == StateSharding::kZero3 ? beside : in_buckets)
            .insert(setting.axes() & ~weight.split_axes);
      }
      if (weight.trains) in_buckets.insert(weight.partial_axes);
    }
    for (const std::set<MeshAxes>* sets : {&in_passes, &beside, &in_buckets})
      solution.communicators += static_cast<int>(sets->size() - sets->count(0));
  }

  // A value that several backward ops read is saved once in each layout that they have it in.
  void AddSavedCopies(const Pricer& pricer, const std::vector<int>& options,
                      std::vector<ShardedChain::Totals>& changes) const {
    struct Copy {
      int id = 0;
      int path = kNoPath;
    };
    const int values = search_.module_.value_count();
    std::vector<int> made(values);  // Each value's copy, which a view has from its operand.
    std::iota(made.begin(), made.end(), 0);
    std::vector<Copy> latest(values);
    std::vector<bool> is_saved(values + edges_.size());
    std::vector<std::tuple<int, int, int>> again;  // A copy, its link and its tensor there.
    const auto note = [&](int copy, int link, int tensor) {
      if (search_.facts_[link].is_saved[tensor]) is_saved[copy] = true;
      if (search_.facts_[link].is_saved_again[tensor]) again.emplace_back(copy, link, tensor);
    };
    for (int i = 0; i < std::ssize(edges_); ++i) {
      const Edge& edge = edges_[i];
      const Node& user = NodeOf(edge.to);
      const int value = user.operands[edge.operand];
      const int path = PathsOf(edge, options).first;
      if (path != latest[value].path)
        latest[value] = {paths_[path].empty() ? made[value] : values + i, path};
      if (user.op->IsView()) made[user.results[0]] = latest[value].id;
      note(latest[value].id, edge.to, edge.operand);
    }
    for (int link = 0; link < std::ssize(options); ++link) {
      const Node& node = NodeOf(link);
      for (int i = 0; i < std::ssize(node.results); ++i)
        note(made[node.results[i]], link, static_cast<int>(node.operands.size()) + i);
    }
    for (const auto& [copy, link, tensor] : again) {
      if (is_saved[copy]) continue;
      is_saved[copy] = true;
      changes[link + 1].before.saved_bytes +=
          pricer.TensorBytes(NodeOf(link), OptionsOf(link)[options[link]], tensor);
    }
  }

  void AddLinkTables(const Pricer& pricer, const MeshSetting& setting, Prices& prices) const {
    const auto bytes_of = [](const Price& price) {
      return price.state_bytes + kHeldMicrobatches * price.saved_bytes;
    };
    double least_seconds = 0;
    double least_bytes = 1;
    for (size_t kind = 0; kind < link_kinds_.size(); ++kind) {
      const int count = link_kinds_[kind].count;
      least_seconds +=
          count * std::ranges::min(prices.options[kind], {}, &Price::seconds).seconds();
      least_bytes += count * bytes_of(std::ranges::min(prices.options[kind], {}, bytes_of));
    }
    const double byte_seconds = setting.memory_price * least_seconds / least_bytes;
    const double microbatches = MicrobatchesOf(setting);
    for (size_t kind = 0; kind < link_kinds_.size(); ++kind) {
      Elimination::Table& table = prices.tables.emplace_back();
      for (const Option& option : link_kinds_[kind].options) {
        const Price& price = prices.options[kind][table.size()];
        table.push_back(!pricer.Allows(option, link_kinds_[kind].batch)
                            ? INFINITY
                            : price.seconds() +
                                  (price.once + (price.overlapping + price.prefetched) / 2) /
                                      microbatches +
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
      const auto [forward, backward] = PathsOf(edge, options);
      Price change = {prices.seconds[edge.kind][forward], prices.seconds[edge.kind][backward]};
      change.collectives = change.seconds();
      changes[edge.to + 1].before.Add(change);
      const int result = edge_kinds_[edge.kind].value -
                         search_.module_.producer(edge_kinds_[edge.kind].value).results[0];
      const int value = NodeOf(edge.from).results[result];
      const int begin = std::max(std::exchange(reach[value], edge.to), edge.from) + 1;
      if (*std::ranges::lower_bound(search_.chain_.places, begin) > edge.to) continue;
      const MeshLayout& layout = OptionsOf(edge.from)[options[edge.from]].results[result];
      const double bytes = pricer.Bytes(value, layout);
      const double volume = pricer.Bytes(value, {});
      const double gather = pricer.StepSeconds(Resharding::Kind::kAllGather,
                                               solution.setting.axes() & ~SplitAxes(layout), bytes);
      changes[begin].gather_seconds += gather;
      changes[edge.to + 1].gather_seconds -= gather;
      changes[begin].crossing_bytes += bytes;
      changes[begin].crossing_volume += volume;
      changes[edge.to + 1].crossing_bytes -= bytes;
      changes[edge.to + 1].crossing_volume -= volume;
    }
    AddSavedCopies(pricer, options, changes);
    ShardedChain::Totals totals;
    int link = 0;
    for (int place : search_.chain_.places) {
      for (; link < place; ++link) {
        totals.before.Add(prices.options[kind_of_[link]][options[link]]);
        totals.before.Add(changes[link + 1].before);
        totals.crossing_bytes += changes[link + 1].crossing_bytes;
        totals.crossing_volume += changes[link + 1].crossing_volume;
        totals.gather_seconds += changes[link + 1].gather_seconds;
      }
      solution.places.push_back(totals);
      if (std::ranges::binary_search(search_.chain_.layers, place))
        totals.layer_input_bytes += totals.crossing_bytes;
    }
  }

  const ShardingSearch& search_;
  const std::vector<int>& kind_of_;
  std::vector<LinkKind> link_kinds_;
  std::vector<EdgeKind> edge_kinds_;
  std::vector<Edge> edges_;  // In the order of their users.
  std::vector<std::vector<PathStep>> paths_;
  std::map<std::vector<PathStep>, int> path_numbers_;
  std::vector<const MeshLayout*> layouts_;
  std::map<MeshLayout, int> layout_numbers_;
  std::map<std::pair<int, int>, int> path_between_;
  std::optional<Elimination> elimination_;
};

ShardingSearch::ShardingSearch(const Module& module, const Chain& chain, const OptionFinder& finder,
                               const StepFacts& step)
    : module_(module),
      chain_(chain),
      finder_(finder),
      step_(step),
      facts_(FactsOf(module, chain)),
      tied_weights_(TiedWeightsOf(module, chain)) {
  std::map<std::string, int> known;
  for (int link = 0; link < chain.size(); ++link) {
    std::string key = facts_[link].key + finder.KeyOf(link);
    for (int operand : module.node(chain.links[link]).operands)
      key += finder.IsWeightLike(operand) ? 'w' : '-';
    const auto [entry, is_new] = known.emplace(std::move(key), first_of_kind_.size());
    if (is_new) first_of_kind_.push_back(link);
    kind_of_.push_back(entry->second);
  }
}

ShardingSearch::~ShardingSearch() = default;

const ShardingSearch::Problem& ShardingSearch::ProblemFor(const MeshSetting& setting) {
  std::unique_ptr<Problem>& problem = problems_[{setting.grid.kinds, setting.axes()}];
  if (problem == nullptr) problem = std::make_unique<Problem>(*this, setting);
  return *problem;
}

const ShardedChain* ShardingSearch::Solve(const MeshSetting& setting) {
  const auto [entry, is_new] = solutions_.try_emplace(setting);
  if (is_new) entry->second = ProblemFor(setting).Solve(setting);
  return entry->second ? &*entry->second : nullptr;
}

const Option& ShardingSearch::OptionOf(const ShardedChain& solution, int link) const {
  return problems_.at({solution.setting.grid.kinds, solution.setting.axes()})
      ->OptionsOf(link)[solution.options[link]];
}

double ShardingSearch::StateBytesOf(const TiedWeight::Use& use,
                                    const ShardedChain& solution) const {
  const Pricer pricer = PricerFor(solution.setting);
  const int value = module_.node(chain_.links[use.link]).operands[use.operand];
  if (!finder_.IsWeightLike(value)) return 0;
  return pricer
      .WeightPrice(pricer.UseOf(value, OptionOf(solution, use.link), use.operand, /*trains=*/true))
      .state_bytes;
}

double ShardingSearch::ProductSeconds(const DeviceSpec& device) const {
  const auto [entry, is_new] = product_seconds_.try_emplace(device);
  if (!is_new) return entry->second;
  for (const LinkFacts& link : facts_) {
    for (const PassOps* pass : link.passes()) {
      for (const proto::Kernel& kernel : pass->kernels) {
        const KernelWork work = WorkOf(kernel, device);
        entry->second += SecondsOf({.flops = work.flops, .operands = work.operands}, device);
      }
    }
  }
  return entry->second;
}

double ShardingSearch::ModelFlops() const {
  double flops = 0;
  for (const LinkFacts& link : facts_) {
    for (const PassOps* pass : link.passes()) {
      for (const proto::Kernel& kernel : pass->kernels) flops += UsefulFlops(kernel);
    }
  }
  return flops;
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
