#include "pipeshard/launcher/control/task_series.h"

#include <grpcpp/server_builder.h>

#include <future>
#include <thread>

#include "pipeshard/proto/worker.grpc.pb.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;
using ::testing::Not;

// A worker whose programs do what their names say.
class MockWorker final : public proto::Worker::Service {
 public:
  MockWorker() {
    grpc::ServerBuilder builder;
    builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port_);
    server_ = builder.RegisterService(this).BuildAndStart();
  }
  ~MockWorker() override { server_->Shutdown(); }

  std::string address() const { return absl::StrCat("127.0.0.1:", port_); }

  grpc::Status RunProgram(grpc::ServerContext* context, const proto::RunProgramRequest* request,
                          proto::RunProgramResponse* response) override {
    const auto token = context->client_metadata().find("authorization");
    if (token == context->client_metadata().end() || token->second != "Bearer secret") {
      return {grpc::UNAUTHENTICATED, "wrong token"};
    }
    if (request->program() == "fail") return {grpc::INTERNAL, "a peer went away"};
    if (request->program() == "refuse later") {
      std::this_thread::sleep_for(20ms);
      return {grpc::INVALID_ARGUMENT, "index 9 is out of range"};
    }
    if (request->program() == "hold") Hold(*context);
    (*response->mutable_fetches())["sequence"] = static_cast<float>(request->sequence());
    return grpc::Status::OK;
  }

  grpc::Status GetProgress(grpc::ServerContext*, const proto::Done*,
                           proto::Progress* response) override {
    response->set_operations(moving ? ++operations_ : operations_.load());
    return grpc::Status::OK;
  }

  std::atomic<bool> released = false;
  std::atomic<bool> moving = false;
  std::atomic<int> held = 0;  // Calls that are being held now.

 private:
  void Hold(const grpc::ServerContext& context) {
    ++held;
    while (!released && !context.IsCancelled()) std::this_thread::sleep_for(1ms);
    --held;
  }

  int port_ = 0;
  std::atomic<int64_t> operations_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

bool Eventually(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 10'000 && !condition(); ++tries) std::this_thread::sleep_for(1ms);
  return condition();
}

class TaskSeriesTest : public ::testing::Test {
 protected:
  class Lease final : public WorkerLease {
   public:
    explicit Lease(const TaskSeriesTest& test) : test_(test) {}
    std::vector<Endpoint> endpoints() const override {
      return {{test_.workers_[0].address(), {"secret"}}, {test_.workers_[1].address(), {"secret"}}};
    }
    bool cores_are_shared() const override { return false; }
    std::vector<int> gpus(int /*host*/) const override { return {}; }
    std::vector<std::string> notes() const override { return {}; }
    std::optional<WorkerFault> FindFault(int host) const override {
      if (host != test_.dead_host_) return std::nullopt;
      return WorkerFault{true, "exited with status 3"};
    }

   private:
    const TaskSeriesTest& test_;
  };

  static const proto::RunProgramResponse& Send(TaskSeries& series, int host,
                                               const std::string& program, int sequence = 0) {
    proto::RunProgramRequest request;
    request.set_program(program);
    request.set_sequence(sequence);
    return series.Send(host, program, kRunProgram, request);
  }

  static std::future<absl::Status> WaitAside(TaskSeries& series) {
    return std::async(std::launch::async, [&series] { return series.Wait(); });
  }

  static constexpr WaitLimits kPatient = {.timeout_seconds = 60};
  static constexpr WaitLimits kImpatient = {.timeout_seconds = 0.2};

  std::array<MockWorker, 2> workers_;
  std::atomic<int> dead_host_ = -1;
  WorkerClient client_{std::make_unique<Lease>(*this), Attempt{}};
};

TEST_F(TaskSeriesTest, SendsEveryCallBeforeItWaits) {
  TaskSeries series(client_, "step", kPatient);
  const auto& first = Send(series, 0, "hold", 5);
  const auto& second = Send(series, 1, "hold", 6);
  EXPECT_TRUE(Eventually([&] { return workers_[0].held == 1 && workers_[1].held == 1; }));
  for (MockWorker& worker : workers_) worker.released = true;
  ASSERT_OK(series.Wait());
  EXPECT_EQ(first.fetches().at("sequence"), 5);
  EXPECT_EQ(second.fetches().at("sequence"), 6);
}

