#pragma once

#include <memory>

#include "pipeshard/runtime/cpu/cpu_operation.h"
#include "pipeshard/runtime/cpu/peers.h"

namespace pipeshard {

// Communicator::PrepareAllReduce, receiving into `staging` at most its size at a time. Up to
// `small_bytes` it takes about log2(ranks) rounds. Past that it goes round a ring, where a rank
// sends less than twice its values, however many ranks there are.
std::unique_ptr<CpuOperation> PrepareCpuAllReduce(Peers& peers, absl::Span<float> values,
                                                  bool contributes, absl::Span<float> staging,
                                                  int64_t small_bytes);

}  // namespace pipeshard
