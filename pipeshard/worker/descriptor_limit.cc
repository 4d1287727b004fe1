#include "pipeshard/worker/descriptor_limit.h"

#include <sys/resource.h>

#include <algorithm>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"

namespace pipeshard {

absl::Status ReserveDescriptors(int hosts, int devices) {
  constexpr rlim_t kOwnDescriptors = 32;
  // A peer takes a connection each way for tensors. In long waits it takes two more each way.
  constexpr rlim_t kLeastForPeer = 2;
  constexpr rlim_t kMostForPeer = 6;
  const auto peers = static_cast<rlim_t>(hosts - 1);
  const rlim_t own = kOwnDescriptors + (peers > 0 ? devices : 0);
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return absl::OkStatus();
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(own + kMostForPeer * peers, limit.rlim_max));
  if (const rlim_t least = own + kLeastForPeer * peers; limit.rlim_cur < least) {
    return InvalidArgument("in a job of ", Plural(hosts, "host"), " the worker needs at least ",
                           least, " file descriptors, and its limit is ", limit.rlim_max,
                           "; raise it with `ulimit -n`, or with LimitNOFILE under systemd");
  }
  if (setrlimit(RLIMIT_NOFILE, &limit) == 0) return absl::OkStatus();
  return absl::ResourceExhaustedError(ErrnoMessage("cannot raise the limit on file descriptors"));
}

}  // namespace pipeshard
