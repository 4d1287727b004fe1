#include "pipeshard/cli/profile/kernels.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/cli/profile/bench.h"
#include "pipeshard/plan/backends/scratch.h"
#include "pipeshard/plan/cost/kernel_cost.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard::cli {
namespace {

// Probes take turns, so that a disturbance does not spoil all trials of one.
constexpr int kTrials = 7;
constexpr double kTrialSeconds = 0.04;

struct ProbeSizes {
  int64_t elements;  // Of a long pointwise program.
  int repeats;       // Of its steps, so that they take longer than its bytes.
  int64_t width;     // Of a linear layer.
  int64_t length;    // Of attention.
  int64_t heads;
  proto::ElementType attention_type;
};
constexpr ProbeSizes kCpuSizes = {1 << 14, 1, 768, 256, 4, proto::FLOAT32};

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

  // Sets the figure, from a millionth of the assumed one to 1000 times it, so that the task takes
  // `seconds`.
  void Fit(double seconds, const DeviceSpec& assumed, DeviceSpec& device) const {
    constexpr int kHalvings = 20;
    double low = assumed.*figure_ * 1e-6;
    double high = assumed.*figure_ * 1e3;
    for (int i = 0; i < kHalvings; ++i) {
      device.*figure_ = std::sqrt(low * high);
      const bool is_slow = ComputeSeconds(task_, device, bytes_).all() > seconds;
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
Probe ProductProbe(double DeviceSpec::*figure, proto::ElementType type, int64_t width) {
  const int64_t rows = width / 2;
  Probe probe(figure);
  const proto::View x = probe.NewTensor({rows, width}, type);
  const proto::View y = probe.NewTensor({rows, width}, type);
  const proto::View weight = probe.NewTensor({width, width}, type);
  probe.Add({x, Transposed(weight)}, {y}).mutable_matmul();
  probe.Add({y, weight}, {probe.NewTensor({rows, width}, type)}).mutable_matmul();
  proto::Kernel& gradient = probe.Add({Transposed(y), x}, {probe.NewTensor({width, width})});
  gradient.mutable_matmul();
  gradient.set_accumulate(true);
  return probe;
}

Probe AttentionProbe(const ProbeSizes& sizes) {
  Probe probe(&DeviceSpec::attention_share);
  const auto heads = [&] {
    return probe.NewTensor({1, sizes.heads, sizes.length, 64}, sizes.attention_type);
  };
  const proto::View q = heads();
  const proto::View k = heads();
  const proto::View v = heads();
  const proto::View y = heads();
  proto::Attention attention;
  attention.set_scale(1);
  attention.set_causal(true);
  std::vector<proto::View> results = {y};
  std::vector<proto::View> operands = {y, q, k, v};
  // A step in bfloat16 on a GPU keeps these, for the fused kernels.
  if (sizes.attention_type == proto::BFLOAT16) {
    results.push_back(probe.NewTensor({1, sizes.heads, sizes.length}, proto::FLOAT32));
    operands.insert(operands.end(), results.begin(), results.end());
  }
  *probe.Add({q, k, v}, results).mutable_attention() = attention;
  *probe.Add(operands, {heads(), heads(), heads()}).mutable_attention_gradient() = attention;
  return probe;
}

std::vector<Probe> Probes(int64_t cache_bytes, const ProbeSizes& sizes) {
  using enum proto::Function;
  // The counts give a probe's five tensors a quarter of the cache, and eight times the cache.
  const int64_t elements = cache_bytes / (5 * SizeOf(DType::kFloat32));
  std::vector<proto::Function> program;
  for (int i = 0; i < sizes.repeats; ++i) {
    program.insert(program.end(),
                   {FN_MUL, FN_ADD, FN_MUL, FN_TANH, FN_ADD, FN_MUL, FN_ADD, FN_DIV});
  }
  return {PointwiseProbe(&DeviceSpec::kernel_seconds, 16, {FN_ADD}),
          PointwiseProbe(&DeviceSpec::pointwise_per_second, sizes.elements, program),
          PointwiseProbe(&DeviceSpec::cache_bytes_per_second, elements / 4, {FN_ADD}),
          PointwiseProbe(&DeviceSpec::memory_bytes_per_second, elements * 8, {FN_ADD}),
          ProductProbe(&DeviceSpec::flops_per_second, proto::FLOAT32, sizes.width),
          ProductProbe(&DeviceSpec::bf16_flops_per_second, proto::BFLOAT16, sizes.width),
          AttentionProbe(sizes)};
}

// At full size they fill the largest GPUs. `shrink` divides each side.
std::vector<Probe> GpuProbes(const DeviceSpec& gpu, int64_t shrink) {
  constexpr int64_t kLeastCacheBytes = 1 << 20;
  return Probes(std::max(gpu.cache_bytes, kLeastCacheBytes) / (shrink * shrink),
                {.elements = (1 << 22) / (shrink * shrink),
                 .repeats = 8,
                 .width = 6144 / shrink,
                 .length = 2048 / shrink,
                 .heads = 64 / shrink,
                 .attention_type = proto::BFLOAT16});
}

// A virtual machine reports the last cache of the whole processor, most of which others use.
int64_t CacheBytesOfEach(int devices) {
  constexpr int64_t kLeast = 256 << 10;
  constexpr int64_t kMost = 16 << 20;
  const int64_t bytes =
      std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE) / devices);
  return bytes > 0 ? std::clamp(bytes, kLeast, kMost) : DeviceSpec{}.cache_bytes;
}

// Its operations are the probes.
absl::StatusOr<std::unique_ptr<DeviceBench>> OpenBench(absl::Span<const Probe> probes, bool on_gpu,
                                                       int devices, const WaitLimits& limits) {
  int64_t tensor_bytes = 0;
  int64_t scratch_bytes = 0;
  for (const Probe& probe : probes) {
    tensor_bytes = std::max(tensor_bytes, probe.bytes());
    for (const proto::Kernel& kernel : probe.task().kernels()) {
      scratch_bytes = std::max(scratch_bytes, ScratchBytes(kernel, on_gpu));
    }
  }
  const auto prepare = [&](BenchDevice& own) {
    std::byte* const arena = own.device->arena();
    for (const Probe& probe : probes) {
      const auto& kernels = probe.task().kernels();
      own.operations.push_back(
          own.device->PrepareTask({kernels.data(), static_cast<size_t>(kernels.size())},
                                  {.slots = {arena}, .scratch = arena + tensor_bytes}));
    }
  };
  return DeviceBench::Open(on_gpu, devices, tensor_bytes + scratch_bytes, limits, prepare);
}

// `device` has the figures to start from.
absl::StatusOr<DeviceSpec> Measure(const std::vector<Probe>& probes, DeviceSpec device, int devices,
                                   const WaitLimits& limits) {
  ASSIGN_OR_RETURN(const auto bench, OpenBench(probes, !device.is_cpu(), devices, limits));
  std::vector<std::vector<double>> seconds(probes.size());
  for (size_t turn = 0; turn < kTrials * probes.size(); ++turn) {
    const size_t probe = turn % probes.size();
    ASSIGN_OR_RETURN(seconds[probe].emplace_back(), bench->Seconds(probe, kTrialSeconds));
  }
  for (std::vector<double>& trials : seconds) std::ranges::sort(trials);
  // Each probe depends a little on the other figures.
  constexpr int kSweeps = 8;
  const DeviceSpec assumed = device;
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (size_t i = 0; i < probes.size(); ++i)
      probes[i].Fit(seconds[i][kTrials / 2], assumed, device);
  }
  // No probe has 8-bit operands.
  device.fp8_flops_per_second *= device.bf16_flops_per_second / assumed.bf16_flops_per_second;
  return device;
}

}  // namespace

