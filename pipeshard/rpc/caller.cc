#include "pipeshard/rpc/caller.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "pipeshard/base/file.h"
#include "pipeshard/base/status.h"
#include "pipeshard/base/units.h"
#include "pipeshard/rpc/tls_check.h"

namespace pipeshard {
namespace {

constexpr size_t kMaxTokenBytes = 1024;
constexpr size_t kMaxFileBytes = size_t{1} << 20;

// It may be a pipe, as from a password manager.
absl::StatusOr<std::string> ReadSecretFile(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return InvalidArgument(ErrnoMessage("cannot open " + path));
  std::string text(kMaxFileBytes + 1, '\0');
  for (size_t size = 0; size <= kMaxFileBytes;) {
    const ssize_t count = read(file.get(), &text[size], text.size() - size);
    if (count == 0) return std::string(absl::StripPrefix({text.data(), size}, "\xEF\xBB\xBF"));
    if (count < 0 && errno != EINTR) return InvalidArgument(ErrnoMessage("cannot read " + path));
    size += std::max<ssize_t>(count, 0);
  }
  return InvalidArgument(path, " is larger than ", FormatBytes(kMaxFileBytes));
}

}  // namespace

std::string DigestOf(absl::string_view token) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest = {};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

absl::Status CheckToken(const std::string& token) {
  if (token.size() <= kMaxTokenBytes && std::ranges::all_of(token, absl::ascii_isgraph)) {
    return absl::OkStatus();
  }
  return InvalidArgument("the token must be at most ", kMaxTokenBytes,
                         " printable ASCII characters, without spaces or line breaks");
}

absl::StatusOr<Secrets> LoadSecrets(const Credentials& credentials) {
  RETURN_IF_ERROR(CheckToken(credentials.token));
  Secrets secrets = {.token = credentials.token};
  const auto files = {credentials.authority_file, credentials.certificate_file,
                      credentials.key_file};
  if (std::ranges::all_of(files, &std::string::empty)) return secrets;
  if (std::ranges::any_of(files, &std::string::empty)) {
    return InvalidArgument("TLS needs all three of --tls-ca, --tls-cert and --tls-key");
  }
  ASSIGN_OR_RETURN(secrets.authority, ReadSecretFile(credentials.authority_file));
  ASSIGN_OR_RETURN(secrets.certificate, ReadSecretFile(credentials.certificate_file));
  ASSIGN_OR_RETURN(secrets.key, ReadSecretFile(credentials.key_file));
  RETURN_IF_ERROR(CheckTlsFiles(credentials, secrets));
  return secrets;
}

absl::StatusOr<std::string> ReadTokenFile(const std::string& path) {
  ASSIGN_OR_RETURN(std::string token, ReadSecretFile(path));
  absl::StripAsciiWhitespace(&token);
  if (token.empty()) return InvalidArgument(path, " holds no token");
  RETURN_IF_ERROR(At(path, CheckToken(token)));
  return token;
}

absl::Status CheckAttempt(const Attempt& calling, const Attempt& present) {
  if (calling == present) return absl::OkStatus();
  if (calling.job != present.job) return absl::FailedPreconditionError("it serves another job");
  return absl::FailedPreconditionError(absl::StrCat("the call is from attempt ", calling.number,
                                                    " of the job, but it serves attempt ",
                                                    present.number));
}

}  // namespace pipeshard
