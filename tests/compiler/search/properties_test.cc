// On seeded random jobs, the search gains from more hardware, and no layout flag beats it.
#include <random>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/compiler/llama.h"
#include "pipeshard/mesh/cluster_file.h"
#include "tests/compiler/plans.h"

namespace pipeshard {
namespace {

constexpr double kSlack = 1.03;

class RandomJob {
 public:
  explicit RandomJob(unsigned seed) : random_(seed) {
    const int64_t layers = Pick({2, 3, 4, 6, 8});
    const int64_t heads = Pick({4, 8, 12, 16, 32});
    const int64_t hidden = heads * Pick({64, 128});
    const int64_t seq = Pick({256, 1024, 2048, 8192});
    const int64_t vocab = Pick({4096, 32000, 50257});
    const bool is_gpt = Pick({true, false});
    batch_ = Pick({1, 4, 8, 24, 32, 64, 128, 250});
    training_.model =
        is_gpt ? BuildGpt({layers, hidden, heads, seq, vocab}, batch_).value()
               : BuildLlama({layers, hidden, heads, heads / 4, 0, seq, vocab}, batch_).value();
    training_.precision = Precision::kBFloat16;
    const char* const kind = Pick({"v100-16gb", "a100-80gb", "h100-80gb"});
    const int hosts = Pick({1, 2, 3, 4, 6});
    const int devices = Pick({1, 2, 4, 8});
    const int gigabits = Pick({10, 50, 200, 1600});
    const int memory_gib = Pick({6, 12, 24, 64});
    cluster_ = PresetCluster(kind, hosts, devices).value();
    cluster_.between_hosts.bytes_per_second = gigabits * 1e9 / 8;
    cluster_.device.memory_bytes = int64_t{memory_gib} << 30;
    words_ = absl::StrCat(is_gpt ? "gpt" : "llama", ":layers=", layers, ",hidden=", hidden,
                          ",heads=", heads, is_gpt ? "" : absl::StrCat(",kv_heads=", heads / 4),
                          ",seq=", seq, ",vocab=", vocab, " --batch ", batch_,
                          " --precision bf16 --device ", kind, " --mesh ", hosts, "x", devices,
                          " --network-gbps ", gigabits, " --device-memory ", memory_gib, "GiB");
  }

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  const std::string& words() const { return words_; }
  const Cluster& cluster() const { return cluster_; }

  // Infinite if the job is refused.
  double Seconds(const Cluster& cluster, const Parallelism& given = {}) const {
    const absl::StatusOr<Plan> plan =
        Compile(training_, VirtualMesh::Create(cluster).value(), given);
    return plan.ok() ? PlanAccess::Message(*plan).predicted_step_seconds() : INFINITY;
  }

  // Some of the flags, and how they would be typed.
  std::pair<Parallelism, std::string> Flags() {
    const int devices =
        cluster_.devices_per_host[0] * static_cast<int>(cluster_.devices_per_host.size());
    const int meshes = DivisorOf(devices);
    const int tensor = DivisorOf(devices / meshes);
    const int context = Pick({1, 1, DivisorOf(devices / meshes / tensor)});
    const int replicas = devices / meshes / tensor / context;
    Parallelism given = {.stages = meshes};
    std::string words = absl::StrCat(" stages ", meshes);
    if (Pick({true, false})) {
      const Sharding state = Pick({Sharding::kData, Sharding::kZero1, Sharding::kZero3});
      given.axes = {{state, replicas}, {Sharding::kContext, context}, {Sharding::kTensor, tensor}};
      absl::StrAppend(&words, ", axes ", state, "=", replicas, ",context=", context,
                      ",tensor=", tensor);
    }
    if (Pick({true, false, false})) {
      given.microbatches = DivisorOf(static_cast<int>(batch_));
      absl::StrAppend(&words, ", microbatches ", *given.microbatches);
    }
    if (Pick({true, false, false})) {
      given.schedule = Pick({Schedule::kGPipe, Schedule::kInterleaved, Schedule::kZeroBubbleH1,
                             Schedule::kZeroBubbleV});
      given.stages = meshes * (given.schedule == Schedule::kInterleaved ||
                                       given.schedule == Schedule::kZeroBubbleV
                                   ? 2
                                   : 1);
      absl::StrAppend(&words, " times 1 or 2, schedule ", *given.schedule);
    }
    return {given, words};
  }

