#pragma once

#include "pipeshard/runtime/cuda/kernels/elementwise/source.h"
#include "pipeshard/runtime/cuda/kernels/kernel.h"

namespace pipeshard::cuda {

// Compiles and loads the source that was written for that kernel.
Prepared PrepareProgram(const proto::Kernel& elementwise, ProgramSource source,
                        const KernelContext& context);

}  // namespace pipeshard::cuda
