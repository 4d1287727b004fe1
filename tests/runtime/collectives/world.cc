#include "tests/runtime/collectives/world.h"

#include <algorithm>
#include <thread>

#include "pipeshard/runtime/algorithms/signature.h"
#include "pipeshard/runtime/transport/local_transport.h"
#include "pipeshard/runtime/transport/network.h"
#include "tests/support/strict_transport.h"

namespace pipeshard::collectives {
namespace {

// Makes the channels of data strict or counts their use, and leaves those of notices alone.
class TestTransport final : public Transport {
 public:
  TestTransport(Transport& inner, bool strict, NetworkUse* use)
      : inner_(inner), strict_(inner), data_(strict ? strict_ : inner), use_(use) {}

  std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int host, Doorbell& doorbell) override {
    if (!CarriesData(id)) return inner_.OpenSender(id, host, doorbell);
    auto end = data_.OpenSender(id, host, doorbell);
    return use_ == nullptr ? std::move(end) : std::make_unique<Sender>(std::move(end), *use_);
  }
  std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, int host, Doorbell& doorbell) override {
    return (CarriesData(id) ? data_ : inner_).OpenReceiver(id, host, doorbell);
  }

 private:
  struct Sender final : ChannelEnd {
    Sender(std::unique_ptr<ChannelEnd> inner, NetworkUse& counts)
        : end(std::move(inner)), use(counts) {}
    void Start(Batch batch, Accumulations accumulations) override {
      ++use.batches;
      for (const auto& message : batch) {
        if (message.size() != sizeof(Signature)) use.bytes += std::ssize(message);
      }
      end->Start(batch, accumulations);
    }
    absl::StatusOr<bool> Poll() override { return end->Poll(); }

    std::unique_ptr<ChannelEnd> end;
    NetworkUse& use;
  };

  static bool CarriesData(ChannelId id) { return id.communicator % 2 == 0; }

  Transport& inner_;
  StrictTransport strict_;
  Transport& data_;
  NetworkUse* use_;
};

class World {
 public:
  World(const WorldOptions& options, NetworkUse* use) : options_(options), use_(use) {
    if (!options.medium.network) return;
    for (int host = 0; host <= std::ranges::max(options.hosts); ++host) {
      networks_.push_back(CreateNetwork({.kind = *options.medium.network, .host = host}).value());
      addresses_.push_back(networks_.back()->address());
    }
  }

  Links LinksOf(int host) {
    Links links = {.local = Wrap(local_, nullptr),
                   .network = Wrap(networks_.empty() ? local_ : AsTransport(host), use_),
                   .timeout_seconds = options_.timeout_seconds,
                   .cores_are_shared = true,
                   .options = options_.sizes};
    if (networks_.empty()) return links;
    links.connect = [this, host] {
      return networks_[host]->Connect(addresses_, 30, [] { return false; });
    };
    return links;
  }

 private:
  Transport& AsTransport(int host) { return *networks_[host]; }

  Transport* Wrap(Transport& inner, NetworkUse* use) {
    wrappers_.push_back(std::make_unique<TestTransport>(inner, options_.medium.strict, use));
    return wrappers_.back().get();
  }

  const WorldOptions& options_;
  NetworkUse* use_;
  LocalTransport local_;
  std::vector<std::unique_ptr<Network>> networks_;
  std::vector<std::string> addresses_;
  std::vector<std::unique_ptr<Transport>> wrappers_;
};

}  // namespace

std::vector<Medium> AllMedia() {
  return {{"InProcess"},
          {"InProcessStrict", std::nullopt, true},
          {"Automatic", TransportKind::kAutomatic},
          {"Tcp", TransportKind::kTcp},
          {"TcpStrict", TransportKind::kTcp, true},
          {"Grpc", TransportKind::kGrpc},
          {"GrpcStrict", TransportKind::kGrpc, true}};
}

void RunWorld(const WorldOptions& options, const std::function<void(Communicator&)>& body,
              NetworkUse* use) {
  World world(options, use);
  CommunicatorSpec spec;
  for (const int host : options.hosts) {
    spec.members.push_back({DeviceId(static_cast<int>(spec.members.size())), host});
  }
  std::vector<Links> links;
  std::vector<Communicator> ranks;
  for (; spec.rank < std::ssize(options.hosts); ++spec.rank) {
    ranks.push_back(Join(spec, links.emplace_back(world.LinksOf(options.hosts[spec.rank]))));
  }
  std::vector<std::jthread> threads;
  for (const Links& each : links) {
    if (each.connect) threads.emplace_back([&] { EXPECT_OK(each.connect()); });
  }
  threads.clear();
  for (Communicator& rank : ranks) {
    threads.emplace_back([&body, own = std::move(rank)]() mutable { body(own); });
  }
}

}  // namespace pipeshard::collectives
