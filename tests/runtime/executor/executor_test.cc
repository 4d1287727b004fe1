#include "pipeshard/runtime/executor/executor.h"

#include <atomic>
#include <cstdlib>
#include <future>

#include "pipeshard/plan/backends/cpu_scratch.h"
#include "tests/runtime/executor/executor_fixture.h"
#include "tests/support/two_axes.h"

namespace {
std::atomic<int64_t> allocations = 0;  // On all threads.
}  // namespace

void* operator new(size_t bytes) {
  allocations.fetch_add(1, std::memory_order_relaxed);
  void* memory = std::malloc(std::max<size_t>(bytes, 1));
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace pipeshard {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;
using enum PlanBuilder::Buffer;

// Host 0 waits for host 1.
PlanBuilder TwoHosts() {
  PlanBuilder plan({1, 1}, {{0}, {1}}, 4);
  plan.Transfer(1, kState, 0, kFirst);
  return plan;
}

TEST_F(ExecutorTest, ReshardsBetweenMeshesAndKeepsStateBetweenSteps) {
  PlanBuilder plan({4}, {{3, 0}, {2}}, 6);  // Device 1 is idle.
  plan.Count(0, kFirst, 10);
  plan.Transfer(
      0, kFirst, 1, kFirst,
      {Piece(0, 0, 4, 0, 2), Piece(1, 0, 0, 2, 3), Piece(0, 0, 3, 3, 0), Piece(0, 0, 0, 5, 1)});
  plan.Add(1, kState, kFirst, kState);
  plan.Fetch("sum", 1, kState, 2);
  plan.Fetch("first device", 0, kFirst, 1);
  Executor& executor = Load(plan);
  for (const float steps : {1.0F, 2.0F, 3.0F}) {
    ASSERT_OK_AND_ASSIGN(const Fetches fetches, Step(executor));
    EXPECT_THAT(fetches, ElementsAre(Pair("first device", 11), Pair("sum", 1010 * steps)));
  }
  EXPECT_THAT(State(executor, 1, 6), ElementsAre(42, 45, 3030, 3033, 3036, 30));
  EXPECT_GE(executor.progress(), 3 * 6);
}

TEST_F(ExecutorTest, SumsOverMeshesThatSpanHosts) {
  PlanBuilder plan({2, 3, 1}, {{0, 1, 2}, {3, 4}}, 50);  // Host 2 is idle.
  plan.Count(0, kFirst);
  plan.Count(1, kFirst, 100);
  plan.AllReduce({0}, kFirst);
  plan.AllReduce({0, 1}, kFirst);
  plan.Fetch("a", 0, kFirst, 49);
  plan.Fetch("b", 1, kFirst, 1);
  std::vector<std::future<absl::StatusOr<Fetches>>> runs(3);
  for (int host = 0; host < 3; ++host) {
    runs[host] = std::async([&executor = Load(plan, {.host = host})] { return Step(executor); });
  }
  EXPECT_THAT(runs[0].get().value(), ElementsAre(Pair("a", 3 * (3000 + 3 * 49) + 1200 + 2 * 49)));
  EXPECT_THAT(runs[1].get().value(), ElementsAre(Pair("b", 3 * (3000 + 3 * 1) + 1200 + 2 * 1)));
  EXPECT_THAT(runs[2].get().value(), IsEmpty());
}

TEST_F(ExecutorTest, ComputesWhileASendIsOpen) {
  PlanBuilder plan({1, 1}, {{0}, {1}}, 4);
  plan.Transfer(0, kState, 1, kFirst);
  plan.Count(0, kFirst);
  Executor& sender = Load(plan);
  auto sending = std::async([&] { return Step(sender); });
  while (sender.progress() == 0 && sender.error().ok()) std::this_thread::yield();
  EXPECT_OK(Step(Load(plan, {.host = 1})));
  EXPECT_OK(sending.get());
}

TEST_F(ExecutorTest, RunsADifferentOrEmptyTaskOnEachDevice) {
  PlanBuilder plan({2}, {{0, 1}}, 2);
  plan.Count(0, kState);
  plan.message().mutable_tasks(0)->Clear();
  plan.AllReduce({0}, kState);
  Executor& executor = Load(plan);
  ASSERT_OK(Step(executor));
  EXPECT_THAT(State(executor, 0, 2), ElementsAre(1000, 1001));
}

TEST_F(ExecutorTest, WritesOneDevicesState) {
  PlanBuilder plan({3, 1}, {{0, 1, 2}, {3}}, 3);
  plan.AllReduce({0}, kState);
  Executor& executor = Load(plan);
  std::vector<float> values = {1, 2};
  ASSERT_OK(executor.WriteState({0, 0, 2}, 4, BytesOf(values)));
  EXPECT_TRUE(IsRefused(executor.WriteState({}, 8, BytesOf(values)), "outside state 'w0'"));
  EXPECT_TRUE(IsRefused(executor.ReadState({}, -4, BytesOf(values)), "outside state 'w0'"));
  EXPECT_TRUE(IsRefused(executor.ReadState({1}, 0, BytesOf(values)), "no such tile of state 'w1'"));
  EXPECT_TRUE(IsRefused(executor.ReadState({2}, 0, BytesOf(values)), "no state 2"));
  ASSERT_OK(Step(executor));
  EXPECT_THAT(State(executor, 0, 3), ElementsAre(0, 1, 2));
}

TEST_F(ExecutorTest, NotEvenTheFirstStepAllocates) {
  PlanBuilder plan({4}, {{0, 1, 2}, {3}}, 100);
  plan.Count(0, kSecond);
  plan.Run(0, "gather", [](const MeshPlace& place) {
    return std::vector{CollectiveAt(place, proto::Collective::ALL_GATHER, TilesAlong(kRowAxis, 100),
                                    1, DenseView(kSecond, {}), DenseView(kFirst, {}))};
  });
  plan.AllReduce({0}, kFirst);
  plan.Transfer(0, kFirst, 1, kFirst, {Repeated(Piece(0, 0, 0, 0, 10), 9, 10, 10)});
  plan.Add(1, kState, kFirst, kState);
  plan.LookUp(1, kSecond);
  plan.Fetch("a name that is too long for a short string", 1, kSecond, 0);
  std::vector<int64_t> index = {35};
  for (const int64_t traced_spans : {0, 1000}) {
    Executor& executor = Load(plan, {.traced_spans = traced_spans});
    const int64_t before = allocations;
    float fetched = 0;
    for (int step = 0; step < 20; ++step) {
      fetched =
          executor.Run(kTrainProgram, {{DeviceId(3), BytesOf(index)}}, Never).value()[0].value;
    }
    EXPECT_EQ(allocations - before, 0);
    EXPECT_GT(before, 0);
    EXPECT_EQ(fetched, 20 * 3 * 1001);
  }
}

TEST_F(ExecutorTest, BadDataNamesItsPlaceAndEndsEveryDevice) {
  PlanBuilder plan({3}, {{0}, {1, 2}}, 4);
  plan.LookUp(1, kFirst);
  plan.AllReduce({0, 1}, kState);
  Executor& executor = Load(plan);
  std::vector<int64_t> good = {3};
  std::vector<int64_t> bad = {4};
  const auto result = Step(executor, {{DeviceId(1), BytesOf(good)}, {DeviceId(2), BytesOf(bad)}});
  EXPECT_TRUE(IsRefused(
      result,
      "host 0, device 2, mesh 1: look up, microbatch 2 (stage 1, instruction 0): 'embedding'"));
  EXPECT_EQ(Step(executor, {{DeviceId(1), BytesOf(good)}, {DeviceId(2), BytesOf(good)}}).status(),
            result.status());
  EXPECT_EQ(executor.ReadState({}, 0, BytesOf(good)), result.status());
}

TEST_F(ExecutorTest, RefusesBadCalls) {
  PlanBuilder plan({1, 1}, {{0}}, 4);
  plan.LookUp(0, kFirst);
  std::vector<int32_t> half = {0};
  EXPECT_TRUE(IsRefused(Step(Load(plan)), "needs 8 bytes of feeds and got 0"));
  EXPECT_TRUE(IsRefused(Step(Load(plan), {{DeviceId(0), BytesOf(half)}}), "and got 4"));
  EXPECT_TRUE(IsRefused(Step(Load(plan), {{DeviceId(1), BytesOf(half)}}), "feeds for device 1"));
  EXPECT_TRUE(IsRefused(Load(plan).Run("infer", {}, Never), "no program 'infer'"));
  EXPECT_TRUE(IsRefused(CheckExecutorOptions(plan.Build(), {.host = 2}), "no host 2"));
  EXPECT_TRUE(IsRefused(CheckExecutorOptions(plan.Build(), {.timeout_seconds = 0}), "timeout"));
}

TEST_F(ExecutorTest, NamesTheDeviceThatLacksMemory) {
  const auto backend = CreateCpuBackend({});
  const Plan plan = PlanBuilder({2}, {{1}}, int64_t{1} << 42).Build();
  FirstError error;
  EXPECT_TRUE(Fails(Executor::Load(plan, *backend, error, {}), StatusCode::kResourceExhausted,
                    {"host 0, device 1, mesh 0: cannot reserve"}));
}

TEST_F(ExecutorTest, ATimeoutNamesTheRankThatNeverEntersACollective) {
  PlanBuilder plan({1, 1}, {{0, 1}}, 4);
  plan.AllReduce({0}, kState);
  EXPECT_TRUE(Fails(Step(Load(plan, {.timeout_seconds = 0.1})), StatusCode::kDeadlineExceeded,
                    {"host 0: nothing moved for 100",
                     "device 0, mesh 0: all-reduce over mesh 0 (stage 0, instruction ",
                     "waits for rank 1 (device 1 on host 1)"}));
}

TEST_F(ExecutorTest, WaitsAsLongAsOtherHostsMove) {
  std::atomic<int64_t> questions = 0;
  Executor& waiter =
      Load(TwoHosts(), {.timeout_seconds = 0.1, .progress_elsewhere = [&] { return ++questions; }});
  auto waiting = std::async([&] { return Step(waiter); });
  while (questions < 6 && waiter.error().ok()) std::this_thread::yield();
  EXPECT_OK(Step(Load(TwoHosts(), {.host = 1, .timeout_seconds = 5})));
  EXPECT_OK(waiting.get());
}

TEST_F(ExecutorTest, CancellingEndsAWait) {
  const auto cancel = [] { return absl::CancelledError("cancelled"); };
  EXPECT_EQ(Load(TwoHosts()).Run(kTrainProgram, {}, cancel).status(), cancel());
}

TEST_F(ExecutorTest, RacingReportsEndAWaitWithOneCause) {
  Executor& executor = Load(TwoHosts());
  std::promise<void> waits;
  const std::future<void> is_waiting = waits.get_future();
  std::once_flag once;
  const auto announce = [&] {
    std::call_once(once, [&] { waits.set_value(); });
    return absl::OkStatus();
  };
  auto run = std::async(std::launch::async,
                        [&] { return executor.Run(kTrainProgram, {}, announce).status(); });
  is_waiting.wait();
  auto other = std::async(std::launch::async, [&] {
    return ErrorOf(0).Conclude(absl::UnavailableError("a lost peer"));
  });
  const absl::Status cause = ErrorOf(0).Conclude(absl::CancelledError("a lost launcher"));
  EXPECT_THAT(std::string(cause.message()), testing::StartsWith("a lost "));
  EXPECT_EQ(other.get(), cause);
  EXPECT_EQ(run.get(), cause);
  EXPECT_EQ(Step(executor).status(), cause);
  EXPECT_THAT(executor.DescribeUnfinished(),
              ElementsAre(testing::HasSubstr("waits for rank 0 (device 1 on host 1)")));
}

TEST_F(ExecutorTest, ATimeoutNamesAKernelThatDoesNotReturn) {
  PlanBuilder plan({1}, {{0}}, 1 << 14);
  plan.Count(0, kState);
  // Draws 2^26 random values, which takes many times the timeout.
  proto::Kernel& kernel = *plan.message().mutable_tasks(0)->mutable_kernels(0);
  proto::Elementwise::Step& step = *kernel.mutable_elementwise()->mutable_steps(1);
  step.set_function(proto::FN_RANDOM_NORMAL);
  step.add_operands(0);
  for (int i = 1; i < 1 << 12; ++i) *kernel.mutable_elementwise()->add_steps() = step;
  plan.message().mutable_meshes(0)->set_scratch_bytes(CpuScratchBytes(kernel));
  EXPECT_TRUE(Fails(Step(Load(plan, {.timeout_seconds = 0.1})), StatusCode::kDeadlineExceeded,
                    {"device 0, mesh 0: count (stage 0, instruction 0) is stuck in a kernel"}));
}

}  // namespace
}  // namespace pipeshard
