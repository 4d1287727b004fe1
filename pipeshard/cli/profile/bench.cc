#include "pipeshard/cli/profile/bench.h"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "pipeshard/base/failure/stall_detector.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/stopwatch.h"
#include "pipeshard/runtime/loader/cuda_module.h"

namespace pipeshard::cli {
namespace {

constexpr int kMostRuns = 256;  // Between two waits for the device.

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(bool on_gpus, int devices) {
  if (!on_gpus) return CreateCpuBackend({});
  CudaOptions options = {.gpus = std::vector<int>(devices)};
  std::iota(options.gpus.begin(), options.gpus.end(), 0);
  ASSIGN_OR_RETURN(const CudaModule* module, LoadCudaModule());
  return module->CreateBackend(options);
}

absl::Status Fill(Device& device, int64_t bytes) {
  const std::vector<std::byte> piece(1 << 20, std::byte{0x3c});  // 0.01 in float32 and bfloat16.
  for (int64_t offset = 0; offset < bytes; offset += std::ssize(piece)) {
    RETURN_IF_ERROR(
        device.CopyIn(absl::MakeSpan(piece).subspan(0, bytes - offset), device.arena() + offset));
  }
  return absl::OkStatus();
}

absl::Status Repeat(BenchDevice& own, size_t operation, int runs) {
  static const std::string name = "a measurement";
  for (int run = 0; run < runs; ++run) own.stream->Enqueue(*own.operations[operation], name);
  return own.device->Synchronize();
}

}  // namespace

absl::StatusOr<std::unique_ptr<DeviceBench>> DeviceBench::Open(
    bool on_gpus, int devices, int64_t arena_bytes, const WaitLimits& limits,
    const std::function<void(BenchDevice&)>& prepare) {
  std::unique_ptr<DeviceBench> bench(new DeviceBench(devices, limits));
  ASSIGN_OR_RETURN(bench->backend_, CreateBackend(on_gpus, devices));
  ASSIGN_OR_RETURN(bench->threads_, ThreadTeam::Create(devices));
  std::vector<absl::Status> outcomes(devices);
  bench->threads_->Start([&](int index) {
    auto device = bench->backend_->CreateDevice(index, arena_bytes);
    outcomes[index] = device.status();
    if (!device.ok()) return;
    bench->devices_[index] = std::make_unique<BenchDevice>(BenchDevice{index, *std::move(device)});
  });
  bench->threads_->Wait();
  for (const absl::Status& outcome : outcomes) RETURN_IF_ERROR(outcome);
  const auto load = [&](BenchDevice& own) {
    own.stream = &own.device->AddStream(kMostRuns);
    prepare(own);
    RETURN_IF_ERROR(own.device->FinishLoading());
    return Fill(*own.device, arena_bytes);
  };
  RETURN_IF_ERROR(bench->OnEachDevice(load));
  const CommunicatorKeys keys = bench->backend_->keys();
  RETURN_IF_ERROR(bench->OnEachDevice([&](BenchDevice& own) { return own.device->Connect(keys); }));
  return bench;
}

DeviceBench::~DeviceBench() {
  if (threads_ == nullptr) return;
  threads_->Start([this](int index) { devices_[index].reset(); });
  threads_.reset();
}

absl::StatusOr<double> DeviceBench::Seconds(size_t operation, double duration) {
  std::vector<double> rates(devices_.size());
  const auto repeat = [&](BenchDevice& own) {
    const Stopwatch clock;
    int runs = 0;
    do {
      const int more = std::clamp(runs / 2, 1, kMostRuns);
      RETURN_IF_ERROR(Repeat(own, operation, more));
      runs += more;
    } while (clock.seconds() < duration);
    rates[own.index] = runs / clock.seconds();
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(OnEachDevice(repeat));
  return static_cast<double>(rates.size()) / std::reduce(rates.begin(), rates.end());
}

absl::StatusOr<double> DeviceBench::SecondsTogether(size_t operation) {
  constexpr int kRuns = 8;
  std::vector<double> seconds(devices_.size());
  const auto repeat = [&](BenchDevice& own) {
    RETURN_IF_ERROR(Repeat(own, operation, /*runs=*/1));
    const Stopwatch clock;
    RETURN_IF_ERROR(Repeat(own, operation, kRuns));
    seconds[own.index] = clock.seconds() / kRuns;
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(OnEachDevice(repeat));
  return std::reduce(seconds.begin(), seconds.end()) / static_cast<double>(seconds.size());
}

absl::Status DeviceBench::OnEachDevice(const std::function<absl::Status(BenchDevice&)>& work) {
  if (limits_.cancelled()) return absl::CancelledError("interrupted");
  std::mutex mutex;
  absl::Status first;
  const auto fail = [&](const absl::Status& error) {
    const std::lock_guard lock(mutex);
    first.Update(error);
    for (const auto& own : devices_) own->device->Abort();
  };
  threads_->Start([&](int index) {
    if (const absl::Status status = work(*devices_[index]); !status.ok()) fail(status);
  });
  for (StallDetector detector(limits_.timeout_seconds); !threads_->WaitFor(kWatchInterval);) {
    if (limits_.cancelled()) fail(absl::CancelledError("interrupted"));
    if (detector.HasStalled()) fail(absl::DeadlineExceededError("a measurement did not end"));
  }
  return first;
}

absl::StatusOr<AllReduceTimes> TimeGpuAllReduce(int devices, const WaitLimits& limits) {
  constexpr int64_t kTinyBytes = 1024;
  constexpr int64_t kLargeBytes = 32 << 20;
  CommunicatorSpec spec;
  for (int device = 0; device < devices; ++device) {
    spec.members.push_back({.device = DeviceId(device), .is_gpu = true});
  }
  const auto prepare = [&](BenchDevice& own) {
    own.communicator = own.device->CreateCommunicator({spec.id, spec.members, own.index});
    for (const int64_t bytes : {kTinyBytes, kLargeBytes}) {
      own.operations.push_back(
          own.communicator->Prepare({{.kind = Collective::Kind::kAllReduce,
                                      .dtype = DType::kFloat32,
                                      .input = own.device->arena(),
                                      .output = own.device->arena(),
                                      .count = bytes / SizeOf(DType::kFloat32)}}));
    }
  };
  ASSIGN_OR_RETURN(const auto bench,
                   DeviceBench::Open(/*on_gpus=*/true, devices, kLargeBytes, limits, prepare));
  ASSIGN_OR_RETURN(const double tiny, bench->SecondsTogether(0));
  ASSIGN_OR_RETURN(const double large, bench->SecondsTogether(1));
  return AllReduceTimes{tiny, large, kLargeBytes};
}

}  // namespace pipeshard::cli
