// The families that work along rows. Each turns a kernel's views into its launcher's operands.
#include <algorithm>

#include "pipeshard/plan/backends/cuda_paths.h"
#include "pipeshard/plan/backends/cuda_row_scratch.h"
#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/kernels/routed_shape.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"
#include "pipeshard/runtime/cuda/kernels/families.h"
#include "pipeshard/runtime/cuda/kernels/rows/list_tokens.h"
#include "pipeshard/runtime/cuda/kernels/rows/lookup.h"
#include "pipeshard/runtime/cuda/kernels/rows/norm_gradients.h"
#include "pipeshard/runtime/cuda/kernels/rows/normalize.h"
#include "pipeshard/runtime/cuda/kernels/rows/reduce.h"
#include "pipeshard/runtime/cuda/kernels/rows/routing.h"

namespace pipeshard::cuda {
namespace {

using proto::Kernel;

// The indices or classes that a kernel may be given, and where its tile of them begins.
struct IndexRange {
  int64_t size = 0;
  int64_t tile_begin = 0;
};

IndexRange RangeOf(const Kernel& kernel, const MeshPlace& place, int64_t held) {
  const proto::Tiles* tiles = TilesOf(kernel);
  return tiles == nullptr ? IndexRange{held, 0}
                          : IndexRange{tiles->size(), place.Tile(*tiles).begin};
}

// One launch of a kernel.
struct Call {
  Floats Of(const proto::View& view) const {
    return {arguments.Start(view), view.type() == proto::BFLOAT16};
  }
  Floats Input(int i) const { return Of(kernel.inputs(i)); }
  Floats Output(int i) const { return Of(kernel.outputs(i)); }
  const int64_t* Integers(int i) const { return static_cast<const int64_t*>(Input(i).data); }

  const Kernel& kernel;
  const KernelArguments& arguments;
  IndexRange range;
};

bool WritesNothing(const Kernel& kernel) {
  return std::ranges::all_of(
      kernel.outputs(), [](const proto::View& view) { return NumElements(view.shape()) == 0; });
}

class RowKernel final : public CudaKernel {
 public:
  using Launcher = cudaError_t (*)(const Call&);

  RowKernel(Launcher launcher, const Kernel& kernel, IndexRange range = {})
      : launcher_(WritesNothing(kernel) ? nullptr : launcher), kernel_(kernel), range_(range) {}

  absl::Status Launch(const KernelArguments& arguments) const override {
    if (launcher_ == nullptr) return absl::OkStatus();
    return Check(launcher_({kernel_, arguments, range_}), "a launch");
  }

  absl::Status DescribeFault(const Fault& fault) const override {
    const bool looks_up = kernel_.has_gather() || kernel_.has_scatter_add() || IsRouted(kernel_);
    return InvalidArgument("'", kernel_.name(), looks_up ? "': index " : "': label ", fault.value,
                           " is out of range for ", range_.size,
                           looks_up ? " entries" : " classes");
  }

