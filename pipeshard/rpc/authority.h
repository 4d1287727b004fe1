// Certificates for mutual TLS that needs no files. All text is PEM.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// The name in every such certificate. To have one at all is what counts, on whichever host.
inline constexpr const char* kAutomaticTlsName = "pipeshard";

struct KeyPair {
  static absl::StatusOr<KeyPair> Generate();

  std::string private_key;
  std::string public_key;
};

// Its certificates never expire, so clocks need not agree. They last as long as its key is secret.
class Authority {
 public:
  static absl::StatusOr<Authority> Random();
  // The same for all who have the token, in every release. It is slow on purpose, since whoever
  // connects to a worker sees a signature against which to try guesses.
  static absl::StatusOr<Authority> FromToken(const std::string& token);

  const std::string& certificate() const { return certificate_; }
  absl::StatusOr<std::string> Certify(const std::string& public_key) const;
  // Gives `secrets` a new key, its certificate, and this authority to trust.
  absl::Status Enroll(Secrets& secrets) const;

 private:
  static absl::StatusOr<Authority> FromSeed(std::string seed);

  std::string seed_;  // Its Ed25519 key.
  std::string certificate_;
};

// For those who know each other by a token alone: the same secrets, with TLS from that token.
// Others stay as they are.
absl::StatusOr<Secrets> WithTokenTls(Secrets secrets);

}  // namespace pipeshard
