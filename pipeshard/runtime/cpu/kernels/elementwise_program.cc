#include "pipeshard/runtime/cpu/kernels/elementwise_program.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cpu {
namespace {

using Program = ElementwiseProgram;
using StepDescription = proto::Elementwise::Step;

proto::ElementType Computed(proto::ElementType type) { return ToProto(ComputeType(ToDType(type))); }

bool UsesIndex(const proto::Kernel& kernel) {
  return std::ranges::count(kernel.elementwise().steps(), proto::FN_INDEX,
                            &StepDescription::function) > 0;
}

// The views are the outputs, the inputs and, if the program uses it, the index.
Tiling TilingOf(const proto::Kernel& kernel) {
  std::vector<Shape> strides;
  for (const auto* views : {&kernel.outputs(), &kernel.inputs()}) {
    for (const proto::View& view : *views) {
      strides.emplace_back(view.strides().begin(), view.strides().end());
    }
  }
  const Shape shape = ShapeOf(kernel.outputs(0));
  if (UsesIndex(kernel)) strides.push_back(DenseStrides(shape));
  return Tiling::Of(shape, strides);
}

bool IsUniform(const Tiling::Strides& strides) {
  return strides.row == 0 && strides.column == 0 &&
         std::ranges::all_of(strides.outer, [](int64_t stride) { return stride == 0; });
}

Program::Constant ConstantOf(const StepDescription& step, int value) {
  Program::Constant constant = {value};
  const auto set = [&](auto number) {
    std::memcpy(constant.bytes.data(), &number, sizeof(number));
  };
  if (Computed(step.type()) == proto::FLOAT32) set(static_cast<float>(step.constant()));
  if (step.type() == proto::INT64) set(SaturateToInt64(step.constant()));
  if (step.type() == proto::BOOL) set(step.constant() != 0);
  return constant;
}

class Translator {
 public:
  explicit Translator(const proto::Kernel& kernel)
      : kernel_(kernel), program_{.tiling = TilingOf(kernel)} {}

  Program Translate() && {
    for (int i = 0; i < kernel_.inputs_size(); ++i) AddInput(i);
    for (const StepDescription& step : kernel_.elementwise().steps()) AddStep(step);
    for (const int result : kernel_.elementwise().results()) {
      values_[result].last_use = static_cast<int>(program_.steps.size());
      values_[result].needs_block = true;
    }
    LeaveScalarsInViews();
    for (int i = 0; i < kernel_.outputs_size(); ++i) AddOutput(i);
    AssignRegisters();
    return std::move(program_);
  }

 private:
  // Times count the steps of a tile. Loads come before time 0, and stores after the last step.
  struct Value {
    proto::ElementType type;
    bool is_uniform = false;
    bool is_scalar = false;  // The same throughout each tile.
    bool needs_block = false;
    bool lies_in_view = false;
    int made_at = -1;
    int last_use = -1;
  };

  static Program::Access AccessOf(int value, const proto::View& view,
                                  const Tiling::Strides& strides) {
    return {value, view.type(), SizeOf(ToDType(view.type())), view.slot(), view.offset(), strides};
  }

  bool CanHoldValue(const Program::Access& access) const {
    return Computed(access.type) == access.type && program_.tiling.IsContiguous(access.strides);
  }

  void AddInput(int index) {
    const Tiling::Strides& strides = program_.tiling.views[kernel_.outputs_size() + index];
    const Program::Access access = AccessOf(index, kernel_.inputs(index), strides);
    // An input that is also a result is copied first, if another output might overwrite it.
    const bool needs_copy = kernel_.outputs_size() > 1 &&
                            std::ranges::count(kernel_.elementwise().results(), index) > 0;
    const Value& value = values_.emplace_back(Value{
        .type = Computed(access.type),
        .is_uniform = IsUniform(strides),
        .is_scalar = strides.column == 0 && (strides.row == 0 || program_.tiling.tile_rows == 1),
        .lies_in_view = CanHoldValue(access) && !needs_copy,
    });
    if (value.is_uniform) {
      program_.uniform_inputs.push_back(access);
    } else {
      (value.lies_in_view ? program_.in_place : program_.loads).push_back(access);
    }
  }