 private:
  Launcher launcher_;
  Kernel kernel_;
  IndexRange range_;
};

cudaError_t ReduceInPieces(Reduction reduction, const Call& call, int output = 0) {
  reduction.result = call.Output(output);
  reduction.accumulate = call.kernel.accumulate();
  const int64_t pieces = CudaReductionPieces(reduction.outer, reduction.n, reduction.inner);
  return LaunchReduction(reduction, pieces, call.arguments.scratch, call.arguments.stream);
}

Reduction::Kind KindOf(const proto::Reduce& reduce) {
  if (reduce.kind() == proto::Reduce::MAX) return Reduction::kMax;
  if (reduce.kind() == proto::Reduce::MAX_ABS) return Reduction::kMaxAbs;
  return reduce.kind() == proto::Reduce::SUM ? Reduction::kSum : Reduction::kSumOfSquares;
}

cudaError_t CallReduce(const Call& call) {
  const auto& shape = call.kernel.inputs(0).shape();
  return ReduceInPieces({.kind = KindOf(call.kernel.reduce()),
                         .x = call.Input(0),
                         .outer = shape[0],
                         .n = shape[1],
                         .inner = shape[2]},
                        call);
}

cudaError_t CallScan(const Call& call) {
  const proto::View& x = call.kernel.inputs(0);
  return LaunchScan({.x = call.Input(0),
                     .sums = call.Output(0),
                     .holds_integers = x.type() == proto::INT64,
                     .reverse = call.kernel.scan().reverse(),
                     .outer = x.shape(0),
                     .n = x.shape(1),
                     .inner = x.shape(2)},
                    call.arguments.stream);
}

// Sums the terms of a norm's dscale, or else of its dbias, into that output.
cudaError_t SumOverRows(const Call& call, bool of_scale, int output) {
  const auto& shape = call.kernel.inputs(0).shape();
  return ReduceInPieces({.kind = of_scale ? Reduction::kScaleGradient : Reduction::kSum,
                         .x = call.Input(of_scale ? 1 : 0),
                         .dy = call.Input(0),
                         .statistics = call.Input(3),
                         .outer = 1,
                         .n = shape[0],
                         .inner = shape[1]},
                        call, output);
}

cudaError_t CallNormInputGradient(const Call& call) {
  const Kernel& kernel = call.kernel;
  const NormRows norm = {.rows = kernel.inputs(0).shape(0),
                         .width = kernel.inputs(0).shape(1),
                         .x = call.Input(1),
                         .dy = call.Input(0),
                         .scale = call.Input(2),
                         .statistics = call.Input(3),
                         .addend = kernel.inputs_size() > 4 ? call.Input(4) : Floats(),
                         .result = call.Output(0),
                         .subtract_mean = kernel.norm_input_gradient().subtract_mean()};
  const int sums = kernel.outputs_size() - 1;
  if (FitsOnePass(norm) && UsesFastPath("fused-norms")) {
    const auto sum = [&](int i) {
      return i <= sums ? static_cast<float*>(call.Output(i).data) : nullptr;
    };
    return LaunchNormGradients({norm, sums, sum(1), sum(2), kernel.accumulate(),
                                reinterpret_cast<float*>(call.arguments.scratch)},
                               call.arguments.stream);
  }
  cudaError_t error = LaunchNormInputGradient(norm, call.arguments.stream);
  for (int output = 1; output <= sums && error == cudaSuccess; ++output) {
    error = SumOverRows(call, /*of_scale=*/output == 1, output);
  }
  return error;
}

cudaError_t CallNorm(const Call& call) {
  const Kernel& kernel = call.kernel;
  const auto& shape = kernel.inputs(0).shape();
  if (kernel.has_norm_scale_gradient()) return SumOverRows(call, /*of_scale=*/true, 0);
  if (kernel.has_norm_input_gradient()) return CallNormInputGradient(call);
  return LaunchNorm({.rows = shape[0],
                     .width = shape[1],
                     .x = call.Input(0),
                     .scale = call.Input(1),
                     .bias = kernel.inputs_size() > 2 ? call.Input(2) : Floats(),
                     .statistics = call.Output(1),
                     .result = call.Output(0),
                     .epsilon = kernel.norm().epsilon(),
                     .subtract_mean = kernel.norm().subtract_mean()},
                    call.arguments.stream);
}

cudaError_t CallSoftmax(const Call& call) {
  const auto& shape = call.kernel.inputs(0).shape();
  SoftmaxRows softmax = {.rows = shape[0],
                         .width = shape[1],
                         .gap = RowStride(call.kernel.inputs(0)) - shape[1],
                         .x = call.Input(0),
                         .result = call.Output(0)};
  if (call.kernel.has_softmax()) return LaunchSoftmax(softmax, call.arguments.stream);
  if (call.kernel.has_log_sum_exp()) return LaunchLogSumExp(softmax, call.arguments.stream);
  softmax.dy = call.Input(0);
  softmax.x = call.Input(1);
  return LaunchSoftmaxGradient(softmax, call.arguments.stream);
}

// The gradient has one more input, before the others.
int LogitsInput(const Kernel& kernel) { return kernel.has_cross_entropy() ? 0 : 1; }

cudaError_t CallCrossEntropy(const Call& call) {
  const int logits = LogitsInput(call.kernel);
  const auto& shape = call.kernel.inputs(logits).shape();
  CrossEntropyRows loss = {.rows = shape[0],
                           .width = shape[1],
                           .gap = RowStride(call.kernel.inputs(logits)) - shape[1],
                           .logits = call.Input(logits),
                           .labels = call.Integers(logits + 1),
                           .log_sums = call.Input(logits + 2),
                           .result = call.Output(0),
                           .first_class = call.range.tile_begin,
                           .classes = call.range.size,
                           .ignored_label = kIgnoredLabel,
                           .fault = call.arguments.fault};
  if (call.kernel.has_cross_entropy()) return LaunchCrossEntropy(loss, call.arguments.stream);
  loss.dlosses = call.Input(0);
  return LaunchCrossEntropyGradient(loss, call.arguments.stream);
}

const proto::View& RowsOf(const Kernel& kernel) {
  return kernel.has_gather() ? kernel.outputs(0) : kernel.inputs(0);
}

const proto::View& TableOf(const Kernel& kernel) {
  return kernel.has_gather() ? kernel.inputs(0) : kernel.outputs(0);
}

Lookup SizesOfLookup(const Kernel& kernel, IndexRange range) {
  const proto::Indexing& indexing = kernel.has_gather() ? kernel.gather() : kernel.scatter_add();
  return {.groups = RowsOf(kernel).shape(0),
          .count = RowsOf(kernel).shape(1),
          .width = RowsOf(kernel).shape(2),
          .tables = TableOf(kernel).shape(0),
          .held = TableOf(kernel).shape(1),
          .lists = kernel.inputs(1).shape(0),
          .tile_begin = range.tile_begin,
          .length = range.size,
          .wrap_negative = indexing.wrap_negative()};
}

cudaError_t CallLookup(const Call& call) {
  const Kernel& kernel = call.kernel;
  cudaStream_t stream = call.arguments.stream;
  Lookup lookup = SizesOfLookup(kernel, call.range);
  lookup.rows = call.Of(RowsOf(kernel));
  lookup.table = call.Of(TableOf(kernel));
  lookup.indices = call.Integers(1);
  lookup.fault = call.arguments.fault;
  if (kernel.has_gather())
    return LaunchGather(lookup, SizeOf(ToDType(RowsOf(kernel).type())), stream);
  if (!kernel.accumulate()) {
    const size_t bytes = NumElements(TableOf(kernel).shape()) * sizeof(float);
    if (const cudaError_t error = cudaMemsetAsync(lookup.table.data, 0, bytes, stream))
      return error;
  }
  if (lookup.groups * lookup.count == 0) return cudaSuccess;
  return LaunchScatterAdd(lookup, call.arguments.scratch, stream);
}

// The plan was made without CUB, and so reserves only a bound.
absl::Status CheckSortSpace(const Lookup& lookup) {
  const int64_t rows = lookup.groups * lookup.count;
  if (rows == 0) return absl::OkStatus();
  size_t needed = 0;
  CUDA_TRY(MeasureSortSpace, lookup, &needed);
  const CudaScatterScratch layout(rows, lookup.width);
  const size_t reserved = layout.end - layout.sort_space;
  if (needed <= reserved) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("CUB needs ", needed, " bytes to sort ", rows,
                                          " indices, and the plan reserves ", reserved));
}

cudaError_t CallSort(const Call& call) {
  const proto::View& x = call.kernel.inputs(0);
  return LaunchSort({.x = call.Input(0),
                     .holds_integers = x.type() == proto::INT64,
                     .descending = call.kernel.sort().descending(),
                     .rows = x.shape(0),
                     .width = x.shape(1),
                     .count = call.kernel.outputs(0).shape(1),
                     .places = static_cast<int64_t*>(call.Output(0).data)},
                    call.arguments.stream);
}

// Its range is that of the ranks.
cudaError_t CallListTokens(const Call& call) {
  const auto& shape = call.kernel.inputs(0).shape();
  return LaunchListTokens({.choices = call.Integers(0),
                           .outer = shape[0],
                           .size = shape[1],
                           .inner = shape[2],
                           .k = shape[3],
                           .experts = call.kernel.list_tokens().experts(),
                           .ranks = call.range.size,
                           .rank = call.range.tile_begin,
                           .own = static_cast<int64_t*>(call.Output(0).data),
                           .own_length = NumElements(call.kernel.outputs(0).shape()),
                           .needed = static_cast<int64_t*>(call.Output(1).data),
                           .counts = static_cast<int64_t*>(call.Output(2).data)},
                          call.arguments.stream);
}

// Slots that are summed first get rows of their own in scratch, so that the order is fixed.
cudaError_t CallRouted(const Call& call) {
  const RoutedShape shape(call.kernel);
  const CudaRoutedScratch layout(shape.held(), shape.slots(), shape.sums_slots() ? shape.n() : 0);
  std::byte* const scratch = call.arguments.scratch;
  cudaStream_t stream = call.arguments.stream;
  const Floats y = shape.sums_slots() ? Floats{scratch + layout.terms} : call.Of(shape.y);
  const cudaError_t error =
      LaunchRouted({.x = {call.Of(shape.x), shape.SlotsOfARow(shape.x)},
                    .y = {y, shape.SlotsOfARow(shape.y)},
                    .weights = call.Of(shape.weights),
                    .expert_stride = shape.weights.strides(0),
                    .m_stride = shape.weights.strides(1),
                    .n_stride = shape.weights.strides(2),
                    .choices = call.Integers(2),
                    .slots = shape.slots(),
                    .m = shape.m(),
                    .n = shape.n(),
                    .tile_begin = call.range.tile_begin,
                    .held = shape.held(),
                    .experts = call.range.size,
                    .no_expert = kNoExpert,
                    .is_gradient = shape.is_gradient,
                    .accumulate = call.kernel.accumulate(),
                    .is_aligned = HasAlignedExperts(call.kernel) && UsesFastPath("expert-tiles"),
                    .fault = call.arguments.fault,
                    .begins = reinterpret_cast<int64_t*>(scratch),
                    .order = reinterpret_cast<int64_t*>(scratch + layout.order)},
                   stream);
  if (error != cudaSuccess || !shape.sums_slots()) return error;
  return LaunchReduction({.kind = Reduction::kSum,
                          .x = y,
                          .result = call.Output(0),
                          .outer = shape.tokens,
                          .n = shape.k,
                          .inner = shape.n()},
                         /*pieces=*/1, nullptr, stream);
}

}  // namespace

