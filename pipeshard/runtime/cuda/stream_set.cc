#include "pipeshard/runtime/cuda/stream_set.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "pipeshard/base/clock.h"
#include "pipeshard/runtime/cuda/task.h"

namespace pipeshard::cuda {
namespace {

using Entry = CudaStream::Entry;
using Kind = CudaOperation::Kind;
using Step = CudaOperation::Step;

}  // namespace

CudaStream& StreamSet::Add(int capacity, absl::Status& error) {
  CudaStream& stream = streams_.emplace_back(capacity, next_ticket_);
  by_ticket_.push_back(&stream);
  error.Update(stream.Open(resources_, /*urgent=*/streams_.size() > 1));
  if (origin_.event == nullptr) {
    const absl::StatusOr<cudaEvent_t> event = resources_.CreateEvent(/*timed=*/true);
    error.Update(event.status());
    origin_.event = event.value_or(nullptr);
  }
  return stream;
}

// The host's clock is read first, so a time may be a few microseconds early, and is never late.
absl::Status StreamSet::Begin() {
  if (std::ranges::none_of(streams_, &CudaStream::is_timed)) return absl::OkStatus();
  origin_.nanoseconds = ClockNanoseconds();
  CUDA_TRY(cudaEventRecord, origin_.event, streams_.front().handle());
  CUDA_TRY(cudaEventSynchronize, origin_.event);
  return absl::OkStatus();
}

absl::StatusOr<Step> StreamSet::Advance() {
  ASSIGN_OR_RETURN(const bool retired, Retire());
  ASSIGN_OR_RETURN(const Step step, IssueOne());
  const std::string* running = nullptr;
  bool is_ahead = false;
  for (const CudaStream& stream : streams_) {
    if (!stream.is_ahead()) continue;
    is_ahead = true;
    if (stream.unfinished()->Is(Kind::kKernels)) running = stream.unfinished()->name;
  }
  running_.store(running, std::memory_order_release);
  if (step == Step::kIssued && !is_ahead) return Step::kIssued;
  if (step == Step::kMoved || retired) return Step::kMoved;
  return is_ahead ? Step::kPolling : step;
}

void StreamSet::Clear() {
  running_.store(nullptr, std::memory_order_release);
  for (CudaStream& stream : streams_) stream.Clear();
}

bool StreamSet::is_finished() const {
  return std::ranges::none_of(streams_, &CudaStream::unfinished);
}

std::string StreamSet::DescribeUnfinished() const {
  std::vector<const Entry*> entries;
  for (const CudaStream& stream : streams_) {
    const Entry* const entry = stream.unfinished();
    if (entry != nullptr && entry->operation != nullptr) entries.push_back(entry);
  }
  std::ranges::sort(entries, {}, &Entry::ticket);
  return absl::StrJoin(entries, "; ", [](std::string* out, const Entry* entry) {
    const std::string ranks = entry->operation->MissingRanks();
    absl::StrAppend(out, *entry->name, ranks.empty() ? " is unfinished" : " waits for ", ranks);
  });
}

absl::Status StreamSet::DescribeFault(const Fault& fault) const {
  for (const CudaStream& stream : streams_) {
    for (const Entry& entry : stream.entries()) {
      if (!entry.Is(Kind::kKernels)) continue;
      RETURN_IF_ERROR(
          At(*entry.name, static_cast<TaskOperation*>(entry.operation)->DescribeFault(fault)));
    }
  }
  return absl::InternalError("a fault was reported by no kernel that ran");
}

absl::StatusOr<bool> StreamSet::Retire() {
  int marks = 0;
  for (CudaStream& stream : streams_) {
    ASSIGN_OR_RETURN(const int passed, stream.Retire(origin_));
    marks += passed;
  }
  progress_.fetch_add(marks, std::memory_order_relaxed);
  return marks > 0;
}

// Gives kIssued if nothing was left to issue.
absl::StatusOr<Step> StreamSet::IssueOne() {
  std::ranges::sort(by_ticket_, {}, &CudaStream::ticket);
  int64_t first_transfer = CudaStream::kNoTicket;
  for (const CudaStream& stream : streams_) {
    first_transfer = std::min(first_transfer, stream.transfer_ticket());
  }
  Step outcome = Step::kIssued;
  for (CudaStream* stream : by_ticket_) {
    if (stream->ticket() == CudaStream::kNoTicket) break;
    ASSIGN_OR_RETURN(const Step step, stream->Issue(first_transfer));
    if (step == Step::kMoved || step == Step::kIssued) return Step::kMoved;
    if (outcome != Step::kPolling) outcome = step;
  }
  return outcome;
}

}  // namespace pipeshard::cuda