  void AddStep(const StepDescription& description) {
    const int id = static_cast<int>(values_.size());
    Value& value = values_.emplace_back(Value{Computed(description.type())});
    if (description.function() == proto::FN_INDEX) {
      program_.indices.push_back({id, description.add_first_row(), program_.tiling.views.back()});
      return;
    }
    value.is_uniform = std::ranges::all_of(
        description.operands(), [&](int operand) { return values_[operand].is_uniform; });
    value.is_scalar = value.is_uniform;
    if (description.function() == proto::FN_CONSTANT) {
      program_.constants.push_back(ConstantOf(description, id));
      return;
    }
    Program::Step step = {
        FindStepFunction(description.function(), values_[description.operands(0)].type, value.type),
        {},
        id};
    std::ranges::copy(description.operands(), step.operands.begin());
    if (value.is_uniform) {
      program_.uniform_steps.push_back(step);
      return;
    }
    value.made_at = static_cast<int>(program_.steps.size());
    StepFunction with_scalar = nullptr;
    for (int i = 0; i < description.operands_size(); ++i) {
      Value& operand = values_[description.operands(i)];
      operand.last_use = value.made_at;
      if (with_scalar == nullptr && operand.is_scalar) {
        with_scalar = FindStepFunctionWithScalar(description.function(), value.type, i);
        if (with_scalar != nullptr) continue;
      }
      operand.needs_block = true;
    }
    if (with_scalar != nullptr) step.function = with_scalar;
    program_.steps.push_back(step);
  }

  void LeaveScalarsInViews() {
    std::vector<Program::Access> loads;
    for (const Program::Access& load : program_.loads) {
      Value& value = values_[load.value];
      value.lies_in_view = value.is_scalar && !value.needs_block && value.type == load.type;
      (value.lies_in_view ? program_.scalars : loads).push_back(load);
    }
    program_.loads = std::move(loads);
  }

  // An input at an output's offset may turn out to be its memory, once the slots are bound. So a
  // value is made right in its output only if by then all such inputs have been read.
  bool CanMakeInOutput(const Value& value, const proto::View& output) const {
    if (value.is_uniform || value.lies_in_view) return false;
    if (value.made_at < 0 && kernel_.inputs_size() > 1) return false;
    for (int i = 0; i < kernel_.inputs_size(); ++i) {
      if (kernel_.inputs(i).offset() == output.offset() && values_[i].lies_in_view &&
          values_[i].last_use > value.made_at) {
        return false;
      }
    }
    return true;
  }

  void AddOutput(int index) {
    const int id = kernel_.elementwise().results(index);
    const Program::Access access =
        AccessOf(id, kernel_.outputs(index), program_.tiling.views[index]);
    if (IsPeak(kernel_, index)) return program_.peaks.push_back(access);
    Value& value = values_[id];
    if (CanHoldValue(access) && CanMakeInOutput(value, kernel_.outputs(index))) {
      value.lies_in_view = true;
      program_.in_place.push_back(access);
      return;
    }
    program_.stores.push_back(access);
  }

  // Steps reuse the registers of values that are no longer needed, which keeps all in the cache.
  void AssignRegisters() {
    int64_t end = 0;
    std::multimap<proto::ElementType, int> reusable;
    program_.registers.resize(values_.size());
    for (int id = 0; id < std::ssize(values_); ++id) {
      const Value& value = values_[id];
      if (value.lies_in_view) continue;
      const bool fills_register = !value.is_uniform || value.needs_block;
      if (value.is_uniform && fills_register) program_.spreads.push_back({id, value.type});
      const auto [first, last] = reusable.equal_range(value.type);
      const auto dead = std::find_if(first, last, [&](const auto& entry) {
        return value.made_at >= 0 && values_[entry.second].last_use <= value.made_at;
      });
      if (dead != last) {
        program_.registers[id] = program_.registers[dead->second];
        reusable.erase(dead);
      } else {
        program_.registers[id] = end;
        end += fills_register ? kElementwiseBlock * SizeOf(ToDType(value.type)) : kBufferAlignment;
      }
      if (!value.is_uniform) reusable.emplace(value.type, id);
    }
    program_.register_bytes = end;
  }

  const proto::Kernel& kernel_;
  Program program_;
  std::vector<Value> values_;
};

}  // namespace

ElementwiseProgram ElementwiseProgram::Of(const proto::Kernel& kernel) {
  return Translator(kernel).Translate();
}

}  // namespace pipeshard::cpu
