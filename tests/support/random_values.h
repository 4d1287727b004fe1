// Seeded values, and the reference evaluation over named sources.
#pragma once

#include <map>
#include <random>
#include <string>

#include "pipeshard/compiler/ops/evaluate.h"
#include "pipeshard/compiler/ops/internal.h"

namespace pipeshard {

using NamedArrays = std::map<std::string, Array>;

// Floats that float32 holds exactly, in [-1, 1]; or integers from 0 up to `limit`.
inline Array RandomArray(const TensorType& type, std::mt19937& random, int limit = 2) {
  Array array(type);
  for (double& value : array.values) {
    value = type.dtype == DType::kFloat32 ? static_cast<double>(random() % 131073) / 65536 - 1
                                          : static_cast<double>(random() % limit);
  }
  return array;
}

// `sources` must outlive the evaluator. A setting that it lacks has its default.
inline Evaluator ReferenceEvaluator(const Module& module, const NamedArrays& sources) {
  const auto look_up = [&](const Node& node) -> absl::StatusOr<Array> {
    const auto* input = node.As<InputSource>();
    if (input == nullptr) {
      return sources.at(module.tables().state[node.As<StateSource>()->index].description.name());
    }
    const proto::Input& description = module.tables().inputs[input->index].description;
    if (!description.is_setting() || sources.contains(description.name()))
      return sources.at(description.name());
    Array setting(module.value(node.results[0]).type);
    setting[0] = description.default_setting();
    return setting;
  };
  return {module, look_up, Evaluator::Precision::kDouble};
}

}  // namespace pipeshard
