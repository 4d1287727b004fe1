// How a worker that a job starts gets that job's secrets from its parent, which is on its host.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "pipeshard/rpc/caller.h"

namespace pipeshard {

// They travel in the environment, since any user can read a command line.
inline constexpr const char* kTokenVariable = "PIPESHARD_TOKEN";

// The variables for a worker. They have no TLS that comes from files, which it reads itself.
std::map<std::string, std::string> VariablesOf(const Secrets& secrets);

// For a worker: its own secrets with those of its parent or, if no job has started it, with TLS
// from its token.
absl::StatusOr<Secrets> CompleteWorkerSecrets(Secrets own);

// Any texts as one line, and back. What is malformed gives none.
std::string JoinFields(const std::vector<std::string>& fields);
std::vector<std::string> SplitFields(const std::string& line);

}  // namespace pipeshard
