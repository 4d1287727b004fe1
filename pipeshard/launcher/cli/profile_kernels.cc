#include "pipeshard/launcher/cli/profile_kernels.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/launcher/stopwatch.h"
#include "pipeshard/plan/kernel_cost.h"
#include "pipeshard/plan/queries.h"
#include "pipeshard/plan/scratch.h"
#include "pipeshard/runtime/cpu/arena.h"
#include "pipeshard/runtime/cpu/kernel.h"
#include "pipeshard/runtime/thread_team.h"

namespace pipeshard::cli {
namespace {

// Probes take turns, so that a disturbance does not spoil all trials of one.
constexpr int kTrials = 7;
constexpr double kTrialSeconds = 0.04;

// A task whose time depends mostly on one figure.
class Probe {
 public:
  explicit Probe(double DeviceSpec::*figure) : figure_(figure) {}

  const proto::Task& task() const { return task_; }
  int64_t bytes() const { return bytes_; }

  proto::View NewTensor(const Shape& shape, proto::ElementType type = proto::FLOAT32) {
    proto::View view;
    view.set_type(type);
    view.set_offset(bytes_);
    for (int64_t size : shape) view.add_shape(size);
    for (int64_t stride : DenseStrides(shape)) view.add_strides(stride);
    bytes_ = RoundUp(ByteRange(view).end, kBufferAlignment);
    return view;
  }

  proto::Kernel& Add(const std::vector<proto::View>& inputs,
                     const std::vector<proto::View>& outputs) {
    proto::Kernel& kernel = *task_.add_kernels();
    kernel.mutable_inputs()->Add(inputs.begin(), inputs.end());
    kernel.mutable_outputs()->Add(outputs.begin(), outputs.end());
    return kernel;
  }

  // Sets the figure, within a factor of 1000 of the default, so that the task takes `seconds`.
  void Fit(double seconds, DeviceSpec& device) const {
    constexpr double kRange = 1000;
    constexpr int kHalvings = 20;
    double low = DeviceSpec{}.*figure_ / kRange;
    double high = DeviceSpec{}.*figure_ * kRange;
    for (int i = 0; i < kHalvings; ++i) {
      device.*figure_ = std::sqrt(low * high);
      const bool is_slow = ComputeSeconds(task_, device, bytes_) > seconds;
      (is_slow == (figure_ == &DeviceSpec::kernel_seconds) ? high : low) = device.*figure_;
    }
  }

 private:
  double DeviceSpec::*figure_;
  proto::Task task_;
  int64_t bytes_ = 0;
};

// Two kernels, each of which applies the functions in turn to its inputs. One works in place.
Probe PointwiseProbe(double DeviceSpec::*figure, int64_t elements,
                     const std::vector<proto::Function>& functions) {
  Probe probe(figure);
  const proto::View a = probe.NewTensor({elements});
  const proto::View b = probe.NewTensor({elements});
  const proto::View c = probe.NewTensor({elements});
  const proto::View d = probe.NewTensor({elements});
  const proto::View e = probe.NewTensor({elements});
  for (proto::Kernel* kernel : {&probe.Add({a, b}, {c}), &probe.Add({d, e}, {e})}) {
    proto::Elementwise& program = *kernel->mutable_elementwise();
    int last = 1;
    for (proto::Function function : functions) {
      proto::Elementwise::Step& step = *program.add_steps();
      step.set_function(function);
      step.add_operands(last++);
      if (function != proto::FN_TANH) step.add_operands(0);
    }
    program.add_results(last);
  }
  return probe;
}

proto::View Transposed(proto::View view) {
  view.mutable_shape()->SwapElements(0, 1);
  view.mutable_strides()->SwapElements(0, 1);
  return view;
}

// The three products of a linear layer's training.
Probe ProductProbe(double DeviceSpec::*figure, proto::ElementType type) {
  constexpr int64_t kRows = 384;
  constexpr int64_t kWidth = 768;
  Probe probe(figure);
  const proto::View x = probe.NewTensor({kRows, kWidth}, type);
  const proto::View y = probe.NewTensor({kRows, kWidth}, type);
  const proto::View weight = probe.NewTensor({kWidth, kWidth}, type);
  probe.Add({x, Transposed(weight)}, {y}).mutable_matmul();
  probe.Add({y, weight}, {probe.NewTensor({kRows, kWidth}, type)}).mutable_matmul();
  proto::Kernel& gradient = probe.Add({Transposed(y), x}, {probe.NewTensor({kWidth, kWidth})});
  gradient.mutable_matmul();
  gradient.set_accumulate(true);
  return probe;
}

Probe AttentionProbe() {
  Probe probe(&DeviceSpec::attention_share);
  const auto heads = [&] { return probe.NewTensor({1, 4, 256, 64}); };
  const proto::View q = heads();
  const proto::View k = heads();
  const proto::View v = heads();
  const proto::View y = heads();
  proto::Attention attention;
  attention.set_scale(1);
  attention.set_causal(true);
  *probe.Add({q, k, v}, {y}).mutable_attention() = attention;
  *probe.Add({y, q, k, v}, {heads(), heads(), heads()}).mutable_attention_gradient() = attention;
  return probe;
}

std::vector<Probe> Probes(int64_t cache_bytes) {
  using enum proto::Function;
  // The counts give a probe's five tensors a quarter of the cache, and eight times the cache.
  const int64_t elements = cache_bytes / (5 * SizeOf(DType::kFloat32));
  return {PointwiseProbe(&DeviceSpec::kernel_seconds, 16, {FN_ADD}),
          PointwiseProbe(&DeviceSpec::pointwise_per_second, 1 << 14,
                         {FN_MUL, FN_ADD, FN_MUL, FN_TANH, FN_ADD, FN_MUL, FN_ADD, FN_DIV}),
          PointwiseProbe(&DeviceSpec::cache_bytes_per_second, elements / 4, {FN_ADD}),
          PointwiseProbe(&DeviceSpec::memory_bytes_per_second, elements * 8, {FN_ADD}),
          ProductProbe(&DeviceSpec::flops_per_second, proto::FLOAT32),
          ProductProbe(&DeviceSpec::bf16_flops_per_second, proto::BFLOAT16),
          AttentionProbe()};
}

// A virtual machine reports the last cache of the whole processor, most of which others use.
int64_t CacheBytesOfEach(int devices) {
  constexpr int64_t kLeast = 256 << 10;
  constexpr int64_t kMost = 16 << 20;
  const int64_t bytes =
      std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE) / devices);
  return bytes > 0 ? std::clamp(bytes, kLeast, kMost) : DeviceSpec{}.cache_bytes;
}

