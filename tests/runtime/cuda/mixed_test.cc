// Communicators of GPUs and CPUs, against the same ranks as CPUs alone.
#include <algorithm>
#include <cctype>
#include <random>

#include "pipeshard/runtime/executor/thread_team.h"
#include "pipeshard/runtime/loader/cuda_module.h"
#include "pipeshard/runtime/transport/local_transport.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using enum Collective::Kind;
using Memory = std::vector<float>;
using Batches = std::vector<std::vector<Collective>>;

constexpr int64_t kRegionFloats = 4096;
constexpr int64_t kArenaFloats = 64 * kRegionFloats;

// Joins hosts of this process, and notes which devices send between them.
class WatchedNetwork final : public Transport {
 public:
  std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int host, Doorbell& doorbell) override {
    return std::make_unique<Sender>(inner_.OpenSender(id, host, doorbell),
                                    sent_bytes.at(id.source_device.value()));
  }
  std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, int host, Doorbell& doorbell) override {
    return inner_.OpenReceiver(id, host, doorbell);
  }

  std::vector<int64_t> sent_bytes = std::vector<int64_t>(8);  // By device.

 private:
  struct Sender final : ChannelEnd {
    Sender(std::unique_ptr<ChannelEnd> end, int64_t& count) : inner(std::move(end)), sent(count) {}
    void Start(Batch batch, Accumulations accumulations) override {
      for (const auto& message : batch) sent += std::ssize(message);
      inner->Start(batch, accumulations);
    }
    absl::StatusOr<bool> Poll() override { return inner->Poll(); }

    std::unique_ptr<ChannelEnd> inner;
    int64_t& sent;
  };

  LocalTransport inner_;
};

// Gives each collective regions of the arena that no other uses.
struct MixedScript {
  std::byte* Region() { return arena + sizeof(float) * kRegionFloats * regions++; }

  Collective& Add(Collective::Kind kind, int64_t count, int peer = 0) {
    return batches.back().emplace_back(Collective{.kind = kind,
                                                  .dtype = DType::kFloat32,
                                                  .input = Region(),
                                                  .output = Region(),
                                                  .count = count,
                                                  .peer = peer});
  }

  int rank;
  int size;
  std::byte* arena;
  int regions = 0;
  Batches batches = {{}};
};

struct Rank {
  std::unique_ptr<Device> device;
  Stream* stream = nullptr;
  std::vector<std::unique_ptr<Operation>> operations;
  std::unique_ptr<Communicator> communicator;
};

class World {
 public:
  // A letter for each rank names its host. Capitals are GPUs.
  World(const std::string& hosts, bool with_gpus) : ranks_(hosts.size()) {
    const CpuOptions cpu = {.network = &network,
                            .cores_are_shared = true,
                            .collectives = {.chunk_bytes = 512, .small_bytes = 64}};
    std::map<int, std::vector<int>> gpus;
    int next_gpu = 0;
    for (const char host : hosts) {
      const bool is_gpu = with_gpus && std::isupper(host) != 0;
      members_.push_back(
          {.device = DeviceId(static_cast<int>(members_.size())), .host = host, .is_gpu = is_gpu});
      if (is_gpu) gpus[host].push_back(next_gpu++);
      backends_[host] = CreateCpuBackend(cpu);
    }
    for (const auto& [host, own] : gpus) {
      backends_[host] = PipeshardCudaModule()->CreateBackend({own, cpu}).value();
    }
  }

  // Runs all batches twice, without a wait between them, and returns each rank's arena.
  std::vector<Memory> Run(const std::function<void(MixedScript&)>& write) {
    OnEachRank([&](int rank) { Load(rank, write); });
    CommunicatorKeys keys;
    for (const auto& [host, backend] : backends_) keys.merge(backend->keys());
    std::vector<Memory> arenas(ranks_.size(), Memory(kArenaFloats));
    OnEachRank([&](int rank) { Execute(ranks_[rank], keys, arenas[rank]); });
    OnEachRank([&](int rank) { const Rank ended = std::move(ranks_[rank]); });
    return arenas;
  }

  WatchedNetwork network;

 private:
  static absl::Span<std::byte> BytesOf(Memory& memory) {
    return {reinterpret_cast<std::byte*>(memory.data()), memory.size() * sizeof(float)};
  }

  void Load(int rank, const std::function<void(MixedScript&)>& write) {
    Rank& own = ranks_[rank];
    const int host = members_[rank].host;
    const auto index =
        std::ranges::count(members_.begin(), members_.begin() + rank, host, &Member::host);
    own.device = backends_.at(host)
                     ->CreateDevice(static_cast<int>(index), kArenaFloats * sizeof(float))
                     .value();
    own.communicator = own.device->CreateCommunicator({.id = 0, .members = members_, .rank = rank});
    MixedScript script = {rank, static_cast<int>(ranks_.size()), own.device->arena()};
    write(script);
    for (const auto& batch : script.batches)
      own.operations.push_back(own.communicator->Prepare(batch));
    own.stream = &own.device->AddStream(2 * static_cast<int>(own.operations.size()));
    ASSERT_OK(own.device->FinishLoading());
    // Sums of small integers are the same in any order.
    std::mt19937 random(rank);
    Memory values(kArenaFloats);
    for (float& value : values) value = static_cast<float>(1 + random() % 9);
    ASSERT_OK(own.device->CopyIn(BytesOf(values), own.device->arena()));
  }

