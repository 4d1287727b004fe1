#include "pipeshard/runtime/collectives/join.h"

#include "pipeshard/base/status.h"
#include "pipeshard/base/system/cores.h"
#include "pipeshard/runtime/collectives/arguments.h"
#include "pipeshard/runtime/collectives/rank.h"
#include "pipeshard/runtime/transport/local_transport.h"

namespace pipeshard::collectives {
namespace {

// Each pair of ranks has channels of its own.
constexpr int kMaxThreads = 256;

}  // namespace

Communicator Join(const CommunicatorSpec& spec, Links links) {
  const auto rank = std::make_shared<internal::Rank>(std::move(links));
  return Communicator(rank->AddGroup(spec));
}

absl::StatusOr<std::vector<Communicator>> Communicator::ForThreads(int size,
                                                                   const ThreadOptions& options) {
  if (size < 1 || size > kMaxThreads) {
    return InvalidArgument("a process holds 1 to ", kMaxThreads, " ranks, not ", size);
  }
  if (!options.islands.empty() && std::ssize(options.islands) != size) {
    return InvalidArgument("there are ", options.islands.size(), " island labels for ", size,
                           " ranks");
  }
  RETURN_IF_ERROR(internal::CheckTimeout(options.timeout_seconds));
  const auto transport = std::make_shared<LocalTransport>();
  CommunicatorSpec spec;
  for (int rank = 0; rank < size; ++rank) {
    spec.members.push_back(
        {.device = DeviceId(rank), .island = options.islands.empty() ? 0 : options.islands[rank]});
  }
  std::vector<Communicator> ranks;
  for (; spec.rank < size; ++spec.rank) {
    ranks.push_back(Join(spec, {.local = transport.get(),
                                .owner = transport,
                                .timeout_seconds = options.timeout_seconds,
                                .cores_are_shared = size > UsableCores()}));
  }
  return ranks;
}

}  // namespace pipeshard::collectives
