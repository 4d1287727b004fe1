#include "pipeshard/plan/cost/simulate.h"

#include <map>
#include <numeric>

#include "pipeshard/compiler/search/schedule.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/cost/kernel_cost.h"
#include "pipeshard/plan/query/queries.h"
#include "tests/support/status_matchers.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

constexpr double kTolerance = 1e-6;

// A kernel takes a second, and a link carries 4 GB in one inside a host, and 1 GB between hosts.
Cluster RoundCluster(const std::vector<int>& devices_per_host, const char* kind = "a100-80gb") {
  return {.devices_per_host = devices_per_host,
          .device = {.kernel_seconds = 1, .kind = kind},
          .inside_host = {4e9, 0},
          .between_hosts = {1e9, 0},
          .step_overhead_seconds = 0};
}

proto::View Dense(const Shape& shape, proto::ElementType type = proto::FLOAT32, int slot = 0) {
  proto::View view;
  view.set_slot(slot);
  view.set_type(type);
  for (int64_t size : shape) view.add_shape(size);
  for (int64_t stride : DenseStrides(shape)) view.add_strides(stride);
  return view;
}

proto::Task Seconds(int count) {
  proto::Task task;
  for (int i = 0; i < count; ++i) {
    proto::Kernel& kernel = *task.add_kernels();
    kernel.mutable_elementwise();
    *kernel.add_outputs() = Dense({0});
  }
  return task;
}

proto::Task AllReduces(MeshAxes axes, int64_t bytes, int count = 1, bool joined = false) {
  proto::Task task;
  for (int i = 0; i < count; ++i) {
    proto::Kernel& kernel = *task.add_kernels();
    kernel.mutable_collective()->mutable_tiles()->set_axes(axes);
    kernel.mutable_collective()->mutable_tiles()->set_size(bytes / 4);
    kernel.mutable_collective()->set_joins_previous(joined && i > 0);
    *kernel.add_inputs() = *kernel.add_outputs() = Dense({bytes / 4, 1});
  }
  return task;
}

// Only what the simulator reads of a plan. Meshes are alike, and take the devices in order.
class Sketch {
 public:
  Sketch(const Cluster& cluster, int meshes, int columns = 1) : cluster_(cluster) {
    const std::vector<int>& hosts = cluster.devices_per_host;
    plan_.mutable_devices_per_host()->Add(hosts.begin(), hosts.end());
    plan_.add_programs()->set_name(kTrainProgram);
    const int size = std::reduce(hosts.begin(), hosts.end()) / meshes;
    const AxisSizes shape = {size / columns, columns};
    for (int device = 0; device < meshes * size; ++device) {
      if (device % size == 0) {
        plan_.add_meshes()->mutable_shape()->Add(shape.begin(), shape.end());
        plan_.mutable_programs(0)->add_meshes();
      }
      plan_.mutable_meshes(device / size)->add_devices(device);
    }
  }

  void Run(int mesh, const proto::Task& task, int stream = 0) {
    plan_.add_task_sets()->add_tasks(plan_.tasks_size());
    *plan_.add_tasks() = task;
    Add(mesh, stream).mutable_run()->set_task_set(plan_.task_sets_size() - 1);
  }

  // Each device sends `bytes` to the one at its position.
  void Transfer(int source, int target, bool sending, int stream, int64_t bytes) {
    proto::Instruction& instruction = Add(sending ? source : target, stream);
    proto::Transfer& transfer =
        *(sending ? instruction.mutable_send() : instruction.mutable_receive());
    transfer.set_group(Group({source, target}));
    transfer.add_parts()->set_route(plan_.routes_size());
    proto::Route& route = *plan_.add_routes();
    for (int position = 0; position < plan_.meshes(source).devices_size(); ++position) {
      proto::Route::Piece& piece = *route.add_pieces();
      piece.set_source_device(position);
      piece.set_target_device(position);
      piece.set_bytes(bytes / 2);
      piece.set_repeats(1);
    }
  }

  void Send(int source, int target, int64_t bytes, int stream = 0) {
    for (bool sending : {true, false}) Transfer(source, target, sending, stream, bytes);
  }

  void Sum(const std::vector<int>& meshes, int64_t bytes) {
    for (int mesh : meshes) {
      proto::AllReduce& sum = *Add(mesh, 0).mutable_all_reduce();
      sum.set_group(Group(meshes));
      sum.set_count(bytes / 4);
    }
  }

  void Order(int mesh, int earlier_stream, int later_stream) {
    Add(mesh, earlier_stream).set_record(events_);
    Add(mesh, later_stream).set_wait(events_++);
  }

  Simulation Play() const { return Simulate(plan_, cluster_); }

 private:
  proto::Instruction& Add(int mesh, int stream) {
    proto::Instruction& added =
        *plan_.mutable_programs(0)->mutable_meshes(mesh)->add_instructions();
    added.set_stream(stream);
    return added;
  }

