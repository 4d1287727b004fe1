#pragma once

#include <chrono>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "pipeshard/runtime/transport/grpc_transport.h"
#include "pipeshard/runtime/transport/local_transport.h"
#include "tests/runtime/support/failure.h"
#include "tests/support/strict_transport.h"

namespace pipeshard {

inline constexpr size_t kMoreThanAWindow = size_t{64} << 20;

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
  std::optional<TransportKind> network;  // None for the in-process transport.
  size_t chunk_bytes = 0;                // For gRPC, if not its default.
};

inline constexpr Kind kLocal = {"Local"};
inline constexpr Kind kGrpc = {"Grpc", TransportKind::kGrpc};
inline constexpr Kind kGrpcInSmallChunks = {"GrpcInSmallChunks", TransportKind::kGrpc, 5001};
inline constexpr Kind kUcx = {"Ucx", TransportKind::kAutomatic};
inline constexpr Kind kUcxOnTcp = {"UcxOnTcp", TransportKind::kTcp};

// Two hosts in this process.
class Hosts {
 public:
  explicit Hosts(const Kind& kind, bool is_strict = false,
                 const std::string& first_token = "secret") {
    for (const std::string& token : {first_token, std::string("secret")}) {
      Transport* transport = &local_;
      if (kind.network) {
        const NetworkOptions options = {
            .kind = *kind.network, .host = static_cast<int>(networks.size()), .caller = {{token}}};
        networks.push_back(kind.chunk_bytes == 0
                               ? CreateNetwork(options).value()
                               : GrpcTransport::Create(options, kind.chunk_bytes).value());
        addresses.push_back(networks.back()->address());
        transport = networks.back().get();
      }
      if (is_strict) {
        transport = strict_.emplace_back(std::make_unique<StrictTransport>(*transport)).get();
      }
      transports_.push_back(transport);
    }
  }

  std::unique_ptr<Channel> OpenUnconnected(ChannelId id, int from = 0) {
    auto channel = std::make_unique<Channel>();
    const int to = 1 - from;
    channel->sender.end = transports_[from]->OpenSender(id, to, channel->sender.doorbell);
    channel->receiver.end = transports_[to]->OpenReceiver(id, from, channel->receiver.doorbell);
    return channel;
  }

  std::unique_ptr<Channel> Open(ChannelId id = {0, DeviceId(0), DeviceId(1)}, int from = 0) {
    auto channel = OpenUnconnected(id, from);
    EXPECT_OK(Connect());
    return channel;
  }

  absl::Status Connect() {
    for (const auto& network : networks) {
      RETURN_IF_ERROR(network->Connect(addresses, 30, [] { return false; }));
    }
    return absl::OkStatus();
  }

  std::vector<std::unique_ptr<Network>> networks;
  std::vector<std::string> addresses;

 private:
  LocalTransport local_;
  std::vector<std::unique_ptr<StrictTransport>> strict_;
  std::vector<Transport*> transports_;
};

}  // namespace pipeshard
