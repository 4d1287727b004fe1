// Communicators whose ranks are processes. To the transports, each process is a host.
#include <algorithm>
#include <map>

#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/rpc/authority.h"
#include "pipeshard/runtime/collectives/arguments.h"
#include "pipeshard/runtime/collectives/join.h"
#include "pipeshard/runtime/collectives/rendezvous.h"
#include "pipeshard/runtime/collectives/transports.h"
#include "pipeshard/runtime/transport/address.h"
#include "pipeshard/runtime/transport/listen_address.h"

namespace pipeshard::collectives {
namespace {

using internal::RankInfo;
using internal::Transports;

// All ranks have the same meeting place, so they agree on whether the group leaves loopback.
absl::StatusOr<Secrets> SecretsOf(const ProcessOptions& options) {
  Secrets secrets = {.token = options.token};
  if (IsLoopback(HostOf(options.address))) return secrets;
  return WithTokenTls(std::move(secrets));
}

absl::Status Check(const ProcessOptions& options, const Secrets& secrets,
                   const std::string& own_address) {
  if (options.rank < 0 || options.rank >= options.size) {
    return InvalidArgument("there is no rank ", options.rank, " among ", options.size);
  }
  RETURN_IF_ERROR(internal::CheckTimeout(options.timeout_seconds));
  RETURN_IF_ERROR(CheckListenAddress(options.address, secrets, "communicator"));
  const std::string port = options.address.substr(HostOf(options.address).size() + 1);
  if (options.size > 1 && port.find_first_not_of('0') == std::string::npos) {
    return InvalidArgument("the ranks cannot meet at ", options.address, "; give a port above 0");
  }
  return CheckListenAddress(own_address, secrets, "communicator");
}

CommunicatorSpec SpecOf(const std::vector<RankInfo>& ranks, int rank) {
  CommunicatorSpec spec = {.rank = rank};
  std::map<std::pair<std::optional<int>, std::string>, int> islands;
  for (const RankInfo& info : ranks) {
    const int number = static_cast<int>(spec.members.size());
    const auto label = std::pair(info.island, info.island ? "" : info.host);
    spec.members.push_back(
        {DeviceId(number), number, islands.emplace(label, number).first->second});
  }
  return spec;
}

Links LinksOf(const std::shared_ptr<Transports>& transports, const std::vector<RankInfo>& ranks,
              const ProcessOptions& options) {
  std::vector<std::string> addresses(ranks.size());
  std::ranges::transform(ranks, addresses.begin(), &RankInfo::network_address);
  Network* const network = transports->network.get();
  return {.local = &transports->local,
          .network = network,
          .connect =
              [network, addresses, seconds = options.timeout_seconds] {
                return network->Connect(addresses, seconds, [] { return false; });
              },
          .owner = transports,
          .timeout_seconds = options.timeout_seconds,
          .cores_are_shared =
              std::ranges::count(ranks, ranks[options.rank].host, &RankInfo::host) > UsableCores()};
}

}  // namespace

absl::StatusOr<Communicator> Communicator::Connect(const ProcessOptions& options) {
  const std::string host = options.host.empty() ? HostOf(options.address) : options.host;
  const std::string own_address = absl::StrCat(host, ":0");
  ASSIGN_OR_RETURN(const Secrets secrets, SecretsOf(options));
  RETURN_IF_ERROR(Check(options, secrets, own_address));
  ASSIGN_OR_RETURN(const auto rendezvous, internal::Rendezvous::Open(options, secrets));
  const auto transports = std::make_shared<Transports>();
  ASSIGN_OR_RETURN(transports->network, CreateNetwork({.kind = options.transport,
                                                       .host = options.rank,
                                                       .address = own_address,
                                                       .caller = {secrets}}));
  ASSIGN_OR_RETURN(const std::vector<RankInfo> ranks,
                   rendezvous->Meet({host, options.island, transports->network->address()}));
  const Links links = LinksOf(transports, ranks, options);
  Communicator communicator = Join(SpecOf(ranks, options.rank), links);
  // After the second meeting all receivers are open, and after the barrier rank 0 may stop serving.
  absl::Status status = rendezvous->Meet({}).status();
  if (status.ok()) status = links.connect();
  if (status.ok()) status = communicator.Barrier();
  if (status.ok()) return communicator;
  communicator.Abort(status.message());
  return status;
}

}  // namespace pipeshard::collectives
