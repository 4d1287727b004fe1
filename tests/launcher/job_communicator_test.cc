// Collectives on the devices of real worker processes.
#include "pipeshard/launcher/job_communicator.h"

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/launcher/job.h"
#include "pipeshard/mesh/cluster_file.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using ::testing::ElementsAre;
using Rows = std::vector<std::vector<float>>;
using enum JobCollective::Kind;

// Two stages, each with a host of two devices. Only stage 0 holds "a".
absl::StatusOr<Job> LaunchTwoStages(LaunchOptions options = {},
                                    const char* hosts = "hosts { count: 2 devices: 2 }") {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {4, 1}});
  const Value hidden = Linear(x, graph.Weight("a", {1, 1}, {.mean = 2}));
  graph.Output("y", Linear(hidden, graph.Weight("b", {1, 1}, {.mean = 3})));
  ASSIGN_OR_RETURN(const Cluster cluster, ParseCluster(hosts));
  ASSIGN_OR_RETURN(const VirtualMesh mesh, VirtualMesh::Create(cluster));
  ASSIGN_OR_RETURN(const Plan plan, Compile({graph, MeanSquaredError{}, AdamW{.lr = 0.1}}, mesh,
                                            {.stages = 2, .microbatches = 2}));
  options.timeout_seconds = 20;
  return Launch(plan, options);
}

NamedTensors FixedBatch() {
  return {{"x", Tensor::Floats({4, 1}, {0.1, 0.7, -1.3, 2.9})},
          {"labels", Tensor::Floats({4, 1}, {1, 2, 3, 4})}};
}

std::vector<Tensor> Tensors(const Rows& rows, DType dtype = DType::kFloat32) {
  std::vector<Tensor> tensors;
  for (const auto& row : rows) tensors.push_back(Tensor::Floats({std::ssize(row)}, row).As(dtype));
  return tensors;
}

Rows RowsOf(const RankResults& results) {
  Rows rows;
  for (const Tensor& result : results) {
    const Tensor floats = result.As(DType::kFloat32);
    rows.emplace_back(floats.elements<float>().begin(), floats.elements<float>().end());
  }
  return rows;
}

struct Case {
  JobCollective collective;
  Rows expected;
};

std::vector<Case> Cases() {
  const Rows even = {{1, 2, 3, 4}, {5, 6, 7, 8}, {9, 10, 11, 12}, {13, 14, 15, 16}};
  const Rows uneven = {{1}, {}, {2, 3}, {4}};
  return {
      {{kSend, Tensors(uneven), {}, {}, 2, 1}, {{}, {2, 3}, {}, {}}},
      {{kSend, Tensors(uneven), {}, {}, 3, 3}, {{}, {}, {}, {4}}},
      {{.kind = kBroadcast, .inputs = Tensors(uneven, DType::kUInt8), .root = 2}, Rows(4, {2, 3})},
      {{.kind = kReduce, .inputs = Tensors(even, DType::kInt32), .op = ReduceOp::kMax, .root = 1},
       {{}, even[3], {}, {}}},
      {{kAllReduce, Tensors(even)}, Rows(4, {28, 32, 36, 40})},
      {{.kind = kAllReduce, .inputs = Tensors(even, DType::kBFloat16), .op = ReduceOp::kAverage},
       Rows(4, {7, 8, 9, 10})},
      {{kAllGather, Tensors(uneven, DType::kFloat64)}, Rows(4, even[0])},
      {{kReduceScatter, Tensors(even)}, {{28}, {32}, {36}, {40}}},
      {{.kind = kReduceScatter, .inputs = Tensors(even), .counts = {0, 3, 0, 1}},
       {{}, {28, 32, 36}, {}, {40}}},
      {{.kind = kGather, .inputs = Tensors(uneven), .root = 3}, {{}, {}, {}, even[0]}},
      {{.kind = kScatter, .inputs = Tensors(even), .root = 1}, {{5}, {6}, {7}, {8}}},
      {{.kind = kScatter, .inputs = Tensors(even), .counts = {1, 0, 2, 1}}, uneven},
      {{kAllToAll, Tensors(even)}, {{1, 5, 9, 13}, {2, 6, 10, 14}, {3, 7, 11, 15}, {4, 8, 12, 16}}},
      {{.kind = kAllToAll,
        .inputs = Tensors(uneven),
        .counts = {0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 1, 0, 1, 0, 0}},
       {{2}, {4}, {}, {1, 3}}},
      {{kBarrier}, Rows(4)},
  };
}

