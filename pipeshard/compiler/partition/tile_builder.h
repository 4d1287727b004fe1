// Appends nodes to a mesh's step, exactly as given, and to whichever of its tasks is current.
#pragma once

#include <utility>
#include <vector>

#include "pipeshard/compiler/partition/mesh_step.h"
#include "pipeshard/compiler/sharding/mesh_layout.h"

namespace pipeshard {

class TileBuilder {
 public:
  struct Target {
    TaskContents* task = nullptr;  // Without one, nodes go in none.
    bool runs_once = false;
  };

  // Makes a task current for as long as it lives.
  class Scope {
   public:
    Scope(TileBuilder& builder, Target target)
        : builder_(builder), outer_(std::exchange(builder.target_, target)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { builder_.target_ = outer_; }

   private:
    TileBuilder& builder_;
    Target outer_;
  };

  TileBuilder(Module& module, AxisSizes shape) : module_(module), shape_(std::move(shape)) {}

  const ValueInfo& info(int value) const { return module_.value(value); }
  MeshLayout LayoutOf(int value) const { return MeshLayoutOf(info(value).layout); }

  // `results` give the types and the whole layouts.
  std::vector<int> Append(std::shared_ptr<const Op> op, std::vector<int> operands,
                          const std::vector<ValueInfo>& results);
  // A result with the type and the time of `like`.
  int Append(std::shared_ptr<const Op> op, std::vector<int> operands, const ValueInfo& like,
             const MeshLayout& layout);

  int Cast(int value, DType dtype);
  int Reshard(int value, const MeshLayout& layout);
  // If one collective of that kind does it, it runs beside the task.
  int ReshardBeside(int value, const MeshLayout& layout, Resharding::Kind kind);
  int Apply(int value, const ReshardStep& step);
  // Both have the layout of `a`.
  int Add(int a, int b) { return Pointwise(proto::FN_ADD, {a, b}, LayoutOf(a)); }
  int Scale(int value, double factor);

  // These three are for the current task.
  void Keep(int value) { target_.task->kept.insert(value); }
  void AddTerm(int value, int accumulator);
  void Send(int value);

 private:
  int Pointwise(proto::Function function, std::vector<int> operands, const MeshLayout& layout);
  int CombineLogarithms(int value, const ReshardStep& step);
  void NoteUse(int value);

  Module& module_;
  AxisSizes shape_;
  Target target_;
  std::map<int, TaskContents*> once_task_of_;  // By value.
};

}  // namespace pipeshard
