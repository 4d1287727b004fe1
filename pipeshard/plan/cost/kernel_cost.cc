#include "pipeshard/plan/cost/kernel_cost.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "pipeshard/plan/backends/cpu_scratch.h"
#include "pipeshard/plan/backends/cuda_paths.h"
#include "pipeshard/plan/kernels/float_views.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/kernels/routed_shape.h"
#include "pipeshard/plan/kernels/window.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

using proto::Kernel;

// How a kind of device cuts up its work.
struct Grain {
  double rows;  // Of the least tile of a product.
  double columns;
  // The outputs whose time a product loses on average, while the last tiles leave units idle.
  double tail_outputs;
  double queries;  // That attention takes at a time.
};
constexpr Grain kCpuGrain = {.rows = 2, .columns = 16, .tail_outputs = 0, .queries = 32};
// Half a wave of 128 x 128 tiles on a hundred multiprocessors.
constexpr Grain kGpuGrain = {
    .rows = 64, .columns = 64, .tail_outputs = 50 * 128 * 128, .queries = 128};

const Grain& GrainOf(const DeviceSpec& device) { return device.is_cpu() ? kCpuGrain : kGpuGrain; }

double Padded(double size, double multiple) { return std::ceil(size / multiple) * multiple; }

// Negative dimensions count from the end.
double Size(const proto::View& view, int dim) {
  return static_cast<double>(view.shape(dim < 0 ? view.shape_size() + dim : dim));
}

double Elements(const proto::View& view) { return static_cast<double>(NumElements(view.shape())); }

bool IsUniform(const proto::View& view) {
  return BytesOf(view) <= static_cast<double>(SizeOf(ToDType(view.type())));
}

// For one element. Steps whose value is the same everywhere run only once.
double ElementwiseOperations(const Kernel& kernel) {
  double operations = 0;
  std::vector<bool> is_uniform;
  for (const proto::View& input : kernel.inputs()) is_uniform.push_back(IsUniform(input));
  for (const proto::Elementwise::Step& step : kernel.elementwise().steps()) {
    is_uniform.push_back(
        step.function() != proto::FN_INDEX &&
        std::ranges::all_of(step.operands(), [&](int operand) { return is_uniform[operand]; }));
    if (!is_uniform.back()) operations += OperationsOf(step.function());
  }
  return operations;
}

KernelWork ProductWork(const Kernel& kernel, const DeviceSpec& device) {
  const proto::View& result = kernel.outputs(0);
  ProductShape product = {
      .rows = Size(result, -2), .columns = Size(result, -1), .depth = Size(kernel.inputs(0), -1)};
  for (int dim = 0; dim + 2 < result.shape_size(); ++dim) product.batch *= Size(result, dim);
  return {
      .flops = PaddedFlops(product, device),
      .operands = ProductType(ToDType(kernel.inputs(0).type()), ToDType(kernel.inputs(1).type()))};
}

// Routing is data, so it is priced as if all experts got the same share.
KernelWork RoutedWork(const Kernel& kernel, const DeviceSpec& device) {
  const RoutedShape shape(kernel);
  const ProductShape each = {.batch = static_cast<double>(shape.held()),
                             .rows = static_cast<double>(shape.slots()) /
                                     static_cast<double>(std::max<int64_t>(shape.experts(), 1)),
                             .columns = static_cast<double>(shape.n()),
                             .depth = static_cast<double>(shape.m())};
  const DType operands =
      ProductType(ToDType(kernel.inputs(0).type()), ToDType(kernel.inputs(1).type()));
  return {.flops = RoutedFlops(each, operands, device), .operands = operands};
}

// The share of the scores that causality leaves to compute. With periods, on the device that has
// the end of each.
double CausalShare(const AttentionViews& views, const DeviceSpec& device) {
  const double queries = Size(views.q, 2);
  const double keys = Size(views.k, 2);
  if (!views.options.causal() || queries == 0 || keys == 0) return 1;
  if (views.options.has_queries()) {
    const double later = static_cast<double>(views.options.queries().size()) * (1 - queries / keys);
    return std::min(1.0, (keys + later + GrainOf(device).queries) / (2 * keys));
  }
  const double rising = std::min(queries, keys);  // The later queries see every key.
  const double seen = std::min(keys, (rising + GrainOf(device).queries) / 2);
  return (rising * seen + (queries - rising) * keys) / (queries * keys);
}

