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
  if (rank.links().is_asynchronous)
    mailbox_ = std::make_unique<Mailbox>(rank.PeersOf({spec.id + 2, spec.members, spec.rank}));
}

Group::~Group() { queue_->group = nullptr; }

const Prepared* Group::running() const {
  return queue_->entries.empty() ? nullptr : queue_->entries.front().batch.get();
}

const std::shared_ptr<Prepared>& Group::Prepare(absl::Span<const Collective> batch) {
  if (abort_.is_set()) Listen();
  static const std::shared_ptr<Prepared> kNone;
  if (communicator_ == nullptr) return kNone;
  for (const std::shared_ptr<Prepared>& prepared : recent_) {
    if (std::ranges::equal(prepared->batch, batch)) return prepared;
  }
  if (recent_.size() == kRecentBatches) recent_.pop_back();
  return recent_.emplace_front(std::make_shared<Prepared>(
      Prepared{{batch.begin(), batch.end()}, communicator_->PrepareBatch(batch)}));
}

// An error is final, so the next Advance meets it again.
bool Group::FinishesAtOnce(const Prepared* prepared) {
  if (prepared == nullptr || !queue_->entries.empty() || !closed_.ok()) return false;
  const absl::StatusOr<CpuOperation::Step> step = prepared->operation->Advance();
  return step.ok() && *step == CpuOperation::Step::kFinished;
}

bool Group::Advance() {
  if (IsInTrouble()) return communicator_ == nullptr;
  const absl::StatusOr<CpuOperation::Step> step = running()->operation->Advance();
  if (step.ok()) {
    if (*step == CpuOperation::Step::kFinished) queue_->Pop();
    return *step != CpuOperation::Step::kBlocked;
  }
  MeetError(At(NameOf(*running()), step.status()));
  return true;
}

void Group::Post(Letter letter) {
  if (abort_.is_set()) Listen();
  if (mailbox_ == nullptr) {
    *letter.ticket = {.finished = true, .status = queue_->error};
    return;
  }
  if (const absl::Status status = mailbox_->Post(std::move(letter)); !status.ok()) Fail(status);
}

bool Group::AdvanceLetters() {
  if (!has_letters()) return false;
  if (IsInTrouble()) return communicator_ == nullptr;
  const absl::StatusOr<bool> moved = mailbox_->Advance();
  if (!moved.ok()) MeetError(At(mailbox_->NameOfWait(), moved.status()));
  return moved.value_or(true);
}

bool Group::IsInTrouble() {
  if (!abort_.is_set() && closed_.ok()) return false;
  Listen();
  return true;
}

void Group::MeetError(const absl::Status& error) {
  if (absl::IsFailedPrecondition(error)) {
    Fail(error);
  } else {
    closed_ = error;
  }
}

std::vector<int> Group::Missing() const {
  return running() != nullptr ? running()->operation->Missing() : mailbox_->Missing();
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
  if (!stalled || !is_waiting()) return;
  monitor_.ReportWaiting(Missing());
  if (rank_.links().has_ended) monitor_.FindEnded(rank_.links().has_ended);
}

std::string Group::DescribeWait() const {
  if (!closed_.ok()) return std::string(closed_.message());
  std::vector<int> ranks = Missing();
  const std::vector<int> silent = monitor_.FindSilent(ranks);
  if (!silent.empty()) ranks = silent;
  const size_t shown = std::min(ranks.size(), kMaxRanksInMessage);
  return absl::StrCat(running() != nullptr ? NameOf(*running()) : mailbox_->NameOfWait(),
                      " waits for ", monitor_.peers().Names({ranks.data(), shown}),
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
  if (mailbox_ != nullptr) std::exchange(mailbox_, nullptr)->Fail(error);
  queue_->Fail(error);
}

void Group::Abort(absl::string_view reason) {
  abort_.Report(absl::AbortedError(absl::StrCat("aborted: ", reason)));
  rank_.Wake();
}

void Group::BeginLeaving() {
  Listen();
  if (has_letters() || std::ranges::any_of(queue_->entries, [](const auto& entry) {
        return entry.batch != nullptr;
      })) {
    Fail(absl::AbortedError("the communicator was destroyed with unfinished work"));
  }
  if (communicator_ != nullptr) monitor_.ReportLeaving(communicator_->peers());
}

bool Group::MayClose() {
  Listen();
  return monitor_.MayClose() || intervals_since_trouble_ > kGraceIntervals;
}

}  // namespace pipeshard::collectives::internal
