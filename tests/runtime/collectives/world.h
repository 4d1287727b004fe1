// Ranks as threads of the test, joined by each of the transports.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "pipeshard/runtime/collectives/join.h"
#include "tests/support/status_matchers.h"

namespace pipeshard::collectives {

struct Medium {
  std::string name;
  std::optional<TransportKind> network;  // Without one, a transport in process joins the hosts.
  bool strict = false;
};

// The names of those without a network begin with "InProcess".
std::vector<Medium> AllMedia();
inline void PrintTo(const Medium& medium, std::ostream* out) { *out << medium.name; }

struct WorldOptions {
  Medium medium;
  std::vector<int> hosts;  // Of each rank.
  CommunicatorOptions sizes;
  double timeout_seconds = 30;
};

struct NetworkUse {
  std::atomic<int64_t> bytes = 0;  // Without signatures and notices.
  std::atomic<int64_t> batches = 0;
};

// Runs `body` on each rank's thread.
void RunWorld(const WorldOptions& options, const std::function<void(Communicator&)>& body,
              NetworkUse* use = nullptr);

MATCHER_P2(FailsWith, code, message,
           absl::StrCat("fails with ", absl::StatusCodeToString(code), " and a message that ",
                        testing::DescribeMatcher<std::string>(message))) {
  return arg.code() == code &&
         testing::ExplainMatchResult(message, std::string(arg.message()), result_listener);
}

}  // namespace pipeshard::collectives
