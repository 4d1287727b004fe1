// The life of NCCL's communicators. Their ranks meet at the process that made the unique id.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "tests/runtime/cuda/standin/nccl_state.h"
#include "tests/runtime/cuda/standin/post.h"

namespace pipeshard::standin {
namespace {

constexpr std::chrono::seconds kLongestAbort(5);

const char* last_nccl_error = "";

std::string RootOf(const std::string& id) { return id.substr(0, id.find('#')); }

void Send(const std::string& address, const std::string& id, Message message,
          const std::string& body) {
  id.copy(message.id, sizeof(message.id) - 1);
  Post(address, std::string(reinterpret_cast<const char*>(&message), sizeof(message)) + body);
}

std::shared_ptr<ncclComm> FindLive(ncclComm_t handle, const char* call) {
  for (const auto& [key, communicator] : TheNccl().communicators) {
    if (communicator.get() == handle) return communicator;
  }
  RefuseNccl(absl::StrCat(call, " is given no live communicator"));
  return nullptr;
}

// The host's name is read once for each process.
std::string GpuName(int device) {
  static const char* const host = std::getenv("NCCL_HOSTID");
  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, device);
  return absl::StrCat(host == nullptr ? "" : host, "/", properties.pciBusID);
}

// A rank's card is its address and its GPU, and a roster is all ranks' cards.
void OnJoin(const Message& join, const std::string& card) {
  const auto meeting = TheNccl().meetings.find(join.id);
  if (meeting == TheNccl().meetings.end() || !meeting->second.emplace(join.from, card).second) {
    return Violation("a unique id of NCCL is used twice");
  }
  if (std::ssize(meeting->second) < join.ranks) return;
  std::string roster;
  for (const auto& [rank, text] : meeting->second) absl::StrAppend(&roster, text, "\n");
  for (const auto& [rank, text] : meeting->second) {
    Send(text.substr(0, text.find('\t')), join.id, {.type = Message::Type::kRoster, .to = rank},
         roster);
  }
  TheNccl().meetings.erase(meeting);
}

void OnRoster(ncclComm& communicator, const std::string& roster) {
  std::set<std::string> gpus;
  for (const absl::string_view card : absl::StrSplit(roster, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> fields = absl::StrSplit(card, '\t');
    communicator.peers.push_back({fields.first, fields.second});
    gpus.insert(fields.second);
  }
  if (std::ssize(communicator.peers) != communicator.ranks) {
    communicator.error = RefuseNccl("the ranks of a communicator disagree on their number");
  } else if (std::ssize(gpus) != communicator.ranks) {
    FailCommunicator(communicator, ncclInvalidUsage, "Duplicate GPU detected");
  }
  // From now on, each has a connection from this process, whose end it can notice.
  for (const Peer& peer : communicator.peers) Send(peer.address, "", {Message::Type::kLeave}, "");
}

void TakeStep(ncclComm& communicator) {
  if (communicator.step && communicator.error == ncclSuccess && communicator.step()) {
    communicator.step = nullptr;
  }
}

ncclResult_t StateOf(const ncclComm& communicator) {
  if (communicator.error != ncclSuccess) return communicator.error;
  return communicator.step ? ncclInProgress : ncclSuccess;
}

bool IsIdle(const ncclComm& communicator) {
  return std::none_of(TheNccl().pending.begin(), TheNccl().pending.end(),
                      [&](const auto& operation) { return Uses(*operation, communicator); });
}

void Leave(ncclComm& communicator) {
  for (int peer = 0; peer < std::ssize(communicator.peers); ++peer) {
    Tell(communicator, peer, {Message::Type::kLeave});
  }
  communicator.step = nullptr;
  TheNccl().communicators.erase({communicator.id, communicator.rank});
}

}  // namespace

Nccl& TheNccl() {
  static auto* const nccl = new Nccl;
  return *nccl;
}

void SetLastNcclError(const std::string& text) {
  static auto* const texts = new std::set<std::string>;  // Callers keep them.
  last_nccl_error = texts->insert(text).first->c_str();
}

ncclResult_t RefuseNccl(const std::string& description) {
  Violation(description);
  SetLastNcclError(description);
  return ncclInvalidUsage;
}

void FailCommunicator(ncclComm& communicator, ncclResult_t error, const std::string& text) {
  if (communicator.error != ncclSuccess) return;
  communicator.error = error;
  SetLastNcclError(text);
}

std::shared_ptr<ncclComm> FindReady(ncclComm_t handle, const char* call) {
  std::shared_ptr<ncclComm> communicator = FindLive(handle, call);
  if (communicator == nullptr || StateOf(*communicator) != ncclInProgress) return communicator;
  RefuseNccl(absl::StrCat(call, " uses a communicator that has not been polled to success"));
  return nullptr;
}

ncclResult_t BeginStep(Lock& lock, ncclComm& communicator, std::function<bool()> step) {
  static std::minstd_rand random(Seed());
  communicator.step = std::move(step);
  communicator.polls_left = static_cast<int>(random() % 3);
  if (!communicator.blocking) return ncclInProgress;
  TheRuntime().progressed.wait(lock, [&] {
    TakeStep(communicator);
    return StateOf(communicator) != ncclInProgress;
  });
  return communicator.error;
}

// An abort frees memory, and so waits for the device's other operations unless they are aborted
// too.
ncclResult_t AbortAll(Lock& lock, const std::vector<ncclComm_t>& handles) {
  std::set<int> devices;
  for (ncclComm_t handle : handles) {
    const std::shared_ptr<ncclComm> communicator = FindLive(handle, "ncclCommAbort");
    if (communicator == nullptr) return ncclInvalidArgument;
    std::erase_if(TheNccl().pending, [&](const auto& operation) {
      operation->aborted = Uses(*operation, *communicator);
      if (operation->aborted) --TheRuntime().devices[operation->device].nccl_operations;
      return operation->aborted;
    });
    devices.insert(communicator->device);
    Advance(communicator->device);
    Leave(*communicator);
  }
  TheRuntime().progressed.notify_all();
  const bool ended = TheRuntime().progressed.wait_for(lock, kLongestAbort, [&] {
    return std::all_of(devices.begin(), devices.end(), [](int device) {
      return TheRuntime().devices[device].nccl_operations == 0;
    });
  });
  lock.unlock();
  FlushPost();
  lock.lock();
  return ended ? ncclSuccess : RefuseNccl("ncclCommAbort waits for another communicator's work");
}

void Tell(const ncclComm& communicator, int peer, Message message, const std::string& body) {
  message.from = communicator.rank;
  message.to = peer;
  Send(communicator.peers[peer].address, communicator.id, message, body);
}

void OnMessage(const std::string& bytes) {
  Message message;
  std::memcpy(&message, bytes.data(), sizeof(message));
  std::string body = bytes.substr(sizeof(message));
  const Lock lock = LockRuntime();
  if (message.type == Message::Type::kJoin) return OnJoin(message, body);
  const auto found = TheNccl().communicators.find({message.id, message.to});
  if (found == TheNccl().communicators.end()) return;
  ncclComm& communicator = *found->second;
  const Line line = {message.from, message.channel};
  if (message.type == Message::Type::kProbe) return OnProbe(communicator, message, body);
  if (message.type == Message::Type::kRoster) {
    OnRoster(communicator, body);
  } else if (message.type == Message::Type::kConnect) {
    communicator.connected.insert(line);
  } else if (message.type == Message::Type::kLetter) {
    communicator.letters[{line, message.sequence}] = {message.signature, std::move(body)};
  } else if (message.from < std::ssize(communicator.peers)) {
    communicator.peers[message.from].has_left = true;
  }
  Advance(communicator.device);
  if (communicator.step) TheRuntime().progressed.notify_all();
}

void OnLoss(const std::string& address) {
  const Lock lock = LockRuntime();
  for (const auto& [key, communicator] : TheNccl().communicators) {
    if (communicator->peers.empty() && RootOf(communicator->id) == address) {
      FailCommunicator(*communicator, ncclRemoteError, "the maker of the unique id has gone");
    }
    for (Peer& peer : communicator->peers) peer.has_left |= peer.address == address;
    Advance(communicator->device);
  }
  TheRuntime().progressed.notify_all();
}

}  // namespace pipeshard::standin

