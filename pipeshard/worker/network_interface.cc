#include "pipeshard/worker/network_interface.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <array>
#include <cstdlib>
#include <map>
#include <memory>

#include "absl/strings/str_join.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

// Empty for an address that is not IP's, or that holds only together with its link.
std::string AsHost(const sockaddr* address) {
  std::array<char, INET6_ADDRSTRLEN> text = {};
  if (address == nullptr) return "";
  if (address->sa_family == AF_INET) {
    const in_addr& four = reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    return inet_ntop(AF_INET, &four, text.data(), text.size());
  }
  if (address->sa_family != AF_INET6) return "";
  const in6_addr& six = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  if (IN6_IS_ADDR_LINKLOCAL(&six)) return "";
  return absl::StrCat("[", inet_ntop(AF_INET6, &six, text.data(), text.size()), "]");
}

absl::StatusOr<std::map<std::string, std::string>> HostsByInterface() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    return absl::UnavailableError(ErrnoMessage("cannot list the network interfaces"));
  }
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, &freeifaddrs);
  std::map<std::string, std::string> hosts;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::string host = AsHost(entry->ifa_addr);
    if (host.empty()) continue;
    std::string& chosen = hosts.try_emplace(entry->ifa_name, host).first->second;
    if (chosen.starts_with('[') && !host.starts_with('[')) chosen = host;
  }
  return hosts;
}

}  // namespace

absl::StatusOr<std::string> UseInterface(const std::string& name) {
  ASSIGN_OR_RETURN(const auto hosts, HostsByInterface());
  const auto found = hosts.find(name);
  if (found == hosts.end()) {
    return InvalidArgument("this host has no network interface '", name,
                           "' with an address; it has ",
                           absl::StrJoin(hosts, ", ", absl::PairFormatter(" at ")));
  }
  setenv("UCX_NET_DEVICES", name.c_str(), /*replace=*/0);
  setenv("NCCL_SOCKET_IFNAME", ("=" + name).c_str(), /*replace=*/0);  // Else it is a prefix.
  return found->second;
}

}  // namespace pipeshard
