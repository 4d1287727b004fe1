// Who makes a call. It includes no gRPC.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/base/credentials.h"

namespace pipeshard {

// Credentials whose files have been read. Nothing may print them.
struct Secrets {
  std::string token;
  std::string authority;  // PEM text.
  std::string certificate;
  std::string key;
  // Whether those three come from authority.h, and not from the user's files.
  bool is_automatic = false;
  // For a worker that could not be told the token in private: it admits the one with this digest.
  std::string token_digest;

  bool uses_tls() const { return !certificate.empty(); }
  // The user's own TLS asks for that too, which rules out UCX.
  bool encrypts_tensors() const { return uses_tls() && !is_automatic; }
};

// SHA-256, in hexadecimal.
std::string DigestOf(absl::string_view token);

// Refuses a token that a call cannot carry.
absl::Status CheckToken(const std::string& token);
// An error names the file, and never quotes it.
absl::StatusOr<Secrets> LoadSecrets(const Credentials& credentials);
// Of a file as people save it: a byte-order mark and white space around the token are dropped.
absl::StatusOr<std::string> ReadTokenFile(const std::string& path);

// One try of a job at holding workers. A worker that is leased rejects the calls of any other.
struct Attempt {
  std::string job;  // Random, and no secret. Empty for a call that belongs to no job.
  int64_t number = 0;

  bool operator==(const Attempt&) const = default;
};

// Refuses a worker's call unless it belongs to the attempt that the worker serves.
absl::Status CheckAttempt(const Attempt& calling, const Attempt& present);

struct Caller {
  Secrets secrets;
  Attempt attempt;
};

}  // namespace pipeshard
