#include "pipeshard/runtime/executor/plan_communication.h"

#include <numeric>

#include "pipeshard/plan/group_collective.h"

namespace pipeshard {

int MeshCommunicatorId(const proto::Plan& plan, DeviceId first_device, MeshAxes axes, int stream) {
  return plan.groups_size() + (first_device.value() * (kAllAxes + 1) + axes) * kMaxStreams + stream;
}

int CountCommunicators(const proto::Plan& plan) {
  const int devices = std::reduce(plan.devices_per_host().begin(), plan.devices_per_host().end());
  return MeshCommunicatorId(plan, DeviceId(devices), /*axes=*/0, /*stream=*/0);
}

GroupIds::GroupIds(const proto::Plan& first) {
  Of(first);
  next_ = CountCommunicators(first) + kMaxJobCommunicators;
}

std::vector<int> GroupIds::Of(const proto::Plan& plan) {
  std::map<std::vector<int>, int> counts;
  std::vector<int> ids;
  for (const proto::Group& group : plan.groups()) {
    const std::vector<int> meshes(group.meshes().begin(), group.meshes().end());
    const auto [entry, is_new] = ids_.try_emplace({meshes, counts[meshes]++}, next_);
    if (is_new) ++next_;
    ids.push_back(entry->second);
  }
  return ids;
}

Collective CollectiveOf(const proto::Kernel& kernel, const MeshPlace& place,
                        absl::Span<std::byte* const> slots) {
  const proto::View& input = kernel.inputs(0);
  const proto::View& output = kernel.outputs(0);
  const proto::Collective& given = kernel.collective();
  Collective collective = {.kind = Collective::Kind::kAllReduce,
                           .dtype = ToDType(input.type()),
                           .op = given.takes_max() ? ReduceOp::kMax : ReduceOp::kSum,
                           .input = slots[input.slot()] + input.offset(),
                           .output = slots[output.slot()] + output.offset()};
  if (given.kind() == proto::Collective::ALL_REDUCE) {
    collective.count = NumElements(input.shape());
    return collective;
  }
  const auto counts_of = [&](const proto::Tiles& tiles, int64_t elements_of_an_index) {
    std::vector<int64_t> counts(place.GroupSize(tiles.axes()));
    for (int rank = 0; rank < std::ssize(counts); ++rank) {
      counts[rank] = place.Member(tiles.axes(), rank).Tile(tiles).size() * elements_of_an_index;
    }
    return counts;
  };
  if (given.kind() == proto::Collective::ALL_TO_ALL) {
    collective.kind = Collective::Kind::kAllToAll;
    collective.counts = counts_of(given.tiles(), input.shape(1) * input.shape(2));
    collective.output_counts = counts_of(GatheredTiles(given), output.shape(1) * output.shape(2));
    return collective;
  }
  collective.kind = given.kind() == proto::Collective::ALL_GATHER
                        ? Collective::Kind::kAllGather
                        : Collective::Kind::kReduceScatter;
  collective.counts = counts_of(given.tiles(), input.shape(1));
  return collective;
}

CountedAllToAll CountedAllToAllOf(const proto::Kernel& kernel, absl::Span<std::byte* const> slots) {
  const auto start = [&](const proto::View& view) { return slots[view.slot()] + view.offset(); };
  const proto::View& input = kernel.inputs(0);
  return {.input = start(input),
          .output = start(kernel.outputs(0)),
          .row_bytes = input.shape(1) * SizeOf(ToDType(input.type())),
          .input_rows = input.shape(0),
          .output_rows = kernel.outputs(0).shape(0),
          .counts = reinterpret_cast<const int64_t*>(start(kernel.inputs(1))),
          .returns = kernel.collective().returns()};
}

void AddMessages(const proto::Route& route, const TransferEnd& end, std::byte* buffer,
                 std::vector<Collective>& messages) {
  for (const proto::Route::Piece& piece : route.pieces()) {
    const int position = end.sending ? piece.source_device() : piece.target_device();
    if (position != end.position || piece.bytes() == 0) continue;
    std::byte* const start = buffer + (end.sending ? piece.source_offset() : piece.target_offset());
    messages.push_back(
        {.kind = end.sending ? Collective::Kind::kSend : Collective::Kind::kReceive,
         .input = start,
         .output = start,
         .count = piece.bytes(),
         .peer = end.sending ? end.senders + piece.target_device() : piece.source_device(),
         .repeats = {piece.repeats(),
                     end.sending ? piece.source_stride() : piece.target_stride()}});
  }
}

}  // namespace pipeshard
