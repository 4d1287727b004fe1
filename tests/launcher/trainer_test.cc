// Job::Train, and the numbers that it may set at each step.
#include <cmath>
#include <csignal>
#include <filesystem>
#include <set>

#include "pipeshard/compiler/compile.h"
#include "pipeshard/compiler/ops.h"
#include "pipeshard/launcher/job.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

// y = a * x + b * x + c * x, where each weight begins at 1.
Training ThreeWeights(const Optimizer& optimizer, std::vector<ParameterGroup> groups = {}) {
  Graph graph;
  const Value x = graph.Input("x", {DType::kFloat32, {1, 1}});
  const auto term = [&](const char* name) { return x * graph.Weight(name, {}, {.mean = 1}); };
  graph.Output("y", term("a") + term("b") + term("c"));
  return {.model = graph,
          .loss = MeanSquaredError{},
          .optimizer = optimizer,
          .groups = std::move(groups)};
}

absl::StatusOr<Job> LaunchOnOneDevice(const Training& training, const LaunchOptions& options = {}) {
  ASSIGN_OR_RETURN(const Plan plan, Compile(training, VirtualMesh::Local({}).value()));
  return Launch(plan, options);
}

NamedTensors OneAndZero() {
  return {{"x", Tensor::Floats({1, 1}, {1})}, {"labels", Tensor::Floats({1, 1}, {0})}};
}

TrainingLoop LoopUpTo(int64_t last_step) {
  return {last_step, [](int64_t) { return std::vector{OneAndZero()}; }};
}

TEST(GroupsTest, EachHasItsOptimizerAndNumbersThatEveryStepMaySet) {
  ASSERT_OK_AND_ASSIGN(
      Job job,
      LaunchOnOneDevice(ThreeWeights(
          Sgd{}, {{"b", Sgd{.momentum = 0.9}}, {"c", AdamW{.lr = 0.1, .weight_decay = 0.5}}})));
  double a = 1;
  double b = 1;
  double c = 1;
  double velocity = 0;
  double mean = 0;
  double square = 0;
  for (int step = 1; step <= 4; ++step) {
    const double beta1 = 0.25 * (step - 1);
    const double beta2 = 1 - 0.001 * step;
    ASSERT_OK(job.SetNumbers(0, {.lr = 0.01 * step}));
    ASSERT_OK(job.SetNumbers(1, {.lr = 0.02, .momentum = 0.1 * step}));
    ASSERT_OK(job.SetNumbers(2, {.beta1 = beta1, .beta2 = beta2, .epsilon = step}));
    ASSERT_OK_AND_ASSIGN(const StepResult result, job.Step(OneAndZero()));
    EXPECT_EQ(result.lr, 0.01 * step);
    const double gradient = 2 * (a + b + c);
    a -= 0.01 * step * gradient;
    b -= 0.02 * (velocity = 0.1 * step * velocity + gradient);
    mean = beta1 * mean + (1 - beta1) * gradient;
    square = beta2 * square + (1 - beta2) * gradient * gradient;
    c = c * (1 - 0.1 * 0.5) - 0.1 * mean / (1 - std::pow(beta1, step)) /
                                  (std::sqrt(square / (1 - std::pow(beta2, step))) + step);
    ASSERT_OK_AND_ASSIGN(const NamedTensors weights, job.Weights());
    for (const auto& [name, want] : {std::pair("a", a), {"b", b}, {"c", c}}) {
      EXPECT_NEAR(weights.at(name).elements<float>()[0], want, 1e-6) << name << " at " << step;
    }
  }
  EXPECT_TRUE(IsRefused(job.SetNumbers(3, {}), "no group 3"));
  EXPECT_TRUE(IsRefused(job.SetNumbers(0, {.lr = 7, .momentum = 0.5}), "no momentum"));
  EXPECT_TRUE(IsRefused(job.SetNumbers(2, {.beta2 = 1}), "less than 1"));
  EXPECT_TRUE(IsRefused(job.SetNumbers(2, {.epsilon = 0}), "positive"));
  EXPECT_EQ(job.Step(OneAndZero())->lr, 0.04);
}

TEST(GroupsTest, AWeightIsInOneAtMost) {
  EXPECT_TRUE(
      IsRefused(LaunchOnOneDevice(ThreeWeights(Sgd{}, {{"a|b"}, {"b"}})), "in groups 1 and 2"));
  EXPECT_TRUE(IsRefused(LaunchOnOneDevice(ThreeWeights(Sgd{}, {{"d"}})), "matches no weight"));
}

