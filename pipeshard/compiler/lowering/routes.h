#pragma once

#include <cstdint>

#include "pipeshard/compiler/search/pipeline.h"

namespace pipeshard {

// A value as one mesh holds it.
struct RouteEnd {
  MeshId mesh;
  const ValueInfo& value;
  int64_t offset = 0;  // In its buffer.
};

// How each device of one mesh gets its tile of a microbatch's value from the tiles of another. Of
// the devices that have a piece, it comes from one on the same host, or else from the least loaded.
proto::Route RouteBetween(const Pipeline& pipeline, int microbatch, const RouteEnd& source,
                          const RouteEnd& target);

}  // namespace pipeshard
