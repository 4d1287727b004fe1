#pragma once

#include "google/protobuf/message.h"
#include "tests/fuzz/mutator.h"

namespace pipeshard::fuzz {

// Changes one size of a kernel wherever it occurs. Unlike a change of one field, this often leaves
// the operands in agreement, so that the kernel is accepted with sizes that no compiler gave it.
void ResizeKernel(google::protobuf::Message& message, Mutator& mutator);

}  // namespace pipeshard::fuzz
