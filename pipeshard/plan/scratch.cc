#include "pipeshard/plan/scratch.h"

#include "pipeshard/base/numeric.h"

namespace pipeshard {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

// Padded copies of one head's keys and values, and of a block of queries and scores.
int64_t AttentionFloats(const proto::View& keys, const proto::View& values) {
  const int64_t length = RoundUp(keys.shape(2), kAttentionBlock);
  const int64_t widths =
      RoundUp(keys.shape(3), kAttentionBlock) + RoundUp(values.shape(3), kAttentionBlock);
  return length * widths + kAttentionBlock * (length + widths);
}

}  // namespace

int64_t CpuScratchBytes(const proto::Kernel& kernel) {
  switch (kernel.kind_case()) {
    case proto::Kernel::kElementwise:
      // A register of the widest type for each value, and a pointer to it.
      return (kernel.inputs_size() + kernel.elementwise().steps_size()) * (kElementwiseBlock + 1) *
             int64_t{sizeof(int64_t)};
    case proto::Kernel::kMatmul:
      return kMatMulPanelRows * kMatMulPanelColumns * kFloatBytes;
    case proto::Kernel::kAttention:
      return AttentionFloats(kernel.inputs(1), kernel.inputs(2)) * kFloatBytes;
    case proto::Kernel::kAttentionGradient:
      return 2 * AttentionFloats(kernel.inputs(2), kernel.inputs(3)) * kFloatBytes;
    default:
      return 0;
  }
}

}  // namespace pipeshard
