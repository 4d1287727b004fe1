#include "pipeshard/worker/host_communicator.h"

#include <algorithm>

#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"

namespace pipeshard {
namespace {

using Buffer = std::vector<std::byte>;
using proto::GroupCollective;

// Adds what `rank` does in a collective to its batch.
void AddPart(const GroupCollective& whole, int rank, const Buffer& input, Buffer& output,
             std::vector<Collective>& batch) {
  using Kind = Collective::Kind;
  Collective part = {.dtype = ElementTypeOf(whole),
                     .op = static_cast<ReduceOp>(whole.op()),
                     .input = input.data(),
                     .output = output.data()};
  const auto add = [&](Kind kind, int peer) -> Collective& {
    part.kind = kind;
    part.peer = peer;
    return batch.emplace_back(part);
  };
  const int root = whole.root();
  const int64_t count = whole.input_counts(root);
  switch (whole.kind()) {
    case GroupCollective::SEND:
      if (rank == root) add(Kind::kSend, whole.target()).count = count;
      if (rank == whole.target()) add(Kind::kReceive, root).count = count;
      break;
    case GroupCollective::BROADCAST:
      add(Kind::kBroadcast, root).count = count;
      break;
    case GroupCollective::REDUCE:
      add(Kind::kReduce, root).count = count;
      break;
    case GroupCollective::ALL_REDUCE:
      add(Kind::kAllReduce, 0).count = count;
      break;
    case GroupCollective::ALL_GATHER:
      add(Kind::kAllGather, 0).counts = PartCounts(whole, rank);
      break;
    case GroupCollective::REDUCE_SCATTER:
      add(Kind::kReduceScatter, 0).counts = PartCounts(whole, rank);
      break;
    case GroupCollective::GATHER:
      add(Kind::kGather, root).counts = PartCounts(whole, rank);
      break;
    case GroupCollective::SCATTER:
      add(Kind::kScatter, root).counts = PartCounts(whole, rank);
      break;
    case GroupCollective::ALL_TO_ALL:
      part.output_counts = ReceivedCounts(whole, rank);
      add(Kind::kAllToAll, 0).counts = PartCounts(whole, rank);
      break;
    default:
      batch.push_back({.kind = Kind::kBarrier});
  }
}

// CheckBatch has proved that the device holds all of that state.
TileId CopyOf(const proto::Plan& plan, int state, const DevicePlace& place) {
  const auto& locations = plan.state(state).locations();
  const auto location = std::ranges::find(locations, place.mesh.value(), &proto::Location::mesh);
  return {state, static_cast<int>(location - locations.begin()), place.position};
}

}  // namespace

// In an order that destroys the communicator before the operation and its memory.
struct HostCommunicator::Rank {
  absl::Status Open(const CommunicatorSpec& spec, Backend& backend) {
    ASSIGN_OR_RETURN(device, backend.CreateDevice(/*index=*/0, /*arena_bytes=*/0));
    stream = &device->AddStream(/*capacity=*/1);
    communicator = device->CreateCommunicator(spec);
    return absl::OkStatus();
  }

  absl::Status TakeInputs(const GroupCollectives& batch, absl::Span<const std::byte> given,
                          Executor& state) {
    inputs.clear();
    outputs.clear();
    for (const GroupCollective& collective : batch) {
      const auto bytes = static_cast<size_t>(InputBytes(collective, number));
      outputs.emplace_back(OutputBytes(collective, number));
      Buffer& input = inputs.emplace_back(bytes);
      if (bytes == 0) continue;
      if (collective.has_state()) {
        RETURN_IF_ERROR(state.ReadState(CopyOf(state.plan(), collective.state(), place), 0,
                                        absl::MakeSpan(input)));
        continue;
      }
      if (given.size() < bytes) return InvalidArgument(name, " has too few bytes of input");
      std::ranges::copy(given.first(bytes), input.begin());
      given.remove_prefix(bytes);
    }
    if (!given.empty()) return InvalidArgument(name, " has too many bytes of input");
    return absl::OkStatus();
  }

  void Prepare(const GroupCollectives& batch) {
    std::vector<Collective> own;
    for (int index = 0; index < batch.size(); ++index) {
      AddPart(batch[index], number, inputs[index], outputs[index], own);
    }
    operation = own.empty() ? nullptr : communicator->Prepare(own);
  }

