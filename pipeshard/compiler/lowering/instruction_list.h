// Collects one mesh's instructions, and orders its streams wherever they share a buffer.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/proto/plan.pb.h"

namespace pipeshard {

struct BufferUse {
  int buffer = 0;
  bool writes = false;
};

class InstructionList {
 public:
  // The instruction will see all earlier writes to its buffers, and disturb no earlier use.
  void Add(proto::Instruction instruction, const std::vector<BufferUse>& uses);
  // With the records and waits.
  void MoveTo(proto::MeshProgram& program) &&;

 private:
  // For each stream, a count of entries: those before it are meant.
  using Marks = std::array<int, kMaxStreams>;

  struct Entry {
    std::unique_ptr<proto::Instruction> instruction;
    absl::InlinedVector<int, 2> waits;  // For these entries, whose indices name their events.
    bool is_awaited = false;
  };
  struct History {
    Marks writes = {};
    Marks uses = {};
  };

  std::vector<Entry> entries_;
  std::map<int, History> buffers_;
  std::array<Marks, kMaxStreams> awaited_ = {};
};

}  // namespace pipeshard
