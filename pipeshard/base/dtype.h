#pragma once

#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"

namespace pipeshard {

// Element types. Devices compute in the first three, and may store floats in bfloat16 and the last
// two. The others occur in files and are converted.
// The numbers are stored in plans.
enum class DType : uint8_t {
  kFloat32 = 0,
  kInt64 = 1,
  kBool = 2,
  kFloat64 = 3,
  kFloat16 = 4,
  kBFloat16 = 5,
  kInt32 = 6,
  kInt16 = 7,
  kInt8 = 8,
  kUInt8 = 9,
  kUInt16 = 10,
  kUInt32 = 11,
  kFloat8E4M3 = 12,
  kFloat8E5M2 = 13,
};

int64_t SizeOf(DType dtype);
bool IsFloat(DType dtype);

// The type in which a device holds a value of `dtype`: float32, int64 or bool.
DType ComputeType(DType dtype);

// A name for messages, such as "float32".
absl::string_view NameOf(DType dtype);

// The safetensors code, such as "F32", and its inverse.
absl::string_view CodeOf(DType dtype);
std::optional<DType> DTypeFromCode(absl::string_view code);

}  // namespace pipeshard
