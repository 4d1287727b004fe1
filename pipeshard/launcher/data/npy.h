// NumPy's .npy format, versions 1 to 3, for an array of numbers.
#pragma once

#include <cstdint>

#include "pipeshard/base/file.h"
#include "pipeshard/base/tensor.h"

namespace pipeshard {

// Numbers that follow each other in a file.
struct StoredArray {
  TensorType type;  // uint64 counts as int64. It has at least one dimension.
  int64_t offset = 0;
  bool is_big_endian = false;
  bool is_column_major = false;  // Fortran's order, in which the first index changes fastest.
};

// Reads and checks the header. It may be at most 64 KiB.
absl::StatusOr<StoredArray> ReadNpyHeader(const InputFile& file);

}  // namespace pipeshard
