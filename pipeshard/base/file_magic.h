// The bytes with which files of a format begin.
#pragma once

#include "absl/strings/string_view.h"

namespace pipeshard {

inline constexpr absl::string_view kPlanMagic = "PSHDPLAN";
inline constexpr absl::string_view kNpyMagic = "\x93NUMPY";

}  // namespace pipeshard