  int Group(const std::vector<int>& meshes) {
    const auto [entry, is_new] = groups_.try_emplace(meshes, plan_.groups_size());
    if (is_new) plan_.add_groups()->mutable_meshes()->Add(meshes.begin(), meshes.end());
    return entry->second;
  }

  Cluster cluster_;
  proto::Plan plan_;
  std::map<std::vector<int>, int> groups_;
  int events_ = 0;
};

// Four meshes and eight microbatches, with F = 1, B = 2, W = 1 and transfers of no bytes. A value
// is sent when its pass ends, and received on a stream that waits for nothing.
Simulation PlaySchedule(Schedule schedule) {
  const PipelineShape shape = {schedule, 4, SharesMeshes(schedule) ? 8 : 4, 8};
  Cluster cluster = RoundCluster({4});
  cluster.device.kernel_seconds = 4.0 / shape.stages;
  Sketch sketch(cluster, shape.meshes);
  const std::vector<StageTimes> times(shape.stages, {1, 2, 1});
  std::map<std::pair<int, int>, int> streams;  // By mesh, and by neighbour and direction.
  std::vector<int> last_stream(shape.meshes);
  const auto stream_for = [&](int mesh, int other, bool sending) {
    const auto [entry, is_new] = streams.try_emplace({mesh, 2 * other + (sending ? 1 : 0)});
    return is_new ? entry->second = ++last_stream[mesh] : entry->second;
  };
  for (const auto& [time, is_start, pass] : PlayPasses(shape, OrderPasses(shape), times)) {
    if (!is_start) continue;
    const int mesh = shape.MeshOf(pass.stage).value();
    const auto mesh_at = [&, own = pass](int offset) {
      const int stage = own.stage + (own.direction == Direction::kForward ? offset : -offset);
      const bool is_local =
          own.direction == Direction::kWeightGradient || stage < 0 || stage == shape.stages;
      return is_local ? mesh : shape.MeshOf(stage).value();
    };
    if (const int source = mesh_at(-1); source != mesh) {
      sketch.Transfer(source, mesh, false, stream_for(mesh, source, false), 0);
      sketch.Order(mesh, stream_for(mesh, source, false), 0);
    }
    const bool is_whole = pass.direction == Direction::kBackward && !SplitsBackward(schedule);
    sketch.Run(mesh, Seconds(is_whole ? 2 : 1));
    if (const int target = mesh_at(1); target != mesh) {
      sketch.Order(mesh, 0, stream_for(mesh, target, true));
      sketch.Transfer(mesh, target, true, stream_for(mesh, target, true), 0);
    }
  }
  return sketch.Play();
}

TEST(Simulate, SchedulesTakeThePublishedTimes) {
  using enum Schedule;
  for (const auto& [schedule, seconds] : std::map<Schedule, double>{{kGPipe, 33},
                                                                    {k1F1B, 33},
                                                                    {kInterleaved, 28.5},
                                                                    {kZeroBubbleH1, 27},
                                                                    {kZeroBubbleV, 25.5}}) {
    const Simulation simulation = PlaySchedule(schedule);
    EXPECT_EQ(simulation.step_seconds, seconds) << NameOf(schedule);
    for (const Simulation::MeshTimes& mesh : simulation.meshes) {
      EXPECT_EQ(mesh.compute_seconds, 24);
      EXPECT_EQ(mesh.idle_seconds, seconds - 24);
    }
  }
}

TEST(Simulate, ASendWaitsForItsReceiver) {
  Sketch sketch(RoundCluster({1, 1}), 2);
  sketch.Run(1, Seconds(3));
  sketch.Send(0, 1, 2e9);
  sketch.Run(0, Seconds(1));
  const Simulation simulation = sketch.Play();
  EXPECT_EQ(simulation.step_seconds, 6);
  EXPECT_EQ(simulation.meshes[0].spans[0].begin, 3);
  EXPECT_EQ(simulation.meshes[0].spans[0].end, 5);
}

TEST(Simulate, AHostsDevicesShareItsLinkEachWay) {
  const auto seconds = [](const std::vector<std::pair<int, int>>& transfers) {
    Sketch sketch(RoundCluster({2, 2}), 4);
    for (const auto& [source, target] : transfers) sketch.Send(source, target, 1e9 * (source + 1));
    return sketch.Play().step_seconds;
  };
  EXPECT_NEAR(seconds({{0, 2}, {1, 3}}), 1 + 2, kTolerance);
  EXPECT_NEAR(seconds({{0, 2}, {3, 1}}), 4, kTolerance);
  EXPECT_NEAR(seconds({{0, 1}, {3, 2}}), 1, kTolerance);
}

