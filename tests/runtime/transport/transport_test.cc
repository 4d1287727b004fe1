// What every transport must do, and then what is particular to each.
#include <chrono>
#include <future>
#include <random>
#include <thread>

#include "pipeshard/runtime/transport/grpc_transport.h"
#include "pipeshard/runtime/transport/local_transport.h"
#include "tests/runtime/support/failure.h"

namespace pipeshard {
namespace {

using absl::StatusCode;

constexpr size_t kMoreThanAWindow = size_t{64} << 20;

// Messages with random contents.
struct Messages {
  Messages(const std::vector<size_t>& sizes, int seed) {
    std::mt19937 random(seed);
    for (const size_t size : sizes) {
      std::string& text = texts.emplace_back(size, '\0');
      for (size_t i = 0; i < size; i += 1 + i / 64) text[i] = static_cast<char>(random());
    }
    for (std::string& text : texts) {
      batch.emplace_back(reinterpret_cast<std::byte*>(text.data()), text.size());
    }
  }

  std::vector<std::string> texts;
  std::vector<absl::Span<std::byte>> batch;
};

struct Endpoint {
  // Polls only when the doorbell rings, so a ring that is missing hangs the test.
  absl::Status Finish() {
    for (;;) {
      const uint64_t rings = doorbell.rings();
      ASSIGN_OR_RETURN(const bool finished, end->Poll());
      if (finished) return absl::OkStatus();
      doorbell.Wait(rings);
    }
  }

  absl::Status Move(Batch batch) {
    end->Start(batch);
    return Finish();
  }

  Doorbell doorbell{std::chrono::microseconds(0)};
  std::unique_ptr<ChannelEnd> end;
};

struct Channel {
  Endpoint sender;
  Endpoint receiver;
};

struct Kind {
  const char* name;
  size_t chunk_bytes;  // 0 for the in-process transport.
};

constexpr Kind kLocal = {"Local", 0};
constexpr Kind kGrpc = {"Grpc", GrpcTransport::kDefaultChunkBytes};
constexpr Kind kGrpcInSmallChunks = {"GrpcInSmallChunks", 5000};

// A sending host 0 and a receiving host 1.
class Hosts {
 public:
  explicit Hosts(const Kind& kind, const std::string& senders_token = "secret") {
    if (kind.chunk_bytes == 0) return;
    for (const std::string& token : {senders_token, std::string("secret")}) {
      networks_.push_back(GrpcTransport::Create({.token = token}, kind.chunk_bytes).value());
      addresses_.push_back(networks_.back()->address());
    }
  }

  std::unique_ptr<Channel> OpenUnconnected(ChannelId id) {
    auto channel = std::make_unique<Channel>();
    channel->sender.end = On(0).OpenSender(id, 1, channel->sender.doorbell);
    channel->receiver.end = On(1).OpenReceiver(id, 0, channel->receiver.doorbell);
    return channel;
  }

  std::unique_ptr<Channel> Open(ChannelId id = {0, 0, 1}) {
    auto channel = OpenUnconnected(id);
    EXPECT_OK(Connect());
    return channel;
  }

  absl::Status Connect() {
    if (networks_.empty()) return absl::OkStatus();
    return networks_[0]->Connect(addresses_, 30, [] { return false; });
  }

  int64_t chunks_sent() const { return networks_[0]->progress(); }

 private:
  Transport& On(int host) {
    return networks_.empty() ? static_cast<Transport&>(local_) : *networks_[host];
  }

