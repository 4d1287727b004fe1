#include "tests/runtime/support/plan_builder.h"

#include <algorithm>
#include <iostream>

#include "pipeshard/base/check.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/plan_access.h"
#include "pipeshard/plan/queries.h"

namespace pipeshard {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);
constexpr int kComputeStream = 0;
constexpr int kSendStream = 1;
constexpr int kReceiveStream = 2;

proto::View DenseView(int slot, const Shape& shape, proto::ElementType type = proto::FLOAT32) {
  proto::View view;
  view.set_slot(slot);
  view.set_type(type);
  for (const int64_t size : shape) view.add_shape(size);
  for (const int64_t stride : DenseStrides(shape)) view.add_strides(stride);
  return view;
}

// The latest step is the kernel's result.
proto::Elementwise::Step& AddStep(proto::Kernel& kernel, proto::Function function,
                                  proto::ElementType type, const std::vector<int>& operands) {
  proto::Elementwise& program = *kernel.mutable_elementwise();
  program.clear_results();
  program.add_results(kernel.inputs_size() + program.steps_size());
  proto::Elementwise::Step& step = *program.add_steps();
  step.set_function(function);
  step.set_type(type);
  for (const int operand : operands) step.add_operands(operand);
  return step;
}

}  // namespace

PlanBuilder::PlanBuilder(const std::vector<int>& devices_per_host,
                         const std::vector<std::vector<int>>& meshes, int64_t floats)
    : floats_(floats) {
  plan_.set_batch(64);
  for (const int devices : devices_per_host) plan_.add_devices_per_host(devices);
  plan_.add_programs()->set_name(kCreateStateProgram);
  plan_.add_programs()->set_name(kTrainProgram);
  const int64_t bytes = RoundUp(floats * kFloatBytes, kBufferAlignment);
  for (const std::vector<int>& devices : meshes) {
    proto::State& state = *plan_.add_state();
    state.set_name("w" + std::to_string(plan_.meshes_size()));
    state.set_stored_type("F32");
    state.add_shape(floats);
    state.mutable_file_range();
    state.add_locations()->set_mesh(plan_.meshes_size());

    proto::Mesh& mesh = *plan_.add_meshes();
    for (const int device : devices) mesh.add_devices(device);
    mesh.set_scratch_bytes(1 << 16);
    for (const auto kind :
         {proto::Buffer::STATE, proto::Buffer::INPUT, proto::Buffer::STEP, proto::Buffer::STEP}) {
      const int64_t offset = BufferBytes(mesh);
      proto::Buffer& buffer = *mesh.add_buffers();
      buffer.set_kind(kind);
      buffer.set_offset(offset);
      buffer.set_bytes(bytes);
    }
    for (proto::Program& program : *plan_.mutable_programs()) program.add_meshes();
  }
}

void PlanBuilder::Count(int mesh, Buffer target, int64_t first) {
  proto::Kernel kernel;
  *kernel.add_outputs() = DenseView(target, {floats_});
  AddStep(kernel, proto::FN_INDEX, proto::INT64, {}).set_add_tile_offset(true);
  AddStep(kernel, proto::FN_CAST, proto::FLOAT32, {0});
  Run(mesh, "count", kernel).mutable_run()->set_first_row(first);
  for (int64_t position = 0; position < plan_.meshes(mesh).devices_size(); ++position) {
    plan_.mutable_task_sets()->rbegin()->add_tile_offsets(1000 * position);
  }
}

void PlanBuilder::Add(int mesh, Buffer left, Buffer right, Buffer target) {
  proto::Kernel kernel;
  *kernel.add_inputs() = DenseView(left, {floats_});
  *kernel.add_inputs() = DenseView(right, {floats_});
  *kernel.add_outputs() = DenseView(target, {floats_});
  AddStep(kernel, proto::FN_ADD, proto::FLOAT32, {0, 1});
  Run(mesh, "add", kernel);
}

void PlanBuilder::LookUp(int mesh, Buffer target) {
  proto::Feed& feed = *plan_.mutable_programs(1)->mutable_meshes(mesh)->add_feeds();
  feed.set_input(plan_.inputs_size());
  feed.set_buffer(kInput);
  feed.set_tiling(plan_.tilings_size());
  proto::Input& input = *plan_.add_inputs();
  input.set_type(proto::INT64);
  input.add_shape(plan_.batch());
  proto::Tiling& tiling = *plan_.add_tilings();
  for (int row = 0; row <= plan_.meshes(mesh).devices_size(); ++row) tiling.add_boundaries(row);

  proto::Kernel kernel;
  kernel.set_name("embedding");
  kernel.mutable_gather();
  *kernel.add_inputs() = DenseView(kState, {1, floats_, 1});
  *kernel.add_inputs() = DenseView(kInput, {1, 1}, proto::INT64);
  *kernel.add_outputs() = DenseView(target, {1, 1, 1});
  Run(mesh, "look up", kernel).set_microbatch(2);
}

