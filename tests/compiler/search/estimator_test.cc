// The search and the simulator ask one cost model, so they agree.
#include <cmath>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/mesh/cluster_file.h"
#include "tests/compiler/plans.h"
#include "tests/support/planning.h"

namespace pipeshard {
namespace {

// What is left between them is what the search cannot know before lowering: fusion, caches, and
// transfers that compete.
TEST(Estimator, IsCloseToTheSimulatorForAnyCandidate) {
  constexpr int kTrials = 24;
  std::mt19937 random(1);
  const auto pick = [&](std::vector<int> choices) { return choices[random() % choices.size()]; };
  double total_error = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const bool on_gpus = trial % 2 == 0;
    const int hosts = pick({1, 2});
    const int devices = pick({2, 4});
    const VirtualMesh mesh =
        on_gpus ? VirtualMesh::Create(PresetCluster("a100-80gb", hosts, devices).value()).value()
                : Mesh(hosts, devices);
    const int hidden = pick({256, 512}) * (on_gpus ? 4 : 1);
    Training training = {
        BuildGpt(
            {.layers = 4, .hidden = hidden, .heads = 8, .seq = pick({128, 1024}), .vocab = 4096},
            32)
            .value()};
    if (on_gpus) training.precision = Precision::kBFloat16;
    Planning planning(training, mesh, {.stages = pick({1, 2}), .microbatches = pick({1, 4})});
    const LoweredPlan lowered = planning.AnyCandidate(random);
    const double ratio =
        lowered.estimate.pipeline.estimated_seconds / lowered.plan.predicted_step_seconds();
    EXPECT_NEAR(ratio, 1, 0.1) << trial << ": "
                               << lowered.estimate.pipeline.Describe(planning.chain());
    total_error += std::abs(ratio - 1);
  }
  EXPECT_LT(total_error / kTrials, 0.04);
}

}  // namespace
}  // namespace pipeshard
