#include "pipeshard/runtime/transport/listen_address.h"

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

absl::Status CheckListenAddress(const std::string& listen, const std::string& token,
                                absl::string_view service) {
  const size_t colon = listen.rfind(':');
  const std::string host = HostOf(listen);
  if (colon == std::string::npos || !IsHost(host) || !IsPort(listen.substr(colon + 1))) {
    return InvalidArgument("cannot listen on '", listen,
                           "': give HOST:PORT, such as 127.0.0.1:7000 or [::1]:7000");
  }
  if (token.size() > kMaxTokenBytes ||
      !std::all_of(token.begin(), token.end(), absl::ascii_isgraph)) {
    return InvalidArgument("the token must be at most ", kMaxTokenBytes,
                           " printable ASCII characters, without spaces or line breaks");
  }
  if (token.empty() && !IsLoopback(host)) {
    return InvalidArgument("anyone who can reach ", listen, " could use this ", service,
                           "; give it a token, or listen on 127.0.0.1");
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
