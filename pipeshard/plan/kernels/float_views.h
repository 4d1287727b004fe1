// The sizes of a kernel's floating-point operands.
#pragma once

#include <cstdint>

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

inline constexpr int64_t kFloatBytes = sizeof(float);

// Whether a kernel that computes in float32 must widen the view first.
inline bool IsNarrow(const proto::View& view) { return view.type() == proto::BFLOAT16; }

}  // namespace pipeshard
