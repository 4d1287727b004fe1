#include "pipeshard/runtime/cpu/communicator.h"

#include "pipeshard/base/numeric.h"
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/algorithms/operations.h"

namespace pipeshard {
namespace {

constexpr int kChunksInLongestMessage = 16;

class CountedOperation final : public CpuOperation {
 public:
  CountedOperation(CpuCommunicator& communicator, const CountedAllToAll& exchange)
      : communicator_(communicator), exchange_(exchange) {}

  absl::StatusOr<Step> Advance() override {
    if (running_ == nullptr) {
      const size_t counts = size_t{2} * communicator_.peers().size();
      ASSIGN_OR_RETURN(const Collective collective, exchange_.With({exchange_.counts, counts}));
      running_ = communicator_.PrepareBatch({collective});
    }
    ASSIGN_OR_RETURN(const Step step, running_->Advance());
    if (step == Step::kFinished) running_.reset();
    return step;
  }

  bool computes() const override { return false; }
  std::string MissingRanks() const override {
    return running_ == nullptr ? "" : running_->MissingRanks();
  }

 private:
  CpuCommunicator& communicator_;
  const CountedAllToAll exchange_;
  std::unique_ptr<BatchOperation> running_;
};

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

std::unique_ptr<Operation> CpuCommunicator::PrepareCounted(const CountedAllToAll& exchange) {
  return std::make_unique<CountedOperation>(*this, exchange);
}

std::unique_ptr<BatchOperation> CpuCommunicator::PrepareBatch(absl::Span<const Collective> batch) {
  return std::make_unique<BatchOperation>(
      peers_, ScheduleBatch(RankSchedule(topology_, options_, staging_.get()), batch),
      SignaturesOf(batch), RoundUp(options_.chunk_bytes * kChunksInLongestMessage, kCutBytes));
}

}  // namespace pipeshard
