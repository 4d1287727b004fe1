// Why these checks rule out deadlock: suppose that each mesh runs its list strictly in turn, and
// that a communication blocks until all partners are in it. The unfinished one with the lowest
// order is then next on every partner's list, because orders rise along each list; so it finishes.
// Streams only relax that strict turn, and a wait is always for an earlier record. Untagged
// messages meet the right partner because a group's operations share one stream on each mesh.
// A collective in a task needs no order of its own: its partners are at the same place of one list.
#include <map>
#include <vector>

#include "pipeshard/plan/queries.h"
#include "pipeshard/plan/verify.h"
#include "pipeshard/plan/verify_support.h"

namespace pipeshard {
namespace {

struct Participant {
  int mesh;
  int index;
  const proto::Instruction* instruction;
};

const proto::Transfer& TransferOf(const proto::Instruction& instruction) {
  return instruction.has_send() ? instruction.send() : instruction.receive();
}

bool Communicates(const proto::Instruction& instruction) {
  return instruction.has_send() || instruction.has_receive() || instruction.has_all_reduce();
}

int GroupOf(const proto::Instruction& instruction) {
  return instruction.has_all_reduce() ? instruction.all_reduce().group()
                                      : TransferOf(instruction).group();
}

// Partners must have equal signatures. Equal routes mean equal sizes.
std::vector<int64_t> SignatureOf(const proto::Instruction& instruction) {
  std::vector<int64_t> signature = {GroupOf(instruction),
                                    instruction.has_microbatch() ? instruction.microbatch() : -1};
  if (instruction.has_all_reduce()) {
    signature.insert(signature.end(), {-1, instruction.all_reduce().count()});
  }
  for (const proto::Transfer::Part& part : TransferOf(instruction).parts()) {
    signature.push_back(part.route());
  }
  return signature;
}

absl::Status CheckPartners(const proto::Plan& plan, const std::vector<Participant>& partners) {
  const proto::Instruction& first = *partners.front().instruction;
  for (const Participant& partner : partners) {
    if (SignatureOf(*partner.instruction) != SignatureOf(first)) {
      return InvalidArgument("it differs in kind, size or microbatch from its partner on stage ",
                             partner.mesh, " (", Describe(plan, *partner.instruction), ")");
    }
  }
  // The partners are distinct members of the group, so only their number is left to check.
  if (std::ssize(partners) != plan.groups(GroupOf(first)).meshes_size()) {
    return InvalidArgument("it would deadlock: a partner never issues it");
  }
  return absl::OkStatus();
}

absl::Status CheckProgram(const proto::Plan& plan, const proto::Program& program) {
  const auto place = [&](const Participant& at) {
    return absl::StrCat(InstructionPlace(program, at.mesh, at.index), " (",
                        Describe(plan, *at.instruction), ")");
  };
  std::map<int64_t, std::vector<Participant>> by_order;
  for (int mesh = 0; mesh < program.meshes_size(); ++mesh) {
    int64_t last_order = -1;
    std::map<int, int> stream_of_group;
    for (int i = 0; i < program.meshes(mesh).instructions_size(); ++i) {
      const proto::Instruction& instruction = program.meshes(mesh).instructions(i);
      if (!Communicates(instruction)) continue;
      const Participant participant = {mesh, i, &instruction};
      if (instruction.order() <= last_order) {
        return InvalidArgument(place(participant),
                               ": it could deadlock: it breaks the issue order");
      }
      last_order = instruction.order();
      if (stream_of_group.emplace(GroupOf(instruction), instruction.stream()).first->second !=
          instruction.stream()) {
        return InvalidArgument(place(participant), ": its group also uses another stream");
      }
      by_order[instruction.order()].push_back(participant);
    }
  }
  for (const auto& [order, partners] : by_order) {
    const absl::Status status = CheckPartners(plan, partners);
    if (!status.ok()) return At(place(partners.front()), status);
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