  static void Execute(Rank& own, const CommunicatorKeys& keys, Memory& arena) {
    static const std::string name = "a batch";
    ASSERT_OK(own.device->Connect(keys));
    for (int run = 0; run < 2; ++run) {
      for (const auto& operation : own.operations) own.stream->Enqueue(*operation, name);
    }
    ASSERT_OK(own.device->Synchronize());
    ASSERT_OK(own.device->CopyOut(own.device->arena(), BytesOf(arena)));
  }

  void OnEachRank(std::function<void(int)> work) {
    threads_->Start(std::move(work));
    if (threads_->WaitFor(std::chrono::seconds(30))) return;
    for (const Rank& rank : ranks_) {
      if (rank.device != nullptr) rank.device->Abort();
    }
    threads_->Wait();
  }

  std::vector<Member> members_;
  std::map<int, std::unique_ptr<Backend>> backends_;
  std::vector<Rank> ranks_;
  std::unique_ptr<ThreadTeam> threads_ =
      ThreadTeam::Create(static_cast<int>(ranks_.size())).value();
};

void AddEveryKind(MixedScript& script, int root, bool coalesced) {
  const auto add = [&](Collective::Kind kind, int64_t count) -> Collective& {
    if (!coalesced) script.batches.emplace_back();
    return script.Add(kind, count, root);
  };
  std::vector<int64_t> uneven(script.size);
  for (int rank = 0; rank < script.size; ++rank) uneven[rank] = 111 * ((rank + root) % 3);

  add(kBroadcast, 700);
  add(kReduce, 900).op = ReduceOp::kMin;
  add(kAllReduce, 0);
  add(kAllReduce, 3).op = ReduceOp::kProduct;
  add(kAllReduce, 1001).op = ReduceOp::kAverage;
  Collective& in_place = add(kAllReduce, 2000);
  in_place.input = in_place.output;
  for (const auto kind : {kAllGather, kReduceScatter, kGather, kScatter}) {
    add(kind, 130);
    add(kind, 0).counts = uneven;
  }
  Collective& gathered = add(kAllGather, 50);
  gathered.input = gathered.output + sizeof(float) * 50 * script.rank;
  add(kAllToAll, 140);
  Collective& exchange = add(kAllToAll, 0);
  exchange.counts = uneven;
  exchange.output_counts.assign(script.size, uneven[script.rank]);
  add(kBarrier, 0);
  for (const int distance : {0, 1, 2}) {
    Collective& send = add(kSend, 5);
    send.peer = (script.rank + distance) % script.size;
    send.repeats = {.count = 3 * distance, .stride = 28};
    script.Add(kReceive, 5, (script.rank + 2 * script.size - distance) % script.size).repeats = {
        .count = 3 * distance, .stride = 40};
  }
}

TEST(MixedCommunicatorTest, EveryKindLeavesWhatItWouldOnCpus) {
  for (const std::string hosts : {"Ab", "aBBa", "AbbCA", "aabbCC"}) {
    for (const int root : {0, static_cast<int>(hosts.size()) - 1}) {
      for (const bool coalesced : {false, true}) {
        const auto write = [&](MixedScript& script) { AddEveryKind(script, root, coalesced); };
        const auto got = World(hosts, /*with_gpus=*/true).Run(write);
        ASSERT_TRUE(got == World(hosts, /*with_gpus=*/false).Run(write))
            << hosts << ", root " << root << ", coalesced " << coalesced;
      }
    }
  }
}

TEST(MixedCommunicatorTest, OnlyTheFirstGpuCarriesAnAllReduceToTheCpus) {
  constexpr int64_t kBytes = kRegionFloats * sizeof(float);
  constexpr int64_t kSignatureBytes = 32;
  World world("aBCC", /*with_gpus=*/true);
  world.Run([](MixedScript& script) { script.Add(kAllReduce, kRegionFloats); });
  const std::vector<int64_t>& sent = world.network.sent_bytes;
  for (const int carrier : {0, 1}) {
    EXPECT_GE(sent[carrier], 2 * kBytes);
    EXPECT_LE(sent[carrier], 2 * (kBytes + 2 * kSignatureBytes));
  }
  EXPECT_LE(sent[2] + sent[3], 2 * kSignatureBytes);
}

}  // namespace
}  // namespace pipeshard
