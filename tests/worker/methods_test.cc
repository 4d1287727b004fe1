#include <gmock/gmock.h>
#include <google/protobuf/descriptor.h>

#include <string>
#include <vector>

#include "pipeshard/proto/worker.pb.h"
#include "pipeshard/rpc/worker_methods.h"

namespace pipeshard {
namespace {

template <typename Request, typename Response>
std::string SignatureOf(Method<Request, Response> method) {
  return absl::StrCat(method.path(), " ", Request::descriptor()->name(), " ",
                      Response::descriptor()->name());
}

TEST(WorkerMethodsTest, AreThoseOfTheService) {
  const auto& service = *proto::Done::descriptor()->file()->FindServiceByName("Worker");
  std::vector<std::string> declared;
  for (int index = 0; index < service.method_count(); ++index) {
    const auto& method = *service.method(index);
    declared.push_back(absl::StrCat("/", service.full_name(), "/", method.name(), " ",
                                    method.input_type()->name(), " ",
                                    method.output_type()->name()));
  }
  const auto signatures = [](auto... methods) { return std::vector{SignatureOf(methods)...}; };
  EXPECT_THAT(
      signatures(kDescribe, kHoldLease, kCheckFolder, kStopJob, kLoadPlan, kConnect,
                 kResizeWorkspace, kLoadPrograms, kConnectPrograms, kFindSilentPeers, kRunProgram,
                 kWriteState, kReadState, kTakeSnapshot, kSaveTiles, kRestoreState,
                 kPrepareCollectives, kRunCollectives, kGetProgress, kGetTrace, kDeliver),
      testing::UnorderedElementsAreArray(declared));
}

}  // namespace
}  // namespace pipeshard
