// Changes that know one format.
#pragma once

#include "google/protobuf/message.h"
#include "tests/fuzz/mutator.h"

namespace pipeshard::fuzz {

// Changes one size of a kernel wherever it occurs. Unlike a change of one field, this often leaves
// the operands in agreement, so that the kernel is accepted with sizes that no compiler gave it.
void ResizeKernel(google::protobuf::Message& message, Mutator& mutator);

// Gives a node of an ONNX model another op or input, puts a node before it, or changes one number
// of an integer constant, such as a shape.
void RewireModel(google::protobuf::Message& message, Mutator& mutator);

}  // namespace pipeshard::fuzz
