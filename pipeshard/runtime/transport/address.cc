#include "pipeshard/runtime/transport/address.h"

#include <arpa/inet.h>

#include "absl/strings/match.h"

namespace pipeshard {

std::string HostOf(const std::string& address) { return address.substr(0, address.rfind(':')); }

bool IsBracketed(const std::string& host) {
  return absl::StartsWith(host, "[") && absl::EndsWith(host, "]");
}

bool IsLoopback(const std::string& host) {
  if (IsBracketed(host)) {
    in6_addr address = {};
    return inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &address) == 1 &&
           IN6_IS_ADDR_LOOPBACK(&address);
  }
  in_addr address = {};
  return host == "localhost" || (inet_pton(AF_INET, host.c_str(), &address) == 1 &&
                                 ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET);
}

}  // namespace pipeshard
