// Turns the nodes of one task into kernels.
//
// A pointwise node gets no kernel when its turn comes. It waits until something needs it in memory,
// and then becomes one program with the pointwise nodes before it. What such a program computes on
// the way is never stored, so a backward task computes it again, and does not save it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "pipeshard/compiler/lowering/device_tile.h"
#include "pipeshard/compiler/lowering/values/fusion.h"
#include "pipeshard/compiler/partition/mesh_step.h"

namespace pipeshard {

// What is known of values, and is handed from a task to the later ones.
struct Bindings {
  std::unordered_map<int, Strided> views;
  std::unordered_map<int, int> waiting;  // Pointwise values without a view, with their depth.
};

struct MeshEnvironment {
  const Module& module;
  const std::vector<int>& uses;  // As Module::CountUses.
  Storages& storages;
  // Where a value lies that no task of the mesh makes: a source, or a bucket's sum.
  std::function<Strided(int value, const TensorType& tile)> locate;
  bool is_for_gpus = false;
};

class TaskWriter final : private Emitter {
 public:
  TaskWriter(const MeshEnvironment& environment, Bindings& bindings, const DeviceTile& tile,
             DraftTask& task)
      : environment_(environment), bindings_(bindings), tile_(tile), task_(task) {}

  void Zero(int accumulator);
  // Its nodes, its terms, and its kept values.
  void Write(const TaskContents& contents);
  // A collective whose result has a place already. It travels with the one before it, if it can.
  void JoinBatch(const Node& collective);
  // Computes values of one shape into the given memory, in one kernel.
  void Store(const std::vector<std::pair<int, Strided>>& targets);
  // Makes a value lie dense at an address, without a copy if it can.
  void Export(int value, Address address);

  TensorType TypeOf(int value) const { return tile_.TypeOf(environment_.module.value(value)); }

 private:
  using Terms = std::map<int, FusedProgram::Term>;

  void WriteNode(const Node& node, const TaskContents& contents, std::multimap<int, int>& terms);
  void Defer(const Node& node);
  void AddTerm(int value, int sum);
  Strided View(int value);
  FusedProgram::Term Fuse(int value, FusedProgram& program, Terms& known);
  void Append(DraftKernel kernel);
  std::optional<proto::Tiles> TilesOf(int value, int dim) const;
  Shape Around(int value, const DimFactor& factor) const;

  // For the op that is being lowered.
  const OpTypes& types() const override { return types_; }
  Strided Operand(int index) override { return View(node_->operands[index]); }
  std::optional<proto::Tiles> OperandTiles(int index, int dim) const override {
    return TilesOf(node_->operands[index], dim);
  }
  std::optional<proto::Tiles> ResultTiles(int index, int dim) const override {
    return TilesOf(node_->results[index], dim);
  }
  Shape OperandAround(int index, const DimFactor& factor) const override {
    return Around(node_->operands[index], factor);
  }
  Shape ResultAround(int index, const DimFactor& factor) const override {
    return Around(node_->results[index], factor);
  }
  Strided Result(int index, const Shape& shape) override;
  Strided Allocate(const TensorType& type) override;
  void SetResult(int index, const Strided& view) override;
  void Copy(const Strided& source, const Strided& target) override;
  void Emit(proto::Kernel kernel, const std::vector<Strided>& inputs,
            const std::vector<Strided>& outputs) override;

  const MeshEnvironment& environment_;
  Bindings& bindings_;
  DeviceTile tile_;
  DraftTask& task_;

  const Node* node_ = nullptr;
  OpTypes types_;
  std::optional<Strided> target_;  // Where the op's one result must go,
  bool accumulates_ = false;       // and whether it is added to what is there.
};

}  // namespace pipeshard
