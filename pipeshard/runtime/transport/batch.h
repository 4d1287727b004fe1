#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "pipeshard/base/dtype.h"
#include "pipeshard/base/reduce_op.h"

namespace pipeshard {

// Messages in host memory, in order.
using Batch = absl::Span<const absl::Span<std::byte>>;

// Makes a receive reduce instead of copy: its message becomes op(own, arriving).
struct ReceiveAccumulation {
  // As long as the message, and may be the message itself. Null stands for a plain copy.
  const std::byte* own = nullptr;
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  bool own_is_first = true;  // Which operand it is, which decides among NaNs and zeros.
};

// One for each message of a batch, or none at all.
using Accumulations = absl::Span<const ReceiveAccumulation>;

// A message is cut only at multiples of this, so that no element is cut.
inline constexpr size_t kCutBytes = 8;

// Where the bytes of one part of a message go.
struct Destination {
  absl::Span<std::byte> bytes;
  ReceiveAccumulation accumulation;

  // Copies or accumulates bytes.size() bytes.
  void Fill(const std::byte* arriving) const;
};

// What is left of a batch.
struct BatchCursor {
  Batch messages;
  Accumulations accumulations;
  size_t offset = 0;  // Into the first message.

  bool empty() const { return messages.empty(); }
  bool accumulates() const { return !accumulations.empty() && accumulations[0].own != nullptr; }
  // Returns up to `limit` bytes of the first message, and moves past them.
  Destination Take(size_t limit);
};

absl::Status SizeMismatch(uint64_t sent, uint64_t expected);

}  // namespace pipeshard
