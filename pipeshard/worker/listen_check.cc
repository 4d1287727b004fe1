#include "pipeshard/worker/listen_check.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/transport/address.h"

namespace pipeshard {
namespace {

constexpr int kMaxPort = 65535;
constexpr size_t kMaxTokenBytes = 1024;

bool IsHost(const std::string& host) {
  return IsBracketed(host) || (!host.empty() && host.find_first_of(":/ ") == std::string::npos);
}

bool IsPort(const std::string& text) {
  int port = 0;
  return std::all_of(text.begin(), text.end(), absl::ascii_isdigit) &&
         absl::SimpleAtoi(text, &port) && port <= kMaxPort;
}

}  // namespace

absl::Status CheckWorkerOptions(const WorkerOptions& options) {
  const size_t colon = options.listen.rfind(':');
  const std::string host = HostOf(options.listen);
  if (colon == std::string::npos || !IsHost(host) || !IsPort(options.listen.substr(colon + 1))) {
    return InvalidArgument("cannot listen on '", options.listen,
                           "': give HOST:PORT, such as 127.0.0.1:7000 or [::1]:7000");
  }
  if (options.token.size() > kMaxTokenBytes ||
      !std::all_of(options.token.begin(), options.token.end(), absl::ascii_isgraph)) {
    return InvalidArgument("the token must be at most ", kMaxTokenBytes,
                           " printable ASCII characters, without spaces or line breaks");
  }
  if (options.token.empty() && !IsLoopback(host)) {
    return InvalidArgument("anyone who can reach ", options.listen,
                           " could use this worker; give it a token, or listen on 127.0.0.1");
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
