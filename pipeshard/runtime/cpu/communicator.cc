#include "pipeshard/runtime/cpu/communicator.h"

#include "pipeshard/base/numeric.h"
#include "pipeshard/runtime/algorithms/operations.h"

namespace pipeshard {
namespace {

constexpr int kChunksInLongestMessage = 16;

}  // namespace

CpuCommunicator::CpuCommunicator(Peers peers, const CommunicatorOptions& options)
    : options_(options),
      topology_(peers.spec()),
      // Left untouched, so that what no operation uses takes no memory.
      staging_(std::make_unique_for_overwrite<std::byte[]>(
          RankSchedule::StagingBytes(options, peers.size()))),
      peers_(std::move(peers)) {}

std::unique_ptr<Operation> CpuCommunicator::Prepare(absl::Span<const Collective> batch) {
  return PrepareBatch(batch);
}

std::unique_ptr<BatchOperation> CpuCommunicator::PrepareBatch(absl::Span<const Collective> batch) {
  return std::make_unique<BatchOperation>(
      peers_, ScheduleBatch(RankSchedule(topology_, options_, staging_.get()), batch),
      SignaturesOf(batch), RoundUp(options_.chunk_bytes * kChunksInLongestMessage, kCutBytes));
}

}  // namespace pipeshard
