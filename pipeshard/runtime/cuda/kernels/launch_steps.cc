#include "pipeshard/runtime/cuda/kernels/launch_steps.h"

#include <algorithm>
#include <numeric>

#include "pipeshard/plan/backends/cuda_scratch.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/kernels/strided_copy.h"

namespace pipeshard::cuda {
namespace {

constexpr int kScratchSlot = -1;

static_assert(kMostCopyAxes > kMaxRank);

class StepsKernel final : public CudaKernel {
 public:
  explicit StepsKernel(std::vector<LaunchStep> steps) : steps_(std::move(steps)) {}

  absl::Status Launch(const KernelArguments& arguments) const override {
    for (const LaunchStep& step : steps_) RETURN_IF_ERROR(step(arguments));
    return absl::OkStatus();
  }

 private:
  std::vector<LaunchStep> steps_;
};

CopiedType CopiedTypeOf(const proto::View& view) {
  if (view.type() == proto::FLOAT32) return CopiedType::kFloat32;
  if (view.type() == proto::BFLOAT16) return CopiedType::kBFloat16;
  return view.type() == proto::FLOAT8_E4M3 ? CopiedType::kE4M3 : CopiedType::kE5M2;
}

// As few as will do, but at least one, from the target's innermost outward.
std::vector<CopyAxis> AxesOf(const proto::View& source, const proto::View& target) {
  std::vector<CopyAxis> axes;
  for (int dim = 0; dim < target.shape_size(); ++dim) {
    if (target.shape(dim) == 1) continue;
    axes.push_back({target.shape(dim), source.strides(dim), target.strides(dim)});
  }
  if (axes.empty()) return {CopyAxis()};
  std::ranges::sort(axes, {}, &CopyAxis::target_stride);
  std::vector<CopyAxis> merged;
  for (const CopyAxis& axis : axes) {
    if (!merged.empty() && axis.source_stride == merged.back().size * merged.back().source_stride &&
        axis.target_stride == merged.back().size * merged.back().target_stride) {
      merged.back().size *= axis.size;
    } else {
      merged.push_back(axis);
    }
  }
  return merged;
}

// Whether one side of a copy consists of aligned runs along `axes[along]`.
bool HasRuns(const proto::View& view, int64_t CopyAxis::*stride, const std::vector<CopyAxis>& axes,
             size_t along) {
  if (along >= axes.size() || axes[along].*stride != 1 || axes[along].size % kCopyRun != 0) {
    return false;
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    if (i != along && axes[i].*stride % kCopyRun != 0) return false;
  }
  return AlignmentOfView(view) >= std::min<int64_t>(kCopyRun * SizeOf(ToDType(view.type())), 16);
}

// Makes each step along the axis pass `count` of its former steps.
void Coarsen(CopyAxis& axis, int64_t count) {
  axis = {axis.size / count, axis.source_stride * count, axis.target_stride * count};
}

StridedCopy PlanCopy(const proto::View& source, const proto::View& target) {
  StridedCopy copy = {.source_type = CopiedTypeOf(source), .target_type = CopiedTypeOf(target)};
  std::vector<CopyAxis> axes = AxesOf(source, target);
  const bool moves_bytes = SizeOf(ToDType(target.type())) == 1;
  const bool writes_runs = HasRuns(target, &CopyAxis::target_stride, axes, 0);
  if (writes_runs && !moves_bytes && HasRuns(source, &CopyAxis::source_stride, axes, 0)) {
    copy.unit = CopyUnit::kRun;
    Coarsen(axes[0], kCopyRun);
  } else if (writes_runs && moves_bytes && HasRuns(source, &CopyAxis::source_stride, axes, 1)) {
    copy.unit = CopyUnit::kTransposedBytes;
    copy.source_row_stride = axes[0].source_stride;
    copy.target_row_stride = axes[1].target_stride;
    Coarsen(axes[0], kCopyRun);
    Coarsen(axes[1], kCopyRun);
    // Four neighbouring threads read one sector of 32 bytes, so a warp wastes none on either side.
    CopyAxis neighbours = axes[1];
    neighbours.size = std::gcd(neighbours.size, 4);
    Coarsen(axes[1], neighbours.size);
    axes.insert(axes.begin(), neighbours);
  }
  for (const CopyAxis& axis : axes) {
    copy.axes[copy.rank++] = axis;
    copy.units *= axis.size;
  }
  return copy;
}

LaunchStep StepOfCopy(const proto::View& source, const proto::View& target,
                      const StridedCopy& planned) {
  return [source, target, planned](const KernelArguments& arguments) {
    StridedCopy copy = planned;
    copy.source = AddressOfView(source, arguments);
    copy.target = AddressOfView(target, arguments);
    return Check(LaunchStridedCopy(copy, arguments.stream), "a copy");
  };
}

}  // namespace

std::unique_ptr<CudaKernel> KernelOfSteps(std::vector<LaunchStep> steps) {
  return std::make_unique<StepsKernel>(std::move(steps));
}

LaunchStep StepOfKernel(std::shared_ptr<const CudaKernel> kernel) {
  return [kernel = std::move(kernel)](const KernelArguments& arguments) {
    return kernel->Launch(arguments);
  };
}

proto::View ViewOfScratch(int64_t offset, proto::ElementType type, const Shape& shape) {
  proto::View view;
  view.set_slot(kScratchSlot);
  view.set_offset(offset);
  view.set_type(type);
  view.mutable_shape()->Assign(shape.begin(), shape.end());
  for (const int64_t stride : DenseStrides(shape)) view.add_strides(stride);
  return view;
}

std::byte* AddressOfView(const proto::View& view, const KernelArguments& arguments) {
  return view.slot() == kScratchSlot ? arguments.scratch + view.offset() : arguments.Start(view);
}

int64_t AlignmentOfView(const proto::View& view, absl::Span<const int64_t> byte_steps) {
  int64_t alignment = view.slot() == kScratchSlot ? kCudaScratchAlignment : kBufferAlignment;
  for (const int64_t step : byte_steps) alignment = std::gcd(alignment, step);
  return std::gcd(alignment, view.offset());
}

proto::View Narrowed(proto::View view, int dim, int64_t first, int64_t count) {
  view.set_offset(view.offset() + first * view.strides(dim) * SizeOf(ToDType(view.type())));
  view.set_shape(dim, count);
  return view;
}

LaunchStep ZeroStep(const proto::View& view) {
  return [view, bytes = TypeOf(view).bytes()](const KernelArguments& arguments) -> absl::Status {
    if (bytes == 0) return absl::OkStatus();
    CUDA_TRY(cudaMemsetAsync, AddressOfView(view, arguments), 0, bytes, arguments.stream);
    return absl::OkStatus();
  };
}

LaunchStep CopyStep(const proto::View& source, const proto::View& target) {
  return StepOfCopy(source, target, PlanCopy(source, target));
}

LaunchStep AddStep(const proto::View& source, const proto::View& target) {
  StridedCopy copy = PlanCopy(source, target);
  copy.adds = true;
  return StepOfCopy(source, target, copy);
}

}  // namespace pipeshard::cuda
