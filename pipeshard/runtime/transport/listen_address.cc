#include "pipeshard/runtime/transport/listen_address.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "pipeshard/base/status.h"
#include "pipeshard/runtime/transport/address.h"

namespace pipeshard {
namespace {

constexpr int kMaxPort = 65535;
constexpr size_t kLeastTokenLength = 20;  // 80 bits, if they are hexadecimal.

bool IsHost(const std::string& host) {
  return IsBracketed(host) || (!host.empty() && host.find_first_of(":/ ") == std::string::npos);
}

bool IsPort(const std::string& text) {
  int port = 0;
  return std::all_of(text.begin(), text.end(), absl::ascii_isdigit) &&
         absl::SimpleAtoi(text, &port) && port <= kMaxPort;
}

}  // namespace

absl::Status CheckListenAddress(const std::string& listen, const Secrets& secrets,
                                absl::string_view service) {
  const size_t colon = listen.rfind(':');
  const std::string host = HostOf(listen);
  if (colon == std::string::npos || !IsHost(host) || !IsPort(listen.substr(colon + 1))) {
    return InvalidArgument("cannot listen on '", listen,
                           "': give HOST:PORT, such as 127.0.0.1:7000 or [::1]:7000");
  }
  RETURN_IF_ERROR(CheckToken(secrets.token));
  if (IsLoopback(host)) return absl::OkStatus();
  if (!secrets.uses_tls()) {
    return InvalidArgument("anyone who can reach ", listen, " could use this ", service,
                           "; give it a token or mutual TLS, or listen on 127.0.0.1");
  }
  if (secrets.is_automatic && secrets.token_digest.empty() &&
      secrets.token.size() < kLeastTokenLength) {
    return InvalidArgument("the token is too short to resist guessing by those who can reach ",
                           listen, "; give at least ", kLeastTokenLength,
                           " random characters, as `openssl rand -hex 32` does");
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
