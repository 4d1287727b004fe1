// Who may call a worker, and which files a caller can make it touch.
#include <grpcpp/generic/generic_stub.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "pipeshard/proto/worker.grpc.pb.h"
#include "pipeshard/rpc/channel.h"
#include "pipeshard/worker/folders.h"
#include "pipeshard/worker/serve.h"
#include "tests/runtime/support/plan_builder.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::IsEmpty;

// Of a call with one empty message, whatever kind of method it is.
grpc::Status OutcomeOfCall(int port, const std::string& method, const std::string& token) {
  grpc::GenericStub stub(OpenChannel(absl::StrCat("127.0.0.1:", port), {}, ChannelUse::kPeer));
  grpc::ClientContext context;
  StampCall(context, {{token}});
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(60));
  grpc::CompletionQueue queue;
  grpc::Slice nothing;
  grpc::ByteBuffer response;
  grpc::Status status;
  const auto call = stub.PrepareUnaryCall(&context, method, grpc::ByteBuffer(&nothing, 1), &queue);
  call->StartCall();
  call->Finish(&response, &status, &status);
  queue.Shutdown();
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
  }
  return status;
}

// The methods come from the service's definition, so a new one is tested too.
TEST(AccessTest, EveryMethodNeedsTheToken) {
  ASSERT_OK_AND_ASSIGN(const auto worker, Worker::Start({"127.0.0.1:0", {"the-token"}}));
  const auto& service = *proto::Done::descriptor()->file()->FindServiceByName("Worker");
  ASSERT_GT(service.method_count(), 10);
  for (int i = 0; i < service.method_count(); ++i) {
    const std::string name = absl::StrCat("/", service.full_name(), "/", service.method(i)->name());
    for (const char* token : {"", "the-toke", "the-tokeN", "the-token2"}) {
      const grpc::Status status = OutcomeOfCall(worker->port(), name, token);
      EXPECT_EQ(status.error_code(), grpc::UNAUTHENTICATED) << name << " with '" << token << "'";
      EXPECT_THAT(status.error_message(), Not(HasSubstr("the-toke")));
    }
  }
  EXPECT_TRUE(OutcomeOfCall(worker->port(), "/pipeshard.proto.Worker/Describe", "the-token").ok());
}

class FoldersTest : public testing::Test {
 protected:
  void SetUp() override {
    for (const std::string& folder : {given_, outside_, given_ + "/inner"}) {
      fs::create_directory(folder);
    }
    std::ofstream(outside_ + "/file") << "private";
    fs::create_directory_symlink(outside_, given_ + "/way-out");
    fs::create_directory_symlink("inner", given_ + "/way-in");
    fs::create_symlink(outside_ + "/file", given_ + "/link");
    fs::create_symlink("loop", given_ + "/loop");
  }

  const ScratchFolder scratch_;
  const std::string given_ = scratch_.Path("given");
  const std::string outside_ = scratch_.Path("given-not");
  const Folders folders_{{given_}};
  const std::vector<std::string> escapes_ = {outside_ + "/file",
                                             outside_ + "/new",
                                             given_ + "/../given-not/file",
                                             given_ + "/way-out/file",
                                             given_ + "/way-out/new",
                                             given_ + "/link",
                                             given_ + "/loop",
                                             given_ + "/absent/../way-out/file",
                                             given_ + "/link" + '\0' + "x",
                                             "relative",
                                             ""};
};

TEST_F(FoldersTest, APathCountsByWhereItLeads) {
  for (const char* name : {"", "/", "/new", "/inner/new", "/way-in/new", "/./a/b", "/..dots"}) {
    EXPECT_THAT(folders_.ObjectionTo(given_ + name), IsEmpty());
  }
  for (const std::string& path : escapes_) {
    EXPECT_THAT(folders_.ObjectionTo(path), HasSubstr("cannot use")) << path;
  }
}

TEST_F(FoldersTest, AFolderMayBeNamedInAnyWay) {
  for (const std::string& name : {given_ + "/inner/", given_ + "/way-in", given_ + "/inner/.",
                                  fs::relative(given_ + "/inner").string()}) {
    const Folders folders({outside_, name});
    EXPECT_THAT(folders.ObjectionTo(given_ + "/inner/new"), IsEmpty()) << name;
    EXPECT_THAT(folders.ObjectionTo(given_ + "/new"), HasSubstr("--folder")) << name;
  }
  EXPECT_THAT(Folders({"/"}).ObjectionTo(given_), IsEmpty());
  EXPECT_THAT(Folders({}).ObjectionTo(given_), HasSubstr("no --folder"));
}

TEST_F(FoldersTest, SharingNeedsTheMarkerAndTellsNothingOfOtherPlaces) {
  EXPECT_THAT(folders_.ObjectionToSharing(given_, "marker"), HasSubstr("cannot read a file"));
  std::ofstream(given_ + "/marker") << "";
  EXPECT_THAT(folders_.ObjectionToSharing(given_, "marker"), IsEmpty());
  EXPECT_THAT(folders_.ObjectionToSharing(given_, "way-out/file"), HasSubstr("--folder"));
  EXPECT_EQ(folders_.ObjectionToSharing(outside_, "file"),
            folders_.ObjectionToSharing(outside_, "absent"));
}

TEST_F(FoldersTest, AWorkerSavesAndRestoresOnlyUnderItsFolders) {
  ASSERT_OK_AND_ASSIGN(
      const auto worker,
      Worker::Start({.listen = "127.0.0.1:0", .folders = {given_}, .is_attached = true}));
  const std::string address = absl::StrCat("127.0.0.1:", worker->port());
  const auto stub = proto::Worker::NewStub(OpenChannel(address, {}, ChannelUse::kPeer));
  const auto call = [&]<typename Request, typename Response>(
                        grpc::Status (proto::Worker::Stub::*method)(grpc::ClientContext*,
                                                                    const Request&, Response*),
                        const Request& request) {
    grpc::ClientContext context;
    Response response;
    EXPECT_OK(FromGrpc((*stub.*method)(&context, request, &response)));
    return response;
  };
  proto::LoadPlanRequest load;
  load.set_plan(PlanBuilder({1}, {{0}}, 4).Serialize());
  load.set_timeout_seconds(60);
  load.set_address(address);
  call(&proto::Worker::Stub::LoadPlan, load);

  proto::SaveTilesRequest save;
  save.add_tiles();
  for (const std::string& path : escapes_) {
    save.set_path(path);
    EXPECT_THAT(call(&proto::Worker::Stub::SaveTiles, save).failure(), HasSubstr("cannot use"));
  }
  EXPECT_EQ(std::distance(fs::directory_iterator(outside_), {}), 1);
  EXPECT_EQ(fs::file_size(outside_ + "/file"), std::string("private").size());
  save.set_path(given_ + "/inner/tiles");
  EXPECT_THAT(call(&proto::Worker::Stub::SaveTiles, save).failure(), IsEmpty());
  EXPECT_TRUE(fs::exists(save.path()));

  fs::create_symlink(outside_ + "/file", given_ + "/inner/manifest");
  proto::RestoreStateRequest restore;
  for (const std::string& checkpoint : {outside_, given_ + "/way-out", given_ + "/inner"}) {
    restore.set_checkpoint(checkpoint);
    EXPECT_THAT(call(&proto::Worker::Stub::RestoreState, restore).damage(), HasSubstr("--folder"));
  }
}

}  // namespace
}  // namespace pipeshard
