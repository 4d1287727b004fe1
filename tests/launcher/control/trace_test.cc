#include "pipeshard/launcher/control/trace.h"

#include <nlohmann/json.hpp>
#include <set>

#include "pipeshard/launcher/job.h"
#include "tests/runtime/support/plan_builder.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"
#include "tests/support/two_axes.h"

namespace pipeshard {
namespace {

using enum PlanBuilder::Buffer;
using Json = nlohmann::json;
using testing::ElementsAre;

struct Slice {
  std::string name;
  std::string category;
  std::string track;  // "device 0 (mesh 0, host 0), stream 1".
  int64_t begin = 0;
  int64_t end = 0;
  Json args;
};

class TraceTest : public testing::Test {
 protected:
  absl::StatusOr<Job> Start(PlanBuilder plan, const std::atomic<bool>* cancel = nullptr) const {
    for (proto::State& state : *plan.message().mutable_state()) {
      state.set_literal(std::string(TypeOf(state).bytes(), '\0'));
    }
    plan.FetchStepResults();
    return Launch(plan.Build(), {.timeout_seconds = 20, .cancel = cancel, .trace_file = path_});
  }

  std::vector<Slice> Slices() const {
    const Json events = Json::parse(std::ifstream(path_)).at("traceEvents");
    std::map<int, std::string> names;
    for (const Json& event : events) {
      if (event["ph"] != "M") continue;
      names[event[event["name"] == "thread_name" ? "tid" : "pid"]] = event["args"]["name"];
    }
    std::vector<Slice> slices;
    for (const Json& event : events) {
      if (event["ph"] != "X") continue;
      const int64_t begin = event["ts"];
      slices.push_back({event["name"], event["cat"],
                        names.at(event["pid"]) + ", " + names.at(event["tid"]), begin,
                        begin + event["dur"].get<int64_t>(), event["args"]});
    }
    return slices;
  }

  Slice Find(const std::string& name, int step) const {
    for (const Slice& slice : Slices()) {
      if (slice.name == name && slice.args["step"] == step) return slice;
    }
    ADD_FAILURE() << "step " << step << " has no '" << name << "'";
    return {};
  }

  std::set<int> Steps() const {
    std::set<int> steps;
    for (const Slice& slice : Slices()) steps.insert(slice.args["step"].get<int>());
    return steps;
  }

  // Host 1 looks up an index of its input, and host 0 waits for the result.
  static PlanBuilder LookingUp() {
    PlanBuilder plan({1, 1}, {{0}, {1}}, 4);
    plan.LookUp(1, kFirst);
    plan.Transfer(1, kFirst, 0, kFirst, {Piece(0, 0, 0, 0, 1)});
    return plan;
  }

  static NamedTensors Indices(int64_t index) {
    return {{"x0", Tensor::Integers({64}, std::vector(64, index))}};
  }