TEST(TrainerTest, SavesPeriodicallyWhenItStopsAndAtTheEnd) {
  const ScratchFolder folder;
  ASSERT_OK_AND_ASSIGN(
      Job job, LaunchOnOneDevice(
                   ThreeWeights(Sgd{}),
                   {.checkpoints = {.folder = folder.Path("saved"), .keep = 9, .every_steps = 4}}));
  TrainingLoop loop = LoopUpTo(10);
  loop.pauses_after = [](int64_t step) { return step == 6; };
  loop.should_stop = [&] { return job.steps() == 6; };
  EXPECT_TRUE(absl::IsCancelled(job.Train(loop)));
  EXPECT_EQ(job.checkpoint()->step, 6);
  ASSERT_OK(job.Train(LoopUpTo(10)));
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder.Path("saved"))) {
    if (entry.is_directory()) names.insert(entry.path().filename());
  }
  EXPECT_THAT(names, testing::ElementsAre("step-00000004", "step-00000006", "step-00000008",
                                          "step-00000010"));
  EXPECT_TRUE(IsRefused(job.Train(LoopUpTo(9)), "past the last step"));
}

TEST(TrainerTest, ASaveThatFallsOnABadBatchFollowsTheNextGoodOne) {
  const ScratchFolder folder;
  ASSERT_OK_AND_ASSIGN(
      Job job, LaunchOnOneDevice(
                   ThreeWeights(Sgd{}),
                   {.checkpoints = {.folder = folder.Path("saved"), .keep = 9, .every_steps = 4}}));
  const auto read = [](int64_t step) {
    NamedTensors batch = OneAndZero();
    if (step == 4 || step == 5) batch["x"] = Tensor::Floats({1, 1}, {NAN});
    return std::vector{batch};
  };
  ASSERT_OK(job.Train({7, read}));
  EXPECT_FALSE(std::filesystem::exists(folder.Path("saved/step-00000005")));
  EXPECT_TRUE(std::filesystem::exists(folder.Path("saved/step-00000006")));
}

TEST(TrainerTest, NamesTheStepAndTheBatchThatAreRefused) {
  ASSERT_OK_AND_ASSIGN(Job job, LaunchOnOneDevice(ThreeWeights(Sgd{})));
  const auto read = [](int64_t step) {
    std::vector batches(3, OneAndZero());
    if (step == 5) batches[1].erase("labels");
    return batches;
  };
  EXPECT_TRUE(IsRefused(job.Train({7, read}), "step 5: batch 2 of 3: tensor 'labels' is missing"));
}

// Our only children are the job's workers.
void KillWorkers() {
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream children(thread.path() / "children");
    for (pid_t child = 0; children >> child;) kill(child, SIGKILL);
  }
}

TEST(TrainerTest, NumbersGoBackWithARestartAndOnWithAResume) {
  const ScratchFolder folder;
  const LaunchOptions options = {
      .checkpoints = {.folder = folder.Path("saved"), .resume = true, .every_steps = 4},
      .max_restarts = 2};
  {
    ASSERT_OK_AND_ASSIGN(Job job, LaunchOnOneDevice(ThreeWeights(Sgd{.lr = 0.5}), options));
    ASSERT_OK(job.SetNumbers(0, {.lr = 0.001}));
    std::set<int64_t> kills = {3, 7};
    std::vector<std::pair<int64_t, double>> rates;
    TrainingLoop loop = LoopUpTo(8);
    loop.before_step = [&](int64_t step) {
      const bool is_milestone = step == 2 || step == 6;
      return is_milestone ? job.SetNumbers(0, {.lr = 0.001 * static_cast<double>(step)})
                          : absl::OkStatus();
    };
    loop.pauses_after = [](int64_t) { return true; };
    loop.after_step = [&](const StepResult& result) {
      rates.emplace_back(result.step, result.lr);
      if (kills.erase(result.step) > 0) KillWorkers();
      return absl::OkStatus();
    };
    ASSERT_OK(job.Train(loop));
    EXPECT_GE(rates.size(), 8 + 3 + 3);
    for (const auto& [step, rate] : rates) {
      EXPECT_DOUBLE_EQ(rate, step < 2 ? 0.001 : (step < 6 ? 0.002 : 0.006)) << "step " << step;
    }
  }
  ASSERT_OK_AND_ASSIGN(Job job, LaunchOnOneDevice(ThreeWeights(Sgd{.lr = 0.5}), options));
  EXPECT_DOUBLE_EQ(job.Step(OneAndZero())->lr, 0.006);
}

TEST(TrainerTest, WeightsWhoseLossHasExplodedReplaceNoCheckpoint) {
  const ScratchFolder folder;
  ASSERT_OK_AND_ASSIGN(
      Job job, LaunchOnOneDevice(
                   ThreeWeights(AdamW{}),
                   {.checkpoints = {.folder = folder.Path("saved"), .keep = 1, .every_steps = 1}}));
  TrainingLoop loop = LoopUpTo(6);
  loop.before_step = [&](int64_t step) { return job.SetNumbers(0, {.lr = step < 4 ? 1e-4 : 1e4}); };
  EXPECT_THAT(job.Train(loop).ToString(), testing::HasSubstr("training has diverged"));
  EXPECT_EQ(job.checkpoint()->step, 3);
  EXPECT_THAT(job.TakeWarnings(), testing::Contains(testing::HasSubstr("step 4 was not saved")));
}

}  // namespace
}  // namespace pipeshard
