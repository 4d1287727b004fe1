#include "pipeshard/compiler/passes/chain.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "pipeshard/compiler/ops/dependence.h"
#include "pipeshard/compiler/ops/quantize.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {
namespace {

// Never after the link of a gradient that it reads, since gradients only travel backwards.
int BackwardLink(const Module& module, const Chain& chain, const Node& node) {
  int link = chain.size() - 1;
  const auto stay_at_or_before = [&](NodeId other) {
    if (chain.link_of[other] != Chain::kUnanchored) link = std::min(link, chain.link_of[other]);
  };
  if (node.origin.forward_node.valid()) stay_at_or_before(node.origin.forward_node);
  for (int operand : node.operands) {
    if (module.producer(operand).origin.role != Role::kForward) {
      stay_at_or_before(module.value(operand).node);
    }
  }
  return link;
}

// Up to this many links, every one is a place.
constexpr int kFewLinks = 128;

// By link: whether a cut may come just before it. An 8-bit operand is made just before its product,
// and they share a scale that only one mesh has.
std::vector<bool> PossibleCuts(const Module& module, const Chain& chain) {
  std::vector<bool> can_cut(chain.size() + 1, true);
  for (int link = 0; link < chain.size(); ++link) {
    const Node& node = module.node(chain.links[link]);
    if (IsQuantizing(node)) can_cut[link + 1] = false;
    for (const int operand : node.operands) {
      if (!chain.interior.values[operand]) continue;
      const int maker = chain.link_of[module.value(operand).node];
      std::fill(can_cut.begin() + maker + 1, can_cut.begin() + link + 1, false);
    }
  }
  return can_cut;
}

// By link: the bytes that a cut just before it would send.
std::vector<int64_t> Widths(const Module& module, const Chain& chain) {
  std::vector<int> last_use(module.value_count(), -1);
  for (int link = 0; link < chain.size(); ++link) {
    for (int operand : module.node(chain.links[link]).operands) last_use[operand] = link;
  }
  std::vector<int64_t> widths(chain.size() + 1);
  for (int link = 0; link < chain.size(); ++link) {
    for (int result : module.node(chain.links[link]).results) {
      if (last_use[result] < 0) continue;
      widths[link + 1] += module.value(result).type.bytes();
      widths[last_use[result] + 1] -= module.value(result).type.bytes();
    }
    widths[link + 1] += widths[link];
  }
  return widths;
}

// The narrowest cut between each product and the next; of equal ones, the last.
std::vector<int> NarrowPlaces(const Module& module, const Chain& chain,
                              const std::vector<int64_t>& widths) {
  std::vector<int> places;
  const std::vector<bool> can_cut = PossibleCuts(module, chain);
  int narrowest = -1;
  for (int link = 0; link < chain.size(); ++link) {
    const bool is_narrowest = narrowest < 0 || widths[link] <= widths[narrowest];
    if (link > 0 && is_narrowest && can_cut[link]) narrowest = link;
    if (!module.node(chain.links[link]).op->HasProducts()) continue;
    if (narrowest > 0) places.push_back(narrowest);
    narrowest = -1;
  }
  return places;
}

// A layer has at least two products, and ends where the graph is narrower than just before and
// after.
std::vector<int> Layers(const std::vector<int>& narrow, const std::vector<int64_t>& widths,
                        int end) {
  std::vector<int> layers = {0};
  for (size_t i = 1, last = 0; i + 1 < narrow.size(); ++i) {
    const int64_t width = widths[narrow[i]];
    if (i - last < 2 || width > widths[narrow[i - 1]] || width > widths[narrow[i + 1]]) continue;
    layers.push_back(narrow[i]);
    last = i;
  }
  // What follows the last product is the loss, which goes with it.
  if (narrow.size() > 2 && narrow.back() > layers.back() &&
      widths[narrow.back()] < widths[narrow[narrow.size() - 2]]) {
    layers.push_back(narrow.back());
  }
  layers.push_back(end);
  return layers;
}

// Up to the first number in a module's path; empty if there is none.
std::string BlockOf(absl::string_view name) {
  std::string block;
  for (const absl::string_view part : absl::StrSplit(name.substr(0, name.find('/')), '.')) {
    absl::StrAppend(&block, part, ".");
    if (!part.empty() && std::ranges::all_of(part, absl::ascii_isdigit)) return block;
  }
  return "";
}

std::vector<Interval> Blocks(const Module& module, const Chain& chain) {
  std::vector<Interval> blocks;
  std::string last;
  for (int link = 0; link < chain.size(); ++link) {
    const std::string own = BlockOf(module.node(chain.links[link]).origin.name);
    if (own.empty()) continue;
    if (std::exchange(last, own) != own) blocks.push_back({link});
    blocks.back().end = link + 1;
  }
  if (blocks.size() > 1) return blocks;
  blocks.clear();
  for (size_t i = 0; i + 1 < chain.layers.size(); ++i)
    blocks.push_back({chain.layers[i], chain.layers[i + 1]});
  return blocks;
}

// By node: whether the mesh holds all state that the node reads, by itself or through nodes that
// are not anchored.
ByNode<bool> RunsOnMesh(const Module& module, const Chain& chain, MeshId mesh) {
  ByNode<bool> runs(module.node_count(), true);
  for (const StateEntry& state : module.tables().state) {
    runs[module.value(state.value).node] =
        std::ranges::count(state.description.locations(), mesh.value(), &proto::Location::mesh) > 0;
  }
  for (const NodeId id : module.node_ids()) {
    for (int operand : module.node(id).operands) {
      const NodeId maker = module.value(operand).node;
      if (chain.link_of[maker] == Chain::kUnanchored && !runs[maker]) runs[id] = false;
    }
  }
  return runs;
}

}  // namespace

