// A plan's communication as one device asks it of its communicators.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "absl/types/span.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/runtime/communicator.h"

namespace pipeshard {

// A plan numbers its communicators from 0: first one for each Group, and then one for each stream
// of each group inside a mesh, so that no stream queues behind another. The group is named by its
// axes and its first device.
int MeshCommunicatorId(const proto::Plan& plan, DeviceId first_device, MeshAxes axes, int stream);
// The job's own communicators begin here.
int CountCommunicators(const proto::Plan& plan);

// The groups of a job's later plans share the communicators of equal earlier ones, or else get ids
// after the job's own. Hosts that are shown the same plans in the same order agree.
class GroupIds {
 public:
  explicit GroupIds(const proto::Plan& first);

  // By group.
  std::vector<int> Of(const proto::Plan& plan);

 private:
  // By the meshes, and by how many groups before it in its plan have them too.
  std::map<std::pair<std::vector<int>, int>, int> ids_;
  int next_ = 0;
};

// A collective kernel, for the device at `place`, whose slots begin at those addresses.
Collective CollectiveOf(const proto::Kernel& kernel, const MeshPlace& place,
                        absl::Span<std::byte* const> slots);
CountedAllToAll CountedAllToAllOf(const proto::Kernel& kernel, absl::Span<std::byte* const> slots);

// One device's end of a transfer. The ranks of its group are the senders and then the receivers.
struct TransferEnd {
  bool sending = false;
  int position = 0;
  int senders = 0;
};

// Adds the messages of a route that concern that end, whose buffer begins at `buffer`.
void AddMessages(const proto::Route& route, const TransferEnd& end, std::byte* buffer,
                 std::vector<Collective>& messages);

}  // namespace pipeshard
