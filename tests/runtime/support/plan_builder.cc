#include "tests/runtime/support/plan_builder.h"

#include <algorithm>
#include <iostream>
#include <map>

#include "pipeshard/base/check.h"
#include "pipeshard/base/numeric.h"
#include "pipeshard/plan/kernels/float_views.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard {
namespace {

constexpr int kComputeStream = 0;
constexpr int kSendStream = 1;
constexpr int kReceiveStream = 2;

}  // namespace

PlanBuilder::PlanBuilder(const std::vector<int>& devices_per_host,
                         const std::vector<std::vector<int>>& meshes, int64_t floats)
    : floats_(floats) {
  plan_.set_batch(64);
  for (const int devices : devices_per_host) plan_.add_devices_per_host(devices);
  plan_.add_programs()->set_name(kCreateStateProgram);
  plan_.add_programs()->set_name(kTrainProgram);
  for (const std::vector<int>& devices : meshes) {
    const int index = plan_.meshes_size();
    plan_.add_stages()->set_mesh(index);
    proto::State& state = *plan_.add_state();
    state.set_name("w" + std::to_string(index));
    state.set_stored_type("F32");
    state.add_shape(floats);
    state.mutable_file_range();
    state.add_locations()->set_mesh(index);

    proto::Mesh& mesh = *plan_.add_meshes();
    for (const int device : devices) mesh.add_devices(device);
    mesh.add_shape(static_cast<int>(devices.size()));
    mesh.set_scratch_bytes(1 << 16);
    for (const auto kind :
         {proto::Buffer::STATE, proto::Buffer::INPUT, proto::Buffer::STEP, proto::Buffer::STEP}) {
      AddBuffer(index, kind);
    }
    for (proto::Program& program : *plan_.mutable_programs()) program.add_meshes();
  }
}

int PlanBuilder::AddBuffer(int mesh, proto::Buffer::Kind kind) {
  const int64_t offset = ArenaBytes(plan_.meshes(mesh)) - plan_.meshes(mesh).scratch_bytes();
  proto::Buffer& buffer = *plan_.mutable_meshes(mesh)->add_buffers();
  buffer.set_kind(kind);
  buffer.set_offset(offset);
  buffer.set_bytes(RoundUp(floats_ * kFloatBytes, kBufferAlignment));
  return plan_.meshes(mesh).buffers_size() - 1;
}

proto::State& PlanBuilder::Shard(int mesh, const Shape& shape,
                                 const std::vector<proto::Location::Factor>& factors) {
  proto::State& state = *plan_.mutable_state(mesh);
  state.mutable_shape()->Assign(shape.begin(), shape.end());
  state.mutable_locations(0)->mutable_factors()->Assign(factors.begin(), factors.end());
  return state;
}

int PlanBuilder::AddInput(proto::ElementType type) {
  const int index = plan_.inputs_size();
  proto::Input& input = *plan_.add_inputs();
  input.set_name("x" + std::to_string(index));
  input.set_type(type);
  input.add_shape(plan_.batch());
  return index;
}

proto::Instruction& PlanBuilder::Run(int mesh, const std::string& name, const KernelsAt& kernels,
                                     int stream) {
  Order(mesh, kComputeStream, stream);
  proto::Instruction& instruction = Append(mesh, stream);
  Order(mesh, stream, kComputeStream);
  instruction.mutable_run()->set_task_set(plan_.task_sets_size());
  for (int buffer = 0; buffer < plan_.meshes(mesh).buffers_size(); ++buffer) {
    instruction.mutable_run()->add_buffers(buffer);
  }
  proto::TaskSet& set = *plan_.add_task_sets();
  set.set_name(pass_ ? pass_->name : name);
  if (pass_) set.set_stage(pass_->stage);
  std::map<std::string, int> tasks;  // Devices with equal kernels share a task.
  for (int position = 0; position < plan_.meshes(mesh).devices_size(); ++position) {
    proto::Task task;
    for (proto::Kernel& kernel : kernels(PlaceIn(plan_.meshes(mesh), position))) {
      *task.add_kernels() = std::move(kernel);
    }
    const auto [entry, is_new] = tasks.emplace(task.SerializeAsString(), plan_.tasks_size());
    if (is_new) *plan_.add_tasks() = std::move(task);
    set.add_tasks(entry->second);
  }
  return instruction;
}

