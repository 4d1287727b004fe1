#include "pipeshard/worker/serve.h"

#include <future>
#include <thread>

#include "pipeshard/base/transport_kind.h"
#include "pipeshard/plan/query/queries.h"
#include "pipeshard/proto/worker.grpc.pb.h"
#include "pipeshard/runtime/transport/grpc_support.h"
#include "tests/runtime/support/failure.h"
#include "tests/runtime/support/plan_builder.h"

namespace pipeshard {
namespace {

using absl::StatusCode;
using namespace std::chrono_literals;
using enum PlanBuilder::Buffer;
using Stub = proto::Worker::Stub;
using RunResult = absl::StatusOr<proto::RunProgramResponse>;

constexpr const char* kToken = "secret";

struct Host {
  explicit Host(TransportKind kind)
      : transport(kind),
        worker(Worker::Start({.listen = "127.0.0.1:0", .secrets = {kToken}, .is_attached = true})
                   .value()),
        address(absl::StrCat("127.0.0.1:", worker->port())),
        stub(proto::Worker::NewStub(OpenChannel(address, {}, ChannelUse::kPeer))) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request = {},
                                std::chrono::milliseconds deadline = 60s) const {
    grpc::ClientContext context;
    StampCall(context, {{token}});
    context.set_deadline(std::chrono::system_clock::now() + deadline);
    Response response;
    RETURN_IF_ERROR(FromGrpc((*stub.*method)(&context, request, &response)));
    return response;
  }

  absl::Status Load(const std::string& plan, int host, double timeout_seconds = 600) {
    proto::LoadPlanRequest request;
    request.set_plan(plan);
    request.set_host(host);
    request.set_timeout_seconds(timeout_seconds);
    request.set_transport(static_cast<int>(transport));
    request.set_address(address);
    request.set_traced_spans(traced_spans);
    ASSIGN_OR_RETURN(const auto response, Call(&Stub::LoadPlan, request));
    network_address = response.network_address();
    return absl::OkStatus();
  }

  absl::Status Connect(const std::vector<const Host*>& hosts) const {
    proto::ConnectRequest request;
    for (const Host* host : hosts) {
      request.add_addresses(host->address);
      request.add_network_addresses(host->network_address);
    }
    return Call(&Stub::Connect, request).status();
  }

  std::future<RunResult> Run(int64_t sequence, proto::RunProgramRequest request = {},
                             std::chrono::milliseconds deadline = 60s) const {
    request.set_program(kTrainProgram);
    request.set_sequence(sequence);
    return std::async([=, this] { return Call(&Stub::RunProgram, request, deadline); });
  }

  int64_t Progress() const { return Call(&Stub::GetProgress).value().operations(); }
  void AwaitProgress() const {
    while (Progress() == 0) std::this_thread::sleep_for(1ms);
  }

  TransportKind transport;
  std::unique_ptr<Worker> worker;
  std::string address;
  std::string network_address = address;
  std::unique_ptr<Stub> stub;
  std::string token = kToken;
  int64_t traced_spans = 0;
};

proto::StatePieces Pieces(int64_t offset, int64_t bytes, const std::string& data = "",
                          int position = 0) {
  proto::StatePieces pieces;
  proto::StatePieces::Piece& piece = *pieces.add_pieces();
  piece.set_offset(offset);
  piece.set_bytes(bytes);
  piece.set_data(data);
  piece.add_positions(position);
  return pieces;
}

// Each step adds 0, 1, 2, ... to the state of host 0, with one kernel before it waits for host 1.
PlanBuilder Pipeline(int64_t floats = 4) {
  PlanBuilder plan({1, 1}, {{0}, {1}}, floats);
  plan.Count(0, kSecond);
  plan.Count(1, kFirst);
  plan.Transfer(1, kFirst, 0, kFirst);
  plan.Add(0, kState, kFirst, kState);
  plan.Fetch("last", 0, kState, floats - 1);
  return plan;
}

float Last(std::future<RunResult> run) { return run.get().value().fetches().at("last"); }

class WorkerTest : public testing::TestWithParam<TransportKind> {
 protected:
  void Launch(const PlanBuilder& plan) {
    ASSERT_OK(first_.Load(plan.Serialize(), 0));
    ASSERT_OK(second_.Load(plan.Serialize(), 1));
    ASSERT_OK(first_.Connect({&first_, &second_}));
    ASSERT_OK(second_.Connect({&first_, &second_}));
  }

