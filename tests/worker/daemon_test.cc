// A daemon's lease and its standard services, through real calls.
#include <grpcpp/generic/generic_stub.h>

#include <future>
#include <thread>

#include "pipeshard/proto/worker.grpc.pb.h"
#include "pipeshard/rpc/channel.h"
#include "pipeshard/worker/serve.h"
#include "tests/runtime/support/failure.h"
#include "tests/runtime/support/plan_builder.h"

namespace pipeshard {
namespace {

using absl::StatusCode;
using ::testing::HasSubstr;

class DaemonTest : public ::testing::Test {
 protected:
  struct Lease {
    ~Lease() { context.TryCancel(); }

    // The next event, or the error that ends the lease.
    absl::StatusOr<proto::LeaseEvent> Next() const {
      proto::LeaseEvent event;
      if (reader->Read(&event)) return event;
      return FromGrpc(reader->Finish());
    }

    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientReader<proto::LeaseEvent>> reader;
  };

  void Stamp(grpc::ClientContext& context, const Attempt& attempt) const {
    StampCall(context, {secrets_, attempt});
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(1));
  }

  absl::StatusOr<std::unique_ptr<Lease>> Hold(const Attempt& attempt) const {
    auto lease = std::make_unique<Lease>();
    Stamp(lease->context, attempt);
    proto::LeaseRequest request;
    request.set_description("ada@login\n");
    lease->reader = stub_->HoldLease(&lease->context, request);
    RETURN_IF_ERROR(lease->Next().status());
    return lease;
  }

  absl::Status Load(const Attempt& attempt) const {
    proto::LoadPlanRequest request;
    request.set_plan(PlanBuilder({1}, {{0}}, 4).Serialize());
    request.set_timeout_seconds(60);
    request.set_address(address_);
    grpc::ClientContext context;
    Stamp(context, attempt);
    proto::LoadPlanResponse response;
    return FromGrpc(stub_->LoadPlan(&context, request, &response));
  }

  // It needs a loaded plan.
  absl::Status GetTrace(const Attempt& attempt) const {
    grpc::ClientContext context;
    Stamp(context, attempt);
    proto::StepTrace trace;
    return FromGrpc(stub_->GetTrace(&context, {}, &trace));
  }

  // It is what peers call.
  absl::Status GetProgress(const Attempt& attempt) const {
    grpc::ClientContext context;
    Stamp(context, attempt);
    proto::Progress progress;
    return FromGrpc(stub_->GetProgress(&context, {}, &progress));
  }

  // Without the token, and with messages as they are on the wire.
  std::string CallStandard(const std::string& method, const std::string& request) const {
    grpc::ClientContext context;
    const grpc::Slice slice(request);
    const grpc::ByteBuffer sent(&slice, 1);
    grpc::ByteBuffer received;
    std::promise<grpc::Status> ended;
    grpc::GenericStub stub(channel_);
    stub.UnaryCall(&context, method, {}, &sent, &received,
                   [&](const grpc::Status& status) { ended.set_value(status); });
    grpc::Slice whole;
    if (!ended.get_future().get().ok() || !received.DumpToSingleSlice(&whole).ok()) return "failed";
    return {whole.begin(), whole.end()};
  }

  const Secrets secrets_ = {"secret"};
  const std::unique_ptr<Worker> worker_ = Worker::Start({"127.0.0.1:0", secrets_}).value();
  const std::string address_ = absl::StrCat("127.0.0.1:", worker_->port());
  const std::shared_ptr<grpc::Channel> channel_ = OpenChannel(address_, {}, ChannelUse::kPeer);
  const std::unique_ptr<proto::Worker::Stub> stub_ = proto::Worker::NewStub(channel_);
};

TEST_F(DaemonTest, ServesNobodyWithoutALease) {
  EXPECT_TRUE(Fails(Load({"a", 0}), StatusCode::kUnavailable, {"holds no lease"}));
  EXPECT_TRUE(Fails(Load({}), StatusCode::kUnavailable, {"holds no lease"}));
  EXPECT_TRUE(IsRefused(Hold({}), "a lease is for an attempt"));
}

TEST_F(DaemonTest, AnotherJobIsToldWhoHoldsItAndComesNext) {
  ASSERT_OK_AND_ASSIGN(auto first, Hold({"a", 0}));
  ASSERT_OK(Load({"a", 0}));
  const char* holder = R"(job a, attempt 0 (ada@login\n))";
  EXPECT_TRUE(Fails(Hold({"b", 7}), StatusCode::kFailedPrecondition, {holder}));
  EXPECT_TRUE(Fails(Load({"b", 7}), StatusCode::kFailedPrecondition, {holder}));
  EXPECT_OK(GetTrace({"a", 0}));

  first.reset();
  ASSERT_OK_AND_ASSIGN(const auto second, Hold({"b", 7}));
  EXPECT_TRUE(Fails(GetTrace({"b", 7}), StatusCode::kFailedPrecondition, {"no plan loaded"}));
  EXPECT_TRUE(Fails(Load({"a", 0}), StatusCode::kFailedPrecondition, {"job b"}));
}

TEST_F(DaemonTest, ALaterAttemptTakesOverAndTheEarlierIsRejected) {
  ASSERT_OK_AND_ASSIGN(const auto earlier, Hold({"a", 1}));
  ASSERT_OK(Load({"a", 1}));
  ASSERT_OK_AND_ASSIGN(const auto later, Hold({"a", 2}));
  EXPECT_TRUE(Fails(earlier->Next(), StatusCode::kAborted, {"attempt 2 took over"}));
  ASSERT_OK(Load({"a", 2}));
  for (const absl::Status& call :
       {Load({"a", 1}), GetProgress({"a", 1}), Hold({"a", 1}).status()}) {
    EXPECT_TRUE(Fails(call, StatusCode::kFailedPrecondition, {"replaced by attempt 2"}));
  }
  EXPECT_OK(GetTrace({"a", 2}));
}

TEST_F(DaemonTest, ADrainReachesTheJobAndTheHealthCheck) {
  const char* check = "/grpc.health.v1.Health/Check";
  const std::string of_worker = "\n\x16pipeshard.proto.Worker";
  const std::string serving = "\x08\x01";
  const std::string not_serving = "\x08\x02";
  ASSERT_OK_AND_ASSIGN(const auto lease, Hold({"a", 0}));
  EXPECT_EQ(CallStandard(check, ""), serving);
  EXPECT_EQ(CallStandard(check, of_worker), serving);

  worker_->Drain();
  EXPECT_TRUE(lease->Next().value().is_draining());
  EXPECT_EQ(CallStandard(check, ""), not_serving);
  EXPECT_EQ(CallStandard(check, of_worker), not_serving);
  EXPECT_TRUE(Fails(Hold({"b", 0}), StatusCode::kUnavailable, {"draining"}));
  EXPECT_OK(Load({"a", 0}));
  EXPECT_TRUE(worker_->is_leased());
}

TEST_F(DaemonTest, ReflectionListsAndDescribesTheService) {
  const char* method = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";
  const std::string list_services = "\x3a\x01*";
  const std::string file_containing_worker = "\x22\x16pipeshard.proto.Worker";
  EXPECT_THAT(CallStandard(method, list_services), HasSubstr("pipeshard.proto.Worker"));
  EXPECT_THAT(CallStandard(method, file_containing_worker), HasSubstr("HoldLease"));
}

}  // namespace
}  // namespace pipeshard
