// What the program says about its own use.
#pragma once

#include <CLI/CLI.hpp>

#include "absl/status/status.h"

namespace pipeshard::cli {

// Ends the help of the program, and of each of its commands, with examples.
void AddExamples(CLI::App& app);

// The error for words that `app` could not parse, with what a mistyped one may have meant.
absl::Status UsageError(const CLI::App& app, const CLI::ParseError& error);

}  // namespace pipeshard::cli
