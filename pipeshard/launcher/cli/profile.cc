#include "pipeshard/launcher/cli/profile.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/str_format.h"
#include "pipeshard/base/cores.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/launcher/child_process.h"
#include "pipeshard/launcher/cli/console.h"
#include "pipeshard/launcher/cli/interrupt.h"
#include "pipeshard/launcher/cli/profile_kernels.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/launcher/machine.h"
#include "pipeshard/mesh/cluster_figures.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/plan_access.h"

namespace pipeshard::cli {
namespace {

constexpr int kMaxDevices = 256;  // As many as `bench` takes.
constexpr double kSilentSeconds = 300;
constexpr int kDigits = 3;  // More would only state the noise.

int CountDevices(const Cluster& cluster) {
  return std::reduce(cluster.devices_per_host.begin(), cluster.devices_per_host.end());
}

absl::StatusOr<Cluster> ClusterToMeasure(const ProfileOptions& options) {
  const auto [hosts, devices] = options.mesh.value_or(VirtualMesh::LocalShape{
      .hosts = 1, .devices_per_host = std::min(UsableCores(), kMaxDevices)});
  ASSIGN_OR_RETURN(Cluster cluster, options.cluster.empty()
                                        ? At("--mesh", PresetCluster("cpu", hosts, devices))
                                        : LoadCluster(options.cluster));
  for (int host = 0; host < std::ssize(cluster.devices_per_host); ++host) {
    if (cluster.DeviceOf(host).is_cpu()) continue;
    return InvalidArgument(options.cluster, ": host ", host, " has ", cluster.DeviceOf(host).kind,
                           " devices, and only CPUs can be measured");
  }
  if (std::ssize(cluster.devices_per_host) > kMaxLocalHosts ||
      CountDevices(cluster) > kMaxDevices) {
    return InvalidArgument("a profile has at most ", kMaxLocalHosts, " hosts, and ", kMaxDevices,
                           " devices in all");
  }
  return cluster;
}

const char* FlagFor(TransportKind transport) {
  if (transport == TransportKind::kTcp) return "tcp";
  return transport == TransportKind::kGrpc ? "grpc" : "auto";
}

// Has `pipeshard bench` time a tiny all-reduce and a large one, of which each rank sends its shares
// twice. The ranks are all on one host, or each on its own.
absl::StatusOr<Link> MeasureLink(int hosts, int devices, TransportKind transport,
                                 const WaitLimits& limits) {
  // Together the tensors exceed the caches, as gradients do.
  const auto ranks = static_cast<unsigned>(hosts * devices);
  const unsigned large_bytes = (64 << 20) / std::bit_ceil(ranks);
  ASSIGN_OR_RETURN(
      const auto bench,
      ChildProcess::Start({ResolvePath("/proc/self/exe"), "bench", "all-reduce", "--json", "--mesh",
                           absl::StrCat(hosts, "x", devices), "--transport", FlagFor(transport),
                           "--bytes", "1024", absl::StrCat(large_bytes)},
                          {}));
  const auto read_seconds = [&]() -> absl::StatusOr<double> {
    ASSIGN_OR_RETURN(const std::string line, At("bench", bench->ReadLine(limits)));
    return nlohmann::json::parse(line).at("median_us").get<double>() * 1e-6;
  };
  ASSIGN_OR_RETURN(const double tiny, read_seconds());
  ASSIGN_OR_RETURN(const double large, read_seconds());
  return Link{.bytes_per_second =
                  2.0 * large_bytes * (ranks - 1) / ranks / std::max(large - tiny, large / 2),
              .latency_seconds = tiny / 2 / std::bit_width(ranks - 1)};
}

// What the steps of a model with one weight take beyond their prediction.
absl::StatusOr<double> MeasureStepOverhead(Cluster cluster, const LaunchOptions& launch) {
  constexpr int kSteps = 100;
  const TensorType rows = {DType::kFloat32, {CountDevices(cluster), 1}};
  Graph model;
  model.Output("y", model.Input("x", rows) * model.Weight("w", {1}, {}));
  cluster.step_overhead_seconds = 0;
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Create(cluster));
  ASSIGN_OR_RETURN(const Plan plan,
                   Compile({.model = model, .loss = MeanSquaredError{}}, mesh,
                           {.stages = 1, .microbatches = 1, .sharding = Sharding::kData}));
  ASSIGN_OR_RETURN(Job job, Launch(plan, launch));
  const NamedTensors batch = {{"x", Tensor(rows)}, {"labels", Tensor(rows)}};
  std::vector<double> seconds;
  RETURN_IF_ERROR(job.Submit(batch));
  for (int step = 1; step <= kSteps; ++step) {
    if (step < kSteps) RETURN_IF_ERROR(job.Submit(batch));
    ASSIGN_OR_RETURN(const StepResult result, job.Wait());
    seconds.push_back(result.seconds);
  }
  std::ranges::sort(seconds);
  return std::max(0.0, seconds[kSteps / 2] - PlanAccess::Message(plan).predicted_step_seconds());
}

Link Shortened(const Link& link) {
  return {Rounded(link.bytes_per_second, kDigits), Rounded(link.latency_seconds, kDigits)};
}

// Keeps each host's memory limit, and the figures of a link that the cluster does not use.
absl::Status Measure(TransportKind transport, Cluster& cluster) {
  const WaitLimits limits = {kSilentSeconds, &CatchInterrupts()};
  ASSIGN_OR_RETURN(DeviceSpec device, MeasureCpuDevices(CountDevices(cluster), *limits.cancel));
  for (const DeviceFigure& figure : DeviceFigures()) {
    figure.Set(Rounded(figure.Get(device), kDigits), device);
  }
  const int hosts = static_cast<int>(cluster.devices_per_host.size());
  Cluster measured = cluster;
  measured.device = device;
  measured.device_of_host.clear();
  if (const int devices = std::ranges::max(cluster.devices_per_host); devices > 1) {
    ASSIGN_OR_RETURN(const Link link, MeasureLink(1, devices, transport, limits));
    measured.inside_host = Shortened(link);
  }
  if (hosts > 1) {
    ASSIGN_OR_RETURN(const Link link, MeasureLink(hosts, 1, transport, limits));
    measured.between_hosts = Shortened(link);
  }
  ASSIGN_OR_RETURN(const double overhead, MeasureStepOverhead(measured, {.transport = transport,
                                                                         .cancel = limits.cancel}));
  measured.step_overhead_seconds = Rounded(overhead, kDigits);
  for (int host = 0; host < hosts; ++host) {
    measured.device_of_host.emplace_back(device).memory_bytes = cluster.DeviceOf(host).memory_bytes;
  }
  cluster = std::move(measured);
  return absl::OkStatus();
}

}  // namespace

absl::Status ProfileCommand(const ProfileOptions& options) {
  ASSIGN_OR_RETURN(Cluster cluster, ClusterToMeasure(options));
  ASSIGN_OR_RETURN(const auto file, AtomicFile::Create(options.output, 0));
  PrintNote(absl::StrCat("Measuring ", Plural(CountDevices(cluster), "device"), " on ",
                         Plural(std::ssize(cluster.devices_per_host), "host"), "\n"));
  RETURN_IF_ERROR(Measure(options.transport, cluster));
  RETURN_IF_ERROR(file->Write(0, AsBytes(PrintCluster(cluster))));
  RETURN_IF_ERROR(file->Commit());
  PrintOutcome(absl::StrFormat("Wrote %s: each device reaches %g GFLOP/s and %g GB/s\n",
                               options.output, cluster.device.flops_per_second / 1e9,
                               cluster.device.memory_bytes_per_second / 1e9));
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
