// Runs NCCL's operations on their streams. Deadlocks are found by sending a probe along the waits
// (Chandy, Misra and Haas, 1983): one that comes back to its operation has gone round a cycle.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/standin/nccl_state.h"
#include "tests/runtime/cuda/standin/post.h"

namespace pipeshard::standin {
namespace {

Channel ChannelOf(const Call& call) {
  if (call.signature.kind == Kind::kSend) return Channel::kSends;
  return call.signature.kind == Kind::kRecv ? Channel::kReceives : Channel::kCollectives;
}

// The channel of the call's counterpart.
Channel OppositeOf(const Call& call) {
  if (call.signature.kind == Kind::kSend) return Channel::kReceives;
  return call.signature.kind == Kind::kRecv ? Channel::kSends : Channel::kCollectives;
}

bool Matches(Signature own, const Signature& other) {
  if (own.kind == Kind::kSend || own.kind == Kind::kRecv) own.kind = other.kind;
  return own == other;
}

struct Wait {
  const Call* call;
  int peer;
  int64_t sequence;
};

std::vector<Wait> WaitsOf(const Operation& operation) {
  std::vector<Wait> waits;
  for (const Call& call : operation.calls) {
    const std::vector<int> peers = PeersOf(call);
    for (size_t i = 0; i < peers.size(); ++i) {
      if (!call.communicator->letters.contains({{peers[i], ChannelOf(call)}, call.sequences[i]})) {
        waits.push_back({&call, peers[i], call.sequences[i]});
      }
    }
  }
  return waits;
}

std::string NameOf(const Operation& operation) {
  return absl::StrCat(OwnAddress(), "/", operation.serial, ":");
}

// A path is the name of its first operation, and then words for each wait.
void SendProbes(const Operation& operation, const std::string& path) {
  for (const Wait& wait : WaitsOf(operation)) {
    const ncclComm& communicator = *wait.call->communicator;
    Tell(communicator, wait.peer,
         {.type = Message::Type::kProbe,
          .channel = OppositeOf(*wait.call),
          .sequence = wait.sequence},
         absl::StrCat(path, " rank ", communicator.rank, " is in ", Describe(wait.call->signature),
                      " and waits for rank ", wait.peer, ";"));
  }
}

void Start(const std::shared_ptr<Operation>& operation) {
  const Lock lock = LockRuntime();
  TheNccl().active[operation->device] = operation;
  if (!operation->aborted) {
    for (Call& call : operation->calls) {
      for (const int peer : PeersOf(call)) {
        call.sequences.push_back(call.communicator->started[{peer, ChannelOf(call)}]++);
        Tell(*call.communicator, peer,
             {.type = Message::Type::kLetter,
              .channel = OppositeOf(call),
              .sequence = call.sequences.back(),
              .signature = call.signature},
             DataFor(call, peer));
      }
    }
    SendProbes(*operation, NameOf(*operation));
  }
  Advance(operation->device);
}

// Returns false if a peer's call differs.
bool Complete(const Call& call) {
  ncclComm& communicator = *call.communicator;
  const std::vector<int> peers = PeersOf(call);
  std::vector<Letter> letters;
  for (size_t i = 0; i < peers.size(); ++i) {
    letters.push_back(std::move(
        communicator.letters.extract({{peers[i], ChannelOf(call)}, call.sequences[i]}).mapped()));
    if (!Matches(call.signature, letters.back().signature)) {
      communicator.error = RefuseNccl(
          absl::StrCat("a mismatch: rank ", communicator.rank, " calls ", Describe(call.signature),
                       ", and rank ", peers[i], " ", Describe(letters.back().signature)));
      return false;
    }
  }
  WriteOutput(call, letters);
  return true;
}

// Only another process's end can be noticed. A rank of this one that leaves is awaited forever.
void NoticeLosses(const std::vector<Wait>& waits) {
  for (const Wait& wait : waits) {
    const Peer& peer = wait.call->communicator->peers[wait.peer];
    if (peer.has_left && peer.address != OwnAddress()) {
      FailCommunicator(*wait.call->communicator, ncclRemoteError,
                       absl::StrCat("the connection to rank ", wait.peer, " was closed"));
    }
  }
}

// Gathers, scatters and all-to-alls are made of sends, which always connect on their first use.
bool ConnectsAtInit(const Call& call) {
  return call.signature.kind > Kind::kRecv && call.signature.kind < Kind::kGather &&
         IntegerFromEnvironment("NCCL_RUNTIME_CONNECT", 1) == 0;
}

bool IsOrdered(const Clock& earlier, const Clock& later) {
  return std::all_of(earlier.begin(), earlier.end(), [&](const auto& entry) {
    const auto found = later.find(entry.first);
    return entry.second <= (found == later.end() ? entry.first->seen : found->second);
  });
}

// Without the implicit order, only streams and events order two communicators' operations.
bool LacksOrder(const Operation& operation) {
  if (IntegerFromEnvironment("NCCL_LAUNCH_ORDER_IMPLICIT", 0) != 0) return false;
  if (IsOrdered(TheNccl().last_launch[operation.device], operation.stream->clock)) return false;
  const auto& pending = TheNccl().pending;
  return std::any_of(pending.begin(), pending.end(), [&](const auto& other) {
    return other->device == operation.device && !Uses(*other, *operation.calls[0].communicator);
  });
}

}  // namespace

bool Uses(const Operation& operation, const ncclComm& communicator) {
  return std::any_of(operation.calls.begin(), operation.calls.end(),
                     [&](const Call& call) { return call.communicator.get() == &communicator; });
}

bool Connect(const std::vector<Call>& calls) {
  bool connected = true;
  for (const Call& call : calls) {
    if (ConnectsAtInit(call)) continue;
    ncclComm& communicator = *call.communicator;
    for (const int peer : PeersOf(call)) {
      const Line line = {peer, ChannelOf(call)};
      if (communicator.offered.insert(line).second) {
        Tell(communicator, peer, {.type = Message::Type::kConnect, .channel = OppositeOf(call)});
      }
      if (communicator.connected.contains(line)) continue;
      connected = false;
      NoticeLosses({{&call, peer, 0}});
    }
  }
  return connected;
}

ncclResult_t Launch(std::vector<Call> calls) {
  Nccl& nccl = TheNccl();
  const int device = calls[0].communicator->device;
  std::set<Stream*> streams;
  Work work = {.name = Describe(calls[0].signature), .finishes_later = true};
  for (const Call& call : calls) {
    streams.insert(FindStream(call.stream));
    work.accesses.insert(work.accesses.end(), {InputOf(call), OutputOf(call)});
  }
  if (streams.contains(nullptr)) return RefuseNccl("a stream was destroyed while NCCL had it");
  const auto operation = std::make_shared<Operation>(
      Operation{device, ++nccl.serial, std::move(calls), *streams.begin()});
  Stream& stream = *streams.extract(streams.begin()).value();
  for (const Stream* other : streams) Join(stream, other->clock);
  if (LacksOrder(*operation)) {
    return RefuseNccl("nothing orders two communicators' operations: no event, nor implicit order");
  }
  work.after = nccl.last_launch[device];
  work.run = [operation] { Start(operation); };
  if (Submit(stream, std::move(work)) != cudaSuccess) {
    SetLastNcclError(cudaGetErrorString(StickyError()));
    return ncclUnhandledCudaError;
  }
  nccl.last_launch[device] = {{&stream, stream.issued}};
  nccl.pending.push_back(operation);
  ++TheRuntime().devices[device].nccl_operations;
  for (Stream* other : streams) Join(*other, stream.clock);
  return ncclSuccess;
}

void Advance(int device) {
  Nccl& nccl = TheNccl();
  const std::shared_ptr<Operation> operation = nccl.active[device];
  if (operation == nullptr) return;
  if (!operation->aborted) {
    const std::vector<Wait> waits = WaitsOf(*operation);
    NoticeLosses(waits);
    if (!waits.empty()) return;
    // After a mismatch its letters are gone, so it waits until it is aborted.
    if (!std::all_of(operation->calls.begin(), operation->calls.end(), Complete)) return;
    std::erase(nccl.pending, operation);
    --TheRuntime().devices[device].nccl_operations;
  }
  nccl.active[device] = nullptr;
  Finish(*operation->stream);
}

void OnProbe(ncclComm& communicator, const Message& probe, const std::string& path) {
  const std::shared_ptr<Operation> operation = TheNccl().active[communicator.device];
  if (operation == nullptr || communicator.started[{probe.from, probe.channel}] > probe.sequence) {
    return;
  }
  const std::string origin = path.substr(0, path.find(':') + 1);
  if (origin == NameOf(*operation)) {
    communicator.error = RefuseNccl("a crossed order deadlocks:" + path.substr(origin.size()));
  } else if (operation->probes.insert(origin).second) {
    SendProbes(*operation, path);
  }
}

}  // namespace pipeshard::standin
