#include "pipeshard/runtime/transport/batch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "pipeshard/runtime/cpu/kernels/reduction.h"

namespace pipeshard {

void Destination::Fill(const std::byte* arriving) const {
  const auto& [own, dtype, op, own_is_first] = accumulation;
  if (own == nullptr) {
    std::copy_n(arriving, bytes.size(), bytes.data());
    return;
  }
  ReduceElements(dtype, op, own_is_first ? own : arriving, own_is_first ? arriving : own,
                 bytes.data(), std::ssize(bytes) / SizeOf(dtype));
}

Destination BatchCursor::Take(size_t limit) {
  Destination part = {messages.front().subspan(offset, limit)};
  if (accumulates()) {
    part.accumulation = accumulations.front();
    part.accumulation.own += offset;
  }
  offset += part.bytes.size();
  if (offset == messages.front().size()) {
    messages.remove_prefix(1);
    if (!accumulations.empty()) accumulations.remove_prefix(1);
    offset = 0;
  }
  return part;
}

absl::Status SizeMismatch(uint64_t sent, uint64_t expected) {
  return absl::FailedPreconditionError(
      absl::StrCat("a message of ", sent, " bytes met a receive of ", expected, " bytes"));
}

}  // namespace pipeshard
