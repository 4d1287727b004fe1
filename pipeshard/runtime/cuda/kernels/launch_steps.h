// Kernels that are a fixed list of launches, over views of their slots and of their scratch.
#pragma once

#include <functional>
#include <vector>

#include "pipeshard/base/shape.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"

namespace pipeshard::cuda {

using LaunchStep = std::function<absl::Status(const KernelArguments&)>;

std::unique_ptr<CudaKernel> KernelOfSteps(std::vector<LaunchStep> steps);
LaunchStep StepOfKernel(std::shared_ptr<const CudaKernel> kernel);

// A dense view, `offset` bytes into the scratch. Only this file's functions know its slot.
proto::View ViewOfScratch(int64_t offset, proto::ElementType type, const Shape& shape);
std::byte* AddressOfView(const proto::View& view, const KernelArguments& arguments);
// The largest power of two that is sure to divide that address, and every one of `byte_steps`.
int64_t AlignmentOfView(const proto::View& view, absl::Span<const int64_t> byte_steps = {});

proto::View Narrowed(proto::View view, int dim, int64_t first, int64_t count);

// The view must be dense.
LaunchStep ZeroStep(const proto::View& view);
// Between float views of one shape, with any strides. An 8-bit target takes only its own type.
LaunchStep CopyStep(const proto::View& source, const proto::View& target);
// The same, but it adds to the target, which has no 8-bit type.
LaunchStep AddStep(const proto::View& source, const proto::View& target);

}  // namespace pipeshard::cuda
