#include "pipeshard/runtime/executor/instruction_name.h"

#include <optional>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "pipeshard/plan/query/queries.h"

namespace pipeshard {
namespace {

std::optional<int> StageOfPass(const proto::Plan& plan, const proto::Instruction& instruction) {
  if (!instruction.has_run()) return std::nullopt;
  const proto::TaskSet& set = plan.task_sets(instruction.run().task_set());
  return set.has_stage() ? std::optional(set.stage()) : std::nullopt;
}

// That of the pass which made what is sent, or which needs what is received.
std::optional<int> StageOfTransfer(const proto::Plan& plan, const proto::MeshProgram& program,
                                   int index) {
  const proto::Instruction& own = program.instructions(index);
  const proto::Transfer& transfer = own.has_send() ? own.send() : own.receive();
  if (transfer.parts().empty()) return std::nullopt;
  const int direction = own.has_send() ? -1 : 1;
  for (int next = index; next >= 0 && next < program.instructions_size(); next += direction) {
    const proto::Instruction& other = program.instructions(next);
    if (absl::c_linear_search(other.run().buffers(), transfer.parts(0).buffer())) {
      return StageOfPass(plan, other);
    }
  }
  return std::nullopt;
}

std::vector<int> StagesOfMesh(const proto::Plan& plan, MeshId mesh) {
  std::vector<int> stages;
  for (int stage = 0; stage < plan.stages_size(); ++stage) {
    if (MeshId(plan.stages(stage).mesh()) == mesh) stages.push_back(stage);
  }
  return stages;
}

}  // namespace

std::string NameInstruction(const proto::Plan& plan, MeshId mesh, const proto::MeshProgram& program,
                            int index) {
  const proto::Instruction& instruction = program.instructions(index);
  std::string name = Describe(plan, instruction);
  std::vector<int> stages = StagesOfMesh(plan, mesh);
  if (stages.empty()) return name;
  if (StageOfPass(plan, instruction)) return absl::StrCat(name, " (instruction ", index, ")");
  if (stages.size() > 1) {
    if (const std::optional<int> stage = StageOfTransfer(plan, program, index)) stages = {*stage};
  }
  return absl::StrCat(name, stages.size() == 1 ? " (stage " : " (stages ",
                      absl::StrJoin(stages, " and "), ", instruction ", index, ")");
}

}  // namespace pipeshard
