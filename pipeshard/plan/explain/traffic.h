// The bytes that all devices together send in one step. As in the simulator, a collective exchanges
// inside hosts, and sends each byte to another host only once.
#pragma once

#include <array>
#include <vector>

#include "pipeshard/proto/plan.pb.h"

namespace pipeshard::explain {

struct Traffic {
  // Gradients are the sums and transfers that happen once a step, and not for a microbatch.
  enum Kind { kFirstAxis, kLaterAxis, kSeveralAxes, kBetweenStages, kGradients, kKinds };
  // Not integers: a step of a large plan may send more than they hold.
  struct Bytes {
    double inside_hosts = 0;
    double between_hosts = 0;
  };

  std::array<Bytes, kKinds> by_kind = {};
  std::vector<double> sent_by_mesh;  // To other meshes, without the sums.
};

Traffic TrafficOf(const proto::Plan& plan);

}  // namespace pipeshard::explain
