#include "pipeshard/runtime/collectives/group.h"

#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/collectives/rank.h"

namespace pipeshard::collectives::internal {
namespace {

constexpr size_t kRecentBatches = 16;
// How long the news of a failure gets to arrive.
constexpr int kGraceIntervals = 4;
constexpr size_t kMaxRanksInMessage = 8;

std::string NameOf(const Prepared& prepared) {
  const std::vector<Collective>& batch = prepared.batch;
  if (batch.size() == 1) return std::string(NameOf(batch[0].kind));
  return absl::StrCat("a batch of ", batch.size(), " operations");
}

}  // namespace

Group::Group(Rank& rank, const CommunicatorSpec& spec)
    : rank_(rank),
      monitor_(rank.PeersOf({spec.id + 1, spec.members, spec.rank})),
      communicator_(std::make_unique<CpuCommunicator>(rank.PeersOf(spec), rank.links().options)) {
  communicator_->peers().OpenAll();
  queue_->group = this;
}

Group::~Group() { queue_->group = nullptr; }

const Prepared* Group::running() const {
  return queue_->entries.empty() ? nullptr : queue_->entries.front().batch.get();
}

std::shared_ptr<Prepared> Group::Prepare(absl::Span<const Collective> batch) {
  if (abort_.is_set()) Listen();
  if (communicator_ == nullptr) return nullptr;
  for (const std::shared_ptr<Prepared>& prepared : recent_) {
    if (std::ranges::equal(prepared->batch, batch)) return prepared;
  }
  if (recent_.size() == kRecentBatches) recent_.pop_back();
  return recent_.emplace_front(std::make_shared<Prepared>(
      Prepared{{batch.begin(), batch.end()}, communicator_->PrepareBatch(batch)}));
}

bool Group::Advance() {
  if (abort_.is_set() || !closed_.ok()) {
    Listen();
    return communicator_ == nullptr;
  }
  const absl::StatusOr<CpuOperation::Step> step = running()->operation->Advance();
  if (step.ok()) {
    if (*step == CpuOperation::Step::kFinished) queue_->Pop();
    return *step != CpuOperation::Step::kBlocked;
  }
  const absl::Status error = At(NameOf(*running()), step.status());
  if (absl::IsFailedPrecondition(error)) {
    Fail(error);
  } else {
    closed_ = error;
  }
  return true;
}

void Group::Listen() {
  if (abort_.is_set()) Fail(abort_.status());
  FailWith(monitor_.Poll(communicator_ == nullptr ? nullptr : &communicator_->peers()));
}

void Group::Watch(bool stalled) {
  monitor_.Age();
  Listen();
  if (!closed_.ok() || communicator_ == nullptr) ++intervals_since_trouble_;
  if (intervals_since_trouble_ > kGraceIntervals) Fail(closed_);
  if (stalled && running() != nullptr) monitor_.ReportWaiting(running()->operation->Missing());
}

std::string Group::DescribeWait() const {
  if (!closed_.ok()) return std::string(closed_.message());
  std::vector<int> ranks = running()->operation->Missing();
  const std::vector<int> silent = monitor_.FindSilent(ranks);
  if (!silent.empty()) ranks = silent;
  const size_t shown = std::min(ranks.size(), kMaxRanksInMessage);
  return absl::StrCat(NameOf(*running()), " waits for ",
                      monitor_.peers().Names({ranks.data(), shown}),
                      shown < ranks.size() ? " and others" : "",
                      silent.empty() ? ", but the ranks wait for each other"
                                     : ", which may have stopped or not called it");
}

void Group::Fail(const absl::Status& error) {
  FailWith(At(absl::StrCat("on rank ", spec().rank), error));
}

void Group::FailWith(const absl::Status& error) {
  if (error.ok() || communicator_ == nullptr) return;
  monitor_.ReportFailure(error);
  communicator_.reset();
  recent_.clear();
  queue_->Fail(error);
}

void Group::Abort(absl::string_view reason) {
  abort_.Report(absl::AbortedError(absl::StrCat("aborted: ", reason)));
  rank_.Wake();
}

void Group::BeginLeaving() {
  Listen();
  if (std::ranges::any_of(queue_->entries,
                          [](const auto& entry) { return entry.batch != nullptr; })) {
    Fail(absl::AbortedError("the communicator was destroyed with unfinished work"));
  }
  if (communicator_ != nullptr) monitor_.ReportLeaving(communicator_->peers());
}

bool Group::MayClose() {
  Listen();
  return monitor_.MayClose() || intervals_since_trouble_ > kGraceIntervals;
}

}  // namespace pipeshard::collectives::internal