  void ExpectANewJobToWork() {
    Launch(Pipeline());
    auto sending = second_.Run(0);
    EXPECT_EQ(Last(first_.Run(0)), 3);
  }

  Host first_{GetParam()};
  Host second_{GetParam()};
};

TEST_P(WorkerTest, BadCollectivesLeaveTheJobRunning) {
  Launch(Pipeline());
  proto::PrepareCollectivesRequest good;
  good.add_stages(0);
  good.add_inputs("ab");
  good.add_batch()->set_kind(proto::GroupCollective::ALL_REDUCE);
  good.mutable_batch(0)->set_type("U8");
  good.mutable_batch(0)->add_input_counts(2);
  const auto prepare = [&](const std::function<void(proto::PrepareCollectivesRequest&)>& change) {
    proto::PrepareCollectivesRequest request = good;
    change(request);
    return first_.Call(&Stub::PrepareCollectives, request);
  };
  EXPECT_TRUE(IsRefused(prepare([](auto& bad) { bad.set_communicator(64); }), "no communicator"));
  EXPECT_TRUE(IsRefused(prepare([](auto& bad) { bad.clear_inputs(); }), "got inputs for 0"));
  EXPECT_TRUE(IsRefused(prepare([](auto& bad) { bad.set_inputs(0, "a"); }), "too few bytes"));
  EXPECT_TRUE(IsRefused(prepare([](auto& bad) { bad.set_inputs(0, "abc"); }), "too many bytes"));
  EXPECT_TRUE(IsRefused(prepare([](auto& bad) { bad.set_stages(0, 1); }), "other stages"));
  EXPECT_TRUE(
      IsRefused(prepare([](auto& bad) { bad.mutable_batch(0)->set_state(7); }), "no state 7"));
  EXPECT_TRUE(IsRefused(prepare([](auto& bad) {
                          bad.mutable_batch(0)->set_type("F64");
                          bad.mutable_batch(0)->set_input_counts(0, 1 << 28);
                        }),
                        "more than 1.0 GiB"));
  EXPECT_TRUE(IsRefused(first_.Call(&Stub::RunCollectives), "no batch prepared"));

  ASSERT_OK(first_.Call(&Stub::PrepareCollectives, good));
  EXPECT_EQ(first_.Call(&Stub::RunCollectives).value().outputs(0), "ab");
  auto sending = second_.Run(0);
  EXPECT_EQ(Last(first_.Run(0)), 3);
}

TEST_P(WorkerTest, RunsCallsInSequenceWhileOneHostIsAhead) {
  Launch(Pipeline(100'000));
  auto later = first_.Run(1);
  ASSERT_OK(second_.Run(0).get());
  ASSERT_OK(second_.Run(1).get());
  EXPECT_EQ(Last(first_.Run(0)), 99'999);
  EXPECT_EQ(Last(std::move(later)), 2 * 99'999);
  EXPECT_TRUE(IsRefused(first_.Run(1).get(), "the next is 2"));
  auto sending = second_.Run(2);
  EXPECT_EQ(Last(first_.Run(2)), 3 * 99'999);
}

TEST_P(WorkerTest, SumsAcrossHostsInChunks) {
  constexpr int64_t kFloats = 1'000'001;
  PlanBuilder plan({2, 1}, {{0, 1, 2}}, kFloats);
  plan.Count(0, kState);
  plan.AllReduce({0}, kState);
  Launch(plan);
  auto run = first_.Run(0);
  ASSERT_OK(second_.Run(0).get());
  ASSERT_OK(run.get());
  std::vector<float> sums(kFloats);
  for (int i = 0; i < kFloats; ++i) sums[i] = static_cast<float>(3 * i + 3000);
  const std::string expected(reinterpret_cast<char*>(sums.data()), kFloats * sizeof(float));
  for (const Host* host : {&first_, &second_}) {
    ASSERT_OK_AND_ASSIGN(
        const auto state,
        host->Call(&Stub::ReadState, Pieces(0, std::ssize(expected), "", host == &first_ ? 1 : 2)));
    EXPECT_TRUE(state.pieces(0).data() == expected);
  }
}

TEST_P(WorkerTest, CarriesThousandsOfRepeats) {
  constexpr int64_t kRows = 20'000;
  PlanBuilder plan({1, 1}, {{0}, {1}}, 3 * kRows);
  plan.Count(1, kFirst);
  plan.Transfer(1, kFirst, 0, kState,
                {Repeated(Piece(0, 0, 0, 1, 2), kRows - 1, 3, 3),
                 Repeated(Piece(0, 0, 0, 0, 1), kRows - 1, 1, 3)});
  Launch(plan);
  auto sending = second_.Run(0);
  ASSERT_OK(first_.Run(0).get());
  std::vector<float> values;
  for (float row = 0; values.size() < 3 * kRows; ++row) {
    values.insert(values.end(), {row, 3 * row, 3 * row + 1});
  }
  const std::string expected(reinterpret_cast<char*>(values.data()), values.size() * sizeof(float));
  ASSERT_OK_AND_ASSIGN(const auto state,
                       first_.Call(&Stub::ReadState, Pieces(0, std::ssize(expected))));
  EXPECT_TRUE(state.pieces(0).data() == expected);
}

TEST_P(WorkerTest, TellsHowFarAnOpenStepHasCome) {
  first_.traced_spans = 100;
  Launch(Pipeline());
  auto run = first_.Run(0);
  first_.AwaitProgress();
  const auto finished = [](const proto::StepTrace& trace) {
    return std::ranges::count(trace.spans(), false, &proto::StepTrace::Span::unfinished);
  };
  proto::StepTrace open;
  while (open.spans_size() < 4) open = first_.Call(&Stub::GetTrace).value();
  EXPECT_EQ(open.step(), 1);
  EXPECT_EQ(finished(open), 2);  // The receive, and the wait for it, are open.
  EXPECT_FALSE(second_.Run(0).get().value().has_trace());
  EXPECT_EQ(finished(run.get().value().trace()), 5);  // Two tasks, two waits and a receive.
}

TEST_P(WorkerTest, ABadPieceOfStateWritesNothing) {
  Launch(Pipeline());
  ASSERT_OK(first_.Call(&Stub::WriteState, Pieces(2, 3, "abc")));
  proto::StatePieces mixed = Pieces(2, 3, "xyz");
  mixed.MergeFrom(Pieces(14, 3, "xyz"));
  EXPECT_TRUE(IsRefused(first_.Call(&Stub::WriteState, mixed), "outside state"));
  EXPECT_TRUE(IsRefused(first_.Call(&Stub::WriteState, Pieces(0, 4, "abc")), "carries 3"));
  EXPECT_TRUE(IsRefused(first_.Call(&Stub::ReadState, Pieces(0, int64_t{1} << 60)), "outside"));
  proto::StatePieces elsewhere = Pieces(2, 3, "xyz");
  elsewhere.mutable_pieces(0)->add_positions(1);
  EXPECT_TRUE(IsRefused(first_.Call(&Stub::WriteState, elsewhere), "no such tile"));
  EXPECT_TRUE(IsRefused(first_.Call(&Stub::ReadState, elsewhere), "from one device"));
  elsewhere.mutable_pieces(0)->clear_positions();
  EXPECT_TRUE(IsRefused(first_.Call(&Stub::WriteState, elsewhere), "for no device"));
  EXPECT_EQ(first_.Call(&Stub::ReadState, Pieces(3, 2)).value().pieces(0).data(), "bc");
}

TEST_P(WorkerTest, EveryCallNeedsTheToken) {
  for (const char* token : {"", "secre", "Secret"}) {
    first_.token = token;
    for (const absl::Status& status :
         {first_.Load(Pipeline().Serialize(), 0), first_.Connect({}), first_.Run(0).get().status(),
          first_.Call(&Stub::WriteState).status(), first_.Call(&Stub::ReadState).status(),
          first_.Call(&Stub::GetProgress).status(), first_.Call(&Stub::GetTrace).status()}) {
      EXPECT_TRUE(Fails(status, StatusCode::kUnauthenticated, {"token"}));
    }
  }
}

TEST_P(WorkerTest, ABadPlanLeavesThePresentJobAlone) {
  EXPECT_TRUE(Fails(first_.Run(0).get(), StatusCode::kFailedPrecondition, {"no plan"}));
  EXPECT_EQ(first_.Progress(), 0);
  Launch(Pipeline());
  PlanBuilder broken = Pipeline();
  broken.message().mutable_meshes(0)->mutable_buffers(kSecond)->set_bytes(4);
  EXPECT_TRUE(IsRefused(first_.Load("weights", 0), "not a plan"));
  EXPECT_TRUE(IsRefused(first_.Load(broken.Serialize(), 0), "outside its buffer"));
  EXPECT_TRUE(IsRefused(first_.Load(Pipeline().Serialize(), 2), "no host 2"));
  EXPECT_TRUE(IsRefused(first_.Connect({&first_}), "2 hosts"));
  auto sending = second_.Run(0);
  EXPECT_EQ(Last(first_.Run(0)), 3);
}

TEST_P(WorkerTest, BadDataIsTheOnlyErrorAndANewPlanFollows) {
  PlanBuilder plan({1, 1}, {{0}, {1}}, 4);
  plan.LookUp(1, kSecond);
  plan.AllReduce({0, 1}, kState);
  Launch(plan);
  auto waiting = first_.Run(0);
  proto::RunProgramRequest request;
  request.add_feeds()->set_device(1);
  request.mutable_feeds(0)->set_data(std::string(8, '\1'));
  auto queued = second_.Run(1, request);
  EXPECT_TRUE(IsRefused(second_.Run(0, request).get(), "host 1, device 1, mesh 1: look up"));
  EXPECT_TRUE(IsRefused(queued.get(), "host 1, device 1, mesh 1: look up"));
  // An error from the peer could overtake the cause on its way to the launcher.
  EXPECT_EQ(waiting.wait_for(100ms), std::future_status::timeout);
  ExpectANewJobToWork();
  EXPECT_TRUE(Fails(waiting.get(), StatusCode::kAborted, {"another plan"}));
}

TEST_P(WorkerTest, ACancelledCallEndsTheRun) {
  Launch(Pipeline());
  auto run = first_.Run(0, {}, 500ms);
  auto queued = first_.Run(1);
  EXPECT_TRUE(Fails(run.get(), StatusCode::kDeadlineExceeded, {}));
  EXPECT_TRUE(Fails(queued.get(), StatusCode::kCancelled, {"the run was cancelled"}));
  ExpectANewJobToWork();
}

TEST_P(WorkerTest, ALostPeerIsNamed) {
  Launch(Pipeline());
  auto run = first_.Run(0);
  second_.worker.reset();
  EXPECT_TRUE(Fails(run.get(), StatusCode::kUnavailable,
                    {"host 0, device 0, mesh 0: receive from mesh 1", "device 1 on host 1"}));
}

TEST_P(WorkerTest, ConnectNamesAHostWithoutThePlan) {
  ASSERT_OK(second_.Load(Pipeline().Serialize(), 1));
  EXPECT_TRUE(Fails(second_.Connect({&first_, &second_}), StatusCode::kFailedPrecondition,
                    {"cannot connect to host 0"}));
}

TEST_P(WorkerTest, StopsWhileADeviceWaits) {
  Launch(Pipeline());
  auto run = first_.Run(0);
  auto queued = first_.Run(1);
  first_.AwaitProgress();
  EXPECT_TRUE(Fails(first_.Call(&Stub::ReadState), StatusCode::kFailedPrecondition, {"running"}));
  first_.worker.reset();
  EXPECT_FALSE(run.get().ok());
  EXPECT_FALSE(queued.get().ok());
}

TEST_P(WorkerTest, ARunCanAwaitAHostThatIsCalledLate) {
  ASSERT_OK(first_.Load(Pipeline().Serialize(), 0, 0.4));
  ASSERT_OK(second_.Load(Pipeline().Serialize(), 1));
  for (Host* host : {&first_, &second_}) ASSERT_OK(host->Connect({&first_, &second_}));
  proto::RunProgramRequest request;
  request.set_awaits_late_calls(true);
  auto run = first_.Run(0, request);
  EXPECT_EQ(run.wait_for(1200ms), std::future_status::timeout);
  EXPECT_OK(second_.Run(0).get());
  EXPECT_OK(run.get());
}

TEST_P(WorkerTest, AMissingCallTimesOut) {
  ASSERT_OK(first_.Load(Pipeline().Serialize(), 0, 0.1));
  EXPECT_TRUE(Fails(first_.Run(1).get(), StatusCode::kDeadlineExceeded, {"the call of run 0"}));
}

TEST_P(WorkerTest, AWaitLastsAsLongAsAnotherHostWorks) {
  PlanBuilder plan({1, 1, 1}, {{0}, {1}, {2}}, 4);
  plan.Transfer(1, kState, 0, kFirst);
  plan.Count(2, kFirst);
  Host third(GetParam());
  ASSERT_OK(second_.Load(plan.Serialize(), 1));
  ASSERT_OK(first_.Load(plan.Serialize(), 0, 0.6));
  ASSERT_OK(third.Load(plan.Serialize(), 2));
  ASSERT_OK(first_.Connect({&first_, &second_, &third}));
  auto waiting = first_.Run(0);
  auto queued = first_.Run(1);
  for (int step = 0; step < 50; ++step) {
    ASSERT_OK(third.Run(step).get());
    EXPECT_EQ(waiting.wait_for(20ms), std::future_status::timeout);
  }
  for (auto* run : {&waiting, &queued}) {
    EXPECT_TRUE(Fails(
        run->get(), StatusCode::kDeadlineExceeded,
        {"receive from mesh 1 (stage 0, instruction ", "waits for rank 0 (device 1 on host 1)"}));
  }
}

TEST_P(WorkerTest, CollectivesThatTimeOutNameTheMissingRankAndEndTheJob) {
  ASSERT_OK(first_.Load(Pipeline().Serialize(), 0, 0.4));
  ASSERT_OK(second_.Load(Pipeline().Serialize(), 1));
  for (Host* host : {&first_, &second_}) ASSERT_OK(host->Connect({&first_, &second_}));
  proto::PrepareCollectivesRequest request;
  request.add_inputs("ab");
  proto::GroupCollective& sum = *request.add_batch();
  sum.set_kind(proto::GroupCollective::ALL_REDUCE);
  sum.set_type("U8");
  for (const int stage : {0, 1}) {
    request.add_stages(stage);
    sum.add_input_counts(2);
  }
  for (Host* host : {&first_, &second_}) ASSERT_OK(host->Call(&Stub::PrepareCollectives, request));
  EXPECT_TRUE(Fails(first_.Call(&Stub::RunCollectives), StatusCode::kDeadlineExceeded,
                    {"host 0: nothing moved", "waits for rank 1 (device 1 on host 1)"}));
  EXPECT_TRUE(Fails(first_.Run(0).get(), StatusCode::kDeadlineExceeded, {"host 0: nothing moved"}));
}

TEST_P(WorkerTest, FindsThePeersThatDoNotAnswer) {
  Launch(Pipeline());
  proto::ConnectRequest request;
  for (const Host* host : {&first_, &second_}) {
    request.add_addresses(host->address);
    request.add_network_addresses(host->network_address);
  }
  EXPECT_THAT(first_.Call(&Stub::FindSilentPeers, request).value().hosts(), testing::IsEmpty());
  second_.worker.reset();
  EXPECT_THAT(first_.Call(&Stub::FindSilentPeers, request).value().hosts(),
              testing::ElementsAre(1));
}

TEST_P(WorkerTest, TwoWorkersCannotShareAPort) {
  EXPECT_TRUE(Fails(Worker::Start({first_.address, {kToken}}), StatusCode::kUnavailable,
                    {"cannot listen on " + first_.address}));
}

TEST_P(WorkerTest, ChecksItsOptionsBeforeItListens) {
  EXPECT_TRUE(IsRefused(Worker::Start({"127.0.0.1:0", {"two words"}}), "the token must be"));
}

TEST_P(WorkerTest, RefusesAnUnknownTransport) {
  first_.transport = static_cast<TransportKind>(3);
  EXPECT_TRUE(IsRefused(first_.Load(Pipeline().Serialize(), 0), "no transport number 3"));
}

INSTANTIATE_TEST_SUITE_P(Transports, WorkerTest,
                         testing::Values(TransportKind::kAutomatic, TransportKind::kTcp,
                                         TransportKind::kGrpc));

}  // namespace
}  // namespace pipeshard