absl::StatusOr<DeviceSpec> MeasureCpuDevices(int devices, const WaitLimits& limits) {
  const DeviceSpec device = {.cache_bytes = CacheBytesOfEach(devices)};
  return Measure(Probes(device.cache_bytes, kCpuSizes), device, devices, limits);
}

// A GPU reaches its rates only on large tensors, so each probe grows until it takes long enough.
absl::StatusOr<DeviceSpec> MeasureGpu(const DeviceSpec& assumed, const WaitLimits& limits) {
  constexpr double kLongEnoughSeconds = 2e-3;
  std::vector<Probe> probes = GpuProbes(assumed, /*shrink=*/64);
  for (size_t i = 0; i < probes.size(); ++i) {
    for (const int shrink : {16, 4, 1}) {
      const Probe larger = GpuProbes(assumed, shrink)[i];
      if (larger.bytes() == probes[i].bytes()) continue;
      ASSIGN_OR_RETURN(const auto bench, OpenBench({&probes[i], 1}, /*on_gpu=*/true, 1, limits));
      ASSIGN_OR_RETURN(const double seconds, bench->Seconds(0, kTrialSeconds));
      if (seconds >= kLongEnoughSeconds) break;
      probes[i] = larger;
    }
  }
  return Measure(probes, assumed, /*devices=*/1, limits);
}

}  // namespace pipeshard::cli
