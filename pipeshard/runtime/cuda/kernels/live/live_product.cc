#include "pipeshard/runtime/cuda/kernels/live/live_product.h"

#include <algorithm>

#include "pipeshard/plan/kernels/kernel_check.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/cuda/driver/fast_paths.h"
#include "pipeshard/runtime/cuda/kernels/families.h"
#include "pipeshard/runtime/cuda/kernels/launch_steps.h"
#include "pipeshard/runtime/cuda/kernels/live/live_rows.h"
#include "pipeshard/runtime/cuda/kernels/switch.h"

namespace pipeshard::cuda {
namespace {

static_assert(LiveSurvey::kMostSizes == kCudaMostLiveSizes);

proto::View Swapped(proto::View matrix) {
  matrix.mutable_shape()->SwapElements(0, 1);
  matrix.mutable_strides()->SwapElements(0, 1);
  return matrix;
}

class BranchWriter {
 public:
  BranchWriter(const proto::Kernel& kernel, const CudaLiveRows& layout, KernelContext& context)
      : kernel_(kernel), layout_(layout), context_(context) {}

  // For the first `size` of the order, of which the last may be dead.
  absl::StatusOr<LaunchStep> Write(int64_t size) && {
    const bool skips_rows = kernel_.matmul().skips() == proto::MatMul::ROWS;
    for (int64_t first = 0; first < size; first += layout_.chunk) {
      const int64_t count = std::min(layout_.chunk, size - first);
      RETURN_IF_ERROR(skips_rows ? MultiplyRows(first, count) : MultiplyTerms(first, count));
    }
    if (skips_rows) FinishRows(size);
    return StepOfKernel(KernelOfSteps(std::move(steps_)));
  }

 private:
  absl::Status MultiplyRows(int64_t first, int64_t count) {
    const proto::View& result = kernel_.outputs(0);
    const proto::View rows =
        ViewOfScratch(layout_.other_copy, result.type(), {count, result.shape(1)});
    proto::Kernel part;
    *part.add_inputs() = Gather(kernel_.inputs(0), layout_.copy_of_a, first, count);
    *part.add_inputs() = kernel_.inputs(1);
    if (const proto::View* bias = ProductBias(kernel_)) *part.add_inputs() = *bias;
    *part.add_outputs() = rows;
    RETURN_IF_ERROR(Multiply(part));
    Move(&rows, result, /*gathers=*/false, first, count);
    return absl::OkStatus();
  }

  void FinishRows(int64_t size) {
    const proto::View& result = kernel_.outputs(0);
    Move(ProductBias(kernel_), result, /*gathers=*/false, size, result.shape(0) - size);
    if (const proto::View* addend = ProductAddend(kernel_))
      steps_.push_back(AddStep(*addend, result));
  }

  absl::Status MultiplyTerms(int64_t first, int64_t count) {
    proto::Kernel part;
    *part.add_inputs() =
        Swapped(Gather(Swapped(kernel_.inputs(0)), layout_.copy_of_a, first, count));
    *part.add_inputs() = Gather(kernel_.inputs(1), layout_.other_copy, first, count);
    *part.add_outputs() = kernel_.outputs(0);
    part.set_accumulate(kernel_.accumulate() || first > 0);
    return Multiply(part);
  }

  absl::Status Multiply(proto::Kernel& part) {
    part.set_name(kernel_.name());
    part.mutable_matmul();
    ASSIGN_OR_RETURN(auto product, PrepareWholeProduct(part, context_));
    steps_.push_back(StepOfKernel(std::move(product)));
    return absl::OkStatus();
  }

  proto::View Gather(const proto::View& matrix, int64_t offset, int64_t first, int64_t count) {
    proto::View copy = ViewOfScratch(offset, matrix.type(), {count, matrix.shape(1)});
    Move(&matrix, copy, /*gathers=*/true, first, count);
    return copy;
  }

  // The order picks the source's rows, or else the target's. A vector is every row, and no source
  // is zeros.
  void Move(const proto::View* source, const proto::View& target, bool gathers, int64_t first,
            int64_t count) {
    const int64_t element = SizeOf(ToDType(target.type()));
    const int64_t stride =
        source != nullptr && source->shape_size() == 2 ? source->strides(0) * element : 0;
    steps_.emplace_back([=, order = layout_.order,
                         from = source != nullptr ? std::optional(*source) : std::nullopt](
                            const KernelArguments& arguments) {
      const int* const rows = reinterpret_cast<int*>(arguments.scratch + order) + first;
      const RowMove move = {
          {from ? AddressOfView(*from, arguments) : nullptr, stride, gathers ? rows : nullptr},
          {AddressOfView(target, arguments), target.strides(0) * element, gathers ? nullptr : rows},
          count,
          target.shape(1) * element};
      return Check(LaunchRowMove(move, arguments.stream), "a copy of live rows");
    });
  }

  const proto::Kernel& kernel_;
  const CudaLiveRows& layout_;
  KernelContext& context_;
  std::vector<LaunchStep> steps_;
};

}  // namespace

Prepared PrepareLiveProduct(const proto::Kernel& kernel, const CudaLiveRows& layout,
                            KernelContext& context) {
  std::vector<LaunchStep> branches;
  for (const int64_t size : layout.sizes) {
    ASSIGN_OR_RETURN(branches.emplace_back(), BranchWriter(kernel, layout, context).Write(size));
  }
  ASSIGN_OR_RETURN(auto whole, PrepareWholeProduct(kernel, context));
  branches.push_back(StepOfKernel(std::move(whole)));
  ASSIGN_OR_RETURN(const Switch* chooser, context.Shared<Switch>());
  return KernelOfSteps(
      {[chooser, layout, live = *ProductLive(kernel),
        branches = std::move(branches)](const KernelArguments& arguments) -> absl::Status {
        LiveSurvey survey = {.live = reinterpret_cast<uint8_t*>(arguments.Start(live)),
                             .count = static_cast<int>(live.shape(0)),
                             .size_count = static_cast<int>(layout.sizes.size()),
                             .order = reinterpret_cast<int*>(arguments.scratch + layout.order),
                             .choice = reinterpret_cast<int*>(arguments.scratch + layout.choice)};
        std::ranges::copy(layout.sizes, survey.sizes);
        CUDA_TRY(LaunchLiveSurvey, survey, arguments.stream);
        return chooser->Capture(survey.choice, branches, arguments);
      }});
}

Prepared PrepareMatMul(const proto::Kernel& kernel, const MeshPlace& /*place*/,
                       KernelContext& context) {
  const CudaLiveRows layout(kernel);
  return !layout.sizes.empty() && UsesFastPath("graphs") && UsesFastPath("live-rows")
             ? PrepareLiveProduct(kernel, layout, context)
             : PrepareWholeProduct(kernel, context);
}

}  // namespace pipeshard::cuda