void PlanBuilder::Transfer(int from, Buffer source, int to, Buffer target,
                           const std::vector<proto::Route::Piece>& pieces) {
  const int route = plan_.routes_size();
  plan_.add_routes()->mutable_pieces()->Add(pieces.begin(), pieces.end());
  for (const int stream : {kSendStream, kReceiveStream}) {
    const bool sending = stream == kSendStream;
    const int mesh = sending ? from : to;
    Order(mesh, kComputeStream, stream);
    proto::Instruction& instruction = Append(mesh, stream);
    instruction.set_order(next_order_);
    proto::Transfer& end = sending ? *instruction.mutable_send() : *instruction.mutable_receive();
    end.set_group(GroupOf({from, to}));
    proto::Transfer::Part& part = *end.add_parts();
    part.set_route(route);
    part.set_buffer(sending ? source : target);
  }
  ++next_order_;
  Order(to, kReceiveStream, kComputeStream);
}

void PlanBuilder::Transfer(int from, Buffer source, int to, Buffer target) {
  Transfer(from, source, to, target, {Piece(0, 0, 0, 0, floats_)});
}

void PlanBuilder::AllReduce(const std::vector<int>& meshes, Buffer buffer) {
  proto::AllReduce all_reduce;
  all_reduce.set_group(plan_.groups_size());
  all_reduce.set_buffer(buffer);
  all_reduce.set_count(floats_);

  plan_.add_groups()->mutable_meshes()->Add(meshes.begin(), meshes.end());
  for (const int mesh : meshes) {
    proto::Instruction& instruction = Append(mesh, kComputeStream);
    instruction.set_order(next_order_);
    *instruction.mutable_all_reduce() = all_reduce;
  }
  ++next_order_;
}

void PlanBuilder::Fetch(const std::string& name, int mesh, Buffer buffer, int64_t index) {
  proto::Fetch& fetch = *plan_.mutable_programs(1)->add_fetches();
  fetch.set_name(name);
  fetch.mutable_location()->set_mesh(mesh);
  fetch.mutable_location()->set_buffer(buffer);
  fetch.mutable_location()->set_offset(index * kFloatBytes);
}

Plan PlanBuilder::Build() const {
  const absl::StatusOr<Plan> plan = PlanAccess::Create(plan_);
  if (!plan.ok()) std::cerr << plan.status() << '\n';
  PIPESHARD_CHECK(plan.ok());
  return *plan;
}

std::string PlanBuilder::Serialize() const { return PlanAccess::Serialize(plan_); }

proto::Instruction& PlanBuilder::Append(int mesh, int stream) {
  proto::Instruction& instruction =
      *plan_.mutable_programs(1)->mutable_meshes(mesh)->add_instructions();
  instruction.set_stream(stream);
  return instruction;
}

proto::Instruction& PlanBuilder::Run(int mesh, const std::string& name,
                                     const proto::Kernel& kernel) {
  proto::Instruction& instruction = Append(mesh, kComputeStream);
  instruction.mutable_run()->set_task_set(plan_.task_sets_size());
  for (const int buffer : {kState, kInput, kFirst, kSecond}) {
    instruction.mutable_run()->add_buffers(buffer);
  }
  proto::TaskSet& set = *plan_.add_task_sets();
  set.set_name(name);
  set.add_tasks(plan_.tasks_size());
  *plan_.add_tasks()->add_kernels() = kernel;
  return instruction;
}

void PlanBuilder::Order(int mesh, int earlier_stream, int later_stream) {
  Append(mesh, earlier_stream).set_record(next_event_);
  Append(mesh, later_stream).set_wait(next_event_++);
}

int PlanBuilder::GroupOf(const std::vector<int>& meshes) {
  for (int group = 0; group < plan_.groups_size(); ++group) {
    if (std::ranges::equal(plan_.groups(group).meshes(), meshes)) return group;
  }
  plan_.add_groups()->mutable_meshes()->Add(meshes.begin(), meshes.end());
  return plan_.groups_size() - 1;
}

proto::Route::Piece Piece(int source_device, int target_device, int64_t source_offset,
                          int64_t target_offset, int64_t floats) {
  proto::Route::Piece piece;
  piece.set_source_device(source_device);
  piece.set_target_device(target_device);
  piece.set_source_offset(source_offset * kFloatBytes);
  piece.set_target_offset(target_offset * kFloatBytes);
  piece.set_bytes(floats * kFloatBytes);
  return piece;
}

}  // namespace pipeshard
