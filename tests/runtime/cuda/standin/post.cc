#include "tests/runtime/cuda/standin/post.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <thread>

#include "absl/strings/str_cat.h"
#include "tests/runtime/cuda/standin/state.h"

namespace pipeshard::standin {
namespace {

struct Outbox {
  std::condition_variable filled;
  std::deque<std::string> messages;
};

struct Office {
  std::mutex mutex;
  std::condition_variable emptied;
  std::map<std::string, Outbox> outboxes;
  int unsent = 0;
};

Office& TheOffice() {
  static auto* const office = new Office;
  return *office;
}

// Returns a socket that is bound or connected to the address, or -1.
int OpenSocket(const std::string& address, decltype(&connect) attach) {
  sockaddr_un name = {.sun_family = AF_UNIX};
  address.copy(name.sun_path + 1, sizeof(name.sun_path) - 1);
  const int file = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (attach(file, reinterpret_cast<const sockaddr*>(&name), sizeof(name)) == 0) return file;
  close(file);
  return -1;
}

template <typename Byte, typename Call>
bool MoveAll(Call call, int file, Byte* data, size_t bytes) {
  while (bytes > 0) {
    const ssize_t moved = call(file, data, bytes, MSG_NOSIGNAL);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return false;
    data += moved;
    bytes -= moved;
  }
  return true;
}

bool WriteMessage(int file, const std::string& message) {
  const size_t size = message.size();
  return MoveAll(send, file, reinterpret_cast<const char*>(&size), sizeof(size)) &&
         MoveAll(send, file, message.data(), size);
}

std::optional<std::string> ReadMessage(int file) {
  size_t size = 0;
  if (!MoveAll(recv, file, reinterpret_cast<char*>(&size), sizeof(size))) return {};
  std::string message(size, '\0');
  if (!MoveAll(recv, file, message.data(), size)) return {};
  return message;
}

// A connection's first message is the sender's address.
void Receive(int file) {
  ActAsDevice();
  if (const std::optional<std::string> sender = ReadMessage(file)) {
    while (const std::optional<std::string> message = ReadMessage(file)) OnMessage(*message);
    OnLoss(*sender);
  }
  close(file);
}

void Deliver(const std::string& address, Outbox* outbox) {
  ActAsDevice();
  const bool is_own = address == OwnAddress();
  const int file = is_own ? -1 : OpenSocket(address, connect);
  if (!is_own && !WriteMessage(file, OwnAddress())) OnLoss(address);
  Office& office = TheOffice();
  Lock lock(office.mutex);
  while (true) {
    outbox->filled.wait(lock, [&] { return !outbox->messages.empty(); });
    const std::string message = std::move(outbox->messages.front());
    outbox->messages.pop_front();
    lock.unlock();
    if (is_own) {
      OnMessage(message);
    } else {
      WriteMessage(file, message);  // The connection from a process that has died tells of it.
    }
    lock.lock();
    if (--office.unsent == 0) office.emptied.notify_all();
  }
}

std::string Listen() {
  std::string address = absl::StrCat("pipeshard-standin-", getpid(), "-", std::random_device()());
  const int listener = OpenSocket(address, bind);
  if (listen(listener, SOMAXCONN) != 0) Violation("the stand-in for NCCL cannot open its socket");
  std::thread([listener] {
    while (true) {
      const int file = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      if (file < 0 && errno != EINTR) return;
      if (file >= 0) std::thread(Receive, file).detach();
    }
  }).detach();
  return address;
}

}  // namespace

const std::string& OwnAddress() {
  static const auto* const address = new std::string(Listen());
  return *address;
}

void Post(const std::string& address, std::string message) {
  Office& office = TheOffice();
  const Lock lock(office.mutex);
  const auto [entry, is_new] = office.outboxes.try_emplace(address);
  if (is_new) std::thread(Deliver, address, &entry->second).detach();
  entry->second.messages.push_back(std::move(message));
  entry->second.filled.notify_one();
  ++office.unsent;
}

void FlushPost() {
  Office& office = TheOffice();
  Lock lock(office.mutex);
  office.emptied.wait_for(lock, std::chrono::seconds(1), [&] { return office.unsent == 0; });
}

}  // namespace pipeshard::standin
