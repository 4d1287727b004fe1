// Stands in for the kernels in ThreadSanitizer's build, whose tests run only collectives.
#include <cstdlib>

#include "pipeshard/runtime/cpu/kernels/common/kernel.h"

namespace pipeshard {

std::unique_ptr<CpuKernel> PrepareCpuKernel(const proto::Kernel& /*kernel*/,
                                            const MeshPlace& /*place*/) {
  std::abort();
}

void PrepareThreadForKernels() {}

}  // namespace pipeshard
