#include "pipeshard/base/dtype.h"

#include <array>

namespace pipeshard {
namespace {

struct Traits {
  const char* name;
  const char* code;
  int64_t size;
  DType compute_type;
};

// Indexed by DType.
constexpr std::array<Traits, 14> kTraits = {{
    {"float32", "F32", 4, DType::kFloat32},
    {"int64", "I64", 8, DType::kInt64},
    {"bool", "BOOL", 1, DType::kBool},
    {"float64", "F64", 8, DType::kFloat32},
    {"float16", "F16", 2, DType::kFloat32},
    {"bfloat16", "BF16", 2, DType::kFloat32},
    {"int32", "I32", 4, DType::kInt64},
    {"int16", "I16", 2, DType::kInt64},
    {"int8", "I8", 1, DType::kInt64},
    {"uint8", "U8", 1, DType::kInt64},
    {"uint16", "U16", 2, DType::kInt64},
    {"uint32", "U32", 4, DType::kInt64},
    {"float8_e4m3", "F8_E4M3", 1, DType::kFloat32},
    {"float8_e5m2", "F8_E5M2", 1, DType::kFloat32},
}};

const Traits& TraitsOf(DType dtype) { return kTraits.at(static_cast<size_t>(dtype)); }

}  // namespace

int64_t SizeOf(DType dtype) { return TraitsOf(dtype).size; }
bool IsFloat(DType dtype) { return ComputeType(dtype) == DType::kFloat32; }
DType ComputeType(DType dtype) { return TraitsOf(dtype).compute_type; }
absl::string_view NameOf(DType dtype) { return TraitsOf(dtype).name; }
absl::string_view CodeOf(DType dtype) { return TraitsOf(dtype).code; }

std::optional<DType> DTypeFromCode(absl::string_view code) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (code == kTraits[i].code) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace pipeshard
