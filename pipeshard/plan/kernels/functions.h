// The types that each function of an elementwise program takes and gives.
#pragma once

#include "absl/types/span.h"
#include "pipeshard/base/dtype.h"
#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

bool FunctionAccepts(proto::Function function, absl::Span<const DType> operands, DType result);

}  // namespace pipeshard
