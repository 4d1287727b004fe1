#pragma once

#include <cstdint>

#include "pipeshard/compiler/module.h"

namespace pipeshard {

// How one microbatch's `rows` of a value get from the devices of one mesh to those of another, each
// of which splits them evenly. Every byte travels once.
proto::Route RouteBetween(const ValueInfo& value, int64_t rows, int sources, int targets);

}  // namespace pipeshard