Prepared PrepareSort(const Kernel& kernel, const MeshPlace& /*place*/, KernelContext& /*context*/) {
  return std::make_unique<RowKernel>(CallSort, kernel);
}

Prepared PrepareListTokens(const Kernel& kernel, const MeshPlace& place,
                           KernelContext& /*context*/) {
  const MeshAxes axes = kernel.list_tokens().tokens().axes();
  return std::make_unique<RowKernel>(CallListTokens, kernel,
                                     IndexRange{place.GroupSize(axes), place.Rank(axes)});
}

Prepared PrepareRoutedProduct(const Kernel& kernel, const MeshPlace& place,
                              KernelContext& /*context*/) {
  return std::make_unique<RowKernel>(CallRouted, kernel,
                                     RangeOf(kernel, place, RoutedShape(kernel).held()));
}

Prepared PrepareReduce(const Kernel& kernel, const MeshPlace& /*place*/,
                       KernelContext& /*context*/) {
  return std::make_unique<RowKernel>(CallReduce, kernel);
}

Prepared PrepareScan(const Kernel& kernel, const MeshPlace& /*place*/, KernelContext& /*context*/) {
  return std::make_unique<RowKernel>(CallScan, kernel);
}

Prepared PrepareNorm(const Kernel& kernel, const MeshPlace& /*place*/, KernelContext& /*context*/) {
  return std::make_unique<RowKernel>(CallNorm, kernel);
}

Prepared PrepareSoftmax(const Kernel& kernel, const MeshPlace& /*place*/,
                        KernelContext& /*context*/) {
  return std::make_unique<RowKernel>(CallSoftmax, kernel);
}

Prepared PrepareCrossEntropy(const Kernel& kernel, const MeshPlace& place,
                             KernelContext& /*context*/) {
  const IndexRange range = RangeOf(kernel, place, kernel.inputs(LogitsInput(kernel)).shape(1));
  return std::make_unique<RowKernel>(CallCrossEntropy, kernel, range);
}

Prepared PrepareGather(const Kernel& kernel, const MeshPlace& place, KernelContext& /*context*/) {
  const IndexRange range = RangeOf(kernel, place, TableOf(kernel).shape(1));
  return std::make_unique<RowKernel>(CallLookup, kernel, range);
}

Prepared PrepareScatterAdd(const Kernel& kernel, const MeshPlace& place,
                           KernelContext& /*context*/) {
  const IndexRange range = RangeOf(kernel, place, TableOf(kernel).shape(1));
  RETURN_IF_ERROR(CheckSortSpace(SizesOfLookup(kernel, range)));
  return std::make_unique<RowKernel>(CallLookup, kernel, range);
}

}  // namespace pipeshard::cuda
