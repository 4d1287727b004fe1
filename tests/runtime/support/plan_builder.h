// Small plans, written by hand. Every mesh starts with the same few buffers, and mesh m has stage
// m.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/plan/plan.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {

class PlanBuilder {
 public:
  // Mesh m's state has the index m, and starts as zeros. A task's slot is its buffer.
  enum Buffer { kState, kInput, kFirst, kSecond };

  struct Pass {
    std::string name;
    int stage = 0;
    int microbatch = 0;
  };
  using KernelsAt = std::function<std::vector<proto::Kernel>(const MeshPlace&)>;

  // Each buffer holds `floats` values.
  PlanBuilder(const std::vector<int>& devices_per_host, const std::vector<std::vector<int>>& meshes,
              int64_t floats);

  int AddBuffer(int mesh, proto::Buffer::Kind kind);
  void SetShape(int mesh, const AxisSizes& shape) {
    plan_.mutable_meshes(mesh)->mutable_shape()->Assign(shape.begin(), shape.end());
  }
  void SetColumns(int mesh, int columns) {
    SetShape(mesh, {plan_.meshes(mesh).devices_size() / columns, columns});
  }
  // Reshapes a mesh's state, and spreads it over the devices.
  proto::State& Shard(int mesh, const Shape& shape,
                      const std::vector<proto::Location::Factor>& factors);
  // An input with one value in a row.
  int AddInput(proto::ElementType type);

  // These append to the train program.

  // What follows belongs to that pass.
  void SetPass(std::optional<Pass> pass) { pass_ = std::move(pass); }
  // A task for each device. One on another stream is ordered after those before it and before the
  // next.
  proto::Instruction& Run(int mesh, const std::string& name, const KernelsAt& kernels,
                          int stream = 0);
  // target[i] = i + first + 1000 * the device's position.
  void Count(int mesh, int target, int64_t first = 0);
  void Add(int mesh, int left, int right, int target);
  // `rows` has each device's, counted from `first_row`.
  void Feed(int mesh, int input, int buffer, const std::vector<Interval>& rows,
            int64_t first_row = 0);
  // Feeds one index for each device, and runs target[0] = state[index] as microbatch 2.
  void LookUp(int mesh, int target);
  // On streams of their own, with the events that order them against the tasks.
  void Transfer(int from, int source, int to, int target,
                const std::vector<proto::Route::Piece>& pieces);
  // The whole buffer, between the meshes' first devices.
  void Transfer(int from, int source, int to, int target);
  void AllReduce(const std::vector<int>& meshes, int buffer);
  void Fetch(const std::string& name, int mesh, int buffer, int64_t index);
  // The results that a job expects of a step, from mesh 0's state.
  void FetchStepResults();

  // Aborts if the verifier refuses the plan.
  Plan Build() const;
  std::string Serialize() const;
  proto::Plan& message() { return plan_; }
  proto::MeshProgram& code(int mesh) { return *plan_.mutable_programs(1)->mutable_meshes(mesh); }

 private:
  proto::Instruction& Append(int mesh, int stream);
  void Order(int mesh, int earlier_stream, int later_stream);
  int GroupOf(const std::vector<int>& meshes);

  proto::Plan plan_;
  int64_t floats_;
  std::optional<Pass> pass_;
  int next_event_ = 0;
  int64_t next_order_ = 0;
};

// Four interleaved stages on two hosts of one device, with three passes and a tied weight. With
// x[i] = i + 10 * microbatch, the first step makes both states 192 times the sum of the x.
PlanBuilder InterleavedPlan(int microbatches, int64_t floats);

proto::View DenseView(int slot, const Shape& shape, int64_t offset_bytes = 0,
                      proto::ElementType type = proto::FLOAT32);
proto::Tiles TilesAlong(MeshAxes axes, int64_t size);
proto::Location::Factor Factor(int dim, MeshAxes axes, int64_t size, int64_t inner = 1);

// Their results have the shape of the target.
proto::Kernel Sum(const proto::View& left, const proto::View& right, const proto::View& target);
proto::Kernel Counting(const proto::View& target, double first = 0);

// The views give the slots, offsets and types. Their shapes become those of the device at `place`.
proto::Kernel CollectiveAt(const MeshPlace& place, proto::Collective::Kind kind,
                           const proto::Tiles& tiles, int64_t inner, const proto::View& input,
                           const proto::View& output);
proto::Kernel AllToAllAt(const MeshPlace& place, const proto::Tiles& tiles, int64_t gathered,
                         int64_t inner, const proto::View& input, const proto::View& output);

// Offsets, sizes and strides count floats.
proto::Route::Piece Piece(int source_device, int target_device, int64_t source_offset,
                          int64_t target_offset, int64_t floats);
proto::Route::Piece Repeated(proto::Route::Piece piece, int64_t repeats, int64_t source_stride,
                             int64_t target_stride);

}  // namespace pipeshard
