#include "pipeshard/rpc/channel.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/status.h"
#include "pipeshard/rpc/authority.h"

namespace pipeshard {
namespace {

constexpr const char* kAuthorizationKey = "authorization";
constexpr absl::string_view kBearer = "Bearer ";
constexpr const char* kAttemptKey = "pipeshard-attempt";
constexpr size_t kMaxJobIdBytes = 64;

absl::string_view Metadata(const grpc::ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

bool EqualInConstantTime(absl::string_view given, absl::string_view expected) {
  if (given.size() != expected.size()) return false;
  volatile int difference = 0;
  for (size_t i = 0; i < expected.size(); ++i) difference = difference | (given[i] ^ expected[i]);
  return difference == 0;
}

absl::StatusOr<Attempt> ParseAttempt(absl::string_view text) {
  if (text.empty()) return Attempt{};
  const size_t slash = text.rfind('/');
  Attempt attempt = {.job = std::string(text.substr(0, slash))};
  if (slash == 0 || slash > kMaxJobIdBytes ||
      !std::ranges::all_of(attempt.job, absl::ascii_isgraph) ||
      !absl::SimpleAtoi(text.substr(slash + 1), &attempt.number) || attempt.number < 0) {
    return InvalidArgument("the call's ", kAttemptKey, " is not JOB/NUMBER");
  }
  return attempt;
}

void SetLiveness(grpc::ChannelArguments& arguments, ChannelUse use) {
  constexpr int kPingMilliseconds = 2000;
  constexpr int kAnswerMilliseconds = 5000;
  constexpr int kPeerPingMilliseconds = 10'000;
  constexpr int kPeerAnswerMilliseconds = 20'000;
  for (const char* name : kPingTimeoutArguments) {
    arguments.SetInt(name,
                     use == ChannelUse::kPeer ? kPeerAnswerMilliseconds : kAnswerMilliseconds);
  }
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (use == ChannelUse::kPeer) {
    arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPeerPingMilliseconds);
    arguments.SetInt(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    return;
  }
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  // Despite its name, this is how long an attempt to connect may take.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, kAnswerMilliseconds);
}

std::shared_ptr<grpc::ChannelCredentials> ChannelCredentialsOf(const Secrets& secrets) {
  if (!secrets.uses_tls()) return grpc::InsecureChannelCredentials();
  return grpc::SslCredentials({secrets.authority, secrets.key, secrets.certificate});
}

}  // namespace

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const Secrets& secrets,
                                           ChannelUse use) {
  grpc::ChannelArguments arguments;
  if (use == ChannelUse::kLauncher) arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A shared connection would bring along an earlier job's failures and their back-off.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  SetLiveness(arguments, use);
  if (secrets.is_automatic) arguments.SetSslTargetNameOverride(kAutomaticTlsName);
  // With the scheme, a host that is called "unix" is still a host.
  return grpc::CreateCustomChannel(absl::StrCat("dns:///", address), ChannelCredentialsOf(secrets),
                                   arguments);
}

std::shared_ptr<grpc::ServerCredentials> ServerCredentialsOf(const Secrets& secrets) {
  if (!secrets.uses_tls()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = secrets.authority;
  options.pem_key_cert_pairs.push_back({secrets.key, secrets.certificate});
  return grpc::SslServerCredentials(options);
}

void StampCall(grpc::ClientContext& context, const Caller& caller) {
  const std::string& token = caller.secrets.token;
  if (!token.empty()) context.AddMetadata(kAuthorizationKey, absl::StrCat(kBearer, token));
  if (caller.attempt.job.empty()) return;
  context.AddMetadata(kAttemptKey, absl::StrCat(caller.attempt.job, "/", caller.attempt.number));
}

absl::string_view TokenOf(const grpc::ServerContext& context) {
  absl::string_view value = Metadata(context, kAuthorizationKey);
  return absl::ConsumePrefix(&value, kBearer) ? value : "";
}

absl::StatusOr<Attempt> AuthenticateCall(const grpc::ServerContext& context,
                                         const Secrets& secrets) {
  // The handshake has checked the certificate, if one is needed.
  const bool is_admitted =
      secrets.token_digest.empty()
          ? secrets.token.empty() || EqualInConstantTime(TokenOf(context), secrets.token)
          : DigestOf(TokenOf(context)) == secrets.token_digest;
  if (!is_admitted) {
    return absl::UnauthenticatedError("the call does not carry this worker's token");
  }
  return ParseAttempt(Metadata(context, kAttemptKey));
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

grpc::Status ToGrpc(const absl::Status& status) {
  // A status travels in metadata, which a client refuses past 8 KiB once it is escaped.
  constexpr size_t kMaxMessageBytes = 2400;
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxMessageBytes))};
}

}  // namespace pipeshard
