// NumPy's .npy format, versions 1 to 3, for a flat array of integers.
#pragma once

#include <cstdint>

#include "pipeshard/base/dtype.h"
#include "pipeshard/base/file.h"

namespace pipeshard {

// Integers that follow each other in a file.
struct StoredTokens {
  DType dtype = DType::kUInt8;  // uint64 counts as int64.
  bool is_big_endian = false;
  int64_t offset = 0;
  int64_t count = 0;
};

// Reads and checks the header. It may be at most 64 KiB.
absl::StatusOr<StoredTokens> ReadNpyHeader(const InputFile& file);

}  // namespace pipeshard
