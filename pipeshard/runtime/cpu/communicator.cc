#include "pipeshard/runtime/cpu/communicator.h"

#include "pipeshard/base/numeric.h"
#include "pipeshard/runtime/cpu/all_reduce.h"
#include "pipeshard/runtime/cpu/exchange.h"

namespace pipeshard {

CpuCommunicator::CpuCommunicator(Peers peers, const AllReduceOptions& options)
    : options_(options), peers_(std::move(peers)) {}

std::unique_ptr<Operation> CpuCommunicator::PrepareExchange(absl::Span<const Message> sends,
                                                            absl::Span<const Message> receives) {
  return std::make_unique<Exchange>(peers_, sends, receives);
}

std::unique_ptr<Operation> CpuCommunicator::PrepareAllReduce(absl::Span<float> values,
                                                             bool contributes) {
  if (staging_.empty()) staging_.resize(CeilDiv(options_.chunk_bytes, sizeof(float)));
  return PrepareCpuAllReduce(peers_, values, contributes, absl::MakeSpan(staging_),
                             options_.small_bytes);
}

}  // namespace pipeshard
