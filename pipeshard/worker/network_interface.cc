#include "pipeshard/worker/network_interface.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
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

// Pairs of an interface and one of its addresses, with those of IPv4 first.
using InterfaceHosts = std::vector<std::pair<std::string, std::string>>;

InterfaceHosts ListInterfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, &freeifaddrs);
  InterfaceHosts hosts;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const std::string host = AsHost(entry->ifa_addr);
    if (!host.empty()) hosts.emplace_back(entry->ifa_name, host);
  }
  std::stable_partition(hosts.begin(), hosts.end(),
                        [](const auto& each) { return each.second[0] != '['; });
  return hosts;
}

void PointUcxAt(const std::string& name) {
  // A further address may have a label, as in "eth0:1", which UCX does not know.
  setenv("UCX_NET_DEVICES", name.substr(0, name.find(':')).c_str(), /*replace=*/0);
}

void PointNcclAt(const std::string& name) {
  setenv("NCCL_SOCKET_IFNAME", ("=" + name).c_str(), /*replace=*/0);  // Else it is a prefix.
}

bool HasRdmaDevices() {
  std::error_code missing;
  return !std::filesystem::is_empty("/sys/class/infiniband", missing) && !missing;
}

}  // namespace

absl::StatusOr<std::string> UseInterface(const std::string& name) {
  const InterfaceHosts hosts = ListInterfaces();
  const auto found = std::ranges::find(hosts, name, &InterfaceHosts::value_type::first);
  if (found == hosts.end()) {
    return InvalidArgument("this host has no network interface '", name,
                           "' with an address; it has ",
                           absl::StrJoin(hosts, ", ", absl::PairFormatter(" at ")));
  }
  PointUcxAt(name);
  PointNcclAt(name);
  return found->second;
}

void UseInterfaceOf(const std::string& host) {
  const InterfaceHosts hosts = ListInterfaces();
  const auto found = std::ranges::find(hosts, host, &InterfaceHosts::value_type::second);
  if (found == hosts.end()) return;
  if (!HasRdmaDevices()) PointUcxAt(found->first);
  PointNcclAt(found->first);
}

}  // namespace pipeshard