 private:
  int DivisorOf(int number) {
    std::vector<int> divisors;
    for (int divisor = 1; divisor <= number; ++divisor) {
      if (number % divisor == 0) divisors.push_back(divisor);
    }
    return divisors[random_() % divisors.size()];
  }

  std::mt19937 random_;
  int64_t batch_ = 1;
  Training training_;
  Cluster cluster_;
  std::string words_;
};

class PlannerPropertyTest : public testing::TestWithParam<unsigned> {};

TEST_P(PlannerPropertyTest, NeitherLessHardwareNorAFlagBeatsTheSearch) {
  RandomJob job(GetParam());
  const double seconds = job.Seconds(job.cluster());
  const auto expect_no_slower = [&](const Cluster& more, const std::string& what) {
    EXPECT_LE(job.Seconds(more), kSlack * seconds) << job.words() << " with " << what;
  };
  Cluster more = job.cluster();
  const int hosts = job.Pick({1, 2, 5});
  more.devices_per_host.insert(more.devices_per_host.end(), hosts, more.devices_per_host[0]);
  expect_no_slower(more, absl::StrCat(hosts, " more hosts"));
  more = job.cluster();
  more.between_hosts.bytes_per_second *= 1.4;
  expect_no_slower(more, "1.4 times the bandwidth");
  more = job.cluster();
  more.device.memory_bytes += more.device.memory_bytes / 4;
  expect_no_slower(more, "a quarter more memory");
  for (int trial = 0; trial < 3; ++trial) {
    const auto [given, words] = job.Flags();
    EXPECT_LE(seconds, kSlack * job.Seconds(job.cluster(), given))
        << job.words() << " against" << words;
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, PlannerPropertyTest, testing::Range(0U, 12U));

// A host in the middle of a pipeline sends both ways over one link.
TEST(PlannerProperties, HoldWhereTheNetworkIsTheLimit) {
  Training training = {BuildGpt({24, 2048, 16, 2048, 51200}, 128).value()};
  training.precision = Precision::kBFloat16;
  const auto seconds = [&](int hosts, double gigabits) {
    Cluster cluster = PresetCluster("h100-80gb", hosts, 8).value();
    cluster.between_hosts.bytes_per_second = gigabits * 1e9 / 8;
    return MessageOf(Compile(training, VirtualMesh::Create(cluster).value()))
        .predicted_step_seconds();
  };
  EXPECT_LE(seconds(16, 100), kSlack * seconds(9, 100));
  EXPECT_LE(seconds(16, 70), kSlack * seconds(16, 50));
}

TEST(PublishedRuns, AreReplayedWithinATenth) {
  Training training = {BuildLlama({32, 4096, 32, 8, 14336, 8192, 128256}, 128).value()};
  const VirtualMesh mesh =
      VirtualMesh::Create(PresetCluster("h100-80gb-published", 1, 8).value()).value();
  const Parallelism layout = {
      .stages = 1, .microbatches = 32, .axes = {{Sharding::kZero1, 4}, {Sharding::kContext, 2}}};
  for (const auto& [precision, seconds] :
       {std::pair(Precision::kBFloat16, 12.91), {Precision::kFloat8, 9.67}}) {
    training.precision = precision;
    EXPECT_NEAR(MessageOf(Compile(training, mesh, layout)).predicted_step_seconds() / seconds, 1,
                0.1);
  }
}

}  // namespace
}  // namespace pipeshard
