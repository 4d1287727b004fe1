#include <algorithm>
#include <bit>
#include <random>
#include <thread>
#include <vector>

#include "pipeshard/runtime/cpu/backend.h"
#include "pipeshard/runtime/transport/local_transport.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using Values = std::vector<std::vector<float>>;  // By rank.

// Stands for the network, and counts what rank 0 sends over it.
class CountingTransport final : public Transport {
 public:
  std::unique_ptr<ChannelEnd> OpenSender(ChannelId id, int host, Doorbell& doorbell) override {
    auto end = inner_.OpenSender(id, host, doorbell);
    return id.source_device == 0 ? std::make_unique<Sender>(std::move(end), sizes) : std::move(end);
  }
  std::unique_ptr<ChannelEnd> OpenReceiver(ChannelId id, Doorbell& doorbell) override {
    return inner_.OpenReceiver(id, doorbell);
  }

  std::vector<size_t> sizes;

 private:
  struct Sender final : ChannelEnd {
    Sender(std::unique_ptr<ChannelEnd> inner, std::vector<size_t>& log)
        : end(std::move(inner)), sizes(log) {}
    void Start(Batch batch) override {
      for (const auto& message : batch) sizes.push_back(message.size());
      end->Start(batch);
    }
    absl::StatusOr<bool> Poll() override { return end->Poll(); }

    std::unique_ptr<ChannelEnd> end;
    std::vector<size_t>& sizes;
  };

  LocalTransport inner_;
};

struct Setting {
  CommunicatorOptions options;
  int contributors = 1 << 20;  // The first ranks.
  int repeats = 1;
};

// Each rank is a host of its own. Returns the sizes of rank 0's messages.
std::vector<size_t> AllReduce(Values& values, const Setting& setting) {
  CountingTransport network;
  const auto backend = CreateCpuBackend(
      {.network = &network, .cores_are_shared = values.size() > 2, .collectives = setting.options});
  std::vector<Member> members(values.size());
  for (int rank = 0; rank < std::ssize(values); ++rank) members[rank] = {rank, rank};
  const auto run = [&](int rank) {
    ASSERT_OK_AND_ASSIGN(const auto device, backend->CreateDevice(0));
    const auto communicator = device->CreateCommunicator({.members = members, .rank = rank});
    const std::vector<float> zeros(values[rank].size(), -0.0F);
    const float* input = rank < setting.contributors ? values[rank].data() : zeros.data();
    const auto operation =
        communicator->Prepare({{.kind = Collective::Kind::kAllReduce,
                                .dtype = DType::kFloat32,
                                .input = reinterpret_cast<const std::byte*>(input),
                                .output = reinterpret_cast<std::byte*>(values[rank].data()),
                                .count = std::ssize(zeros)}});
    Stream& stream = device->AddStream(1);
    const std::string name = "all-reduce";
    for (int i = 0; i < setting.repeats; ++i) {
      stream.Enqueue(*operation, name);
      ASSERT_OK(device->Synchronize());
    }
  };
  std::vector<std::jthread> threads(values.size());
  for (int rank = 0; rank < std::ssize(values); ++rank) threads[rank] = std::jthread(run, rank);
  threads.clear();
  return network.sizes;
}

std::vector<uint32_t> Bits(const std::vector<float>& values) {
  std::vector<uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), std::bit_cast<uint32_t, float>);
  return bits;
}

class AllReduceTest : public testing::TestWithParam<CommunicatorOptions> {};

TEST_P(AllReduceTest, SumsAnyCountOverAnyRanksAgainAndAgain) {
  for (const int ranks : {1, 2, 3, 4, 5, 7, 8}) {
    for (const int count : {0, 1, 2, 6, 97, 300}) {
      Values values(ranks);
      std::vector<float> expected;
      for (int i = 0; i < count; ++i) {
        for (int rank = 0; rank < ranks; ++rank) {
          values[rank].push_back(static_cast<float>((i + 1) << rank));
        }
        expected.push_back(static_cast<float>((i + 1) * ((1 << ranks) - 1) * ranks));
      }
      AllReduce(values, {.options = GetParam(), .repeats = 2});
      EXPECT_THAT(values, testing::Each(expected)) << ranks << " ranks, count " << count;
    }
  }
}

TEST_P(AllReduceTest, GivesTheSameBitsOnEveryRankAndRun) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  Values start(6, std::vector<float>(101));
  for (size_t rank = 0; rank < start.size(); ++rank) {
    for (float& value : start[rank]) value = normal(random);
    start[rank][7] = std::bit_cast<float>(static_cast<uint32_t>(0x7fc00001 + rank));
  }
  Values first = start;
  AllReduce(first, {.options = GetParam()});
  for (int run = 0; run < 5; ++run) {
    Values values = start;
    AllReduce(values, {.options = GetParam()});
    for (const auto& own : values) EXPECT_EQ(Bits(own), Bits(first[0]));
  }
}

TEST_P(AllReduceTest, IgnoresRanksThatDoNotContribute) {
  const std::vector<float> only = {1.5, -0.0, 3};
  Values values(3, std::vector<float>(3, std::numeric_limits<float>::quiet_NaN()));
  values[0] = only;
  AllReduce(values, {.options = GetParam(), .contributors = 1});
  for (const auto& own : values) EXPECT_EQ(Bits(own), Bits(only));
}

INSTANTIATE_TEST_SUITE_P(Paths, AllReduceTest,
                         testing::Values(CommunicatorOptions{},
                                         CommunicatorOptions{.chunk_bytes = 40},
                                         CommunicatorOptions{.small_bytes = 0},
                                         CommunicatorOptions{.chunk_bytes = 12, .small_bytes = 0}),
                         [](const auto& test) {
                           return absl::StrCat(test.param.small_bytes == 0 ? "Ring" : "Doubling",
                                               test.param.chunk_bytes);
                         });

TEST(AllReduceCostTest, AScalarTakesLogarithmicRounds) {
  Values values(8, {1});
  EXPECT_THAT(AllReduce(values, {}), testing::ElementsAre(4, 4, 4));
}

TEST(AllReduceCostTest, ALargeBufferSendsTheLeastBytesInBoundedChunks) {
  const CommunicatorOptions options;
  constexpr int kRanks = 4;
  constexpr int kChunksForEachRank = 3;
  Values values(kRanks, std::vector<float>(
                            options.chunk_bytes * kRanks * kChunksForEachRank / sizeof(float), 1));
  const size_t rounds = size_t{2} * (kRanks - 1) * kChunksForEachRank;
  EXPECT_EQ(AllReduce(values, {}), std::vector<size_t>(rounds, options.chunk_bytes));
  EXPECT_EQ(std::ranges::count(values[1], kRanks), std::ssize(values[1]));
}

}  // namespace
}  // namespace pipeshard
