#pragma once

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ir/module.h"

namespace pipeshard {

// Gives values the types in which they are stored. The batch must have been split. Nodes keep their
// ops, operand positions and origins; a cast comes before each weight that a product reads.
// kFloat8 takes a training step, and goes on as fp8.h says.
Module SetPrecision(const Module& step, Precision precision);

// As on the command line.
const char* NameOf(Precision precision);

}  // namespace pipeshard