  absl::Status Run() {
    if (operation == nullptr) return absl::OkStatus();
    static const std::string kBatchName = "the batch of collectives";
    stream->Enqueue(*operation, kBatchName);
    RETURN_IF_ERROR(device->Synchronize());
    operation.reset();
    return absl::OkStatus();
  }

  int number = 0;
  DevicePlace place;
  std::string name;
  absl::Status outcome;  // Of Open.
  std::unique_ptr<Device> device;
  Stream* stream = nullptr;
  std::vector<Buffer> inputs;  // Both by collective.
  std::vector<Buffer> outputs;
  std::unique_ptr<Operation> operation;
  std::unique_ptr<Communicator> communicator;
};

HostCommunicator::HostCommunicator(std::vector<GroupRank> ranks) : ranks_(std::move(ranks)) {}

HostCommunicator::~HostCommunicator() {
  if (threads_ == nullptr) return;
  threads_->Wait();
  watchdog_.reset();
  threads_->Start([this](int index) { local_[index].reset(); });
  threads_.reset();
}

absl::StatusOr<std::unique_ptr<HostCommunicator>> HostCommunicator::Open(
    int id, std::vector<GroupRank> ranks, Backend& backend, FirstError& error,
    const Watchdog::Options& options) {
  std::unique_ptr<HostCommunicator> self(new HostCommunicator(std::move(ranks)));
  std::vector<Member> members;
  for (const GroupRank& member : self->ranks_) {
    if (member.place.host == options.host) {
      Rank& rank = *self->local_.emplace_back(std::make_unique<Rank>());
      rank.number = static_cast<int>(members.size());
      rank.place = member.place;
      rank.name = absl::StrCat("rank ", rank.number, " (device ", member.device, ")");
    }
    members.push_back({.device = DeviceId(member.device), .host = member.place.host});
  }
  ASSIGN_OR_RETURN(self->threads_, ThreadTeam::Create(static_cast<int>(self->local_.size())));
  self->threads_->Start([&](int index) {
    Rank& rank = *self->local_[index];
    rank.outcome = rank.Open({.id = id, .members = members, .rank = rank.number}, backend);
  });
  self->threads_->Wait();
  for (const auto& rank : self->local_) RETURN_IF_ERROR(At(rank->name, rank->outcome));
  self->StartWatchdog(error, options);
  return self;
}

void HostCommunicator::StartWatchdog(FirstError& error, const Watchdog::Options& options) {
  std::vector<Watchdog::Watched> watched;
  watched.reserve(local_.size());
  for (const auto& rank : local_) {
    watched.push_back({rank->device.get(), absl::StrCat("host ", options.host, ", ", rank->name)});
  }
  watchdog_.emplace(*threads_, std::move(watched), error, options);
}

bool HostCommunicator::HasRanks(absl::Span<const GroupRank> ranks) const {
  return std::ranges::equal(ranks_, ranks, {}, &GroupRank::device, &GroupRank::device);
}

absl::Status HostCommunicator::Prepare(const proto::PrepareCollectivesRequest& request,
                                       Executor& state) {
  if (request.inputs_size() != std::ssize(local_)) {
    return InvalidArgument("the host has ", local_.size(), " of the ranks, and got inputs for ",
                           request.inputs_size());
  }
  is_prepared_ = false;
  for (int index = 0; index < request.inputs_size(); ++index) {
    RETURN_IF_ERROR(
        local_[index]->TakeInputs(request.batch(), AsBytes(request.inputs(index)), state));
  }
  threads_->Start([&](int index) { local_[index]->Prepare(request.batch()); });
  threads_->Wait();
  is_prepared_ = true;
  return absl::OkStatus();
}

absl::Status HostCommunicator::Run(Detector detect, proto::RunCollectivesResponse& response) {
  is_prepared_ = false;
  RETURN_IF_ERROR(watchdog_->Run([this](int index) { return local_[index]->Run(); }, detect));
  for (const auto& rank : local_) {
    std::string& outputs = *response.add_outputs();
    for (const Buffer& output : rank->outputs) absl::StrAppend(&outputs, AsText(output));
    rank->inputs.clear();
    rank->outputs.clear();
  }
  return absl::OkStatus();
}

}  // namespace pipeshard