  const ScratchFolder folder_;
  const std::string path_ = folder_.Path("trace.json");
};

TEST_F(TraceTest, KeepsTheFirstAndLatestStepsOnOneClock) {
  {
    ASSERT_OK_AND_ASSIGN(Job job, Start(InterleavedPlan(/*microbatches=*/1, /*floats=*/50'000)));
    for (int step = 0; step < 11; ++step) ASSERT_OK(job.Step({}));
  }
  EXPECT_THAT(Steps(), ElementsAre(1, 4, 5, 6, 7, 8, 9, 10, 11));
  const Slice first = Find("forward of stage 2, microbatch 0", 11);
  const Slice second = Find("forward of stage 3, microbatch 0", 11);
  EXPECT_EQ(first.track, "device 0 (mesh 0, host 0), stream 0");
  EXPECT_EQ(second.track, "device 1 (mesh 1, host 1), stream 0");
  EXPECT_EQ(second.args,
            (Json{{"task", "forward"}, {"stage", 3}, {"microbatch", 0}, {"step", 11}}));
  EXPECT_LT(first.begin, first.end);
  EXPECT_LE(first.end, second.begin);
  EXPECT_LE(second.end, Find("backward of stage 2, microbatch 0", 11).begin);
  const Slice receive = Find("receive from mesh 0, microbatch 0", 11);
  EXPECT_EQ(receive.category, "transfer");
  EXPECT_EQ(receive.track, "device 1 (mesh 1, host 1), stream 2");
  EXPECT_GE(Find("wait for " + receive.name, 11).end, receive.end);
}

TEST_F(TraceTest, ShowsCollectivesInsideTheirTask) {
  const std::string name = "a \"task\" \\ with\nany name";
  PlanBuilder plan({2}, {{0, 1}}, 4);
  plan.Run(0, name, [](const MeshPlace& place) {
    return std::vector{
        Counting(DenseView(kFirst, {4})),
        CollectiveAt(place, proto::Collective::REDUCE_SCATTER, TilesAlong(kRowAxis, 4), 1,
                     DenseView(kFirst, {}), DenseView(kSecond, {})),
        Counting(DenseView(kFirst, {4}))};
  });
  ASSERT_OK_AND_ASSIGN(Job job, Start(plan));
  ASSERT_OK(job.Step({}));
  ASSERT_OK(job.SaveTrace());
  EXPECT_EQ(Slices().size(), 4);
  const Slice task = Find(name, 1);
  const Slice collective = Find("reduce-scatter", 1);
  EXPECT_EQ(collective.track, task.track);
  EXPECT_EQ(collective.args["bytes"], 16);
  EXPECT_TRUE(task.begin <= collective.begin && collective.end <= task.end);
}

TEST_F(TraceTest, ShowsWhereAFailedStepStopped) {
  ASSERT_OK_AND_ASSIGN(Job job, Start(LookingUp()));
  ASSERT_OK(job.Step(Indices(3)));
  EXPECT_TRUE(IsRefused(job.Step(Indices(4)), "look up, microbatch 2"));
  ASSERT_OK(job.SaveTrace());
  EXPECT_FALSE(Find("look up, microbatch 2", 1).args.contains("unfinished"));
  EXPECT_TRUE(Find("look up, microbatch 2", 2).args.contains("unfinished"));
}

TEST_F(TraceTest, IsWholeAfterAnInterrupt) {
  std::atomic<bool> cancel = false;
  {
    ASSERT_OK_AND_ASSIGN(Job job, Start(LookingUp(), &cancel));
    ASSERT_OK(job.Step(Indices(0)));
    ASSERT_OK(job.Submit(Indices(0)));
    cancel = true;
    EXPECT_TRUE(absl::IsCancelled(job.Wait().status()));
  }
  EXPECT_EQ(Find("receive from mesh 1", 1).category, "transfer");
}

TEST_F(TraceTest, ALaunchThatFailsLeavesTheFileAlone) {
  const Plan plan = PlanBuilder({1}, {{0}}, 1).Build();
  EXPECT_TRUE(IsRefused(Launch(plan, {.trace_file = folder_.Path("none/trace")}), "cannot write"));
  folder_.Write("trace.json", "earlier");
  EXPECT_TRUE(IsRefused(Start(PlanBuilder(std::vector(200, 1), {{0}}, 1)), "at most 128 hosts"));
  EXPECT_EQ(std::filesystem::file_size(path_), 7);
}

proto::StepTrace PartOf(int64_t step, int device, int64_t begin, int64_t spans = 1) {
  proto::StepTrace part;
  part.set_step(step);
  for (int64_t i = 0; i < spans; ++i) {
    proto::StepTrace::Span& span = *part.add_spans();
    span.set_device(device);
    span.set_begin(begin);
    span.set_end(begin + 5'000);
  }
  return part;
}

TEST_F(TraceTest, CorrectsOnlyAClockThatMustDiffer) {
  PlanBuilder plan({1, 1}, {{0}, {1}}, 1);
  for (const int mesh : {0, 1}) plan.Count(mesh, kFirst);
  std::vector<ClockOffset> offsets(2);
  offsets[0].AddReading(1'000, 1'100, 9'000);
  offsets[1].AddReading(0, 1'001'000, 50'000);
  offsets[1].AddReading(60'000, 1'061'000, 62'000);
  Trace trace(plan.message(), offsets);
  ASSERT_OK(trace.Add(0, PartOf(1, 0, 100'000)));
  ASSERT_OK(trace.Add(1, PartOf(1, 1, 1'107'000)));
  EXPECT_FALSE(trace.Add(1, PartOf(1, 2, 0)).ok());
  ASSERT_OK(trace.Write(path_));
  EXPECT_THAT(Slices(),
              ElementsAre(testing::Field(&Slice::end, 5), testing::Field(&Slice::end, 12)));
}

TEST_F(TraceTest, KeepsFewerStepsIfTheyAreLong) {
  PlanBuilder plan({1}, {{0}}, 1);
  plan.Count(0, kFirst);
  std::vector<ClockOffset> offsets(1);
  offsets[0].AddReading(0, 0, 0);
  Trace trace(plan.message(), offsets);
  for (int step = 1; step <= 4; ++step)
    ASSERT_OK(trace.Add(0, PartOf(step, 0, 0, Trace::kMaxSpans / 3)));
  ASSERT_OK(trace.Write(path_));
  EXPECT_THAT(Steps(), ElementsAre(1, 3, 4));
}

}  // namespace
}  // namespace pipeshard