void ExpectEveryCaseToWork(JobCommunicator& communicator) {
  const std::vector<Case> cases = Cases();
  std::vector<JobCollective> batch;
  for (const Case& each : cases) {
    ASSERT_OK_AND_ASSIGN(const RankResults results, communicator.Run(each.collective));
    EXPECT_EQ(RowsOf(results), each.expected) << "case " << batch.size();
    batch.push_back(each.collective);
  }
  ASSERT_OK_AND_ASSIGN(const auto coalesced, communicator.RunCoalesced(batch));
  for (size_t i = 0; i < cases.size(); ++i) {
    EXPECT_EQ(RowsOf(coalesced.at(i)), cases[i].expected) << "coalesced case " << i;
  }
}

class JobTransportTest : public testing::TestWithParam<TransportKind> {};

INSTANTIATE_TEST_SUITE_P(JobCommunicator, JobTransportTest,
                         testing::Values(TransportKind::kAutomatic, TransportKind::kTcp,
                                         TransportKind::kGrpc));

TEST_P(JobTransportTest, RunsEveryCollectiveAndLeavesTrainingAsItWas) {
  ASSERT_OK_AND_ASSIGN(Job plain, LaunchTwoStages());
  ASSERT_OK_AND_ASSIGN(Job job, LaunchTwoStages({.transport = GetParam()}));
  for (int step = 0; step < 4; ++step) {
    ASSERT_OK_AND_ASSIGN(JobCommunicator all, job.OpenCommunicator({step % 2, 1 - step % 2}));
    ExpectEveryCaseToWork(all);
    ASSERT_OK_AND_ASSIGN(JobCommunicator first, job.OpenCommunicator({0}));
    ASSERT_OK(first.Run({.kind = kAllReduce, .weight = "a"}));
    ASSERT_OK_AND_ASSIGN(const StepResult expected, plain.Step(FixedBatch()));
    ASSERT_OK_AND_ASSIGN(const StepResult result, job.Step(FixedBatch()));
    EXPECT_EQ(result.loss, expected.loss);
    EXPECT_EQ(result.grad_norm, expected.grad_norm);
  }
  ASSERT_OK_AND_ASSIGN(const NamedTensors expected, plain.Weights());
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  for (const char* name : {"a", "b"})
    EXPECT_EQ(weights.at(name).bytes(), expected.at(name).bytes());
}

TEST(JobCommunicatorTest, WorksOnGpusAndBetweenThemAndCpus) {
  auto job = LaunchTwoStages({}, "hosts { devices: 2 kind: 'cuda' } hosts { devices: 2 }");
  if (!job.ok() && std::getenv("PIPESHARD_CUDA_MODULE") == nullptr) {
    ASSERT_TRUE(IsRefused(job.status(), "GPUs"));
    GTEST_SKIP() << job.status().message();
  }
  ASSERT_OK(job);
  ASSERT_OK_AND_ASSIGN(JobCommunicator all, job->OpenCommunicator({0, 1}));
  ExpectEveryCaseToWork(all);
  ASSERT_OK_AND_ASSIGN(JobCommunicator gpus, job->OpenCommunicator({0}));
  ASSERT_OK_AND_ASSIGN(const RankResults sums, gpus.Run({.kind = kAllReduce, .weight = "a"}));
  EXPECT_EQ(RowsOf(sums), Rows(2, {4}));
  EXPECT_OK(job->Step(FixedBatch()));
}

TEST(JobCommunicatorTest, TakesAWeightsCopiesInTheOrderOfTheStages) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchTwoStages());
  ASSERT_OK_AND_ASSIGN(JobCommunicator first, job.OpenCommunicator({0}));
  EXPECT_EQ(first.size(), 2);
  ASSERT_OK_AND_ASSIGN(const RankResults sums, first.Run({.kind = kAllReduce, .weight = "a"}));
  EXPECT_EQ(RowsOf(sums), Rows(2, {4}));
  EXPECT_THAT(sums[1].shape(), ElementsAre(1, 1));

  ASSERT_OK(job.Step(FixedBatch()));
  ASSERT_OK_AND_ASSIGN(JobCommunicator reversed, job.OpenCommunicator({1, 0}));
  ASSERT_OK_AND_ASSIGN(const RankResults copies,
                       reversed.Run({.kind = kBroadcast, .weight = "a", .root = 2}));
  ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
  EXPECT_EQ(RowsOf(copies), Rows(4, {weights.at("a").elements<float>()[0]}));
}

