// Small plans, written by hand. Every mesh has the same few buffers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "pipeshard/plan/plan.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

class PlanBuilder {
 public:
  // Mesh m's state has the index m, and starts as zeros.
  enum Buffer { kState, kInput, kFirst, kSecond };

  // Each buffer holds `floats` values.
  PlanBuilder(const std::vector<int>& devices_per_host, const std::vector<std::vector<int>>& meshes,
              int64_t floats);

  // These append to the train program.

  // target[i] = i + first + 1000 * the device's position.
  void Count(int mesh, Buffer target, int64_t first = 0);
  void Add(int mesh, Buffer left, Buffer right, Buffer target);
  // Feeds one index for each device, and runs target[0] = state[index] as microbatch 2.
  void LookUp(int mesh, Buffer target);
  // On streams of their own, with the events that order them against the tasks.
  void Transfer(int from, Buffer source, int to, Buffer target,
                const std::vector<proto::Route::Piece>& pieces);
  // The whole buffer, between the meshes' first devices.
  void Transfer(int from, Buffer source, int to, Buffer target);
  void AllReduce(const std::vector<int>& meshes, Buffer buffer);
  void Fetch(const std::string& name, int mesh, Buffer buffer, int64_t index);

  // Aborts if the verifier refuses the plan.
  Plan Build() const;
  std::string Serialize() const;
  proto::Plan& message() { return plan_; }

 private:
  proto::Instruction& Append(int mesh, int stream);
  proto::Instruction& Run(int mesh, const std::string& name, const proto::Kernel& kernel);
  void Order(int mesh, int earlier_stream, int later_stream);
  int GroupOf(const std::vector<int>& meshes);

  proto::Plan plan_;
  int64_t floats_;
  int next_event_ = 0;
  int64_t next_order_ = 0;
};

// Offsets and sizes count floats.
proto::Route::Piece Piece(int source_device, int target_device, int64_t source_offset,
                          int64_t target_offset, int64_t floats);

}  // namespace pipeshard