// What a GPU moves beside the operands.
double ScoreBytes(const AttentionViews& views, double scores) {
  // Unfused, each is written as a float32, read and written by the softmax, and read again. The
  // gradient does the same for its own.
  constexpr double kBytesOfAScore = 12;
  double bytes = AttentionPathOf(views) == AttentionPath::kBlocked
                     ? scores * kBytesOfAScore * (views.is_gradient() ? 2 : 1)
                     : 0;
  if (!views.options.has_mask()) return bytes;
  double elements = 1;  // Of the mask, which is written and then surveyed.
  for (int dim = 0; dim < 4; ++dim) {
    if (views.MaskVariesAlong(dim)) elements *= Size(*views.mask[0], dim);
  }
  return bytes + 2 * kFloatBytes * elements;
}

// Whatever a mask hides beyond causality is data, so it is priced as if it were seen.
KernelWork AttentionWork(const Kernel& kernel, const DeviceSpec& device) {
  const AttentionViews views(kernel);
  const double length = Padded(Size(views.q, 2), GrainOf(device).queries);
  const double scores =
      Size(views.q, 0) * Size(views.q, 1) * length * Size(views.v, 2) * CausalShare(views, device);
  // The gradient computes the scores again, and then has four products of its own.
  const double widths = views.is_gradient() ? 3 * Size(views.q, 3) + 2 * Size(views.v, 3)
                                            : Size(views.q, 3) + Size(views.v, 3);
  const double operations =
      OperationsOf(proto::FN_EXP) + (views.is_gradient() ? 6 : 3) +
      (views.options.soft_cap() > 0 ? OperationsOf(proto::FN_TANH) : 0) +
      (views.options.has_dropout() ? OperationsOf(proto::FN_RANDOM_UNIFORM) : 0);
  return {.flops = 2 * scores * widths / device.attention_share,
          .operands = ToDType(views.q.type()),
          .operations = scores * operations,
          .bytes = device.is_cpu() ? 0 : ScoreBytes(views, scores)};
}

// Each column of a CPU's product is a channel. It copies the images, and for each tile of positions
// the weights.
KernelWork CpuConvolutionWork(const Kernel& kernel, const WindowedShape& shape,
                              const DeviceSpec& device) {
  constexpr double kOperationsPerCopy = 3;
  auto sources = static_cast<double>(shape.input_channels);
  auto targets = static_cast<double>(shape.output_channels);
  if (kernel.has_convolution_input_gradient()) std::swap(sources, targets);
  const ProductShape product = {.batch = static_cast<double>(shape.groups),
                                .rows = static_cast<double>(shape.batch * shape.positions()),
                                .columns = targets,
                                .depth = sources * static_cast<double>(shape.taps())};
  const double tiles = std::ceil(product.rows / kConvolutionPositions);
  const double copies = tiles * product.depth * targets + product.rows * (sources + targets);
  return {.flops = PaddedFlops(product, device),
          .operations = kOperationsPerCopy * product.batch * copies};
}

// A convolution is a product with its input's patches, unless each plane stands alone.
KernelWork WindowedWork(const Kernel& kernel, const DeviceSpec& device) {
  const WindowedShape shape = WindowedShapeOf(kernel);
  const ProductShape product = {
      .batch = static_cast<double>(shape.groups),
      .rows = static_cast<double>(shape.output_channels),
      .columns = static_cast<double>(shape.batch * shape.positions()),
      .depth = static_cast<double>(shape.input_channels) * static_cast<double>(shape.taps())};
  const double patches = product.batch * product.columns * product.depth;
  if (shape.IsPlanewise()) return {.operations = 2 * patches * product.rows};
  if (device.is_cpu()) return CpuConvolutionWork(kernel, shape, device);
  return {.flops = PaddedFlops(product, device), .operations = 2 * patches};
}

// Without the bytes of its views.
KernelWork ArithmeticOf(const Kernel& kernel, const DeviceSpec& device) {
  const auto each_input = [&](double operations) {
    return KernelWork{.operations = operations * Elements(kernel.inputs(0))};
  };
  const auto each_output = [&](double operations) {
    return KernelWork{.operations = operations * Elements(kernel.outputs(0))};
  };
  const double exponential = OperationsOf(proto::FN_EXP);
  switch (kernel.kind_case()) {
    case Kernel::kMatmul:
      return ProductWork(kernel, device);
    case Kernel::kRoutedProduct:
    case Kernel::kRoutedWeightGradient:
      return RoutedWork(kernel, device);
    case Kernel::kSort:
      return each_input(4 * (1 + std::log2(1 + Size(kernel.outputs(0), 1))));
    case Kernel::kAttention:
    case Kernel::kAttentionGradient:
      return AttentionWork(kernel, device);
    case Kernel::kConvolution:
    case Kernel::kConvolutionInputGradient:
    case Kernel::kConvolutionWeightGradient:
    case Kernel::kPooling:
    case Kernel::kPoolingGradient:
      return WindowedWork(kernel, device);
    case Kernel::kElementwise:
      return each_output(ElementwiseOperations(kernel));
    case Kernel::kReduce:
    case Kernel::kScatterAdd:
      return each_input(1);
    case Kernel::kNormScaleGradient:
    case Kernel::kSoftmaxGradient:
      return each_input(2);
    case Kernel::kNorm:
    case Kernel::kNormInputGradient:
    case Kernel::kScan:
    case Kernel::kListTokens:
      return each_input(4);
    case Kernel::kSoftmax:
    case Kernel::kLogSumExp:
      return each_input(exponential + 2);
    case Kernel::kCrossEntropyGradient:
      return each_output(exponential + 1);
    default:  // The rest only move values.
      return {};
  }
}

