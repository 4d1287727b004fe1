// NCCL's groups, collectives, sends and receives. Without blocking, a group reaches its stream only
// in the poll that first gives success.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/standin/nccl_state.h"

namespace pipeshard::standin {
namespace {

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  std::vector<Call> calls;
  std::vector<ncclComm_t> aborts;
};

thread_local Group group;

ncclResult_t CheckCall(const Call& call) {
  const Signature& signature = call.signature;
  const ncclComm& communicator = *call.communicator;
  if (communicator.error != ncclSuccess) return communicator.error;
  if (signature.type >= ncclNumTypes || signature.op >= ncclNumOps ||
      std::min(signature.root, call.peer) < 0 ||
      std::max(signature.root, call.peer) >= communicator.ranks) {
    return ncclInvalidArgument;
  }
  const auto refuse = [&](const char* before, const char* after) {
    return RefuseNccl(absl::StrCat(before, Describe(signature), after));
  };
  if (communicator.finalized) return refuse("", " comes after ncclCommFinalize");
  const Stream* const stream = FindStream(call.stream);
  if (stream == nullptr || stream->device != communicator.device) {
    return refuse("", " is given no stream of its communicator's device");
  }
  if (CurrentDevice() != communicator.device) {
    return refuse("a wrong current device: ", " is for a communicator of another device");
  }
  if (!HasValidOverlap(call)) return refuse("", " has buffers that overlap, but are not in place");
  for (const Access& access : {InputOf(call), OutputOf(call)}) {
    if (reinterpret_cast<uintptr_t>(access.data) % ElementBytes(signature.type) != 0) {
      return refuse("", " is given a misaligned buffer");
    }
  }
  return ncclSuccess;
}

// A call that is alone is a group of one.
ncclResult_t Add(ncclComm_t handle, cudaStream_t stream, Call call) {
  ncclGroupStart();
  Lock lock = LockRuntime();
  call.communicator = FindReady(handle, "a call of NCCL");
  call.stream = stream;
  const ncclResult_t result = call.communicator ? CheckCall(call) : ncclInvalidArgument;
  lock.unlock();
  const bool is_empty_collective = call.signature.count == 0 && call.signature.kind > Kind::kRecv;
  if (result != ncclSuccess) {
    group.error = result;
  } else if (!is_empty_collective) {
    group.calls.push_back(std::move(call));
  }
  const ncclResult_t ended = ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

ncclResult_t EndGroup(Lock& lock, std::vector<Call> calls) {
  std::set<std::shared_ptr<ncclComm>> communicators;
  for (const Call& call : calls) communicators.insert(call.communicator);
  const std::shared_ptr<ncclComm> first = calls[0].communicator;
  for (const auto& communicator : communicators) {
    if (communicator->device != first->device || communicator->blocking != first->blocking) {
      return RefuseNccl("a group mixes devices, or blocking and non-blocking communicators");
    }
  }
  Connect(calls);
  const auto waiting = std::make_shared<std::vector<Call>>(std::move(calls));
  const auto launch = [waiting] {
    if (waiting->empty()) return true;
    if (!Connect(*waiting)) return false;
    const std::vector<Call> launched = std::exchange(*waiting, {});
    const ncclResult_t result = Launch(launched);
    for (const Call& call : launched) {
      if (result != ncclSuccess) call.communicator->error = result;
    }
    return true;
  };
  ncclResult_t result = ncclSuccess;
  for (const auto& communicator : communicators) result = BeginStep(lock, *communicator, launch);
  return result;
}

}  // namespace

bool DeferAbort(ncclComm_t handle) {
  if (group.depth > 0) group.aborts.push_back(handle);
  return group.depth > 0;
}

}  // namespace pipeshard::standin

using namespace pipeshard::standin;

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (ended.error != ncclSuccess) return ended.error;
  Lock lock = LockRuntime();
  if (!ended.aborts.empty()) return AbortAll(lock, ended.aborts);
  return ended.calls.empty() ? ncclSuccess : EndGroup(lock, std::move(ended.calls));
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kSend, count, type}, input, nullptr, peer});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kRecv, count, type}, nullptr, output, peer});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kBroadcast, count, type, ncclSum, root}, input, output});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kReduce, count, type, op, root}, input, output});
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kAllReduce, count, type, op}, input, output});
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kAllGather, count, type}, input, output});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kReduceScatter, count, type, op}, input, output});
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kGather, count, type, ncclSum, root}, input, output});
}

ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                         int root, ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kScatter, count, type, ncclSum, root}, input, output});
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t communicator, cudaStream_t stream) {
  return Add(communicator, stream, {{Kind::kAlltoAll, count, type}, input, output});
}
