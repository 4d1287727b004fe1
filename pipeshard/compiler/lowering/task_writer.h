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

#include "pipeshard/compiler/lowering/fusion.h"
#include "pipeshard/compiler/passes/placement.h"
#include "pipeshard/compiler/passes/split_batch.h"

namespace pipeshard {

// What is known of values, and is handed from a task to the later ones.
struct Bindings {
  std::unordered_map<int, Strided> views;
  std::unordered_map<int, int> waiting;  // Pointwise values without a view, with their depth.
};

struct StageEnvironment {
  const Module& module;
  const std::vector<int>& uses;  // As Module::CountUses.
  Storages& storages;
  // Where a value lies that no task of the stage makes: a source, or another stage's.
  std::function<Strided(int value, const TensorType& tile)> locate;
};

class TaskWriter final : private Emitter {
 public:
  TaskWriter(const StageEnvironment& environment, Bindings& bindings, const BatchTile& tile,
             DraftTask& task)
      : environment_(environment), bindings_(bindings), tile_(tile), task_(task) {}

  void Zero(const Strided& target);
  // Its nodes, its terms, and its kept values.
  void Write(const TaskContents& contents);
  void Scale(const Strided& target, double factor);
  // In place, over the mesh, as one batch.
  void AllReduce(const std::vector<int>& values);
  // Computes values of one shape into the given memory, in one kernel.
  void Store(const std::vector<std::pair<int, Strided>>& targets);
  // Makes a value lie dense at an address, without a copy if it can.
  void Export(int value, Address address);

  TensorType TypeOf(int value) const { return tile_.TypeOf(environment_.module.value(value)); }

 private:
  using Terms = std::map<int, FusedProgram::Term>;

  void WriteNode(const Node& node, std::multimap<int, int>& terms);
  void Defer(const Node& node);
  void AddTerm(int value, int sum);
  Strided View(int value);
  FusedProgram::Term Fuse(int value, FusedProgram& program, Terms& known);
  void Append(DraftKernel kernel);

  // For the op that is being lowered.
  const OpTypes& types() const override { return types_; }
  Strided Operand(int index) override { return View(node_->operands[index]); }
  Strided Dense(const Strided& source, const Shape& shape) override;
  Strided Result(int index, const Shape& shape) override;
  Strided Allocate(const TensorType& type) override;
  void SetResult(int index, const Strided& view) override;
  void Copy(const Strided& source, const Strided& target) override;
  void Emit(proto::Kernel kernel, const std::vector<Strided>& inputs,
            const std::vector<Strided>& outputs) override;

  const StageEnvironment& environment_;
  Bindings& bindings_;
  BatchTile tile_;
  DraftTask& task_;

  const Node* node_ = nullptr;
  OpTypes types_;
  std::optional<Strided> accumulator_;  // What the op's kernel adds its result to.
};

}  // namespace pipeshard
