#pragma once

#include "absl/status/status.h"
#include "pipeshard/base/credentials.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// Refuses TLS files with which no connection can succeed, since gRPC would not say why. `secrets`
// have the contents of `files`. An error names the file, and never quotes it.
absl::Status CheckTlsFiles(const Credentials& files, const Secrets& secrets);

}  // namespace pipeshard
