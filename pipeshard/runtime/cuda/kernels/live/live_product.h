// Products that leave out dead rows or terms, as plan/backends/cuda_live_rows.h lays out.
#pragma once

#include "pipeshard/plan/backends/cuda_live_rows.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"

namespace pipeshard::cuda {

// The layout must have sizes. The kernel can only be launched into a graph.
Prepared PrepareLiveProduct(const proto::Kernel& kernel, const CudaLiveRows& layout,
                            KernelContext& context);

}  // namespace pipeshard::cuda
