#include "pipeshard/runtime/cuda/kernels/attention/flash_attention.h"

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/shape.h"
#include "pipeshard/plan/backends/cuda_paths.h"
#include "pipeshard/plan/backends/cuda_scratch.h"

namespace pipeshard::cuda {

static_assert(kFlashMostWidth == kMostFlashWidth);

absl::StatusOr<std::unique_ptr<FlashKernel>> FlashKernel::Create(const proto::Kernel& kernel,
                                                                 const QueryPositions& positions) {
  // Positions and blocks are counted in 32 bits.
  constexpr int64_t kMostRows = int64_t{1} << 30;
  const AttentionViews views(kernel);
  if (std::max(views.q.shape(3), views.v.shape(3)) > kFlashMostWidth) {
    return absl::UnimplementedError(absl::StrCat("its heads are wider than ", kFlashMostWidth));
  }
  for (const proto::View* heads : {&views.q, &views.k}) {
    if (NumElements(heads->shape()) / heads->shape(3) > kMostRows) {
      return absl::UnimplementedError("it has over 2^30 rows");
    }
  }
  std::unique_ptr<FlashKernel> flash(new FlashKernel(kernel, positions));
  if (flash->scratch_bytes() <= CudaScratchBytes(kernel)) return flash;
  return absl::UnimplementedError("it needs more scratch than a plan has");
}

FlashKernel::FlashKernel(proto::Kernel kernel, const QueryPositions& positions)
    : kernel_(std::move(kernel)), views_(kernel_) {
  const auto size = [](const proto::View& view, int dim) {
    return static_cast<int>(view.shape(dim));
  };
  sizes_ = {.examples = size(views_.q, 0),
            .heads = size(views_.q, 1),
            .key_heads = size(views_.k, 1),
            .scale = views_.options.scale(),
            .mask = {size(views_.q, 2), size(views_.k, 2), views_.options.causal(), positions}};
  ScoreMask& mask = sizes_.mask;
  if (views_.bias != nullptr) {
    const auto& strides = views_.bias->strides();
    mask.strides = {strides[0], strides[1], strides[2], strides[3]};
    mask.examples = strides[0] == 0 ? 1 : sizes_.examples;
    mask.heads = strides[1] == 0 ? 1 : sizes_.heads;
  }
  const int64_t masks = int64_t{mask.examples} * mask.heads;
  const int64_t query_cells = CellsAlong(mask.queries);
  offsets_ = Take(masks * mask.queries * int64_t{sizeof(float)});
  prefixes_ = Take(masks * mask.queries * int64_t{sizeof(int)});
  cells_ = Take(masks * query_cells * CellsAlong(mask.keys));
  const int64_t summaries = query_cells * kCellSide * sizes_.examples * sizes_.heads;
  summaries_ = Take(views_.is_gradient() ? summaries * int64_t{sizeof(QuerySummary)} : 0);
}

absl::Status FlashKernel::Launch(const KernelArguments& arguments) const {
  if (views_.bias != nullptr) CUDA_TRY(LaunchMaskSurvey, MaskOf(arguments), arguments.stream);
  return LaunchSurveyed(arguments);
}

ScoreMask FlashKernel::MaskOf(const KernelArguments& arguments) const {
  ScoreMask mask = sizes_.mask;
  if (views_.bias == nullptr) return mask;
  mask.bias = {arguments.Start(*views_.bias), views_.bias->type() == proto::BFLOAT16};
  mask.offsets = reinterpret_cast<float*>(arguments.scratch + offsets_);
  mask.prefixes = reinterpret_cast<int*>(arguments.scratch + prefixes_);
  mask.cells = reinterpret_cast<Cell*>(arguments.scratch + cells_);
  return mask;
}

FlashAttention FlashKernel::OperandsOf(const KernelArguments& arguments) const {
  const auto rows = [&](const proto::View* view) -> HeadRows {
    if (view == nullptr) return {};
    return {reinterpret_cast<uint16_t*>(arguments.Start(*view)), view->strides(0), view->strides(1),
            view->strides(2), static_cast<int>(view->shape(3))};
  };
  FlashAttention attention = sizes_;
  attention.mask = MaskOf(arguments);
  attention.q = rows(&views_.q);
  attention.k = rows(&views_.k);
  attention.v = rows(&views_.v);
  attention.y = rows(views_.y);
  attention.dy = rows(views_.dy);
  attention.dq = rows(views_.dq);
  attention.dk = rows(views_.dk);
  attention.dv = rows(views_.dv);
  attention.summaries = reinterpret_cast<QuerySummary*>(arguments.scratch + summaries_);
  if (views_.statistics != nullptr) {
    attention.statistics = reinterpret_cast<float*>(arguments.Start(*views_.statistics));
  }
  return attention;
}

absl::Status FlashKernel::LaunchSurveyed(const KernelArguments& arguments) const {
  const auto launch = views_.is_gradient() ? LaunchFlashGradient : LaunchFlashAttention;
  return Check(launch(OperandsOf(arguments), arguments.stream), "launching attention");
}

int64_t FlashKernel::Take(int64_t bytes) {
  return std::exchange(scratch_bytes_, scratch_bytes_ + RoundUp(bytes, kCudaScratchAlignment));
}

}  // namespace pipeshard::cuda