// Runs the probes on each device's thread, in that device's own memory.
class Bench {
 public:
  Bench(const std::vector<Probe>& probes, int devices) : arenas_(devices) {
    for (const Probe& probe : probes) {
      tensor_bytes_ = std::max(tensor_bytes_, probe.bytes());
      auto& kernels = kernels_.emplace_back();
      for (const proto::Kernel& kernel : probe.task().kernels()) {
        scratch_bytes_ = std::max(scratch_bytes_, CpuScratchBytes(kernel));
        kernels.push_back(PrepareCpuKernel(kernel));
      }
    }
  }

  absl::Status Start() {
    ASSIGN_OR_RETURN(threads_, ThreadTeam::Create(static_cast<int>(arenas_.size())));
    return OnEachDevice([&](int device) -> absl::Status {
      PrepareThreadForKernels();
      ASSIGN_OR_RETURN(arenas_[device], ReserveArena(tensor_bytes_ + scratch_bytes_));
      // About 0.01 as float32 and as bfloat16.
      std::fill_n(arenas_[device].get(), tensor_bytes_, std::byte{0x3c});
      return absl::OkStatus();
    });
  }

  // Of one run on the average device.
  absl::StatusOr<double> Seconds(size_t probe) {
    std::vector<double> rates(arenas_.size());
    const Stopwatch clock;
    const auto repeat = [&](int device) -> absl::Status {
      std::byte* const arena = arenas_[device].get();
      const KernelArguments arguments = {.slots = {&arena, 1}, .scratch = arena + tensor_bytes_};
      int runs = 0;
      do {
        for (const auto& kernel : kernels_[probe]) RETURN_IF_ERROR(kernel->Run(arguments));
        ++runs;
      } while (clock.seconds() < kTrialSeconds);
      rates[device] = runs / clock.seconds();
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(OnEachDevice(repeat));
    return static_cast<double>(rates.size()) / std::reduce(rates.begin(), rates.end());
  }

 private:
  absl::Status OnEachDevice(const std::function<absl::Status(int device)>& work) {
    std::vector<absl::Status> statuses(arenas_.size());
    threads_->Start([&](int device) { statuses[device] = work(device); });
    threads_->Wait();
    for (const absl::Status& status : statuses) RETURN_IF_ERROR(status);
    return absl::OkStatus();
  }

  std::vector<std::vector<std::unique_ptr<CpuKernel>>> kernels_;  // By probe.
  int64_t tensor_bytes_ = 0;
  int64_t scratch_bytes_ = 0;
  std::vector<Arena> arenas_;
  std::unique_ptr<ThreadTeam> threads_;
};

}  // namespace

absl::StatusOr<DeviceSpec> MeasureCpuDevices(int devices, const std::atomic<bool>& cancel) {
  DeviceSpec device = {.cache_bytes = CacheBytesOfEach(devices)};
  const std::vector<Probe> probes = Probes(device.cache_bytes);
  Bench bench(probes, devices);
  RETURN_IF_ERROR(bench.Start());
  std::vector<std::vector<double>> seconds(probes.size());
  for (size_t turn = 0; turn < kTrials * probes.size(); ++turn) {
    if (cancel) return absl::CancelledError("interrupted");
    const size_t probe = turn % probes.size();
    ASSIGN_OR_RETURN(seconds[probe].emplace_back(), bench.Seconds(probe));
  }
  for (std::vector<double>& trials : seconds) std::ranges::sort(trials);
  // Each probe depends a little on the other figures.
  constexpr int kSweeps = 8;
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (size_t i = 0; i < probes.size(); ++i) probes[i].Fit(seconds[i][kTrials / 2], device);
  }
  return device;
}

}  // namespace pipeshard::cli
