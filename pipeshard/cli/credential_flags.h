// The flags by which a launcher and its workers know each other.
#pragma once

#include <CLI/CLI.hpp>
#include <vector>

#include "pipeshard/base/credentials.h"
#include "pipeshard/cli/common/outputs.h"

namespace pipeshard::cli {

// --token-file, --tls-ca, --tls-cert and --tls-key. Without the first, the token is that of
// $PIPESHARD_TOKEN. `credentials` must outlive the parsing.
void AddCredentialFlags(CLI::App& command, Credentials& credentials);

// The files that those flags of a parsed command name.
std::vector<NamedPath> CredentialFiles(const CLI::App& command);

}  // namespace pipeshard::cli