// Of such cuts it prefers those at the ops where the earlier ones were, and then the narrowest.
std::optional<std::vector<int>> CutsThatKeepState(const Module& module, const Chain& chain,
                                                  const proto::Plan& earlier) {
  const std::vector<int64_t> widths = Widths(module, chain);
  const auto moving_cost = static_cast<double>(std::ranges::max(widths) + 1);
  const std::vector<bool> can_cut = PossibleCuts(module, chain);
  const int stages = earlier.stages_size();
  // By stage and link: the least cost of the cuts so far, if the stage ends with that link.
  std::vector costs(stages, std::vector<double>(chain.size(), INFINITY));
  std::vector begins_here(stages, std::vector<bool>(chain.size()));
  for (int stage = 0; stage < stages; ++stage) {
    const ByNode<bool> runs = RunsOnMesh(module, chain, MeshId(earlier.stages(stage).mesh()));
    if (stage == 0 && runs[chain.links[0]]) costs[0][0] = 0;
    for (int link = 1; link < chain.size(); ++link) {
      if (!runs[chain.links[link]]) continue;
      costs[stage][link] = costs[stage][link - 1];
      if (stage == 0 || !can_cut[link]) continue;
      const bool moves =
          module.node(chain.links[link]).origin.name != earlier.stages(stage).first_op();
      const double cost = costs[stage - 1][link - 1] + static_cast<double>(widths[link]) +
                          (moves ? moving_cost : 0);
      begins_here[stage][link] = cost < costs[stage][link];
      costs[stage][link] = std::min(cost, costs[stage][link]);
    }
  }
  if (std::isinf(costs.back().back())) return std::nullopt;
  std::vector<int> cuts(stages - 1);
  for (int stage = stages - 1, link = chain.size() - 1; stage > 0; --link) {
    if (begins_here[stage][link]) cuts[--stage] = link;
  }
  return cuts;
}

void FindPlaces(const Module& module, int stages, const std::vector<int>& given, Chain& chain) {
  const std::vector<bool> can_cut = PossibleCuts(module, chain);
  if (std::ranges::any_of(given, [&](int link) { return !can_cut[link]; }))
    chain.interior = ExpertInterior(module);
  const std::vector<int64_t> widths = Widths(module, chain);
  const std::vector<int> narrow = NarrowPlaces(module, chain, widths);
  chain.layers = Layers(narrow, widths, chain.size());
  chain.blocks = Blocks(module, chain);
  std::set<int> places(narrow.begin(), narrow.end());
  places.insert({0, chain.size()});
  places.insert(given.begin(), given.end());
  if (chain.size() <= kFewLinks || std::ssize(places) <= stages) {
    for (int link = 0; link < chain.size(); ++link) {
      if (can_cut[link]) places.insert(link);
    }
  }
  chain.places.assign(places.begin(), places.end());
}

Chain ChainOf(const Module& module) {
  const std::vector<bool> from_weights = DependsOnWeights(module);
  const std::vector<bool> from_data = DependsOnData(module);
  Chain chain = {.link_of = ByNode<int>(module.node_count(), Chain::kUnanchored)};
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    const int result = node.results[0];
    const bool is_output =
        std::ranges::count(module.tables().outputs, result, &OutputEntry::value) > 0;
    if (!IsPerMicrobatch(module, result) ||
        !(is_output || (from_weights[result] && from_data[result])))
      continue;
    if (node.origin.role == Role::kForward) {
      chain.link_of[id] = chain.size();
      chain.links.push_back(id);
    } else {
      chain.link_of[id] = BackwardLink(module, chain, node);
    }
  }
  chain.interior = FindExpertInterior(
      module, [&](NodeId id) { return chain.link_of[id] != Chain::kUnanchored; });
  return chain;
}

}  // namespace pipeshard
