#include "pipeshard/compiler/ops/dependence.h"

#include <algorithm>

#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {
namespace {

bool IsAddition(const Node& node) {
  const auto* pointwise = node.As<PointwiseFunction>();
  return pointwise != nullptr && pointwise->function == proto::FN_ADD;
}

// It looks through that many additions, so it does not follow a residual stream to its start.
int CountProducts(const Module& module, int value, const TensorType& type, int additions) {
  if (module.value(value).type != type) return 0;
  const Node* node = &module.producer(value);
  if (IsAddition(*node) && additions > 0) {
    return CountProducts(module, node->operands[0], type, additions - 1) +
           CountProducts(module, node->operands[1], type, additions - 1);
  }
  while (node->As<Reshaping>() != nullptr) node = &module.producer(node->operands[0]);
  return node->As<Product>() != nullptr ? 1 : 0;
}

}  // namespace

std::vector<bool> Descendants(const Module& module,
                              const std::function<bool(const Node&)>& is_root) {
  std::vector<bool> reached(module.value_count());
  for (const NodeId id : module.node_ids()) {
    const Node& node = module.node(id);
    if (is_root(node) || std::ranges::any_of(node.operands, [&](int v) { return reached[v]; })) {
      for (int result : node.results) reached[result] = true;
    }
  }
  return reached;
}

bool IsWeight(const Module& module, const Node& node) {
  const auto* state = node.As<StateSource>();
  if (state == nullptr) return false;
  const proto::State::Kind kind = module.tables().state[state->index].description.kind();
  return kind == proto::State::TRAINED_WEIGHT || kind == proto::State::FIXED_WEIGHT;
}

bool IsData(const Module& module, const Node& node) {
  const auto* input = node.As<InputSource>();
  return input != nullptr && !module.tables().inputs[input->index].description.is_setting();
}

bool IsSumOfProducts(const Module& module, int value) {
  constexpr int kMostAdditions = 2;  // The sum, and a bias.
  return CountProducts(module, value, module.value(value).type, kMostAdditions) >= 2;
}

std::vector<bool> DependsOnWeights(const Module& module) {
  return Descendants(module, [&](const Node& node) { return IsWeight(module, node); });
}

std::vector<bool> DependsOnData(const Module& module) {
  return Descendants(module, [&](const Node& node) { return IsData(module, node); });
}

}  // namespace pipeshard
