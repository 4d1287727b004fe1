// Why these checks rule out deadlock: suppose that each mesh runs its list strictly in turn, and
// that a communication blocks until all partners are in it. The unfinished one with the lowest
// order is then next on every partner's list, because orders rise along each list; so it finishes.
// Streams only relax that strict turn, and a wait is always for an earlier record. Untagged
// messages meet the right partner because a group's operations share one stream on each mesh.
// A collective in a task needs no order of its own: its partners are at the same place of one list,
// and all groups of a mesh have their collectives in one order.
#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "pipeshard/plan/query/queries.h"
#include "pipeshard/plan/verify/support.h"
#include "pipeshard/plan/verify/verify.h"

namespace pipeshard {
namespace {

struct Participant {
  int64_t order;
  int mesh;
  int index;
  const proto::Instruction* instruction;
};

bool Communicates(const proto::Instruction& instruction) {
  return instruction.has_send() || instruction.has_receive() || instruction.has_all_reduce();
}

int GroupOf(const proto::Instruction& instruction) {
  return instruction.has_all_reduce() ? instruction.all_reduce().group()
                                      : TransferOf(instruction).group();
}

// Equal routes mean equal sizes.
bool Match(const proto::Instruction& left, const proto::Instruction& right) {
  const auto signature = [](const proto::Instruction& instruction) {
    return std::tuple(GroupOf(instruction), instruction.has_microbatch(), instruction.microbatch(),
                      instruction.has_all_reduce(), instruction.all_reduce().count());
  };
  return signature(left) == signature(right) &&
         std::ranges::equal(TransferOf(left).parts(), TransferOf(right).parts(), {},
                            &proto::Transfer::Part::route, &proto::Transfer::Part::route);
}

absl::Status CheckPartners(const proto::Plan& plan, absl::Span<const Participant> partners) {
  const proto::Instruction& first = *partners.front().instruction;
  for (const Participant& partner : partners.subspan(1)) {
    if (!Match(*partner.instruction, first)) {
      return InvalidArgument("it differs in kind, size or microbatch from its partner on mesh ",
                             partner.mesh, " (", Describe(plan, *partner.instruction), ")");
    }
  }
  // The partners are distinct members of the group, so only their number is left to check.
  if (std::ssize(partners) != plan.groups(GroupOf(first)).meshes_size()) {
    return InvalidArgument("it would deadlock: a partner never issues it");
  }
  return absl::OkStatus();
}

absl::Status AddParticipants(const proto::Plan& plan, const proto::Program& program, int mesh,
                             std::vector<Participant>& participants) {
  int64_t last_order = -1;
  std::map<int, int> stream_of_group;
  for (int i = 0; i < program.meshes(mesh).instructions_size(); ++i) {
    const proto::Instruction& instruction = program.meshes(mesh).instructions(i);
    if (!Communicates(instruction)) continue;
    if (instruction.order() <= last_order) {
      return InvalidArgument(DescribedPlace(plan, program, mesh, i),
                             ": it could deadlock: it breaks the issue order");
    }
    last_order = instruction.order();
    if (stream_of_group.try_emplace(GroupOf(instruction), instruction.stream()).first->second !=
        instruction.stream()) {
      return InvalidArgument(DescribedPlace(plan, program, mesh, i),
                             ": its group also uses another stream");
    }
    participants.push_back({instruction.order(), mesh, i, &instruction});
  }
  return absl::OkStatus();
}

absl::Status CheckProgram(const proto::Plan& plan, const proto::Program& program) {
  std::vector<Participant> all;
  for (int mesh = 0; mesh < program.meshes_size(); ++mesh) {
    RETURN_IF_ERROR(AddParticipants(plan, program, mesh, all));
  }
  std::ranges::stable_sort(all, {}, &Participant::order);
  for (size_t begin = 0, end = 0; begin < all.size(); begin = end) {
    const Participant& first = all[begin];
    while (end < all.size() && all[end].order == first.order) ++end;
    const absl::Status status = CheckPartners(plan, {&first, end - begin});
    if (!status.ok()) return At(DescribedPlace(plan, program, first.mesh, first.index), status);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status VerifyOrder(const proto::Plan& plan) {
  for (const proto::Program& program : plan.programs()) {
    RETURN_IF_ERROR(CheckProgram(plan, program));
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