using Place = std::pair<int, int64_t>;  // A slot and an offset.
struct Access {
  double read = 0;
  double written = 0;
};

std::map<Place, Access> AccessesOf(const Kernel& kernel, const DeviceSpec& device) {
  // These touch only the rows, or the classes, that their indices name.
  const double picked =
      kernel.has_gather() || kernel.has_cross_entropy() ? BytesOf(kernel.outputs(0)) : INFINITY;
  std::map<Place, Access> accesses;
  for (const proto::View& input : kernel.inputs()) {
    accesses[{input.slot(), input.offset()}].read = std::min(picked, BytesOf(input));
  }
  for (int i = 0; i < kernel.outputs_size(); ++i) {
    const proto::View& output = kernel.outputs(i);
    const bool adds_rows = kernel.has_scatter_add() && kernel.accumulate();
    Access& access = accesses[{output.slot(), output.offset()}];
    access.written = BytesOf(adds_rows ? kernel.inputs(0) : output);
    // A CPU fetches each line that it is going to write.
    if (AddsToOutput(kernel, i) || device.is_cpu()) access.read = access.written;
  }
  return accesses;
}

// Adds up the bytes of a task's kernels, and remembers how long ago each view was touched.
class CacheModel {
 public:
  CacheModel(const DeviceSpec& device, int64_t arena_bytes)
      : device_(device), arena_bytes_(static_cast<double>(arena_bytes)) {}

  void AddBytes(const Kernel& kernel, KernelWork& work) {
    const std::map<Place, Access> uses = AccessesOf(kernel, device_);
    for (const auto& [place, use] : uses) touched_bytes_ += std::max(use.read, use.written);
    for (const auto& [place, use] : uses) {
      work.bytes += use.read + use.written;
      work.cached_bytes += (use.read + use.written) * CachedShare(device_, DistanceTo(place));
      last_touch_[place] = touched_bytes_;
    }
  }

 private:
  double DistanceTo(const Place& place) const {
    const auto last = last_touch_.find(place);
    return last == last_touch_.end() ? arena_bytes_
                                     : std::min(arena_bytes_, touched_bytes_ - last->second);
  }

  const DeviceSpec& device_;
  const double arena_bytes_;
  double touched_bytes_ = 0;
  std::map<Place, double> last_touch_;
};

}  // namespace

double PaddedFlops(const ProductShape& product, const DeviceSpec& device) {
  // A product with few outputs is cut along its depth instead.
  constexpr double kMostTailShare = 3;
  const Grain& grain = GrainOf(device);
  const double outputs =
      product.batch * Padded(product.rows, grain.rows) * Padded(product.columns, grain.columns);
  return 2 * product.depth * (outputs + std::min(grain.tail_outputs, kMostTailShare * outputs));
}

double RoutedFlops(ProductShape each, DType operands, const DeviceSpec& device) {
  // Guesses. Our tiled GPU kernel has only sm_80's instructions, and the other waits for its loads.
  const bool is_tiled = operands == DType::kBFloat16 && std::fmod(each.depth, 8) == 0 &&
                        std::fmod(each.columns, 8) == 0;
  const double share_of_a_gpus_rate = is_tiled ? 0.5 : 0.2;
  // A CPU packs each matrix, in the time of this many rows.
  constexpr double kRowsOfPacking = 12;
  if (!device.is_cpu()) return PaddedFlops(each, device) / share_of_a_gpus_rate;
  each.rows += each.rows > 0 ? kRowsOfPacking : 0;
  return PaddedFlops(each, device);
}

