#include "pipeshard/cli/profile/command.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/str_format.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/base/units.h"
#include "pipeshard/cli/common/console.h"
#include "pipeshard/cli/common/interrupt.h"
#include "pipeshard/cli/profile/bench.h"
#include "pipeshard/cli/profile/kernels.h"
#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/launcher/process/child_process.h"
#include "pipeshard/launcher/process/machine.h"
#include "pipeshard/launcher/providers/gpus.h"
#include "pipeshard/mesh/cluster_figures.h"
#include "pipeshard/mesh/host_addresses.h"
#include "pipeshard/plan/query/plan_access.h"

namespace pipeshard::cli {
namespace {

constexpr int kMaxDevices = 256;  // As many as `bench` takes.
constexpr double kSilentSeconds = 300;
constexpr int kDigits = 3;  // More would only state the noise.

int CountDevices(const Cluster& cluster) {
  return std::reduce(cluster.devices_per_host.begin(), cluster.devices_per_host.end());
}

absl::StatusOr<Cluster> ClusterToMeasure(HardwareFlags flags) {
  if (!flags.mesh && flags.cluster.empty() && flags.device != kAnyGpu) {
    flags.mesh = {.hosts = 1, .devices_per_host = std::min(UsableCores(), kMaxDevices)};
  }
  ASSIGN_OR_RETURN(Cluster cluster,
                   DescribeLocalCluster(flags, ResolvePath("/proc/self/exe"), {kSilentSeconds}));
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

// Each rank sends its shares of the large all-reduce twice.
Link LinkOf(const AllReduceTimes& times, unsigned ranks) {
  const double sent = 2.0 * static_cast<double>(times.large_bytes) * (ranks - 1) / ranks;
  return {.bytes_per_second =
              Rounded(sent / std::max(times.large - times.tiny, times.large / 2), kDigits),
          .latency_seconds = Rounded(times.tiny / 2 / std::bit_width(ranks - 1), kDigits)};
}

// Has `pipeshard bench` time the all-reduces. The ranks are all on one host, or each on its own.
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
  return LinkOf({tiny, large, large_bytes}, ranks);
}

// What the steps of a model with one weight take beyond their prediction.
absl::StatusOr<double> MeasureStepOverhead(Cluster cluster, const LaunchOptions& launch) {
  constexpr int kSteps = 100;
  const TensorType rows = {DType::kFloat32, {CountDevices(cluster), 1}};
  Graph model;
  model.Output("y", model.Input("x", rows) * model.Weight("w", {1}, {}));
  cluster.step_overhead_seconds = 0;
  for (DeviceSpec& device : cluster.device_of_host) device.memory_bytes = 0;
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

// Gives the figures to the hosts of that sort, which keep their kinds and memory limits.
void SetFigures(const DeviceSpec& measured, std::vector<DeviceSpec>& hosts) {
  for (DeviceSpec& device : hosts) {
    if (device.is_cpu() != measured.is_cpu()) continue;
    const int64_t memory_bytes = device.memory_bytes;
    for (const DeviceFigure& figure : DeviceFigures()) {
      figure.Set(std::clamp(Rounded(figure.Get(measured), kDigits), figure.lowest, figure.highest),
                 device);
    }
    device.memory_bytes = memory_bytes;
  }
}

absl::Status MeasureDevices(const WaitLimits& limits, Cluster& cluster) {
  std::vector<DeviceSpec>& hosts = cluster.device_of_host;
  if (const int cpus = CountCpus(cluster); cpus > 0) {
    ASSIGN_OR_RETURN(const DeviceSpec cpu, MeasureCpuDevices(cpus, limits));
    SetFigures(cpu, hosts);
  }
  if (const auto first = std::ranges::find_if_not(hosts, &DeviceSpec::is_cpu);
      first != hosts.end()) {
    ASSIGN_OR_RETURN(const DeviceSpec gpu, MeasureGpu(*first, limits));
    SetFigures(gpu, hosts);
  }
  return absl::OkStatus();
}

// A link that the cluster does not use keeps its figures. So does the network of a cluster with
// GPUs, since workers on one machine would not use it.
absl::Status MeasureLinks(TransportKind transport, const WaitLimits& limits, Cluster& cluster) {
  const int hosts = static_cast<int>(cluster.devices_per_host.size());
  const auto largest = std::ranges::max_element(cluster.devices_per_host);
  const int devices = *largest;
  if (devices > 1 &&
      cluster.DeviceOf(static_cast<int>(largest - cluster.devices_per_host.begin())).is_cpu()) {
    ASSIGN_OR_RETURN(cluster.inside_host, MeasureLink(1, devices, transport, limits));
  } else if (devices > 1) {
    ASSIGN_OR_RETURN(const AllReduceTimes times, TimeGpuAllReduce(devices, limits));
    cluster.inside_host = LinkOf(times, devices);
  }
  if (hosts > 1 && !HasGpus(cluster)) {
    ASSIGN_OR_RETURN(cluster.between_hosts, MeasureLink(hosts, 1, transport, limits));
  }
  return absl::OkStatus();
}

absl::Status MeasureLinks(TransportKind transport, Cluster& cluster) {
  const WaitLimits limits = {kSilentSeconds, &CatchInterrupts()};
  cluster.device_of_host.resize(cluster.devices_per_host.size(), cluster.device);
  RETURN_IF_ERROR(MeasureDevices(limits, cluster));
  RETURN_IF_ERROR(MeasureLinks(transport, limits, cluster));
  const LaunchOptions launch = {.transport = transport,
                                .worker_program = ResolvePath("/proc/self/exe"),
                                .cancel = limits.cancel};
  ASSIGN_OR_RETURN(const double overhead, MeasureStepOverhead(cluster, launch));
  cluster.step_overhead_seconds = Rounded(overhead, kDigits);
  return absl::OkStatus();
}

}  // namespace

absl::Status ProfileCommand(const ProfileOptions& options) {
  ASSIGN_OR_RETURN(Cluster cluster, ClusterToMeasure(options.hardware));
  std::vector<std::string> addresses;
  if (!options.hardware.cluster.empty()) {
    ASSIGN_OR_RETURN(addresses, LoadHostAddresses(options.hardware.cluster));
  }
  ASSIGN_OR_RETURN(const auto file, AtomicFile::Create(options.output, 0));
  if (!addresses.empty()) {
    PrintWarning("this measures this machine and its loopback, not the hosts at those addresses");
  }
  PrintNote(absl::StrCat("Measuring ", Plural(CountDevices(cluster), "device"), " on ",
                         Plural(std::ssize(cluster.devices_per_host), "host"), "\n"));
  RETURN_IF_ERROR(MeasureLinks(options.transport, cluster));
  RETURN_IF_ERROR(file->Write(0, AsBytes(PrintClusterAt(cluster, addresses))));
  RETURN_IF_ERROR(file->Commit());
  PrintOutcome(absl::StrFormat("Wrote %s: a device of host 0 reaches %g GFLOP/s and %g GB/s\n",
                               options.output, cluster.DeviceOf(0).flops_per_second / 1e9,
                               cluster.DeviceOf(0).memory_bytes_per_second / 1e9));
  return absl::OkStatus();
}

}  // namespace pipeshard::cli
