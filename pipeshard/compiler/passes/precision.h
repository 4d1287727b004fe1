#pragma once

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/module.h"

namespace pipeshard {

// Gives values the types in which they are stored. The batch must have been split. Nodes keep their
// ops, operand positions and origins; a cast comes before each weight that a product reads.
Module SetPrecision(const Module& step, Precision precision);

// As on the command line.
const char* NameOf(Precision precision);

}  // namespace pipeshard