TEST(Simulate, OnlyACpuPaysForATransferWithItsCompute) {
  for (const auto& [kind, seconds] : {std::pair("a100-80gb", 4.0), std::pair("cpu", 5.0)}) {
    Sketch sketch(RoundCluster({2}, kind), 2);
    sketch.Run(0, Seconds(4));
    sketch.Send(0, 1, 8e9, /*stream=*/1);
    EXPECT_NEAR(sketch.Play().step_seconds, seconds, kTolerance) << kind;
  }
}

TEST(Simulate, ACollectiveUsesTheLinksThatItsGroupsCross) {
  const auto seconds = [](MeshAxes axes) {
    Sketch sketch(RoundCluster({4, 4}), 1, /*columns=*/4);
    sketch.Run(0, AllReduces(axes, 4e9));
    return sketch.Play().meshes[0].collective_seconds;
  };
  EXPECT_NEAR(seconds(kColumnAxis), 2 * 0.75, kTolerance);
  EXPECT_NEAR(seconds(kRowAxis), 4 * 2 * 2, kTolerance);  // Four groups share the link.
  EXPECT_NEAR(seconds(kBothAxes), 2 * 0.75 + 2 * 2, kTolerance);
}

TEST(Simulate, ABatchPaysOneLatencyAndHidesBehindCompute) {
  Cluster cluster = RoundCluster({2});
  cluster.inside_host.latency_seconds = 1;
  for (const bool joined : {false, true}) {
    Sketch sketch(cluster, 1);
    sketch.Run(0, AllReduces(kRowAxis, 4e9, 3, joined), /*stream=*/5);
    sketch.Run(0, Seconds(4));
    const Simulation simulation = sketch.Play();
    EXPECT_NEAR(simulation.step_seconds, joined ? 5 : 9, kTolerance);
    EXPECT_NEAR(simulation.meshes[0].compute_seconds, 4, kTolerance);
    EXPECT_NEAR(simulation.meshes[0].collective_seconds, joined ? 1 : 5, kTolerance);
  }
}

TEST(Simulate, ASumWaitsForTheSlowestHost) {
  Cluster cluster = RoundCluster({1, 1, 1, 1});
  cluster.device_of_host.assign(4, cluster.device);
  cluster.device_of_host[3].kernel_seconds = 5;
  cluster.step_overhead_seconds = 0.25;
  Sketch sketch(cluster, 2);
  for (int mesh : {0, 1}) sketch.Run(mesh, Seconds(1));
  sketch.Sum({0, 1}, 4e9);
  const Simulation simulation = sketch.Play();
  EXPECT_NEAR(simulation.step_seconds, 0.25 + 5 + 2 * 3, kTolerance);
  EXPECT_NEAR(simulation.meshes[0].idle_seconds, 0.25 + 4, kTolerance);
}

// The share of the device's rate that it reaches.
double ProductShare(const DeviceSpec& device, int64_t rows, int64_t size, proto::ElementType type) {
  proto::Task task;
  proto::Kernel& kernel = *task.add_kernels();
  kernel.mutable_matmul();
  *kernel.add_inputs() = Dense({rows, size}, type, 0);
  *kernel.add_inputs() = Dense({size, size}, type, 1);
  *kernel.add_outputs() = Dense({rows, size}, type, 2);
  const double rate =
      type == proto::BFLOAT16 ? device.bf16_flops_per_second : device.flops_per_second;
  return static_cast<double>(2 * rows * size * size) / rate /
         ComputeSeconds(task, device, int64_t{1} << 40).all();
}

TEST(KernelCost, OnlyLargeProductsReachTheDevicesRate) {
  for (const char* kind : {"cpu", "v100-16gb", "h100-80gb"}) {
    ASSERT_OK_AND_ASSIGN(const Cluster cluster, PresetCluster(kind, 1, 1));
    for (proto::ElementType type : {proto::FLOAT32, proto::BFLOAT16}) {
      EXPECT_NEAR(ProductShare(cluster.device, 8192, 8192, type), 0.98, 0.02) << kind;
      EXPECT_LT(ProductShare(cluster.device, 4, 8192, type), 0.5) << kind;
      EXPECT_LT(ProductShare(cluster.device, 8, 8, type), 0.1) << kind;
    }
  }
}

TEST(KernelCost, CausalAttentionTakesAboutHalf) {
  const auto seconds = [](bool causal) {
    proto::Task task;
    proto::Kernel& kernel = *task.add_kernels();
    kernel.mutable_attention()->set_causal(causal);
    for (int i = 0; i < 3; ++i) *kernel.add_inputs() = Dense({1, 8, 2048, 64}, proto::FLOAT32, i);
    *kernel.add_outputs() = Dense({1, 8, 2048, 64}, proto::FLOAT32, 3);
    return ComputeSeconds(task, {}, 0).all();
  };
  EXPECT_NEAR(seconds(true) / seconds(false), 0.5, 0.02);
}

}  // namespace
}  // namespace pipeshard
