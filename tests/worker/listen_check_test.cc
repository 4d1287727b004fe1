#include "pipeshard/worker/listen_check.h"

#include "pipeshard/rpc/authority.h"
#include "tests/support/status_matchers.h"

namespace pipeshard {
namespace {

TEST(ListenCheckTest, OnlyLoopbackNeedsNoToken) {
  const Secrets weak = WithTokenTls({"secret"}).value();
  const Secrets strong = WithTokenTls({"0123456789abcdef0123"}).value();
  for (const char* listen : {"127.0.0.1:0", "127.8.9.1:65535", "localhost:80", "[::1]:7000"}) {
    EXPECT_OK(CheckWorkerOptions({listen, {""}})) << listen;
  }
  for (const char* listen : {"0.0.0.0:0", "[::]:0", "192.0.2.1:1", "127.0.0.1.example:1"}) {
    EXPECT_TRUE(IsRefused(CheckWorkerOptions({listen, {""}}), "give it a token"));
    EXPECT_TRUE(IsRefused(CheckWorkerOptions({listen, weak}), "too short"));
    EXPECT_OK(CheckWorkerOptions({listen, strong})) << listen;
  }
}

TEST(ListenCheckTest, RefusesMalformedAddressesAndTokens) {
  for (const char* listen : {"", "7000", ":7000", "localhost", "localhost:", "localhost:65536",
                             "localhost:-1", "localhost:http", "::1:7000", "unix:/a:1"}) {
    EXPECT_TRUE(IsRefused(CheckWorkerOptions({listen, {"secret"}}), "give HOST:PORT")) << listen;
  }
  EXPECT_TRUE(IsRefused(CheckWorkerOptions({"localhost:0", {"secret\n"}}), "line breaks"));
}

}  // namespace
}  // namespace pipeshard
