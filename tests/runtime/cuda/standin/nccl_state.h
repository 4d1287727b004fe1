// The inside of the stand-in for NCCL. Its functions need the runtime's lock.
//
// When a call starts, it sends each of its peers a letter, and it finishes when it has theirs. So a
// send is unbuffered, and every collective waits for all ranks. A device runs its operations one at
// a time, in the order of issue, which is the least that NCCL_LAUNCH_ORDER_IMPLICIT promises.
#pragma once

#include <nccl.h>

#include "tests/runtime/cuda/standin/state.h"

namespace pipeshard::standin {

enum class Kind {
  kSend,
  kRecv,
  kBroadcast,
  kReduce,
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kGather,
  kScatter,
  kAlltoAll
};

// What the ranks must agree on.
struct Signature {
  Kind kind = Kind::kSend;
  size_t count = 0;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
  int root = 0;

  bool operator==(const Signature&) const = default;
};

struct Call {
  Signature signature;
  const void* input = nullptr;
  void* output = nullptr;
  int peer = 0;  // Of a send or a receive.
  std::shared_ptr<ncclComm> communicator;
  cudaStream_t stream = nullptr;
  std::vector<int64_t> sequences;  // Once it has started, its place on the line to each peer.
};

// Letters between two ranks match in order within a line. One that is sent on kSends is answered on
// kReceives. A line is connected on its first use, which waits for the peer's host.
enum class Channel { kCollectives, kSends, kReceives };
using Line = std::pair<int, Channel>;  // With the peer.

struct Letter {
  Signature signature;
  std::string data;
};

// The calls of a group on one device.
struct Operation {
  int device = 0;
  int64_t serial = 0;
  std::vector<Call> calls;
  Stream* stream = nullptr;
  bool aborted = false;
  std::set<std::string> probes;  // Those that it has passed on.
};

struct Peer {
  std::string address;
  std::string gpu;  // With its host.
  bool has_left = false;
};

struct Message {
  enum class Type { kJoin, kRoster, kConnect, kLetter, kProbe, kLeave };
  Type type = Type::kJoin;
  int from = 0;
  int to = 0;
  int ranks = 0;
  Channel channel = Channel::kCollectives;
  int64_t sequence = 0;
  Signature signature;
  char id[NCCL_UNIQUE_ID_BYTES] = {};
};

struct Nccl {
  std::map<std::pair<std::string, int>, std::shared_ptr<ncclComm>> communicators;  // By id, rank.
  std::map<std::string, std::map<int, std::string>> meetings;  // Of the ids made here.
  std::vector<std::shared_ptr<Operation>> pending;             // In the order of issue.
  std::map<int, std::shared_ptr<Operation>> active;            // By device.
  std::map<int, Clock> last_launch;                            // By device.
  int64_t serial = 0;
};

}  // namespace pipeshard::standin

struct ncclComm {
  std::string id;
  int rank = 0;
  int ranks = 0;
  int device = 0;
  bool blocking = true;
  bool finalized = false;
  ncclResult_t error = ncclSuccess;
  // While it is in progress: takes the step if it can, and says whether it has.
  std::function<bool()> step;
  int polls_left = 0;
  std::vector<pipeshard::standin::Peer> peers;  // Empty until all have joined.
  std::set<pipeshard::standin::Line> offered, connected;
  std::map<pipeshard::standin::Line, int64_t> started;
  std::map<std::pair<pipeshard::standin::Line, int64_t>, pipeshard::standin::Letter> letters;
};

namespace pipeshard::standin {

Nccl& TheNccl();
void SetLastNcclError(const std::string& text);
// Notes a violation, which the real library might answer with a hang or with wrong data.
ncclResult_t RefuseNccl(const std::string& description);
void FailCommunicator(ncclComm& communicator, ncclResult_t error, const std::string& text);
// Null, after a violation, unless it is live and has been polled to success.
std::shared_ptr<ncclComm> FindReady(ncclComm_t handle, const char* call);
// Puts it in progress. A blocking one takes the step before this returns.
ncclResult_t BeginStep(Lock& lock, ncclComm& communicator, std::function<bool()> step);
// Inside a group, keeps the communicator for the group's end and returns true. It needs no lock.
bool DeferAbort(ncclComm_t handle);
ncclResult_t AbortAll(Lock& lock, const std::vector<ncclComm_t>& handles);

void Tell(const ncclComm& communicator, int peer, Message message, const std::string& body = "");
// Offers to connect the lines that the calls need, and says whether all are connected.
bool Connect(const std::vector<Call>& calls);
ncclResult_t Launch(std::vector<Call> calls);
// Finishes the device's operation if it has all of its letters, or has been aborted.
void Advance(int device);
void OnProbe(ncclComm& communicator, const Message& probe, const std::string& path);
bool Uses(const Operation& operation, const ncclComm& communicator);

std::string Describe(const Signature& signature);
size_t ElementBytes(ncclDataType_t type);
std::vector<int> PeersOf(const Call& call);
Access InputOf(const Call& call);
Access OutputOf(const Call& call);
// Whether its buffers are apart, or in place as the manual defines it.
bool HasValidOverlap(const Call& call);
std::string DataFor(const Call& call, int peer);
// `letters` has one for each of its peers.
void WriteOutput(const Call& call, const std::vector<Letter>& letters);

}  // namespace pipeshard::standin
