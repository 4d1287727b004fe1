// The ops that stages divide among them. An op is anchored if it depends on both data and weights,
// or makes rows of an output: it runs on one stage, and its results travel. Every other op is cheap
// or runs once a step, so each stage that needs it runs it.
#pragma once

#include <optional>
#include <vector>

#include "pipeshard/compiler/ir/module.h"
#include "pipeshard/compiler/passes/expert_interior.h"

namespace pipeshard {

struct Chain {
  static constexpr int kUnanchored = -1;

  int size() const { return static_cast<int>(links.size()); }

  std::vector<NodeId> links;  // The anchored forward nodes, in order. A stage takes a run of them.
  // By node: the link that it goes with. A backward node goes with its forward node.
  ByNode<int> link_of;
  // The links before which a stage may begin, and then the end.
  std::vector<int> places;
  // The same for layers, which are what is recomputed. Each of these is also a place.
  std::vector<int> layers;
  // What people call layers: the links of each of the model's own numbered modules, such as
  // "model.layers.3". Without such modules, the layers above.
  std::vector<Interval> blocks;
  ExpertInterior interior;  // No place lies in it.
};

// The batch must have been split.
Chain ChainOf(const Module& module);

// Finds the layers, and at least `stages` runs between places if there are that many links. `given`
// are places that must be among them.
void FindPlaces(const Module& module, int stages, const std::vector<int>& given, Chain& chain);

// For a module whose state an earlier plan has placed: the links before which that plan's later
// stages begin here, so that each mesh reads only state that it holds. Nothing if there are none.
std::optional<std::vector<int>> CutsThatKeepState(const Module& module, const Chain& chain,
                                                  const proto::Plan& earlier);

}  // namespace pipeshard