TEST_P(JobTransportTest, SumsTensorsOfManyChunks) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchTwoStages({.transport = GetParam()}));
  ASSERT_OK_AND_ASSIGN(JobCommunicator all, job.OpenCommunicator({0, 1}));
  std::vector<float> part(700'001);
  std::vector<float> sum(part.size());
  for (size_t i = 0; i < part.size(); ++i) sum[i] = 4 * (part[i] = static_cast<float>(i));
  ASSERT_OK_AND_ASSIGN(const RankResults results, all.Run({kAllReduce, Tensors(Rows(4, part))}));
  EXPECT_TRUE(RowsOf(results) == Rows(4, sum));
}

TEST(JobCommunicatorTest, ARefusedCallLeavesTheJobRunning) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchTwoStages());
  EXPECT_TRUE(IsRefused(job.OpenCommunicator({}), "at least one stage"));
  EXPECT_TRUE(IsRefused(job.OpenCommunicator({0, 2}), "no stage 2"));
  EXPECT_TRUE(IsRefused(job.OpenCommunicator({1, 1}), "named twice"));
  ASSERT_OK_AND_ASSIGN(JobCommunicator all, job.OpenCommunicator({0, 1}));
  const std::vector<Tensor> ones = Tensors(Rows(4, {1}));
  std::vector<Tensor> mixed = ones;
  mixed[2] = mixed[2].As(DType::kInt32);
  const std::vector<std::pair<JobCollective, const char*>> refusals = {
      {{kAllReduce, Tensors({{1}})}, "1 input for 4 ranks"},
      {{kAllReduce, Tensors({{1}, {1}, {1, 2}, {1}})}, "rank 0 has 1 element and rank 2 has 2"},
      {{kAllReduce, mixed}, "rank 0 has float32[1] and rank 2 has int32[1]"},
      {{kAllReduce, Tensors(Rows(4, {1}), DType::kBool)}, "not bool"},
      {{.kind = kAllReduce, .inputs = ones, .counts = {1}}, "takes 0 counts"},
      {{.kind = kAllReduce, .inputs = ones, .op = static_cast<ReduceOp>(9)}, "op is unknown"},
      {{static_cast<JobCollective::Kind>(99), ones}, "kind is unknown"},
      {{.kind = kBroadcast, .inputs = ones, .root = 4}, "no rank 4"},
      {{.kind = kSend, .inputs = ones, .target = -1}, "no rank -1"},
      {{kScatter, ones}, "do not form equal parts"},
      {{.kind = kScatter, .inputs = ones, .counts = {1, 1, 0, 0}}, "not the sum"},
      {{.kind = kScatter, .inputs = ones, .counts = {2, -1, 0, 0}}, "not -1"},
      {{.kind = kAllToAll, .inputs = ones, .counts = {1, 0, 0, 0}}, "takes 16 counts"},
      {{.kind = kAllReduce, .weight = "c"}, "no weight 'c'"},
      {{.kind = kAllReduce, .weight = "a"}, "mesh 1 has no copy of 'a'"},
      {{kAllReduce, ones, "a"}, "not both"},
      {{kBarrier, ones}, "takes no input"}};
  for (const auto& [collective, reason] : refusals)
    EXPECT_TRUE(IsRefused(all.Run(collective), reason));

  ASSERT_OK(job.Submit(FixedBatch()));
  EXPECT_TRUE(absl::IsFailedPrecondition(all.Run({kBarrier}).status()));
  ASSERT_OK(job.Wait());
  ExpectEveryCaseToWork(all);
}

TEST(JobCommunicatorTest, FollowsAJobThatMovesAndEndsWithIt) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchTwoStages());
  ASSERT_OK_AND_ASSIGN(JobCommunicator all, job.OpenCommunicator({0, 1}));
  std::optional<Job> moved = std::move(job);
  EXPECT_OK(all.Run({kBarrier}));
  moved.reset();
  EXPECT_TRUE(absl::IsFailedPrecondition(all.Run({kBarrier}).status()));
}

}  // namespace
}  // namespace pipeshard