TEST_F(TaskSeriesTest, SlowAndFailingSeriesDoNotDisturbEachOther) {
  TaskSeries slow(client_, "the slow series", kPatient);
  const auto& first = Send(slow, 0, "hold", 1);
  const auto& second = Send(slow, 1, "hold", 2);
  std::future<absl::Status> slow_result = WaitAside(slow);

  TaskSeries failing(client_, "the failing series", kPatient);
  Send(failing, 0, "hold");
  EXPECT_TRUE(Eventually([&] { return workers_[0].held == 2 && workers_[1].held == 1; }));
  Send(failing, 1, "fail");
  EXPECT_EQ(failing.Wait(),
            absl::InternalError("the failing series failed: host 1: a peer went away"
                                "\n  finished tasks: none"
                                "\n  failed tasks:   fail on host 1"
                                "\n  open tasks:     hold on host 0"));

  // Only the failing series' own call was cancelled.
  EXPECT_TRUE(Eventually([&] { return workers_[0].held == 1; }));
  EXPECT_EQ(slow_result.wait_for(100ms), std::future_status::timeout);
  for (MockWorker& worker : workers_) worker.released = true;
  ASSERT_OK(slow_result.get());
  EXPECT_EQ(first.fetches().at("sequence"), 1);
  EXPECT_EQ(second.fetches().at("sequence"), 2);
}

TEST_F(TaskSeriesTest, PrefersRefusedInputToTheErrorThatCameFirst) {
  TaskSeries series(client_, "step 4", kPatient);
  Send(series, 0, "fail");
  Send(series, 1, "refuse later");
  EXPECT_TRUE(IsRefused(series.Wait(), "step 4 failed: host 1: index 9 is out of range"));
}

TEST_F(TaskSeriesTest, PrefersADeadWorkerToItsPeersErrors) {
  TaskSeries series(client_, "step 4", kPatient);
  dead_host_ = 1;
  Send(series, 0, "fail");
  const absl::Status status = series.Wait();
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_THAT(status.ToString(), HasSubstr("the worker of host 1 exited with status 3"));
  EXPECT_THAT(status.ToString(), Not(HasSubstr("a peer went away")));
}

TEST_F(TaskSeriesTest, NoticesADeadWorkerThatHasNoTask) {
  TaskSeries series(client_, "step 4", kPatient);
  Send(series, 0, "hold");
  dead_host_ = 1;
  EXPECT_THAT(series.Wait().ToString(), HasSubstr("host 1 exited"));
}

TEST_F(TaskSeriesTest, TimesOutWhenAWorkerAnswersButNothingMoves) {
  TaskSeries series(client_, "step 4", kImpatient);
  Send(series, 0, "succeed");
  Send(series, 1, "hold");
  const absl::Status status = series.Wait();
  EXPECT_TRUE(absl::IsDeadlineExceeded(status));
  EXPECT_THAT(status.ToString(), HasSubstr("finished tasks: succeed on host 0"));
  EXPECT_THAT(status.ToString(), HasSubstr("open tasks:     hold on host 1"));
}

TEST_F(TaskSeriesTest, TheDeadlineFollowsProgress) {
  TaskSeries series(client_, "step 4", kImpatient);
  workers_[0].moving = true;
  Send(series, 0, "hold");
  std::future<absl::Status> result = WaitAside(series);
  EXPECT_EQ(result.wait_for(2s), std::future_status::timeout);
  workers_[0].released = true;
  EXPECT_OK(result.get());
}

TEST_F(TaskSeriesTest, TheCancelFlagEndsAWait) {
  std::atomic<bool> cancel = false;
  TaskSeries series(client_, "step 4", {.timeout_seconds = 60, .cancel = &cancel});
  Send(series, 0, "hold");
  std::future<absl::Status> result = WaitAside(series);
  EXPECT_TRUE(Eventually([&] { return workers_[0].held == 1; }));
  cancel = true;
  EXPECT_EQ(result.get(), absl::CancelledError("interrupted during step 4"));
}

TEST_F(TaskSeriesTest, ADroppedSeriesCancelsItsCalls) {
  {
    TaskSeries series(client_, "step 4", kPatient);
    Send(series, 0, "hold");
    EXPECT_TRUE(Eventually([&] { return workers_[0].held == 1; }));
  }
  EXPECT_TRUE(Eventually([&] { return workers_[0].held == 0; }));
}

}  // namespace
}  // namespace pipeshard
