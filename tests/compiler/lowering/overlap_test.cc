// What a plan lets run at the same time.
#include "pipeshard/plan/query/overlap.h"

#include <deque>
#include <functional>
#include <map>
#include <set>

#include "pipeshard/compiler/gpt.h"
#include "pipeshard/mesh/cluster_file.h"
#include "pipeshard/plan/query/programs.h"
#include "tests/compiler/plans.h"

namespace pipeshard {
namespace {

proto::Plan GptPlan(Precision precision, int gpus, const Parallelism& given) {
  const GptConfig config = {.layers = 4, .hidden = 1024, .heads = 8, .seq = 8, .vocab = 256};
  return MessageOf(Compile(Training{.model = BuildGpt(config, 16).value(), .precision = precision},
                           VirtualMesh::Create(PresetCluster("h100-80gb", 1, gpus).value()).value(),
                           given));
}

struct TaskRun {
  std::string name;
  const proto::Task* task = nullptr;
  int stream = 0;
  std::set<const TaskRun*> after;  // However indirectly.
};

class Order {
 public:
  Order(const proto::Plan& plan, int mesh) {
    std::map<int, std::set<const TaskRun*>> by_stream;
    std::map<int, std::set<const TaskRun*>> by_event;
    for (const auto& instruction : FindProgram(plan, kTrainProgram)->meshes(mesh).instructions()) {
      std::set<const TaskRun*>& before = by_stream[instruction.stream()];
      if (instruction.has_record()) by_event[instruction.record()] = before;
      if (instruction.has_wait()) before.merge(std::set(by_event.at(instruction.wait())));
      if (!instruction.has_run()) continue;
      const proto::TaskSet& set = plan.task_sets(instruction.run().task_set());
      runs_.push_back({set.name(), &plan.tasks(set.tasks(0)), instruction.stream(), before});
      before.insert(&runs_.back());
    }
  }

  std::vector<const TaskRun*> Named(const std::string& name) const {
    std::vector<const TaskRun*> named;
    for (const TaskRun& run : runs_) {
      if (run.name == name) named.push_back(&run);
    }
    return named;
  }

  // The names of those that neither wait for it nor are waited for.
  std::set<std::string> Beside(const TaskRun* one) const {
    std::set<std::string> names;
    for (const TaskRun& other : runs_) {
      if (&other != one && !other.after.contains(one) && !one->after.contains(&other))
        names.insert(other.name);
    }
    return names;
  }

 private:
  std::deque<TaskRun> runs_;
};

using testing::Contains;
using testing::IsSupersetOf;

TEST(OverlapTest, WeightsAndGradientsTravelBesideThePasses) {
  for (const int microbatches : {1, 2}) {
    const proto::Plan plan =
        GptPlan(Precision::kBFloat16, 2,
                {.stages = 1, .microbatches = microbatches, .sharding = Sharding::kZero1});
    const Order order(plan, 0);
    const std::vector<const TaskRun*> gathers = order.Named("gather weights");
    const std::vector<const TaskRun*> sums = order.Named("sum gradients");
    ASSERT_GT(gathers.size(), 2);
    ASSERT_GT(sums.size(), 2);
    for (size_t i = 1; i < gathers.size(); ++i)
      EXPECT_THAT(order.Beside(gathers[i]), Contains("forward")) << i;
    for (size_t i = 0; i + 1 < sums.size(); ++i)
      EXPECT_THAT(order.Beside(sums[i]), Contains("backward")) << i;
  }
}

TEST(OverlapTest, Zero3GathersAndScattersBesideProducts) {
  const proto::Plan plan = GptPlan(Precision::kBFloat16, 2,
                                   {.stages = 1, .microbatches = 2, .sharding = Sharding::kZero3});
  const Order order(plan, 0);
  for (const char* name : {"forward", "backward"}) {
    const proto::Task& task = *order.Named(name).front()->task;
    const auto& kernels = task.kernels();
    int collectives = 0;
    int shown = 0;
    for (int i = 0; i < kernels.size(); ++i) {
      if (!kernels[i].has_collective()) continue;
      EXPECT_TRUE(kernels[i].collective().runs_beside());
      ++collectives;
      shown += std::none_of(kernels.begin() + i, kernels.begin() + OverlapEnd(task, i),
                            std::mem_fn(&proto::Kernel::has_matmul));
    }
    EXPECT_GT(collectives, 4 * 4) << name;
    EXPECT_LE(shown, 4) << name;  // The two tables, and the ends of the task.
  }
}

// How many values the call has, which must be all that its task does.
int64_t AmaxCountOf(const TaskRun& run) {
  EXPECT_EQ(run.task->kernels_size(), 1);
  EXPECT_TRUE(run.task->kernels(0).collective().takes_max());
  return run.task->kernels(0).collective().tiles().size();
}

TEST(OverlapTest, AmaxIsReducedBesideTheWeightsAndTheGradients) {
  for (const Parallelism& given :
       std::vector<Parallelism>{{.stages = 1, .microbatches = 2, .sharding = Sharding::kZero1},
                                {.stages = 2, .microbatches = 2, .sharding = Sharding::kZero1},
                                {.stages = 4,
                                .microbatches = 4,
                                .schedule = Schedule::kZeroBubbleV,
                                .sharding = Sharding::kData}}) {
    const proto::Plan plan = GptPlan(Precision::kFloat8, 4, given);
    std::vector<int64_t> entries(plan.meshes_size());
    for (const proto::State& state : plan.state()) {
      if (state.kind() != proto::State::SCALING) continue;
      ASSERT_EQ(state.locations_size(), 1) << state.name();
      ++entries[state.locations(0).mesh()];
    }
    for (int mesh = 0; mesh < plan.meshes_size(); ++mesh) {
      const Order order(plan, mesh);
      const std::vector<const TaskRun*> calls = order.Named("reduce amax");
      const bool gathers = given.sharding == Sharding::kZero1;
      ASSERT_EQ(calls.size(), gathers ? 2 : 1);
      EXPECT_EQ(2 * (AmaxCountOf(*calls.back()) + (gathers ? AmaxCountOf(*calls[0]) : 0)),
                entries[mesh]);
      EXPECT_THAT(order.Beside(calls.back()), Contains("sum gradients"));
      if (gathers) {
        EXPECT_THAT(order.Beside(calls[0]), IsSupersetOf({"gather weights", "forward"}));
      }
      EXPECT_NE(calls[0]->stream, order.Named("sum gradients")[0]->stream);
      for (const TaskRun* pass : order.Named("backward")) {
        for (const TaskRun* call : calls) EXPECT_FALSE(pass->after.contains(call));
      }
    }
  }
}

}  // namespace
}  // namespace pipeshard