void PlanBuilder::Count(int mesh, int target, int64_t first) {
  const auto kernels = [&](const MeshPlace& place) {
    return std::vector{Counting(DenseView(target, {floats_}), 1000 * place.position)};
  };
  Run(mesh, "count", kernels).mutable_run()->set_first_row(first);
}

void PlanBuilder::Add(int mesh, int left, int right, int target) {
  const auto all_of = [&](int buffer) { return DenseView(buffer, {floats_}); };
  Run(mesh, "add", [&](const MeshPlace&) {
    return std::vector{Sum(all_of(left), all_of(right), all_of(target))};
  });
}

void PlanBuilder::Feed(int mesh, int input, int buffer, const std::vector<Interval>& rows,
                       int64_t first_row) {
  proto::Feed& feed = *code(mesh).add_feeds();
  feed.set_input(input);
  feed.set_buffer(buffer);
  feed.set_tiling(plan_.tilings_size());
  feed.set_first_row(first_row);
  proto::Tiling& tiling = *plan_.add_tilings();
  for (const Interval& tile : rows) {
    tiling.add_begins(tile.begin);
    tiling.add_ends(tile.end);
  }
}

void PlanBuilder::LookUp(int mesh, int target) {
  const int devices = plan_.meshes(mesh).devices_size();
  Feed(mesh, AddInput(proto::INT64), kInput, SplitEvenly(devices, devices));
  proto::Kernel kernel;
  kernel.set_name("embedding");
  kernel.mutable_gather();
  *kernel.add_inputs() = DenseView(kState, {1, floats_, 1});
  *kernel.add_inputs() = DenseView(kInput, {1, 1}, 0, proto::INT64);
  *kernel.add_outputs() = DenseView(target, {1, 1, 1});
  Run(mesh, "look up", [&](const MeshPlace&) { return std::vector{kernel}; }).set_microbatch(2);
}

void PlanBuilder::Transfer(int from, int source, int to, int target,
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

void PlanBuilder::Transfer(int from, int source, int to, int target) {
  Transfer(from, source, to, target, {Piece(0, 0, 0, 0, floats_)});
}

void PlanBuilder::AllReduce(const std::vector<int>& meshes, int buffer) {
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

void PlanBuilder::Fetch(const std::string& name, int mesh, int buffer, int64_t index) {
  proto::Fetch& fetch = *plan_.mutable_programs(1)->add_fetches();
  fetch.set_name(name);
  fetch.mutable_location()->set_mesh(mesh);
  fetch.mutable_location()->set_buffer(buffer);
  fetch.mutable_location()->set_offset(index * kFloatBytes);
}

void PlanBuilder::FetchStepResults() {
  for (const char* name : {kLossFetch, kGradNormFetch, kUpdatedFetch}) Fetch(name, 0, kState, 0);
}

Plan PlanBuilder::Build() const {
  const absl::StatusOr<Plan> plan = PlanAccess::Create(plan_);
  if (!plan.ok()) std::cerr << plan.status() << '\n';
  PIPESHARD_CHECK(plan.ok());
  return *plan;
}

std::string PlanBuilder::Serialize() const { return PlanAccess::Serialize(plan_); }

proto::Instruction& PlanBuilder::Append(int mesh, int stream) {
  proto::Instruction& instruction = *code(mesh).add_instructions();
  instruction.set_stream(stream);
  if (pass_) instruction.set_microbatch(pass_->microbatch);
  return instruction;
}

void PlanBuilder::Order(int mesh, int earlier_stream, int later_stream) {
  if (earlier_stream == later_stream) return;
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

}  // namespace pipeshard
