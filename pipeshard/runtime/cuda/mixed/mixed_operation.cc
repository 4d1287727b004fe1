#include "pipeshard/runtime/cuda/mixed/mixed_operation.h"

#include "pipeshard/runtime/cuda/driver/check.h"
#include "pipeshard/runtime/cuda/driver/resources.h"

namespace pipeshard::cuda {
namespace {

using Step = CudaOperation::Step;

absl::StatusOr<Step> AdvanceIfAny(Operation* operation, cudaStream_t stream) {
  if (operation == nullptr) return Step::kIssued;
  return static_cast<CudaOperation*>(operation)->Advance(stream);
}

}  // namespace

absl::StatusOr<Step> MixedOperation::Advance(cudaStream_t stream) {
  ASSIGN_OR_RETURN(const Step step, AdvancePhase(stream));
  if (step != Step::kIssued) return step;
  if (phase_ == Phase::kSpreading) {
    phase_ = Phase::kGathering;
    return Step::kIssued;
  }
  phase_ = static_cast<Phase>(static_cast<int>(phase_) + 1);
  return Step::kMoved;
}

absl::StatusOr<Step> MixedOperation::AdvancePhase(cudaStream_t stream) {
  switch (phase_) {
    case Phase::kGathering:
      return Gather(stream);
    case Phase::kCopying:
      return AwaitInputs();
    case Phase::kOnHost:
      return RunOnHost(stream);
    case Phase::kSpreading:
      break;
  }
  return AdvanceIfAny(parts_.spread.get(), stream);
}

// Even without inputs, the event says that the operation before has left the staging memory.
absl::StatusOr<Step> MixedOperation::Gather(cudaStream_t stream) {
  ASSIGN_OR_RETURN(const Step step, AdvanceIfAny(parts_.gather.get(), stream));
  if (step != Step::kIssued) return step;
  RETURN_IF_ERROR(parts_.batch.CopyInputs(parts_.staging.memory, stream));
  CUDA_TRY(cudaEventRecord, parts_.staging.filled, stream);
  return Step::kIssued;
}

absl::StatusOr<Step> MixedOperation::AwaitInputs() const {
  ASSIGN_OR_RETURN(const bool is_filled, IsReached(parts_.staging.filled));
  return is_filled ? Step::kIssued : Step::kPolling;
}

absl::StatusOr<Step> MixedOperation::RunOnHost(cudaStream_t stream) {
  ASSIGN_OR_RETURN(const CpuOperation::Step step, parts_.on_host->Advance());
  if (step == CpuOperation::Step::kBlocked) return Step::kBlocked;
  if (step == CpuOperation::Step::kMoved) return Step::kMoved;
  RETURN_IF_ERROR(parts_.batch.CopyOutputs(parts_.staging.memory, stream));
  return Step::kIssued;
}

std::string MixedOperation::MissingRanks() const {
  if (phase_ == Phase::kOnHost) return parts_.on_host->MissingRanks();
  return parts_.gather ? "the other GPUs of its group" : "";
}

}  // namespace pipeshard::cuda
