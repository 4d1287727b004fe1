// Masks as attention kernels take them.
#pragma once

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Its two inputs are a number for each query and one for each key. Those that compare so see each
// other.
inline proto::Elementwise ComparingMask(proto::Function comparison, double hidden) {
  proto::Elementwise program;
  const auto add = [&](proto::Function function, proto::ElementType type,
                       const std::vector<int>& operands) -> proto::Elementwise::Step& {
    proto::Elementwise::Step& step = *program.add_steps();
    step.set_function(function);
    step.set_type(type);
    step.mutable_operands()->Add(operands.begin(), operands.end());
    return step;
  };
  add(comparison, proto::BOOL, {0, 1});
  add(proto::FN_CONSTANT, proto::FLOAT32, {}).set_constant(0);
  add(proto::FN_CONSTANT, proto::FLOAT32, {}).set_constant(hidden);
  add(proto::FN_SELECT, proto::FLOAT32, {2, 3, 4});
  program.add_results(5);
  return program;
}

}  // namespace pipeshard