double OperationsOf(proto::Function function) {
  switch (function) {
    case proto::FN_DIV:
    case proto::FN_SQRT:
      return 2;
    case proto::FN_EXP:
    case proto::FN_EXPM1:
    case proto::FN_INDEX:
      return 5;
    case proto::FN_LOG:
    case proto::FN_LOG1P:
    case proto::FN_TANH:
    case proto::FN_SIGMOID:
    case proto::FN_ERF:
    case proto::FN_SIN:
    case proto::FN_COS:
      return 8;
    case proto::FN_RANDOM_UNIFORM:
      return 15;
    case proto::FN_POW:
    case proto::FN_REMAINDER:
    case proto::FN_RANDOM_NORMAL:
      return 50;
    default:
      return 1;
  }
}

DType ProductType(DType a, DType b) { return SizeOf(a) >= SizeOf(b) ? a : b; }

double FlopsPerSecond(DType operands, const DeviceSpec& device) {
  if (operands == DType::kFloat32) return device.flops_per_second;
  const bool takes_bytes = SizeOf(operands) == 1 && device.fp8_flops_per_second > 0;
  return takes_bytes ? device.fp8_flops_per_second : device.bf16_flops_per_second;
}

KernelWork WorkOf(const Kernel& kernel, const DeviceSpec& device) {
  KernelWork work = ArithmeticOf(kernel, device);
  for (const auto& [place, access] : AccessesOf(kernel, device)) {
    work.bytes += access.read + access.written;
  }
  return work;
}

double UsefulFlops(const Kernel& kernel) {
  if (kernel.has_matmul()) return 2 * Elements(kernel.outputs(0)) * Size(kernel.inputs(0), -1);
  if (IsRouted(kernel)) {
    const RoutedShape shape(kernel);
    return 2 * static_cast<double>(shape.slots()) * Size(shape.weights, 1) * Size(shape.weights, 2);
  }
  if (kernel.has_attention() || kernel.has_attention_gradient()) {
    const AttentionViews views(kernel);
    return (views.is_gradient() ? 4 : 2) * Size(views.q, 0) * Size(views.q, 1) * Size(views.q, 2) *
           Size(views.k, 2) * (Size(views.q, 3) + Size(views.v, 3)) *
           (views.options.causal() ? 0.5 : 1);
  }
  if (WindowOf(kernel) == nullptr || kernel.has_pooling() || kernel.has_pooling_gradient())
    return 0;
  const WindowedShape shape = WindowedShapeOf(kernel);
  return 2 * static_cast<double>(shape.batch * shape.positions()) *
         static_cast<double>(shape.groups * shape.input_channels * shape.output_channels) *
         static_cast<double>(shape.taps());
}

double SecondsOf(const KernelWork& work, const DeviceSpec& device) {
  const double products = work.flops / FlopsPerSecond(work.operands, device);
  const double pointwise = work.operations / device.pointwise_per_second;
  const double memory = (work.bytes - work.cached_bytes) / device.memory_bytes_per_second +
                        work.cached_bytes / device.cache_bytes_per_second;
  // A GPU has other threads to run while some wait for memory. A CPU's prefetcher hides part of the
  // wait behind pointwise work, whose addresses it can foresee.
  return device.is_cpu() ? products + std::hypot(pointwise, memory)
                         : std::max({products, pointwise, memory});
}

double CachedShare(const DeviceSpec& device, double distance) {
  const auto cache_bytes = static_cast<double>(device.cache_bytes);
  return distance <= cache_bytes ? 1 : cache_bytes / distance;
}

KernelSeconds ComputeSeconds(const proto::Task& task, const DeviceSpec& device, int64_t arena_bytes,
                             std::vector<double>* each) {
  CacheModel cache(device, arena_bytes);
  KernelSeconds seconds;
  for (const Kernel& kernel : task.kernels()) {
    if (each != nullptr) each->push_back(0);
    if (kernel.has_collective()) continue;
    KernelWork work = ArithmeticOf(kernel, device);
    cache.AddBytes(kernel, work);
    const double own = device.kernel_seconds + SecondsOf(work, device);
    if (each != nullptr) each->back() = own;
    const bool attends = kernel.has_attention() || kernel.has_attention_gradient();
    (attends ? seconds.attention : work.flops > 0 ? seconds.products : seconds.others) += own;
  }
  return seconds;
}

double BytesOf(const proto::View& view) {
  auto bytes = static_cast<double>(SizeOf(ToDType(view.type())));
  for (int dim = 0; dim < view.shape_size(); ++dim) {
    if (view.strides(dim) != 0 || view.shape(dim) == 0) bytes *= Size(view, dim);
  }
  return bytes;
}

}  // namespace pipeshard
