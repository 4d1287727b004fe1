// A GPU's end of a communicator that has CPU ranks too. To those it is a CPU rank. In an all-reduce
// the GPUs are an island: they reduce on NCCL, the first carries their result, and it broadcasts
// what it brings back.
#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/cpu/communicator.h"
#include "pipeshard/runtime/cuda/communicator_context.h"
#include "pipeshard/runtime/cuda/mixed/mixed_operation.h"

namespace pipeshard::cuda {
namespace {

CommunicatorSpec IslandOf(const CommunicatorSpec& spec) {
  CommunicatorSpec island = {.id = -1 - spec.id};
  for (int rank = 0; rank < std::ssize(spec.members); ++rank) {
    if (rank == spec.rank) island.rank = static_cast<int>(island.members.size());
    if (spec.members[rank].is_gpu) island.members.push_back(spec.members[rank]);
  }
  return island;
}

// The host divides an average, by the number of all ranks.
Collective ReductionToCarrier(Collective all_reduce) {
  all_reduce.kind = Collective::Kind::kReduce;
  all_reduce.peer = 0;
  if (all_reduce.op == ReduceOp::kAverage) all_reduce.op = ReduceOp::kSum;
  return all_reduce;
}

Collective InPlaceAtOutput(Collective collective, Collective::Kind kind) {
  collective.kind = kind;
  collective.peer = 0;
  collective.input = collective.output;
  return collective;
}

class MixedCommunicator final : public Communicator {
 public:
  MixedCommunicator(CommunicatorSpec spec, CommunicatorContext& context)
      : context_(context),
        island_spec_(IslandOf(spec)),
        host_(Peers(std::move(spec), context.local_transport(), context.host_options().network,
                    context.doorbell()),
              context.host_options().collectives) {}

  std::unique_ptr<Operation> Prepare(absl::Span<const Collective> batch) override {
    using Kind = Collective::Kind;
    MixedOperation::Parts parts = {.batch =
                                       StagedBatch(host_.peers().rank(), host_.peers().size())};
    std::vector<Collective> reductions;
    std::vector<Collective> broadcasts;
    for (const Collective& entry : batch) {
      if (entry.kind != Kind::kAllReduce || entry.count == 0 || island_spec_.members.size() == 1) {
        parts.batch.Add(entry);
        continue;
      }
      reductions.push_back(ReductionToCarrier(entry));
      broadcasts.push_back(InPlaceAtOutput(entry, Kind::kBroadcast));
      if (island_spec_.rank == 0) {
        parts.batch.Add(InPlaceAtOutput(entry, Kind::kAllReduce));
      } else {
        parts.batch.AddWithoutData(entry);
      }
    }
    if (!reductions.empty()) {
      if (island_ == nullptr) island_ = context_.CreateNcclCommunicator(island_spec_);
      parts.gather = island_->Prepare(reductions);
      parts.spread = island_->Prepare(broadcasts);
    }
    if (absl::Status reserved = ReserveStaging(parts.batch.bytes()); reserved.ok()) {
      parts.staging = staging_;
      parts.on_host = host_.PrepareBatch(parts.batch.OnHost(staging_.memory));
    } else {
      context_.FailLoading(At("the pinned memory for transfers with CPUs", reserved));
    }
    return std::make_unique<MixedOperation>(std::move(parts));
  }

  std::unique_ptr<Operation> PrepareCounted(const CountedAllToAll& /*exchange*/) override {
    context_.FailLoading(InvalidArgument("a counted all-to-all cannot span CPUs and GPUs"));
    return Prepare({});
  }

 private:
  // Earlier operations keep the memory that they have, so it grows in large steps.
  absl::Status ReserveStaging(int64_t bytes) {
    if (staging_.filled == nullptr) {
      ASSIGN_OR_RETURN(staging_.filled, context_.resources().CreateEvent());
    }
    if (bytes <= staging_.bytes) return absl::OkStatus();
    bytes = std::max(bytes, staging_.bytes + staging_.bytes / 2);
    ASSIGN_OR_RETURN(staging_.memory, context_.resources().AllocatePinned(bytes));
    staging_.bytes = bytes;
    return absl::OkStatus();
  }

  CommunicatorContext& context_;
  const CommunicatorSpec island_spec_;
  CpuCommunicator host_;
  std::unique_ptr<Communicator> island_;  // Null until an all-reduce needs it.
  Staging staging_;
};

}  // namespace

std::unique_ptr<Communicator> CreateMixedCommunicator(CommunicatorSpec spec,
                                                      CommunicatorContext& context) {
  return std::make_unique<MixedCommunicator>(std::move(spec), context);
}

}  // namespace pipeshard::cuda
