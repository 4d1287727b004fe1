#include "pipeshard/mesh/host_addresses.h"

#include <arpa/inet.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

bool IsHost(const std::string& host) {
  if (host.starts_with('[') && host.ends_with(']')) {
    in6_addr parsed = {};
    return inet_pton(AF_INET6, host.substr(1, host.size() - 2).c_str(), &parsed) == 1;
  }
  return !host.empty() && std::ranges::all_of(host, [](char letter) {
    return absl::ascii_isalnum(letter) || absl::StrContains(".-_", letter);
  });
}

bool IsOnLoopback(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("[::1]:") ||
         address.starts_with("localhost:");
}

// In one spelling, so that two can be compared.
absl::StatusOr<std::string> Normalize(const std::string& address) {
  constexpr int kMaxPort = 65535;
  if (absl::StrContains(address, '@')) {
    return InvalidArgument("names a user, which only --ssh takes; a daemon's is HOST:PORT");
  }
  const size_t colon = address.rfind(':');
  if (colon == std::string::npos || address.ends_with(']')) {
    return InvalidArgument("has no port; a daemon's is HOST:PORT, such as ", address, ":7117");
  }
  const std::string host = address.substr(0, colon);
  if (!IsHost(host)) {
    return InvalidArgument("is not HOST:PORT; an IPv6 address goes in brackets, as in [::1]:7117");
  }
  const std::string digits = address.substr(colon + 1);
  int port = 0;
  if (!std::ranges::all_of(digits, absl::ascii_isdigit) || !absl::SimpleAtoi(digits, &port) ||
      port < 1 || port > kMaxPort) {
    return InvalidArgument("needs a port from 1 to ", kMaxPort);
  }
  return absl::StrCat(absl::AsciiStrToLower(host), ":", port);
}

}  // namespace

absl::Status CheckDaemonAddresses(const std::vector<std::string>& addresses) {
  std::map<std::string, int> hosts;
  for (int host = 0; host < std::ssize(addresses); ++host) {
    const absl::StatusOr<std::string> address = Normalize(addresses[host]);
    if (!address.ok()) {
      return InvalidArgument("the address '", addresses[host], "' of host ", host, " ",
                             address.status().message());
    }
    if (const auto [first, is_new] = hosts.emplace(*address, host); !is_new) {
      return InvalidArgument("hosts ", first->second, " and ", host, " both have the address ",
                             addresses[host], ", and a daemon serves one host of a job");
    }
    if (IsOnLoopback(addresses[host]) != IsOnLoopback(addresses[0])) {
      return InvalidArgument("of the addresses ", addresses[0], " and ", addresses[host],
                             ", only one is on loopback; workers call each other at these, so "
                             "give addresses that every host can reach");
    }
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
