#include "pipeshard/runtime/cuda/stream.h"

#include <nvtx3/nvToolsExt.h>

#include <cmath>
#include <utility>

#include "pipeshard/base/check.h"
#include "pipeshard/runtime/cuda/driver/check.h"

namespace pipeshard::cuda {
namespace {

using Kind = CudaOperation::Kind;
using Step = CudaOperation::Step;

template <typename T>
absl::StatusOr<T> Named(const CudaStream::Entry& entry, absl::StatusOr<T> result) {
  return entry.name == nullptr ? result : At(*entry.name, std::move(result));
}

}  // namespace

CudaStream::CudaStream(int capacity, int64_t& next_ticket) : next_ticket_(next_ticket) {
  entries_.reserve(capacity);
}

absl::Status CudaStream::Open(Resources& resources, bool urgent) {
  ASSIGN_OR_RETURN(stream_, resources.CreateStream(urgent));
  for (Mark& mark : marks_) {
    ASSIGN_OR_RETURN(mark.plain, resources.CreateEvent());
    ASSIGN_OR_RETURN(mark.timed, resources.CreateEvent(/*timed=*/true));
  }
  return absl::OkStatus();
}

void CudaStream::Enqueue(Operation& operation, const std::string& name) {
  Push({.operation = &static_cast<CudaOperation&>(operation), .name = &name});
}

void CudaStream::Record(Event& event) {
  auto& own = static_cast<CudaEvent&>(event);
  own.stream = this;
  own.entry = cleared_entries_ + std::ssize(entries_);
  Push({});
}

void CudaStream::Wait(Event& event) { Push({.awaited = static_cast<CudaEvent&>(event)}); }

void CudaStream::TimeLast(Timing& timing) {
  entries_.back().timing = &timing;
  is_timed_ = true;
}

const CudaStream::Entry* CudaStream::unfinished() const {
  const size_t entry = is_ahead() ? marks_[retired_marks_ % kMarks].entry : next_;
  return entry < entries_.size() ? &entries_[entry] : nullptr;
}

absl::StatusOr<Step> CudaStream::Issue(int64_t first_transfer) {
  // A piece may need a mark before it and one after it.
  if (issued_marks_ - retired_marks_ + 2 > kMarks) return Step::kPolling;
  Entry& entry = entries_[next_];
  ASSIGN_OR_RETURN(const Step step, Named(entry, IssuePiece(first_transfer)));
  if (step != Step::kIssued) return step;
  entry.last_mark = issued_marks_ - 1;
  has_begun_ = false;
  ++next_;
  FindNextTransfer();
  return step;
}

absl::StatusOr<int> CudaStream::Retire(const TimeOrigin& origin) {
  int passed = 0;
  for (; is_ahead(); ++passed) {
    const Entry& entry = *unfinished();
    ASSIGN_OR_RETURN(const bool retired, Named(entry, RetireOne(origin)));
    if (!retired) break;
  }
  return passed;
}

void CudaStream::Clear() {
  cleared_entries_ += std::ssize(entries_);
  entries_.clear();
  next_ = next_transfer_ = 0;
  is_timed_ = false;
}

void CudaStream::Push(Entry entry) {
  PIPESHARD_CHECK(entries_.size() < entries_.capacity());
  entry.ticket = next_ticket_++;
  entries_.push_back(std::move(entry));
  FindNextTransfer();
}

int64_t CudaStream::TicketOf(size_t entry) const {
  return entry < entries_.size() ? entries_[entry].ticket : kNoTicket;
}

void CudaStream::FindNextTransfer() {
  for (; next_transfer_ < entries_.size(); ++next_transfer_) {
    const Entry& entry = entries_[next_transfer_];
    if (next_transfer_ >= next_ && entry.operation != nullptr && !entry.Is(Kind::kKernels)) return;
  }
}

absl::StatusOr<Step> CudaStream::IssuePiece(int64_t first_transfer) {
  const Entry& entry = entries_[next_];
  Timing* const timing = entry.timing;
  if (!std::exchange(has_begun_, true) && timing != nullptr) {
    RETURN_IF_ERROR(AddMark(&timing->begin));
  }
  if (entry.Is(Kind::kNcclTransfer) && entry.ticket > first_transfer) return Step::kBlocked;
  absl::StatusOr<Step> step;
  if (entry.operation != nullptr) {
    nvtxRangePushA(entry.name->c_str());
    step = entry.operation->Advance(stream_);
    nvtxRangePop();
  } else {
    step = IssueWait(entry.awaited);
  }
  if (!step.ok() || *step == Step::kBlocked || *step == Step::kPolling) return step;
  RETURN_IF_ERROR(AddMark(*step == Step::kIssued && timing != nullptr ? &timing->end : nullptr));
  return step;
}

// A record awaits nothing, and is only its mark.
absl::StatusOr<Step> CudaStream::IssueWait(const CudaEvent& awaited) {
  const CudaStream* const source = awaited.stream;
  if (source == nullptr || awaited.entry < source->cleared_entries_) return Step::kIssued;
  const size_t record = awaited.entry - source->cleared_entries_;
  if (record >= source->next_) return Step::kBlocked;
  const int64_t mark = source->entries_[record].last_mark;
  if (mark >= source->retired_marks_) {
    CUDA_TRY(cudaStreamWaitEvent, stream_, source->marks_[mark % kMarks].event(),
             cudaEventWaitDefault);
  }
  return Step::kIssued;
}

absl::Status CudaStream::AddMark(std::atomic<int64_t>* time) {
  Mark& mark = marks_[issued_marks_ % kMarks];
  mark.entry = next_;
  mark.time = time;
  CUDA_TRY(cudaEventRecord, mark.event(), stream_);
  ++issued_marks_;
  return absl::OkStatus();
}

absl::StatusOr<bool> CudaStream::RetireOne(const TimeOrigin& origin) {
  const Mark& mark = marks_[retired_marks_ % kMarks];
  ASSIGN_OR_RETURN(const bool is_reached, IsReached(mark.event()));
  if (!is_reached) return false;
  if (mark.time != nullptr) {
    float milliseconds = 0;
    CUDA_TRY(cudaEventElapsedTime, &milliseconds, origin.event, mark.event());
    *mark.time = origin.nanoseconds + std::llround(milliseconds * 1e6);
  }
  ++retired_marks_;
  return true;
}

}  // namespace pipeshard::cuda