  LocalTransport local_;
  std::vector<std::unique_ptr<Network>> networks_;
  std::vector<std::string> addresses_;
};

class TransportTest : public testing::TestWithParam<Kind> {
 protected:
  Hosts hosts_{GetParam()};
};

TEST_P(TransportTest, DeliversInOrderHoweverEachEndDividesItsBatches) {
  const std::vector<size_t> sizes = {1, 0, 4999, 5000, 5001, 0, 0, 7, 400'000, 3 << 20, 2, 0};
  const auto channel = hosts_.Open();
  for (int seed = 0; seed < 6; ++seed) {
    const Messages sent(sizes, seed);
    const Messages received(sizes, seed + 100);
    const auto move_all = [](Endpoint& endpoint, Batch batch, size_t at_a_time) {
      for (size_t i = 0; i < batch.size(); i += at_a_time) {
        RETURN_IF_ERROR(endpoint.Move(batch.subspan(i, at_a_time)));
      }
      return absl::OkStatus();
    };
    auto sending = std::async(move_all, std::ref(channel->sender), Batch(sent.batch), 1 + seed * 3);
    EXPECT_OK(move_all(channel->receiver, received.batch, 6 - seed));
    EXPECT_OK(sending.get());
    EXPECT_TRUE(received.texts == sent.texts);
  }
}

TEST_P(TransportTest, AFinishedSendHasLetGoOfItsMemory) {
  const auto channel = hosts_.Open();
  constexpr int kMessages = 2000;
  auto sending = std::async([&] {
    for (int value = 0; value < kMessages; ++value) {
      EXPECT_OK(channel->sender.Move({{reinterpret_cast<std::byte*>(&value), sizeof(value)}}));
    }
  });
  for (int expected = 0, value = -1; expected < kMessages; ++expected) {
    EXPECT_OK(channel->receiver.Move({{reinterpret_cast<std::byte*>(&value), sizeof(value)}}));
    EXPECT_EQ(value, expected);
  }
}

TEST_P(TransportTest, AMessageArrivesWhileItsSenderComputes) {
  const Messages sent({400'000, 8, 2 << 20}, 1);
  const Messages received({400'000, 8, 2 << 20}, 2);
  const auto channel = hosts_.Open();
  channel->sender.end->Start(sent.batch);
  EXPECT_OK(channel->receiver.Move(received.batch));
  EXPECT_TRUE(received.texts == sent.texts);
  EXPECT_OK(channel->sender.Finish());
}

TEST_P(TransportTest, AFullChannelStopsItsSenderAndNoOther) {
  const Messages large({kMoreThanAWindow}, 1);
  const Messages large_target({kMoreThanAWindow}, 2);
  const Messages small({100'000}, 3);
  const Messages small_target({100'000}, 4);
  const auto full = hosts_.OpenUnconnected({0, 0, 1});
  const auto also_full = hosts_.OpenUnconnected({0, 2, 1});
  const auto other = hosts_.Open({1, 0, 1});
  full->sender.end->Start(large.batch);
  also_full->sender.end->Start(large.batch);
  for (int i = 0; i < 30; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    other->sender.end->Start(small.batch);
    EXPECT_OK(other->receiver.Move(small_target.batch));
    EXPECT_OK(other->sender.Finish());
  }
  EXPECT_TRUE(small_target.texts == small.texts);
  EXPECT_FALSE(full->sender.end->Poll().value());
  EXPECT_OK(full->receiver.Move(large_target.batch));
  EXPECT_TRUE(large_target.texts == large.texts);
}

TEST_P(TransportTest, UnequalSizesAreAnErrorAndWriteNothing) {
  const Messages sent({16}, 1);
  const Messages received({12}, 2);
  const auto channel = hosts_.Open();
  channel->sender.end->Start(sent.batch);
  EXPECT_TRUE(Fails(channel->receiver.Move(received.batch), StatusCode::kFailedPrecondition,
                    {"a message of 16 bytes met a receive of 12 bytes"}));
  EXPECT_EQ(received.texts, Messages({12}, 2).texts);
}

TEST_P(TransportTest, ALostSenderFailsItsReceiver) {
  const Messages target({8}, 1);
  const auto channel = hosts_.Open();
  channel->receiver.end->Start(target.batch);
  auto waiting = std::async([&] { return channel->receiver.Finish(); });
  channel->sender.end.reset();
  EXPECT_TRUE(Fails(waiting.get(), StatusCode::kUnavailable, {}));
}

TEST_P(TransportTest, ALostReceiverFailsItsSender) {
  const Messages sent({kMoreThanAWindow}, 1);
  const auto channel = hosts_.Open();
  channel->sender.end->Start(sent.batch);
  auto waiting = std::async([&] { return channel->sender.Finish(); });
  channel->receiver.end.reset();
  EXPECT_TRUE(Fails(waiting.get(), StatusCode::kUnavailable, {}));
}

TEST_P(TransportTest, ADestroyedEndIsLeftAlone) {
  const Messages sent({64}, 1);
  const Messages target({64}, 2);
  const auto channel = hosts_.Open();
  channel->receiver.end->Start(target.batch);
  channel->receiver.end.reset();
  const uint64_t rings = channel->receiver.doorbell.rings();
  while (channel->sender.Move(sent.batch).ok()) {
  }
  EXPECT_EQ(target.texts, Messages({64}, 2).texts);
  EXPECT_EQ(channel->receiver.doorbell.rings(), rings);
}

INSTANTIATE_TEST_SUITE_P(All, TransportTest, testing::Values(kLocal, kGrpc, kGrpcInSmallChunks),
                         [](const auto& test) { return test.param.name; });

TEST(GrpcTransportTest, ABatchOfSmallMessagesIsOneChunk) {
  const Messages sent(std::vector<size_t>(500, 24), 1);
  Hosts hosts(kGrpc);
  const auto channel = hosts.Open();
  EXPECT_OK(channel->sender.Move(sent.batch));
  EXPECT_EQ(hosts.chunks_sent(), 1);
}

TEST(GrpcTransportTest, AStreamNeedsTheToken) {
  for (const char* token : {"", "secreT", "secret2"}) {
    Hosts hosts(kGrpc, token);
    const auto channel = hosts.OpenUnconnected({0, 0, 1});
    EXPECT_TRUE(Fails(hosts.Connect(), StatusCode::kUnauthenticated, {"host 1 at 127.0.0.1:"}));
  }
}

TEST(GrpcTransportTest, AStreamThatNobodyExpectsIsRefused) {
  Hosts hosts(kGrpc);
  const auto channel = hosts.OpenUnconnected({0, 3, 5});
  channel->receiver.end.reset();
  EXPECT_TRUE(Fails(hosts.Connect(), StatusCode::kFailedPrecondition,
                    {"expects nothing from device 3 for device 5"}));
}

TEST(GrpcTransportTest, ASendNeedsAConnection) {
  const Messages sent({1}, 1);
  Hosts hosts(kGrpc);
  EXPECT_TRUE(Fails(hosts.OpenUnconnected({0, 0, 1})->sender.Move(sent.batch),
                    StatusCode::kFailedPrecondition, {"not been connected"}));
}

}  // namespace
}  // namespace pipeshard
