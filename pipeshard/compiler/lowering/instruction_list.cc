#include "pipeshard/compiler/lowering/instruction_list.h"

#include <algorithm>

namespace pipeshard {

void InstructionList::Add(proto::Instruction instruction, const std::vector<BufferUse>& uses) {
  const int stream = instruction.stream();
  const int mark = static_cast<int>(entries_.size()) + 1;
  Marks needed = {};
  for (const BufferUse& use : uses) {
    History& history = buffers_[use.buffer];
    const Marks& earlier = use.writes ? history.uses : history.writes;
    for (int other = 0; other < kMaxStreams; ++other) {
      needed[other] = std::max(needed[other], earlier[other]);
    }
    history.uses[stream] = mark;
    if (use.writes) history.writes[stream] = mark;
  }
  Entry entry = {std::make_unique<proto::Instruction>(std::move(instruction))};
  for (int other = 0; other < kMaxStreams; ++other) {
    if (other == stream || needed[other] <= awaited_[stream][other]) continue;
    awaited_[stream][other] = needed[other];
    entry.waits.push_back(needed[other] - 1);
    entries_[needed[other] - 1].is_awaited = true;
  }
  entries_.push_back(std::move(entry));
}

void InstructionList::MoveTo(proto::MeshProgram& program) && {
  for (int index = 0; index < std::ssize(entries_); ++index) {
    Entry& entry = entries_[index];
    const proto::Instruction& own = *entry.instruction;
    const auto add_beside = [&]() -> proto::Instruction& {
      proto::Instruction& beside = *program.add_instructions();
      beside.set_stream(own.stream());
      if (own.has_microbatch()) beside.set_microbatch(own.microbatch());
      return beside;
    };
    for (int event : entry.waits) add_beside().set_wait(event);
    program.mutable_instructions()->AddAllocated(entry.instruction.release());
    if (entry.is_awaited) add_beside().set_record(index);
  }
}

}  // namespace pipeshard
