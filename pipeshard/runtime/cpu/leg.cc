#include "pipeshard/runtime/cpu/leg.h"

#include <algorithm>

#include "pipeshard/base/status.h"

namespace pipeshard {

Leg::Leg(Peers& peers, int peer, bool sending, int64_t most_bytes)
    : peers_(&peers),
      peer_(peer),
      sending_(sending),
      most_bytes_(most_bytes),
      end_(sending ? &peers.To(peer) : &peers.From(peer)) {}

void Leg::AddSignatures(absl::Span<const Signature> signatures) {
  if (signatures.empty()) return;
  const Signature* expected = nullptr;
  if (!sending_) expected = signatures_.emplace_back(signatures.begin(), signatures.end()).data();
  Signature* const wire = signatures_.emplace_back(signatures.begin(), signatures.end()).data();
  Add({reinterpret_cast<std::byte*>(wire), signatures.size() * sizeof(Signature)}, {}, expected);
}

void Leg::AddData(const std::byte* start, int64_t bytes, ReceiveAccumulation accumulation) {
  for (int64_t offset = 0; offset < bytes; offset += most_bytes_) {
    const int64_t size = std::min(most_bytes_, bytes - offset);
    Add(absl::MakeSpan(const_cast<std::byte*>(start) + offset, size), accumulation, nullptr);
    if (accumulation.own != nullptr) accumulation.own += size;
  }
}

void Leg::Add(absl::Span<std::byte> message, const ReceiveAccumulation& accumulation,
              const Signature* expected) {
  if (parcels_.empty() || expected != nullptr || parcels_.back().expected != nullptr ||
      parcels_.back().bytes >= most_bytes_) {
    parcels_.push_back({.first = messages_.size(), .expected = expected});
  }
  ++parcels_.back().count;
  parcels_.back().bytes += std::ssize(message);
  messages_.push_back(message);
  if (!sending_) accumulations_.push_back(accumulation);
}

void Leg::Start() {
  next_ = 0;
  StartParcel();
}

void Leg::StartParcel() {
  if (finished()) return;
  const Parcel& parcel = parcels_[next_];
  end_->Start(
      {messages_.data() + parcel.first, parcel.count},
      sending_ ? Accumulations() : Accumulations(&accumulations_[parcel.first], parcel.count));
}

absl::StatusOr<CpuOperation::Step> Leg::Advance() {
  using enum CpuOperation::Step;
  for (CpuOperation::Step step = kBlocked; !finished(); step = kMoved) {
    const absl::StatusOr<bool> arrived = end_->Poll();
    if (!arrived.ok()) return At(peers_->Name(peer_), arrived.status());
    if (!*arrived) return step;
    const Parcel& parcel = parcels_[next_];
    if (parcel.expected != nullptr) RETURN_IF_ERROR(Compare(parcel));
    Traffic& traffic = peers_->traffic(peer_);
    (sending_ ? traffic.sent_bytes : traffic.received_bytes) += parcel.bytes;
    ++next_;
    StartParcel();
    if (parcel.bytes >= most_bytes_ && !finished()) return kMoved;
  }
  return kFinished;
}

absl::Status Leg::Compare(const Parcel& parcel) const {
  const auto* const arrived = reinterpret_cast<const Signature*>(messages_[parcel.first].data());
  const auto* const end = arrived + parcel.bytes / sizeof(Signature);
  const auto [theirs, ours] = std::mismatch(arrived, end, parcel.expected);
  if (theirs == end) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the ranks disagree: ", peers_->Name(peers_->rank()), " calls ",
                   Describe(*ours, /*sending=*/false), ", but ", peers_->Name(peer_), " calls ",
                   Describe(*theirs, /*sending=*/true)));
}

}  // namespace pipeshard
