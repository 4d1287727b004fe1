// What is particular to UCX, mostly with the peer in a process of its own.
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <thread>

#include "pipeshard/base/check.h"
#include "tests/runtime/transport/hosts.h"

namespace pipeshard {
namespace {

using absl::StatusCode;

// Host `host` of two, which learns the other's address through a socket.
struct Host {
  Host(TransportKind kind, int host, int socket)
      : network(CreateNetwork({.kind = kind, .host = host}).value()), addresses(2) {
    const int peer = 1 - host;
    sender.end = network->OpenSender({0, DeviceId(host), DeviceId(peer)}, peer, sender.doorbell);
    receiver.end =
        network->OpenReceiver({0, DeviceId(peer), DeviceId(host)}, peer, receiver.doorbell);
    addresses[host] = network->address();
    PIPESHARD_CHECK(write(socket, addresses[host].data(), addresses[host].size()) > 0);
    std::array<char, 4096> bytes = {};
    addresses[peer].assign(bytes.data(), read(socket, bytes.data(), bytes.size()));
  }

  absl::Status Connect(double timeout_seconds = 30) const {
    return network->Connect(addresses, timeout_seconds, [] { return false; });
  }

  std::unique_ptr<Network> network;
  std::vector<std::string> addresses;
  Endpoint sender;
  Endpoint receiver;
};

class UcxTest : public testing::TestWithParam<Kind> {
 protected:
  ~UcxTest() override {
    if (child_ > 0) KillPeer();
  }

  // Host 1 is a child, which sends `greeting_` and then ends in order or waits for ever.
  std::unique_ptr<Host> StartWithPeer(bool peer_ends) {
    const TransportKind kind = GetParam().network.value();
    std::array<int, 2> sockets = {};
    PIPESHARD_CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) == 0);
    child_ = fork();
    if (child_ == 0) {
      alarm(60);
      {
        Host peer(kind, 1, sockets[1]);
        PIPESHARD_CHECK(peer.Connect().ok());
        const Messages go({1}, 0);
        PIPESHARD_CHECK(peer.receiver.Move(go.batch).ok());
        PIPESHARD_CHECK(peer.sender.Move(greeting_.batch).ok());
        if (!peer_ends) pause();
      }
      _exit(0);
    }
    auto host = std::make_unique<Host>(kind, 0, sockets[0]);
    for (const int socket : sockets) close(socket);
    EXPECT_OK(host->Connect());
    EXPECT_OK(host->sender.Move(Messages({1}, 0).batch));
    return host;
  }

  void ExpectGreeting(Host& host) const {
    const Messages received({8, 600'000}, 2);
    EXPECT_OK(host.receiver.Move(received.batch));
    EXPECT_TRUE(received.texts == greeting_.texts);
  }

  void FreezePeer() const {
    kill(child_, SIGSTOP);
    waitpid(child_, nullptr, WUNTRACED);
  }

  void AwaitPeer() { waitpid(std::exchange(child_, 0), nullptr, 0); }

  void KillPeer() {
    kill(child_, SIGKILL);
    AwaitPeer();
  }

 private:
  const Messages greeting_{{8, 600'000}, 1};
  pid_t child_ = 0;
};

TEST_P(UcxTest, AKilledPeerFailsBothDirections) {
  const auto host = StartWithPeer(/*peer_ends=*/false);
  ExpectGreeting(*host);
  const Messages large({kMoreThanAWindow}, 1);
  const Messages target({8}, 1);
  auto sending = std::async([&] { return host->sender.Move(large.batch); });
  auto receiving = std::async([&] { return host->receiver.Move(target.batch); });
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  KillPeer();
  EXPECT_TRUE(Fails(sending.get(), StatusCode::kUnavailable, {"lost"}));
  EXPECT_TRUE(Fails(receiving.get(), StatusCode::kUnavailable, {"lost"}));
}

TEST_P(UcxTest, WhatAPeerSentOutlivesIt) {
  const auto host = StartWithPeer(/*peer_ends=*/true);
  AwaitPeer();
  ExpectGreeting(*host);
}

TEST_P(UcxTest, TeardownDoesNotWaitForAFrozenPeer) {
  auto host = StartWithPeer(/*peer_ends=*/false);
  ExpectGreeting(*host);
  FreezePeer();
  auto large = std::make_unique<Messages>(std::vector{kMoreThanAWindow}, 1);
  host->sender.end->Start(large->batch);
  EXPECT_FALSE(host->sender.end->Poll().value());
  host->sender.end.reset();
  large.reset();
  host.reset();
}

TEST_P(UcxTest, APacketNeedsItsReceiversKey) {
  Hosts hosts(GetParam());
  hosts.addresses[1][std::size("ucx:")] ^= 1;
  const auto channel = hosts.Open();
  const Messages sent({8}, 1);
  const Messages target({8}, 2);
  channel->receiver.end->Start(target.batch);
  EXPECT_OK(channel->sender.Move(sent.batch));
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  EXPECT_FALSE(channel->receiver.end->Poll().value());
}

TEST_P(UcxTest, ABatchOfSmallMessagesIsOnePacket) {
  const Messages sent(std::vector<size_t>(500, 24), 1);
  Hosts hosts(GetParam());
  const auto channel = hosts.Open();
  EXPECT_OK(channel->sender.Move(sent.batch));
  EXPECT_OK(channel->receiver.Move(Messages(std::vector<size_t>(500, 24), 2).batch));
  EXPECT_EQ(hosts.networks[1]->progress(), 1);
}

INSTANTIATE_TEST_SUITE_P(Kinds, UcxTest, testing::Values(kUcx, kUcxOnTcp),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace pipeshard
