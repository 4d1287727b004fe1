// Programs that cuBLASLt runs as it writes a product's result.
#pragma once

#include "pipeshard/proto/kernel.pb.h"

namespace pipeshard {

// Whether the program, which follows the product, is the tanh form of GELU on all of its result,
// and both suit that epilogue. There is none for the other forms, and ReLU's does not keep its
// input.
bool IsGeluEpilogue(const proto::Kernel& product, const proto::Kernel& program);

}  // namespace pipeshard