using namespace pipeshard::standin;

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {"no error",
                                    "unhandled cuda error",
                                    "unhandled system error",
                                    "internal error",
                                    "invalid argument",
                                    "invalid usage",
                                    "remote process exited or there was a network error",
                                    "NCCL operation in progress"};
  return result <= ncclInProgress ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*communicator*/) {
  const Lock lock = LockRuntime();
  return last_nccl_error;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* result) {
  const Lock lock = LockRuntime();
  const std::string id = absl::StrCat(OwnAddress(), "#", ++TheNccl().serial);
  TheNccl().meetings[id];
  *result = {};
  id.copy(result->internal, sizeof(result->internal) - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* result, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  if (config == nullptr || config->magic != defaults.magic || rank < 0 || rank >= ranks) {
    return ncclInvalidArgument;
  }
  if (DeviceCount() == 0) return ncclUnhandledCudaError;
  Lock lock = LockRuntime();
  const auto communicator = std::make_shared<ncclComm>(
      ncclComm{.id = std::string(id.internal, strnlen(id.internal, sizeof(id.internal))),
               .rank = rank,
               .ranks = ranks,
               .device = CurrentDevice(),
               .blocking = IntegerFromEnvironment("NCCL_COMM_BLOCKING", config->blocking) != 0});
  if (!communicator->id.starts_with("pipeshard-standin-") ||
      !TheNccl().communicators.emplace(std::pair(communicator->id, rank), communicator).second) {
    return RefuseNccl("a unique id of NCCL is not from ncclGetUniqueId, or is used twice");
  }
  ncclComm* const handle = *result = communicator.get();
  Send(RootOf(handle->id), handle->id, {.type = Message::Type::kJoin, .from = rank, .ranks = ranks},
       absl::StrCat(OwnAddress(), "\t", GpuName(handle->device)));
  return BeginStep(lock, *handle, [handle] { return !handle->peers.empty(); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const Lock lock = LockRuntime();
  const std::shared_ptr<ncclComm> communicator = FindLive(handle, __func__);
  if (communicator == nullptr) return ncclInvalidArgument;
  if (communicator->polls_left > 0) {
    --communicator->polls_left;
  } else {
    TakeStep(*communicator);
  }
  *state = StateOf(*communicator);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  Lock lock = LockRuntime();
  const std::shared_ptr<ncclComm> communicator = FindReady(handle, __func__);
  if (communicator == nullptr || communicator->finalized) return ncclInvalidArgument;
  if (communicator->error != ncclSuccess) return communicator->error;
  communicator->finalized = true;
  return BeginStep(lock, *communicator, [handle] { return IsIdle(*handle); });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (handle == nullptr) return ncclSuccess;
  Lock lock = LockRuntime();
  const std::shared_ptr<ncclComm> communicator = FindReady(handle, __func__);
  if (communicator == nullptr) return ncclInvalidArgument;
  if (communicator->error != ncclSuccess) return communicator->error;
  TheRuntime().progressed.wait(lock, [&] { return IsIdle(*communicator); });
  Leave(*communicator);
  lock.unlock();
  FlushPost();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (handle == nullptr || DeferAbort(handle)) return ncclSuccess;
  Lock lock = LockRuntime();
  return AbortAll(lock, {handle});
}
