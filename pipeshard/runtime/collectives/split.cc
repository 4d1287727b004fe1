#include <algorithm>

#include "pipeshard/base/status.h"
#include "pipeshard/runtime/collectives.h"
#include "pipeshard/runtime/collectives/rank.h"

namespace pipeshard::collectives {
namespace {

struct Choice {
  int32_t color = 0;
  int32_t key = 0;
  int32_t rank = 0;
  int32_t free_number = 0;
};

constexpr int64_t kFields = sizeof(Choice) / sizeof(int32_t);

// Groups of different colors share no channel, so they can share a number.
CommunicatorSpec Select(const CommunicatorSpec& parent, std::vector<Choice> choices, int color) {
  std::ranges::stable_sort(choices, {}, &Choice::key);
  CommunicatorSpec spec;
  for (const Choice& choice : choices) {
    spec.id = std::max(spec.id, choice.free_number);
    if (choice.color != color) continue;
    if (choice.rank == parent.rank) spec.rank = static_cast<int>(spec.members.size());
    spec.members.push_back(parent.members[choice.rank]);
  }
  return spec;
}

}  // namespace

absl::StatusOr<Communicator> Communicator::Split(int color, int key) {
  internal::Rank& owner = group_->rank();
  const Choice own = {color, key, rank(), owner.free_number()};
  std::vector<Choice> choices(size());
  RETURN_IF_ERROR(
      AllGather({DType::kInt32, &own, kFields}, {DType::kInt32, choices.data(), kFields * size()})
          .Synchronize());
  Communicator child(owner.AddGroup(Select(group_->spec(), std::move(choices), color)));
  if (!owner.links().connect) return child;
  // Receivers must be open before senders connect, and a rank may connect its neighbours' senders.
  absl::Status status = Barrier();
  if (status.ok()) status = owner.links().connect();
  if (status.ok()) status = Barrier();
  if (status.ok()) return child;
  child.Abort(status.message());
  Abort(status.message());
  return status;
}

absl::StatusOr<Communicator> Communicator::Duplicate() { return Split(0); }

}  // namespace pipeshard::collectives
