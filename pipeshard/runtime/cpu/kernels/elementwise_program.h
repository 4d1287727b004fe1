// An elementwise kernel, translated for the interpreter in elementwise.cc.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "pipeshard/proto/kernel.pb.h"
#include "pipeshard/runtime/cpu/kernels/common/tiling.h"
#include "pipeshard/runtime/cpu/kernels/step_functions.h"

namespace pipeshard::cpu {

// Values are numbered as in the kernel. For the current tile, each lies contiguously either in a
// view's own memory or in a register, which is a block of scratch. A value that is the same for all
// elements is uniform: it is computed once. Such a value, or an input that is the same throughout
// each tile, stays a single element unless a step needs it repeated. Floats are always float32:
// loads widen, and stores round.
struct ElementwiseProgram {
  // The kernel must have at least one element.
  static ElementwiseProgram Of(const proto::Kernel& kernel);

  // A value and a view that it is read from or written to.
  struct Access {
    int value = 0;
    proto::ElementType type = proto::FLOAT32;  // Of the view.
    int64_t element_bytes = 0;
    int slot = 0;
    int64_t offset = 0;
    Tiling::Strides strides;
  };
  struct Constant {
    int value = 0;
    std::array<std::byte, sizeof(int64_t)> bytes = {};
  };
  struct Index {
    int value = 0;
    bool add_first_row = false;
    Tiling::Strides strides;
  };
  struct Step {
    StepFunction function = nullptr;
    std::array<int, 3> operands = {};
    int result = 0;
  };
  struct Spread {
    int value = 0;
    proto::ElementType type = proto::FLOAT32;
  };

  Tiling tiling;
  std::vector<int64_t> registers;  // For each value: where in scratch, unless it lies in a view.
  int64_t register_bytes = 0;

  // What happens once, in this order.
  std::vector<Constant> constants;
  std::vector<Access> uniform_inputs;
  std::vector<Step> uniform_steps;
  std::vector<Spread> spreads;  // The uniform values that tiles need repeated.

  // What happens for each tile, in this order.
  std::vector<Access> in_place;  // The values that lie in a view.
  std::vector<Access> scalars;   // Those of which one element does.
  std::vector<Access> loads;
  std::vector<Index> indices;
  std::vector<Step> steps;
  std::vector<Access> stores;
  std::vector<Access> peaks;
};

}  // namespace pipeshard::cpu
